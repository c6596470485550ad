"""The drafter for any tokenizer, and how "auto" comes to use it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from support.commands import outrider
from support.environment import ROOT
from support.internals import drafter_of, engine_of
from support.mock_hub import serving_hub
from support.scripted import BUSH, answer, greedy, ids, plain, recording, token_ids
from support.tiny import make_model
from support.tiny_tokenizer import write_sentencepiece
from transformers import AutoModelForCausalLM

from outrider import LLM, SamplingParams
from outrider.drafters import default, text_cache
from outrider.drafters.universal import UniversalDrafter
from outrider.llm import build, memory
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_bridge import TokenizerBridge

pytestmark = pytest.mark.usefixtures("no_prior")

TEXTS = ["the sky is blue and the sea is not", "天空为什么是蓝色的？🙂 héllo", "a" * 300, "x"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), vocab_size=600, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its tokens are shorter than the target's, and numbered in another order."""
    folder = make_model(tmp_path_factory.mktemp("small"), seed=1, vocab_size=300, max_position_embeddings=2048)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize("options", [{"speculative_token_tree": BUSH}, {}], ids=["fixed", "planned"])
@pytest.mark.parametrize("swapped", [False, True])
def test_the_text_stays_bit_identical_through_any_bytes(target, small, options, swapped):
    model, drafter = (small, target) if swapped else (target, small)
    params = [greedy(40, seed=seed, temperature=seed % 2 * 0.9) for seed in range(4)]
    params[0] = SamplingParams(temperature=0, seed=9, max_tokens=40, structured_outputs={"regex": "[a-h ]{30}"})
    with recording(llm := plain(model)) as expected:
        llm.generate(TEXTS, params)
    with recording(llm := LLM(model, drafter=["lookup", drafter], max_num_batched_tokens=64, **options)) as draws:
        llm.generate(TEXTS, params)
    [learned] = drafter_of(llm).learned
    assert draws == expected and isinstance(learned, UniversalDrafter)
    assert learned._pool.num_touched and learned._pool.num_available == learned._pool.num_pages


@pytest.mark.slow
def test_each_row_has_the_logits_of_its_own_text_after_reuse_hits_and_cuts(target, small, monkeypatch):
    monkeypatch.setattr(text_cache, "WINDOW", 40)
    model, real, checked = AutoModelForCausalLM.from_pretrained(small), UniversalDrafter._run, []

    def run(self, due):
        real(self, due)
        for _, text in due:
            row, path = len(text.rows) - 1, []
            while row >= 0:
                path, row = [text.tree.tokens[row], *path], text.tree.parents[row]
            probs = model(torch.tensor([text.tokens[: text.written] + path])).logits[0, -1].softmax(0)
            top = text.rows[-1].top
            checked.append((len(text.tokens), max(abs(prob - float(probs[token])) for token, prob in top.items())))

    monkeypatch.setattr(UniversalDrafter, "_run", run)
    monkeypatch.setattr("outrider.drafters.loader._DRAFT_MODEL_TYPE", "float32")
    llm, prompt = LLM(target, drafter=small, speculative_token_tree=BUSH), " ".join(["the sky is blue"] * 20)
    llm.generate([prompt, TEXTS[1]], greedy(150, logit_bias=dict.fromkeys(range(259, 330), 4)))
    lengths, errors = zip(*checked, strict=True)
    assert len(errors) > 500 and max(errors) < 1e-4 and 100 < max(lengths) <= 160
    [learned], hits = drafter_of(llm).learned, []
    monkeypatch.setattr(
        learned._pool, "share", lambda pages, real=learned._pool.share: hits.append(len(pages)) or real(pages)
    )
    for salt in (None, "other"):
        llm.generate(prompt, greedy(4, cache_salt=salt))
    assert hits[0] > 0 == hits[1] and max(error for _, error in checked) < 1e-4


def scripted(monkeypatch, text):
    """Make the drafter's model certain that the text goes on as given."""

    def run(self, due):
        draft = self._bridge.draft
        whole = draft.tokenizer.encode(text, add_special_tokens=False)
        for _, own in due:
            paths = {-1: own.tokens[: own.written]}
            for row, token, parent in zip(own.rows, own.tree.tokens, own.tree.parents, strict=True):
                path = paths[row.index] = [*paths[parent], token]
                row.top = (
                    {[*whole, draft.tokenizer.eos_token_id][len(path)]: 1.0}
                    if path == whole[: len(path)]
                    else {0: 1e-6}
                )
            own.num_run = len(own.rows)

    monkeypatch.setattr(UniversalDrafter, "_run", run)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_drafter_that_knows_the_text_drafts_the_targets_own_tokens(target, small, monkeypatch, swapped):
    model, drafter = (small, target) if swapped else (target, small)
    text = "so the other heat is  that 天空 🙂 rather tonal, and the\n\nreason is in the north"
    scripted(monkeypatch, text)
    llm = LLM(model, drafter=drafter, num_speculative_tokens=5)
    wanted = [*llm.get_tokenizer().encode(text, add_special_tokens=False), llm.get_tokenizer().eos_token_id]
    monkeypatch.setattr(engine_of(llm).ops, "sample", lambda logits, filters, key, position: wanted[position])
    output = answer(llm, ids(wanted[:2]), greedy(99, ignore_eos=False))
    least = 0.75 if swapped else 0.9  # A word's beginning may split otherwise than the whole word, which costs drafts.
    assert (
        output.token_ids == wanted[2:] and output.metrics.num_accepted_tokens >= least * output.metrics.num_draft_tokens
    )
    assert output.metrics.num_steps < len(wanted) / 4


