"""Starting on the simulated GPU: the self-check, falling back to the CPU, and a cache that grows on demand."""

import json
import weakref
from contextlib import closing

import pytest
import torch
from support.commands import outrider
from support.internals import engine_of, model_of, scheduler_of
from support.scripted import answer, greedy, ids, plain, random_tokens, token_ids
from support.simulated_gpu import CPU, GPU, simulated_gpu
from support.tiny import LLAMA_8B, make_model, with_config

from outrider import LLM
from outrider.batch import PAGE_SIZE
from outrider.config import EngineOptions
from outrider.cuda import graphs
from outrider.cuda.graph_runner import GraphRunner
from outrider.llm import build, growing_loop, memory
from outrider.llm.llm_engine import LLMEngine
from outrider.ops.reference import ReferenceOps

GB = 10**9
SMALL = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "enforce_eager": True}
FLAGS = ("--max-num-batched-tokens", 32, "--max-num-seqs", 4, "--enforce-eager", "--drafter", "none")
PROMPT = ids(random_tokens(5))

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096, num_hidden_layers=1)


@pytest.fixture(scope="module")
def on_cpu(model):
    return plain(model, device="cpu")


@pytest.fixture(autouse=True)
def no_graphs_to_capture(monkeypatch):
    monkeypatch.setattr(GraphRunner, "warm_up", lambda runner, planner: None)


def raising(error):
    def fail(*args):
        raise error

    return fail


def assert_only_auto_falls_back(model, on_cpu, caplog, reason, **options):
    with pytest.raises(ValueError, match=f"{reason}.*--device cpu"):
        plain(model, device="cuda", **SMALL | options)
    assert "running on the CPU" not in caplog.text
    llm = plain(model, **SMALL | options)
    assert model_of(llm).head.data.device == CPU and llm.info["kernels"] != "triton"
    assert any(message.startswith("running on the CPU: ") and reason in message for message in caplog.messages)
    assert answer(llm, PROMPT, greedy(2)).token_ids == answer(on_cpu, PROMPT, greedy(2)).token_ids


@pytest.mark.parametrize(("total", "free"), [(GB // 4, GB // 4), (8 * GB, GB // 2)], ids=["small", "in use"])
def test_a_model_that_does_not_fit_runs_on_the_cpu(model, on_cpu, caplog, total, free):
    with simulated_gpu(total) as gpu:
        gpu.free_bytes = free
        assert_only_auto_falls_back(model, on_cpu, caplog, "of GPU 0's memory")


@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        ((memory.GpuBudget, "_try_pass"), "out of resource: shared memory"),
        ((GraphRunner, "warm_up"), "ran out of memory"),
        ((GraphRunner, "warm_up"), "illegal memory access"),
    ],
)
def test_a_failure_while_starting_moves_it_to_the_cpu(model, on_cpu, caplog, monkeypatch, stage, reason):
    errors = {
        "ran out of memory": torch.OutOfMemoryError("Tried to allocate"),
        "out of resource: shared memory": pytest.importorskip("triton").OutOfResources(2, 1, "shared memory"),
        "illegal memory access": RuntimeError("CUDA error: an illegal memory access was encountered"),
    }
    monkeypatch.setattr(*stage, raising(errors[reason]))
    with simulated_gpu():
        assert_only_auto_falls_back(model, on_cpu, caplog, reason)


def test_an_int8_cache_means_the_cpu(model, caplog):
    with simulated_gpu():
        with pytest.raises(ValueError, match=r"no GPU kernel.*--device cpu"):
            LLMEngine(EngineOptions(model, kv_cache_dtype="int8", device="cuda"))
        assert LLMEngine(EngineOptions(model, kv_cache_dtype="int8")).device == CPU
    assert "running on the CPU: kv_cache_dtype" in caplog.text


def test_the_weights_leave_the_gpu_before_the_cpu_loads_them(model, monkeypatch):
    models, alive = [], []

    def fail(runner, planner):
        models.append(weakref.ref(runner.model))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GraphRunner, "warm_up", fail)
    with simulated_gpu(), closing(LLMEngine(EngineOptions(model, drafter="ngram", **SMALL))) as origin:
        engine = origin.with_drafters(origin.drafters.select(()))  # as `outrider check` starts
        engine.load(lambda done, total: alive.extend(one() is not None for one in models))
        assert alive and not any(alive)
        assert origin.device == engine.device == CPU and engine.engine.drafter is None
        assert engine.with_drafters(origin.drafters).engine.drafter is not None


