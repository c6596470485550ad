"""`outrider check`. Its heads have learnt the target's answers by heart, and each fault is planted in a copy."""

import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import outrider, refusal
from support.internals import drafter_loader_of, llm_engine_of
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM, SamplingParams
from outrider.drafters import loader
from outrider.jobs.check.acceptance import AnsweredPrompt, Replay, count_acceptance, paired, unpaired
from outrider.jobs.check.speed import recommend
from outrider.jobs.train.report import advice
from outrider.models.decoder import Decoder
from outrider.models.heads.modules import Head
from outrider.outputs import CompletionOutput, Metrics, Step

PROMPTS = ["Name a river.", "What is the time?", "Count to ten for me", "Why is it so?"]
LENGTH, TAPS, KEY = 36, [1, 3, 5], "eagle_aux_hidden_state_layer_ids"
SCATTERED, FIRST = range(20, 140, 2), range(60)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def no_prior():
    (absent := Future()).set_result(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "start_indexing", lambda encoder: absent)
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=7, rope_theta=500_000)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    return folder


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in (weights | edit(weights)).items() if tensor is not None}
    save_file(weights, folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def fit_head(folder, target, kind="eagle3", vocabulary=SCATTERED, raw=False):
    """A random head that leans on its attention, with an LM head fitted to the target's answers."""
    taps = {KEY: TAPS} if kind == "eagle3" else {"target_layer_ids": [tap - 1 for tap in TAPS]}
    make_head(folder, kind, target, draft_vocab_size=len(vocabulary), rope_theta=500_000, **taps)
    offsets = torch.tensor(vocabulary) - torch.arange(len(vocabulary))
    gains = {"fc.weight": 0.1, "layers.0.self_attn.q_proj.weight": 3}
    edit_weights(folder, lambda old: {"d2t": offsets, "t2d": None} | {n: old[n] * g for n, g in gains.items()})
    llm = LLM(target, drafter=folder)
    params = SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True, allowed_token_ids=list(vocabulary))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    results = llm.generate(PROMPTS, params) if raw else llm.chat(chats, params)
    rows, labels, real = [], [], Head._logits
    for result in results:
        prompt, answer, seen = result.prompt_token_ids, result.outputs[0].token_ids, []

        def record(self, y, norm, lm_head, seen=seen):
            seen.append(self._norm(y, norm))
            return real(self, y, norm, lm_head)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Head, "_logits", record)
            Replay(llm_engine_of(llm), [AnsweredPrompt(prompt + answer, len(prompt))], TAPS).hits(
                drafter_loader_of(llm).sources[0]
            )
        rows += seen if kind == "eagle3" else [block[:1] for block in reversed(seen)]
        labels += map(vocabulary.index, answer[1:])
    inputs, weight = torch.cat(rows), torch.zeros(len(vocabulary), rows[0].shape[1])
    wanted = torch.nn.functional.one_hot(torch.tensor(labels), len(vocabulary))
    for _ in range(1500):
        weight += 0.01 * (wanted - (inputs @ weight.T).softmax(1)).T @ inputs
    edit_weights(folder, lambda old: {"lm_head.weight": weight})
    return folder


@pytest.fixture(scope="module")
def healthy(tmp_path_factory, target):
    return fit_head(tmp_path_factory.mktemp("healthy"), target)


@pytest.fixture
def head(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "head")


def check(target, drafter, *flags, vocabulary=SCATTERED):
    sampling = "--max-tokens", LENGTH, "--ignore-eos", "--allowed-token-ids", ",".join(map(str, vocabulary))
    result = outrider("check", target, "--drafter", drafter, "--prompts", target / "prompts.txt", *sampling, *flags)
    assert result.status == 0, result.err
    return result.out


def examine(target, drafter, *flags, **options):
    flags = "--json", "--no-speed", "--num-speculative-tokens", 2, *flags
    report = json.loads(check(target, drafter, *flags, **options))
    assert report["format_version"] == 1 and report["verdict"] == report["drafters"][0]["verdict"]
    return report["drafters"][0]


def remedy(report, cause):
    assert (report["verdict"], report["diagnosis"]["cause"]) == ("misconfigured", cause)
    return report["diagnosis"]["remedy"]


def test_a_healthy_head_is_blamed_for_nothing(target, healthy):
    assert examine(target, healthy)["trials"] is None
    report = examine(target, healthy, "--diagnose")
    assert (report["verdict"], report["diagnosis"], report["vocabulary_coverage"]) == ("ok", None, 1)
    assert report["acceptance"]["depths"][0]["conditional"] > 0.9 and report["fit"]["taps"] == TAPS
    assert {trial["cause"] for trial in report["trials"]} == {"taps", "rope", "vocabulary", "template"}


