"""Every feature on "cuda:0" against the CPU. Without a GPU the device is simulated, which proves placement only."""

import json
import shutil
import threading
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import comparison
from support.architectures import make_architecture
from support.commands import outrider
from support.environment import use_back_end
from support.internals import drafter_of, engine_of, llm_engine_of, model_of
from support.scripted import BUSH, FEW, answer, greedy, ids, random_tokens, token_ids, total
from support.simulated_gpu import simulated_gpu
from support.tiny import make_model
from support.tiny_heads import KINDS, make_head
from support.tiny_vision import TEXT_ONLY, about, make_image, other_model

from outrider import LLM
from outrider.cuda.graph_runner import GraphRunner
from outrider.drafters import draft_model, loader
from outrider.jobs.bench import machine
from outrider.models.decoder import Decoder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

REAL = torch.cuda.is_available()
SMALL = {"kv_cache_memory_bytes": 1 << 22, "max_num_batched_tokens": 32, "max_num_seqs": 4, "enforce_eager": not REAL}
FLAGS = ("--kv-cache-memory-bytes", 1 << 22, "--max-num-batched-tokens", 32, *["--enforce-eager"] * (not REAL))
WORDS = 12  # so few that even a random drafter is often right


@contextmanager
def gpu(warm=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OUTRIDER_OPS", raising=False)
        patch.setattr("outrider.llm.llm_engine.may_fall_back", lambda options: False)  # It would hide a failure.
        if REAL:
            patch.setattr(torch.backends.cudnn, "allow_tf32", False)
            yield
        else:
            patch.setattr("outrider.cuda.graph_runner._WARM_RUNS", 1)
            if not warm:  # it would take most of each test's time
                patch.setattr(GraphRunner, "warm_up", lambda runner, planner: None)
            with simulated_gpu():
                yield


def on_both(folder, run, warm=False, **options):
    """The results on the GPU, checked against the CPU's."""
    with LLM(folder, device="cpu", **SMALL | options) as llm:
        expected = run(llm)
    with gpu(warm), LLM(folder, **SMALL | options) as llm:
        assert model_of(llm).head.data.device == torch.device("cuda:0")
        results = run(llm)
        if REAL and isinstance(model_of(llm), Decoder):
            assert len(engine_of(llm).runner.graphs) and not engine_of(llm).runner.graphs.refused
    assert token_ids(results) == token_ids(expected)
    return results, expected


def assert_same_drafts(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert sorted(ours.outputs[0].steps[0].tokens) == sorted(theirs.outputs[0].steps[0].tokens)
        assert len(ours.outputs[0].steps[0].tokens) > 1


def chosen_logprobs(entries):
    return [next(iter(entry.values())).logprob for entry in entries if entry]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("words"), vocab_size=WORDS)


@pytest.mark.skipif(REAL, reason="a real GPU needs no simulation")
def test_the_simulation_keeps_the_devices_apart():
    with simulated_gpu():
        here, there = torch.ones(3), torch.ones(3, device="cuda")
        for mistake in (
            lambda: here + there[:],
            lambda: torch.cat([there * 2, here]),
            lambda: here[there.long()],
            lambda: there.index_select(0, here.long()),
            lambda: there.__setitem__([0, 1, 2], here),
            lambda: there.to(torch.float16).numpy(),
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                mistake()
        assert (here + there[here.long()].cpu()).numpy().tolist() == [2, 2, 2] and not here.is_cuda


@pytest.mark.parametrize("kind", ["lookup", *KINDS, "model"])
def test_drafters_draft_what_they_do_on_the_cpu(words, tmp_path, kind):
    if kind == "model":
        drafter = shutil.copytree(words, tmp_path / "twin")
    else:
        reduced = {"draft_vocab_size": WORDS - 2} if kind == "eagle3" else {}
        drafter = kind if kind == "lookup" else make_head(tmp_path, kind, words, **reduced)
    prompts = [ids(random_tokens(length, length, WORDS)) for length in (35, 9)]
    params = [greedy(10, trace=True), greedy(8, trace=True, temperature=0.8)]
    results, expected = on_both(
        words, lambda llm: llm.generate(prompts, params), drafter=drafter, speculative_token_tree=BUSH
    )
    assert total(results, "num_accepted_tokens") > (6 if kind == "model" else 0)
    if kind != "model":  # whose int8 rounds differently on each back end
        assert_same_drafts(results, expected)


def test_the_planner_sizes_trees_of_several_drafters(words, tmp_path):
    drafters = ["lookup", make_head(tmp_path, "eagle3", words)]
    options = {"drafter": drafters, "max_num_batched_tokens": 8, "max_num_seqs": 1}
    results, _ = on_both(words, lambda llm: llm.generate(ids([3, 4, 5] * 4), greedy(12)), warm=True, **options)
    assert total(results, "num_draft_tokens") > 0


def test_a_pruned_head_drafts_tokens_from_the_text(model, tmp_path, monkeypatch):
    class Prior:
        def result(self):
            return self

        def counts(self):
            return bytes(4 * 320)

    monkeypatch.setattr(draft_model, "NUM_FREQUENT", 300)
    monkeypatch.setattr(loader, "NUM_FREQUENT", 200)
    prune = loader._prune_head
    monkeypatch.setattr(loader, "_prune_head", lambda *args: prune(*args[:-1], Prior()))
    with gpu():
        llm = LLM(model, drafter=shutil.copytree(model, tmp_path / "twin"), num_speculative_tokens=1, **SMALL)
        assert drafter_of(llm).learned[0]._pruned_head is not None
        metrics = answer(llm, ids(range(300, 320)), greedy(16)).metrics
    assert metrics.num_accepted_tokens > 0.6 * metrics.num_draft_tokens


def test_penalties_grammars_logprobs_and_hidden_states(model, tmp_path):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4, "logit_bias": {7: 3.0}}
    params = [
        greedy(8, **penalties, min_tokens=3, bad_words=[" the"], ignore_eos=False),
        greedy(8, structured_outputs={"regex": "[a-c]{3}-[0-9]+"}, ignore_eos=False, temperature=0.7, top_k=5),
        greedy(5, logprobs=2, prompt_logprobs=1, hidden_state_layers=[0, 2], **FEW),
    ]
    head = make_head(tmp_path, "eagle3", model, draft_vocab_size=200)
    (*_, ours), (*_, theirs) = on_both(
        model,
        lambda llm: llm.generate(["it is", "to be", "the end of it"], params),
        drafter=["lookup", head],
        num_speculative_tokens=2,
    )
    for entries in (lambda result: result.prompt_logprobs, lambda result: result.outputs[0].logprobs):
        assert chosen_logprobs(entries(ours)) == pytest.approx(chosen_logprobs(entries(theirs)), abs=2e-3)
    with gpu():
        assert ours.outputs[0].hidden_states.device.type == "cpu"
    torch.testing.assert_close(ours.outputs[0].hidden_states, theirs.outputs[0].hidden_states, atol=2e-3, rtol=0)


def test_any_thread_may_step(model):
    def in_a_thread(llm):
        results = []
        thread = threading.Thread(target=lambda: results.extend(llm.generate("it is", greedy(4))))
        thread.start()
        thread.join()
        return results

    assert len(on_both(model, in_a_thread, drafter="none")[0]) == 1


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "qwen3_next", "bloom"])
def test_the_transformers_path_gives_transformers_logits(tmp_path, model_type):
    folder = make_architecture(tmp_path, model_type)
    with gpu(), comparison.open_llm(folder, enforce_eager=not REAL) as llm:
        assert llm_engine_of(llm).device.type == "cuda"
        results = comparison.speculate(llm, comparison.some_prompts()[1:2])
    assert comparison.errors(folder, results).max() < comparison.TOLERANCE