def test_a_kernel_that_fails_in_a_step_is_one_message(model, monkeypatch):
    with simulated_gpu():
        llm = plain(model, **SMALL)
        monkeypatch.setattr(GraphRunner, "run", raising(RuntimeError("Triton Error [CUDA]: invalid argument")))
        with pytest.raises(ValueError, match=r"a kernel failed on GPU 0 in a step .*invalid argument.*--device cpu"):
            answer(llm, PROMPT, greedy(1))


def test_info_follows_auto_and_a_model_too_large_for_both_names_both(tmp_path, monkeypatch):
    folder = with_config(tmp_path, **LLAMA_8B)
    monkeypatch.setenv("OUTRIDER_MEMORY", "64g")
    with simulated_gpu(8 * GB):
        _, out, err = outrider("info", folder, "--json", "--drafter", "none")
        assert json.loads(out)["memory"]["available_bytes"] == 64 * GB and "it would run on the CPU" in err
        assert "--device cpu" in outrider("info", folder, "--device", "cuda", "--drafter", "none").out
        monkeypatch.setenv("OUTRIDER_MEMORY", "4g")
        with pytest.raises(ValueError, match=r"GPU 0's memory.* The CPU cannot take over: .*4\.0 GB.*OUTRIDER_MEMORY"):
            plain(folder)


def test_logits_are_budgeted_twice_and_for_one_row_of_each_request(tmp_path):
    def fixed_bytes(vocab_size):
        (folder := tmp_path / str(vocab_size)).mkdir()
        builder = LLMEngine(EngineOptions(with_config(folder, **LLAMA_8B | {"vocab_size": vocab_size}))).builder
        return builder._gpu._static_bytes() + 512 * builder.needs.row_bytes

    with simulated_gpu(80 * GB):
        assert fixed_bytes(136_000) - fixed_bytes(128_000) == 4 * 8000 * (2 * 512 + 64)


class StandIn(ReferenceOps):
    """In place of Triton's kernels, which cannot run on the simulated GPU. `spoils` picks the calls that go wrong."""

    batch_invariant = False
    spoils = staticmethod(lambda op, x: False)

    def __init__(self, device, batch_invariant):
        super().__init__(device=device)

    def twin(self):
        return ReferenceOps()

    def linear(self, x, *args, **kwargs):
        return self._result("linear", x, super().linear(x, *args, **kwargs))

    def attend(self, x, *args):
        return self._result("attend", x, super().attend(x, *args))

    def _result(self, op, x, out):
        if self.spoils(op, x):
            out[-1] *= 1.1
        return out


class Recorder:
    replays = True

    def __init__(self, device):
        pass

    def dry_run(self, region):
        region()

    def capture(self, region):
        region()
        return region if self.replays else lambda: None