def test_a_drafter_with_hardly_any_context_still_runs(target, small, tmp_path):
    config = shutil.copytree(small, tmp_path / "short") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 6}))
    llm = LLM(target, drafter=config.parent, num_speculative_tokens=3)
    assert token_ids(llm.generate(TEXTS, greedy(20))) == token_ids(plain(target).generate(TEXTS, greedy(20)))


def test_a_sentencepiece_vocabulary_splits_any_bytes_without_adding_a_space(target, tmp_path):
    write_sentencepiece(tmp_path)
    vocabulary = TokenizerBridge(Tokenizer.load(target), tmp_path, False).draft
    for data in (b"hi", b" hi a", "é🙂".encode()[1:], b"  \xff"):
        assert b"".join(map(vocabulary.bytes_of, vocabulary.split(data))) == data
    assert len(vocabulary.split(b" hi a")) == 2


def test_the_drafter_reads_a_conversation_in_its_own_template(target, smol_folder):
    tokenizer, roles = plain(target).get_tokenizer(), ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"text {index}"} for index, role in enumerate(roles)]
    bridge = TokenizerBridge(Tokenizer.load(target), smol_folder, False)
    own = bridge.draft.tokenizer.decode(
        bridge.prompt(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]),
        skip_special_tokens=False,
    )
    assert (
        own
        == "".join(f"<|im_start|>{role}\ntext {index}<|im_end|>\n" for index, role in enumerate(roles))
        + "<|im_start|>assistant\n"
    )
    assert bridge.ends == {2: tokenizer.eos_token_id}


@pytest.fixture
def hub(tmp_path, monkeypatch, target, small):
    """A Hub that has the target and the default drafter. Any target is large enough."""
    for name, folder in (("owner/target", target), (default.SMALL, small)):
        shutil.copytree(folder, tmp_path / "hub" / name)
    monkeypatch.setattr(default, "_LEAST_WEIGHTS", 0)
    with serving_hub(tmp_path / "hub") as (address, asked):
        settings = {
            "HF_ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)  # for the download's process
        monkeypatch.setattr(constants, "HF_HUB_CACHE", settings["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        command = "import huggingface_hub; huggingface_hub.snapshot_download('owner/target')"
        subprocess.run([sys.executable, "-c", command], check=True, capture_output=True)
        asked.clear()
        yield asked


@pytest.mark.slow
def test_auto_downloads_it_only_for_a_hub_id_and_then_uses_the_cached_copy(hub, target, monkeypatch, caplog, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    job = "generate", target, "--prompts", prompts, "--output", tmp_path / "answers.jsonl", "--max-tokens", "2"
    assert outrider(*job).status == 0
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert LLM("owner/target").info["drafters"] == ["lookup"]
    assert (
        LLM("owner/target", drafter="lookup").info["drafters"] == LLM(target).info["drafters"] == ["lookup"] and not hub
    )

    assert "universal once a run has downloaded" in outrider("info", "owner/target").out
    (folder := tmp_path / "project").mkdir()
    (folder / "random.py").write_text("raise SystemExit(1)")  # The download must not import the user's files.
    monkeypatch.chdir(folder)
    llm = LLM("owner/target")
    early = token_ids(llm.generate(TEXTS, greedy(20)))
    assert caplog.text.count("in the background") == 1
    drafter_of(llm).wait_until_ready()
    assert llm.info["drafters"] == ["lookup", "universal"] and token_ids(llm.generate(TEXTS, greedy(20))) == early

    hub.clear()
    assert (
        LLM(target).info["drafters"]
        == LLM(target, drafter=["lookup", "universal"]).info["drafters"]
        == ["lookup", "universal"]
    )
    assert not hub and outrider(*job).status == 0  # the stored run is still the same one
    monkeypatch.setattr(memory, "available_memory", lambda: 600 << 20)
    assert LLM(target).info["drafters"] == ["lookup"]


@pytest.mark.slow
def test_a_download_that_fails_leaves_lookup(hub, tmp_path, caplog):
    shutil.rmtree(tmp_path / "hub" / default.SMALL)
    drafter_of(llm := LLM("owner/target")).wait_until_ready()
    assert llm.info["drafters"] == ["lookup"] and "goes on without" in caplog.text and llm.generate("the", greedy(3))


def test_measured_costs_carry_over_to_the_next_engine(target, small, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_LEAST_TIMED_BYTES", 0)
    monkeypatch.setattr("outrider.engine.planner._OBSERVATION_INTERVAL", 0)
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))

    def start():
        engine = engine_of(llm := LLM(target, drafter=["lookup", small]))
        return llm, engine.planner._cost_model._state.tolist(), engine.drafter.measured_costs()

    llm, guess, nothing = start()
    llm.generate("the sky", greedy(120))
    path = engine_of(llm).saved_costs.path
    saved = json.loads(path.read_text())
    assert nothing is None and start()[1:] == (saved["planner"][0], saved["drafter"]) and saved["planner"][0] != guess
    sample = json.loads((ROOT / "tests" / "samples" / "costs-v1.json").read_text())
    path.write_text(json.dumps(sample))
    assert start()[1:] == (sample["planner"][0], sample["drafter"])
    for damaged in (
        "{",
        json.dumps(sample | {"planner": [[1], []], "drafter": [[-1, "x"]]}),
        json.dumps(sample | {"planner": [[10**400], []], "drafter": []}),
        json.dumps(sample | {"format_version": 2}),
    ):
        path.write_text(damaged)
        assert start()[1:] == (guess, None)