def test_mtp_layers_draft_what_they_do_on_the_cpu(tmp_path):
    if not hasattr(getattr(transformers.modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("MTP needs a later Transformers")
    from support.tiny_mtp import with_mtp

    folder, _, _ = with_mtp(tmp_path, "three")
    prompt, params = ids(random_tokens(6)), greedy(5, trace=True)
    shape = {"drafter": "mtp", "speculative_token_tree": BUSH}
    assert_same_drafts(*on_both(folder, lambda llm: llm.generate(prompt, params), **shape))


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3"])
def test_images(tmp_path, monkeypatch, model_type):
    folder, params = other_model(tmp_path, model_type, monkeypatch), greedy(3, logprobs=0, **TEXT_ONLY)
    [ours], [theirs] = on_both(folder, lambda llm: llm.chat(about(make_image(), text="it"), params), drafter="ngram")
    assert chosen_logprobs(ours.outputs[0].logprobs) == pytest.approx(
        chosen_logprobs(theirs.outputs[0].logprobs), abs=2e-3
    )


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("it is\nto be or\nthe end\nof the\n")
    return path


def command(*arguments):
    with gpu():
        status, out, err = outrider(*arguments, *FLAGS)
    assert status == 0, err
    return out


def test_bench_names_the_gpu_and_measures_its_bandwidth(model, prompts, monkeypatch):
    monkeypatch.setattr("outrider.jobs.bench.machine._GPU_BUFFER", 1 << 20)
    monkeypatch.setattr("outrider.jobs.bench.comparison._WARM_UP_TOKENS", 2)
    monkeypatch.setattr("outrider.jobs.bench.comparison.WARM_UP", "it")
    flags = "--prompts", prompts, "--limit", 1, "--max-tokens", 4, "--raw", "--drafter", "ngram", "--json"
    report = json.loads(command("bench", model, *flags))
    assert report["gpu"] and report["memory_bytes_per_second"] > 0 and report["identical"]


def test_row_costs_are_timed_in_graphs_where_there_are_any(model, monkeypatch):
    monkeypatch.setattr("outrider.jobs.bench.machine._GPU_BUFFER", 1 << 20)
    for name, value in (("NUM_CONTEXT_TOKENS", 20), ("_NUM_ROUNDS", 1)):
        monkeypatch.setattr(machine, name, value)

    def num_graphs(**options):
        llm_engine = llm_engine_of(LLM(model, drafter="none", **SMALL | options))
        report = machine.measure_row_costs(llm_engine, lambda done, total: None, (1, 5))
        assert [one["rows"] for one in report["passes"]] == [1, 5]
        return len(llm_engine.engine.runner.graphs)

    with gpu():
        assert bool(num_graphs()) == REAL
    use_back_end(monkeypatch, "reference")
    monkeypatch.setattr("outrider.ops.reference.ReferenceOps.name", "triton")  # These get a `GraphRunner`.
    assert num_graphs(device="cpu", enforce_eager=False) == 2


def test_a_head_trains_beside_its_target(model, prompts, tmp_path):
    recipe = {"max_tokens": 6, "batch_tokens": 30, "vocab_size": 200, "head_dim": 16, "num_answers": 8, "depth": 2}
    prompts.write_text("".join(f"it is {number}\n" for number in range(8)))
    flags = model, "--prompts", prompts, "--steps", 2, "--recipe", json.dumps(recipe), "--no-speed"
    assert outrider("train", *flags, "--output", tmp_path / "cpu", "--device", "cpu").status == 0
    command("train", *flags, "--output", tmp_path / "gpu")
    ours, theirs = (load_file(tmp_path / side / "model.safetensors") for side in ("gpu", "cpu"))
    # These follow from the answers and the target's states. Eigenvectors of so few rows leave other weights arbitrary.
    for name in ("d2t", "norm.weight"):
        torch.testing.assert_close(ours[name], theirs[name], atol=0.03, rtol=0.02)
    training = json.loads((tmp_path / "gpu" / "report.json").read_text())["training"]
    assert (training["steps"], training["skipped_steps"]) == (2, 0)


def test_check_replays_a_head(model, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.jobs.check.job._WARM_UP_TOKENS", 2)
    monkeypatch.setattr("outrider.jobs.check.job.WARM_UP", "it")
    head = make_head(tmp_path / "head", "eagle3", model, draft_vocab_size=200)
    flags = "--drafter", head, "--prompts", prompts, "--limit", 1, "--max-tokens", 5, "--raw", "--json", *FLAGS
    expected = json.loads(outrider("check", model, *flags, "--device", "cpu").out)["drafters"][0]
    with gpu():
        found = json.loads(outrider("check", model, *flags).out)["drafters"][0]
    assert found["trials"] and found["trials"] == expected["trials"]


def test_extraction_stores_the_states_of_the_cpu(model, prompts, tmp_path):
    flags = model, "--prompts", prompts, "--max-tokens", 3, "--raw", "--dtype", "float32", "--drafter", "none"
    assert outrider("extract", *flags, "--output", tmp_path / "cpu", "--device", "cpu").status == 0
    command("extract", *flags, "--output", tmp_path / "gpu")
    files = sorted(path.relative_to(tmp_path / "cpu") for path in (tmp_path / "cpu").rglob("*.safetensors"))
    assert files
    for file in files:
        torch.testing.assert_close(*(load_file(tmp_path / side / file) for side in ("gpu", "cpu")), atol=0.1, rtol=0.02)