@pytest.fixture
def stand_in(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("outrider.cuda.kernels.TritonOps", StandIn)
    monkeypatch.setattr(graphs, "CudaRecorder", Recorder)
    with simulated_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.delenv("OUTRIDER_OPS")
        yield


@pytest.mark.parametrize(
    ("spoils", "reason"),
    [
        (lambda op, x: op == "attend" and len(x) > 16, "attention in blocks of rows"),
        (lambda op, x: op == "linear" and x.shape[1] > 1024, "gated linear of 3 rows"),
        (lambda op, x: op == "linear" and len(x) > 128, "gated linear of 130 rows"),
        (raising(FileNotFoundError("gcc")), "Triton needs a C compiler"),
    ],
)
def test_the_self_check_finds_a_wrong_row_at_working_sizes(
    model, on_cpu, stand_in, caplog, monkeypatch, spoils, reason
):
    monkeypatch.setattr(StandIn, "spoils", staticmethod(spoils))
    assert_only_auto_falls_back(model, on_cpu, caplog, reason)


def test_the_self_check_finds_a_stale_replay_unless_there_are_no_graphs(model, on_cpu, stand_in, caplog, monkeypatch):
    assert model_of(plain(model, **SMALL | {"enforce_eager": False})).head.data.device == GPU
    monkeypatch.setattr(Recorder, "replays", False)
    assert model_of(plain(model, **SMALL)).head.data.device == GPU
    assert_only_auto_falls_back(model, on_cpu, caplog, "a graph's replay", enforce_eager=False)


@pytest.fixture
def sizes(monkeypatch):
    """The tokens that each GPU engine's cache holds. At first that is 32, and requests leave no room for drafts."""
    found = []
    monkeypatch.setattr(build, "_FIRST_GPU_TOKENS", 32)
    monkeypatch.setattr(growing_loop, "MAX_TREE_NODES", 0)
    monkeypatch.setattr(
        GraphRunner, "warm_up", lambda runner, planner: found.append((runner.cache.num_pages - 1) * PAGE_SIZE)
    )
    return found


def test_the_cache_grows_with_the_calls_and_the_text_stays(model, on_cpu, sizes):
    many = [ids(random_tokens(40 + index)) for index in range(6)]
    with simulated_gpu():
        llm = LLM(model, drafter="ngram", num_speculative_tokens=2, **SMALL)
        first = weakref.ref(engine_of(llm).cache)
        stream = llm.stream(PROMPT, greedy(6))
        text = next(stream)
        assert sizes == [32]
        results = llm.generate(many, greedy(2))  # These wait for the stream's request to end.
        text += "".join(stream)
        llm.generate(many[:2], greedy(1))
        assert sizes == [32, 4 * 48] and first() is None and not scheduler_of(llm).num_preemptions
    assert token_ids(results) == token_ids(on_cpu.generate(many, greedy(2)))
    assert text == answer(on_cpu, PROMPT, greedy(6)).text


def test_a_command_starts_with_what_its_prompt_needs_and_a_server_with_everything(model, sizes):
    with simulated_gpu():
        assert outrider("generate", model, "a" * 70, "--raw", "--max-tokens", 2, *FLAGS).status == 0
        LLMEngine(EngineOptions(model, drafter="none", **SMALL)).load()
        plain(model, gpu_memory_utilization=0.9, **SMALL)
        plain(model, kv_cache_memory_bytes=1 << 22, **SMALL)
    assert sizes[0] == 80 and len(sizes) == 4 and sizes[1] == sizes[2] > 4 * 4096 and sizes[3] > 4096


def test_without_memory_to_grow_requests_take_turns_and_only_one_too_long_fails(model, sizes, monkeypatch):
    def warm_up(runner, planner):
        if runner.cache.num_pages > 5:
            raise torch.OutOfMemoryError

    with simulated_gpu():
        llm = plain(model, **SMALL)
        monkeypatch.setattr(GraphRunner, "warm_up", raising(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(ids([3] * 40), greedy(1))
        monkeypatch.setattr(GraphRunner, "warm_up", warm_up)
        assert len(llm.generate([ids([3] * 20)] * 4, greedy(1))) == 4 and scheduler_of(llm).pool.num_pages == 4
        with pytest.raises(ValueError, match=r"no KV cache for 101 tokens fits: GPU 0 ran out of memory"):
            llm.generate(ids([3] * 100), greedy(1))
        assert len(answer(llm, PROMPT, greedy(2)).token_ids) == 2