@pytest.mark.parametrize("taps", [[0, 2, 4], [2, 4, 6], [1, 3, 4], [1, 3, 6]])
def test_taps_off_by_one(target, head, taps):
    edit_config(head, **{KEY: taps})
    assert remedy(examine(target, head, "--diagnose"), "taps") == f"set {KEY} to {TAPS} in its config.json"


def test_the_remedy_counts_layers_as_the_key_does(target, head):
    edit_config(head, **{KEY: None, "eagle_config": {KEY: TAPS}})
    assert f"set eagle_config.{KEY} to [0, 2, 4] " in remedy(examine(target, head, "--diagnose"), "taps")
    edit_config(head, eagle_config={KEY: [0, 2, 4]})
    assert examine(target, head, "--diagnose")["verdict"] == "ok"


def test_a_block_heads_taps(target, tmp_path):
    head = fit_head(tmp_path, target, "dflash")
    assert examine(target, head, "--diagnose")["verdict"] == "ok"
    edit_config(head, target_layer_ids=TAPS)
    assert "set target_layer_ids to [0, 2, 4] " in remedy(examine(target, head, "--diagnose"), "taps")


@pytest.mark.parametrize(
    ("config", "key"),
    [({"rope_theta": None}, "rope_theta"), ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.rope_theta")],
)
def test_a_wrong_rope_base(target, head, config, key):
    edit_config(head, **config)
    assert f"set {key} to 500000 " in remedy(examine(target, head, "--diagnose"), "rope")


def test_absolute_ids_in_the_vocabulary_map(target, head):
    edit_weights(head, lambda old: {"d2t": torch.tensor(SCATTERED)})
    report = examine(target, head)
    assert "store d2t as offsets" in remedy(report, "vocabulary") and report["vocabulary_coverage"] < 0.6


def test_a_vocabulary_map_that_was_never_used(target, tmp_path):
    head = fit_head(tmp_path, target, vocabulary=FIRST)
    edit_weights(head, lambda old: {"d2t": old["d2t"] + 9})
    assert "set d2t to zeros" in remedy(examine(target, head, vocabulary=FIRST), "vocabulary")


def test_the_template_either_way(target, healthy, tmp_path):
    assert remedy(examine(target, healthy, "--raw"), "template") == "leave --raw out"
    assert "add --raw" in remedy(examine(target, fit_head(tmp_path, target, raw=True)), "template")


def test_a_head_for_another_target(target, tmp_path):
    other = make_model(tmp_path / "other", num_hidden_layers=7, seed=5)
    edit_config(head := fit_head(tmp_path / "head", other), base_model_name_or_path="some/other")
    text = check(target, head, "--no-speed")
    assert ": low\n" in text and "probably made for another target (it records some/other)" in text


def test_draft_models(target, tmp_path):
    own = examine(target, target, "--diagnose")
    assert own["verdict"] == "ok" and [depth["cumulative"] for depth in own["acceptance"]["depths"]] == [1, 1]
    stranger = examine(target, make_model(tmp_path, seed=3))
    assert stranger["diagnosis"]["cause"] == "another_family"
    assert [trial["cause"] for trial in stranger["trials"]] == ["template"]


@pytest.mark.parametrize("name", ["eagle1", "eagle3", "eagle3-specforge", "eagle3-speculators", "dflash"])
def test_every_layout_can_be_diagnosed(shared, tmp_path, name):
    head, model = shared / "fixtures" / name, shared / "fixtures/target-llama"
    (prompts := tmp_path / "prompts.txt").write_text("hello")
    flags = "--prompts", prompts, "--raw", "--max-tokens", 8, "--ignore-eos", "--no-speed", "--diagnose", "--json"
    [report] = json.loads(outrider("check", model, "--drafter", head, *flags).out)["drafters"]
    assert ("taps" in {trial["cause"] for trial in report["trials"]}) == (name != "eagle1")


def test_a_drafter_that_proposes_nothing(target):
    report = examine(target, "ngram", "--max-tokens", 3)
    assert report["verdict"] == "unmeasured" and report["acceptance"]["depths"][0]["conditional"] is None


def test_speed_has_one_plain_side_and_loads_the_target_once(target, healthy, monkeypatch):
    loads, real = [], Decoder.__init__
    monkeypatch.setattr(Decoder, "__init__", lambda *given: loads.append(1) or real(*given))
    report = json.loads(check(target, healthy, "--drafter", "lookup", "--json"))
    assert [side["drafters"] for side in report["speed"]] == [["lookup"], [str(healthy)], ["lookup", str(healthy)]]
    assert all(side["identical"] and side["plain"] == report["speed"][0]["plain"] for side in report["speed"])
    assert len(loads) == 1 and report["speed"][0]["speculative"]["tokens_per_step"] < 1.5  # it has not seen the answers
    assert check(target, "suffix", "--limit", 2).splitlines()[-1].startswith("Recommendation: ")


@pytest.mark.parametrize(
    ("lookup", "own", "over_lookup", "chosen"),
    [
        ([1.1, 1.2], [1.4, 1.6], [1.2, 1.4], ["x"]),
        ([1.1, 1.2], [1.1, 1.4], [0.9, 1.3], ["lookup"]),
        ([0.7, 0.8], [0.8, 0.9], [1.1, 1.2], []),
        (None, None, None, None),
    ],
)
def test_a_recommendation_needs_a_clear_gain(lookup, own, over_lookup, chosen):
    sides = [
        {"drafters": ["lookup"], "speedup": 1.1, "speedup_interval": lookup},
        {"drafters": ["x"], "speedup": 1.5, "speedup_interval": own, "interval_over_lookup": over_lookup},
    ]
    assert recommend(sides)["drafters"] == chosen


def test_only_real_proposals_count():
    chains = [(3, 2), (0, 0), (1, 1), (3, 0), (3, 1)]  # the last accepted draft ends the answer
    steps = [Step([0] * (size + 1), list(range(-1, size)), list(range(1, kept + 1))) for size, kept in chains]
    unused = dict.fromkeys(("index", "text", "finish_reason", "stop_reason", "logprobs", "cumulative_logprob"))
    counted = count_acceptance([CompletionOutput(token_ids=[0] * 9, steps=steps, metrics=Metrics(), **unused)], 4)
    counts = [(one["proposed"], one["reached"], one["accepted"]) for one in counted["depths"]]
    assert counts == [(4, 4, 3), (2, 1, 1), (2, 1, 0), (0, 0, 0)] and counted["tokens_per_step"] == 8 / 5


@pytest.mark.parametrize("test", [paired, unpaired])
def test_one_lucky_passage_is_no_evidence(test):
    never = [[False] * 64]
    assert not test(never, [[True] * 16 + [False] * 48]).helps and test(never, [[True, False] * 32]).helps
    assert test([], []) is None


def test_mistakes_are_refused_before_the_weights_load(target, tmp_path):
    narrow = make_head(tmp_path / "head", "eagle3", make_model(tmp_path / "narrow", hidden_size=32))
    assert "hidden size 32, but the target's is 64" in refusal("check", target, "--drafter", narrow)
    assert "no drafter" in refusal("check", target) and "no drafter" in refusal("check", target, "--drafter", "none")
    assert "--max-tokens" in refusal("check", target, "--drafter", "lookup", "--max-tokens", 2)


def test_bench_and_a_resumed_batch_take_a_drafter_folder(target, head, tmp_path):
    flags = target, "--drafter", head, "--prompts", target / "prompts.txt", "--max-tokens", 6
    assert json.loads(outrider("bench", *flags, "--json").out)["drafters"] == [str(head)]
    batch = "generate", *flags, "--output", tmp_path / "out.jsonl"
    assert outrider(*batch).status == 0 and "already holds" in outrider(*batch).err
    edit_config(head, rope_theta=1e4)
    assert "differs in the drafter's files" in refusal(*batch)


def test_a_poor_head_that_was_made_for_this_model_is_undertrained(target, tmp_path):
    other = make_model(tmp_path / "other", num_hidden_layers=7, seed=5)
    edit_config(head := fit_head(tmp_path / "head", other), base_model_name_or_path=str(target))
    text = check(target, head, "--no-speed")
    assert "undertrained" in text and "another target" not in text


def test_a_choice_must_beat_the_default_and_not_only_lookup():
    def side(names, speedup, over_default):
        around = [speedup - 0.1, speedup + 0.1]
        return {
            "drafters": names,
            "speedup": speedup,
            "speedup_interval": around,
            "interval_over_default": over_default,
        }

    default = "lookup", "universal"
    sides = [
        side(["lookup"], 1.5, [0.7, 0.8]),
        side(["lookup", "head"], 1.8, [0.85, 0.95]),
        side(list(default), 2, [1, 1]),
    ]
    assert recommend(sides, default)["text"].startswith("keep the default, lookup and universal, at 2.00x")
    assert recommend([*sides, side(["good"], 2.5, [1.1, 1.3])], default)["drafters"] == ["good"]


def test_train_advises_what_its_figures_show():
    curve = [{"tokens": 10**6 * 2**step, "first_draft": 0.3 + 0.05 * step} for step in range(3)]
    report = {"head": {}, "training": {"curve": curve, "seconds": 3600}}
    assert "speed is not known" in advice(report, Path("out"))
    kept = advice(
        report | {"trial": {"recommendation": {"drafters": ["lookup"], "text": "keep the default"}}}, Path("out")
    )
    assert "has 40%" in kept and "about 16 hours" in kept and "--drafter" not in kept
    chosen = {"drafters": ["lookup", "DIR"], "text": "use --drafter lookup --drafter DIR"}
    assert advice(report | {"trial": {"recommendation": chosen}}, Path("out")).endswith(
        "--drafter lookup --drafter out."
    )
