"""Heads and draft models in the real engine. A broken one still gives the right text, so their logits are checked."""

import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.fake_planner import ConstantPlanner
from support.internals import drafter_of, engine_of, llm_engine_of, model_of, scheduler_of, tokenizer_of
from support.scripted import (
    BUSH,
    FEW,
    answer,
    assert_as_if_cold,
    draft_logits,
    greedy,
    ids,
    is_idle,
    paths_of,
    plain,
    random_tokens,
    recording,
    token_ids,
    total,
)
from support.tiny import make_model
from support.tiny_heads import KINDS, make_head

from outrider import LLM, SamplingParams
from outrider.batch import PAGE_SIZE
from outrider.drafters import draft_heads, draft_model, grower, loader
from outrider.drafters.draft_probs import DraftProbsReader
from outrider.interfaces import DraftBudget, StepCosts

EAGLES = [
    "eagle1",
    "eagle3",
    "eagle3-specforge",
    *(f"eagle3-speculators{end}" for end in ("", "-converted", "-normed")),
]
pytestmark = pytest.mark.usefixtures("no_prior")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=3, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory, target):
    folders = {kind: make_head(tmp_path_factory.mktemp(kind), kind, target) for kind in KINDS}
    small = make_model(tmp_path_factory.mktemp("small"), "qwen3", seed=1, max_position_embeddings=1024)
    return folders | {"model": small}


@pytest.fixture(params=[*KINDS, "model"])
def drafter(request, drafters):
    return drafters[request.param]


@pytest.mark.parametrize("chunk", [512, 7])
@pytest.mark.parametrize("name", [*EAGLES, "dflash", "dflash-speculators"])
def test_fixtures_give_their_upstream_logits_and_tokens(shared, name, chunk):
    folder = shared / "fixtures" / name
    expected, kind = load_file(folder / "expected.safetensors"), "block" if "dflash" in name else "chain"
    llm = LLM(folder.parent / "target-llama", drafter=folder, num_speculative_tokens=4, max_num_batched_tokens=chunk)
    prompt = expected["prompt_ids"].tolist()
    with draft_logits() as rows:
        output = answer(llm, ids(prompt), greedy(12, trace=True))
    first = torch.stack([row for (text, _), row in rows.items() if len(text) == len(prompt) + 1])
    torch.testing.assert_close(first, expected[f"{kind}_logits"], atol=2e-4, rtol=0)
    assert output.steps[0].tokens == [*expected["first_token"].tolist(), *expected[f"{kind}_tokens"].tolist()]
    assert (
        output.token_ids
        == load_file(folder.parent / "target-llama/expected.safetensors")["greedy_tokens"][:12].tolist()
    )


@pytest.mark.parametrize("name", ["eagle1", "eagle3"])
def test_a_dynamic_tree_is_upstreams_when_drafting_is_free(shared, monkeypatch, name):
    folder = shared / "fixtures" / name
    expected = load_file(folder / "expected.safetensors")
    top_k, depth, size = expected["tree_params"].tolist()
    monkeypatch.setattr(grower, "_TOP_K", top_k)
    monkeypatch.setattr(grower, "_NODES_PER_PASS", top_k)
    monkeypatch.setattr(grower, "_MAX_PASSES", depth + 1)
    llm = LLM(folder.parent / "target-llama", drafter=folder)
    engine_of(llm).planner = ConstantPlanner(DraftBudget([0.0] * (size - 1), costs=StepCosts([0.0] * size, 1e-9, 1.0)))
    step = answer(llm, ids(expected["prompt_ids"].tolist()), greedy(12, trace=True)).steps[0]
    assert paths_of(step.tokens, step.parents) == paths_of(
        *(expected[f"tree_{n}"].tolist() for n in ("tokens", "parents"))
    )


@pytest.mark.parametrize(
    "options", [{"speculative_token_tree": BUSH}, {"quantization": "int8"}], ids=["fixed", "planned"]
)
def test_the_targets_logits_and_tokens_stay_bit_identical(target, drafter, options):
    prompts = [ids(random_tokens(length, length)) for length in (1, 15, 16, 40, 70)]
    params = [greedy(30, seed=seed, temperature=seed % 2 * 0.9, **FEW) for seed in range(len(prompts))]
    with recording(llm := plain(target, quantization=options.get("quantization"))) as expected:
        llm.generate(prompts, params)
    llm = LLM(target, drafter=["lookup", drafter], max_num_batched_tokens=48, **options)
    if "quantization" in options:  # By the clock, no draft of a random model need pay.
        engine_of(llm).planner = ConstantPlanner(DraftBudget([0.0] * 8, costs=StepCosts([0.0] * 41, 1e-9, 1.0)))
    with recording(llm) as draws:
        results = llm.generate(prompts, params)
    assert draws == expected and total(results, "num_accepted_tokens") > 0 and is_idle(llm)


def test_after_each_step_the_drafter_holds_exactly_the_accepted_path(target, drafter):
    llm = LLM(target, drafter=drafter, speculative_token_tree=BUSH, max_num_batched_tokens=30)
    with draft_logits() as rows:
        results = llm.generate([ids(random_tokens(n, n)) for n in (2, 16, 50)], greedy(24, trace=True, **FEW))
    steps = [step for result in results for step in result.outputs[0].steps]
    assert any(step.accepted != list(range(1, len(step.accepted) + 1)) and len(step.accepted) > 1 for step in steps)
    assert_as_if_cold(rows, target, drafter)


def test_a_prefix_hit_brings_the_drafters_state_and_ignores_the_token_after_it(target, drafter):
    llm, common = LLM(target, drafter=drafter, speculative_token_tree=BUSH), random_tokens(2 * PAGE_SIZE)
    first = answer(llm, ids([*common, 9, 10]), greedy(31, **FEW))
    prompts = [[*common, 11], [*common, 9, 10, *first.token_ids, 12]]
    with draft_logits() as rows:
        results = llm.generate([ids(prompt) for prompt in prompts], greedy(10, n=2, **FEW))
    assert [result.num_cached_tokens for result in results] == [2 * PAGE_SIZE, 4 * PAGE_SIZE]
    assert_as_if_cold(rows, target, drafter)


def test_pages_that_the_drafter_never_wrote_are_not_trusted(target, drafter):
    llm, prompt = LLM(target, drafter=drafter, speculative_token_tree=BUSH), ids(random_tokens(50))
    answer(llm, prompt, greedy(4, speculate=False))
    with draft_logits() as rows:
        answer(llm, prompt, greedy(10, **FEW))
    assert_as_if_cold(rows, target, drafter, at_least=4)
    assert llm.generate(prompt, greedy(4))[0].num_cached_tokens == 3 * PAGE_SIZE


@pytest.mark.slow
def test_preemption_and_reused_pages_leave_the_drafts_unchanged(target, drafter):
    llm_engine = llm_engine_of(LLM(target, drafter=drafter))
    memory = 9 * (llm_engine.cache_shape.page_bytes + llm_engine.drafters.page_bytes)
    llm = LLM(target, drafter=drafter, speculative_token_tree=BUSH, kv_cache_memory_bytes=memory, max_model_len=100)
    assert scheduler_of(llm).pool.num_pages == 9
    with draft_logits() as rows:
        llm.generate([ids(random_tokens(20 + seed, seed)) for seed in range(4)], greedy(36, **FEW))
    assert scheduler_of(llm).num_preemptions > 0 and is_idle(llm)
    assert_as_if_cold(rows, target, drafter)


def pause(llm, steps):
    planner, count = engine_of(llm).planner, iter(range(10**6))
    real = planner.budget
    planner.budget = lambda *arguments: None if next(count) in steps else real(*arguments)


def test_a_paused_drafter_catches_up(target, drafter):
    llm = LLM(target, drafter=drafter, speculative_token_tree=BUSH)
    pause(llm, range(2, 40))
    with draft_logits() as rows:
        answer(llm, ids(random_tokens(10)), greedy(60, **FEW))
    assert max(len(text) for text, _ in rows) > 55
    assert_as_if_cold(rows, target, drafter)


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_long_pause_a_head_reads_no_slot_that_it_did_not_write(target, drafters, monkeypatch, kind):
    monkeypatch.setattr(draft_heads, "_KEPT_STATES", 6)
    llm = LLM(target, drafter=drafters[kind], speculative_token_tree=BUSH)
    [learned] = drafter_of(llm).learned
    for layer in learned.cache.layers:
        layer.data[:, :12] = torch.nan
    pause(llm, range(2, 40))
    with draft_logits() as rows:
        output = answer(llm, ids(random_tokens(10)), greedy(70, **FEW))
    assert max(len(text) for text, _ in rows) > 65 and all(row.isfinite().all() for row in rows.values())
    with draft_logits() as rows:  # nor does it pass the gap on to another request
        answer(llm, ids([*random_tokens(10), *output.token_ids]), greedy(6, **FEW))
    assert_as_if_cold(rows, target, drafters[kind], at_least=2)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.5},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
        {"temperature": 1, "repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {2: 50}, "min_tokens": 49},
    ],
)
def test_a_model_drafting_for_itself_has_every_draft_accepted(target, options, fields):
    llm = LLM(target, drafter=target, num_speculative_tokens=5, max_num_batched_tokens=40, **options)
    params = [greedy(49, seed=seed, ignore_eos="min_tokens" not in fields, **fields) for seed in range(3)]
    results = llm.generate([ids(random_tokens(length)) for length in (3, 33, 60)], params)
    assert total(results, "num_accepted_tokens") == total(results, "num_draft_tokens") == 3 * 40


def test_a_fixed_tree_is_filled_even_with_low_ranks(target, drafter):
    shape = [(0,), (20,), (20, 9), (20, 9, 0)]
    llm = LLM(target, drafter=drafter, speculative_token_tree=shape)
    assert answer(llm, ids([4, 5]), greedy(9, trace=True)).steps[0].parents == [-1, 0, 0, 2, 3]


def count_passes(llm):
    [learned], asked = drafter_of(llm).learned, []
    real = learned.expand
    learned.expand = lambda work, count: asked.append(work) or real(work, count)
    return asked


def test_lookup_lets_one_pass_of_a_draft_model_advance_several_levels(target, tmp_path):
    twin = shutil.copytree(target, tmp_path / "twin")
    llm, prompt = LLM(target, drafter=twin, num_speculative_tokens=6, quantization="int8"), ids(random_tokens(9))
    asked = count_passes(llm)
    output, cold = answer(llm, prompt, greedy(64)), len(asked)
    assert output.metrics.num_accepted_tokens == output.metrics.num_draft_tokens == 54
    assert answer(llm, prompt, greedy(64)).metrics.num_accepted_tokens == 54 and len(asked) - cold < 0.8 * cold


@pytest.mark.parametrize(("target_size", "draft_size"), [(320, 384), (384, 320)])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "repetition_penalty": 1.1}])
def test_padded_vocabularies_work_either_way(tmp_path, target_size, draft_size, fields):
    big, small = make_model(tmp_path / "a", vocab_size=target_size), make_model(tmp_path / "b", vocab_size=draft_size)
    prompt, params = ids([*random_tokens(9), target_size - 1]), greedy(40, trace=True, **fields)
    output = answer(LLM(big, drafter=small, speculative_token_tree=BUSH), prompt, params)
    assert output.token_ids == answer(plain(big), prompt, params).token_ids
    assert all(len(step.tokens) == len(BUSH) + 1 for step in output.steps[:20])


def test_only_a_much_smaller_draft_model_runs_in_int4(tmp_path):
    target = make_model(tmp_path / "target", num_hidden_layers=12)
    for num_layers, weight_type in (1, "int4"), (6, "int8"):
        llm = LLM(target, drafter=make_model(tmp_path / weight_type, num_hidden_layers=num_layers))
        assert drafter_of(llm).learned[0]._model._layers[0].qkv.weight_type == weight_type


@pytest.fixture
def own_prior():
    pass


def test_a_pruned_head_keeps_the_frequent_tokens_and_those_in_the_text(target, tmp_path, monkeypatch, own_prior):
    monkeypatch.setattr(draft_model, "NUM_FREQUENT", 40)
    monkeypatch.setattr(loader, "NUM_FREQUENT", 40)
    llm = LLM(target, drafter=shutil.copytree(target, tmp_path / "twin"), num_speculative_tokens=1, quantization="int8")
    letters = tokenizer_of(llm).encode("e", add_special_tokens=False)
    [learned] = drafter_of(llm).learned
    assert letters[0] in learned._pruned_head._is_frequent and learned.streamed_bytes < model_of(llm).streamed_bytes
    everything, nothing = (answer(llm, ids(prompt), greedy(60)).metrics for prompt in (range(320), [3]))
    assert everything.num_accepted_tokens > 0.85 * everything.num_draft_tokens
    assert nothing.num_accepted_tokens < 0.6 * nothing.num_draft_tokens


def test_a_drafters_position_limit_binds_neither_the_target_nor_other_requests(target, tmp_path, caplog):
    short = make_model(tmp_path, num_hidden_layers=3, max_position_embeddings=32)
    llm = LLM(target, drafter=short, num_speculative_tokens=3, quantization="int8")
    prompts = [ids(random_tokens(100)), ids(random_tokens(4))]
    with caplog.at_level(logging.WARNING, "outrider"):
        results = llm.generate(prompts, greedy(21))
    assert token_ids(results) == token_ids(plain(target, quantization="int8").generate(prompts, greedy(21)))
    assert [result.outputs[0].metrics.num_accepted_tokens for result in results] == [0, 15]
    assert llm.max_model_len == 1024 and caplog.text.count("has 32 positions") == 1


def test_several_heads_each_get_their_own_layers(target, drafters):
    prompt, params = ids(random_tokens(20)), greedy(3)
    singles = []
    for kind in KINDS:
        with draft_logits() as rows:
            answer(LLM(target, drafter=drafters[kind], num_speculative_tokens=1), prompt, params)
        singles.append(next(iter(rows.values())))
    llm, seen, real = (
        LLM(target, drafter=[drafters[kind] for kind in KINDS], num_speculative_tokens=1),
        [],
        DraftProbsReader.read,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            DraftProbsReader, "read", lambda self, logits, *rest: seen.append(logits[0]) or real(self, logits, *rest)
        )
        answer(llm, prompt, params)
    torch.testing.assert_close(seen, singles)


def test_merging_learns_whom_to_believe(target, drafters):
    llm = LLM(target, drafter=[drafters["eagle3"], target, "suffix"], num_speculative_tokens=3)
    params = SamplingParams(temperature=0, max_tokens=81, ignore_eos=True)
    answer(llm, ids(random_tokens(9, 1)), replace(params, max_tokens=200))
    metrics = answer(llm, ids(random_tokens(9, 2)), params).metrics
    assert metrics.num_accepted_tokens > 0.85 * metrics.num_draft_tokens


def test_a_drafter_that_is_never_right_is_named_once(target, drafters, caplog):
    with caplog.at_level(logging.WARNING, "outrider"):
        answer(LLM(target, drafter=target, num_speculative_tokens=1), ids([4, 5]), greedy(300))
        assert not caplog.text
        answer(LLM(target, drafter=drafters["eagle3"], num_speculative_tokens=1), ids([4, 5]), greedy(300))
    assert caplog.text.count("outrider check") == 1 and str(drafters["eagle3"]) in caplog.text


def test_a_long_prompt_does_not_keep_the_drafter_from_a_short_one(target):
    llm = LLM(target, drafter=target)
    engine_of(llm).planner = ConstantPlanner(DraftBudget([0.0] * 4, costs=StepCosts([0.0] * 5, 0.01, 100.0)))
    drafter_of(llm).restore_costs([[1.0, 10.0]])  # The short prompt runs with its root, so rows are never timed.
    results = llm.generate([ids(random_tokens(length, length)) for length in (300, 8)], greedy(40))
    long, short = (result.outputs[0].metrics.num_accepted_tokens for result in results)
    assert long == 0 and short > 0


def test_a_planned_head_does_not_cost_a_long_prefix_hit(target, drafters):
    llm, prompt = LLM(target, drafter=drafters["eagle3"]), ids(random_tokens(40 * PAGE_SIZE + 1))
    answer(llm, prompt, greedy(1, speculate=False))
    drafter_of(llm).learned[0].active = True
    assert llm.generate(prompt, greedy(8))[0].num_cached_tokens == 40 * PAGE_SIZE


def test_vllms_speculative_config_runs_a_head(target, drafters):
    tree = "[(0,), (1,), (0, 0)]"
    config = {"method": "eagle3", "model": str(drafters["eagle3"]), "speculative_token_tree": tree}
    output = answer(LLM(target, speculative_config=config), ids([4, 5]), greedy(9, trace=True))
    assert output.steps[0].parents == [-1, 0, 0, 1]


def test_options_that_cannot_take_effect_are_named(target, drafters, caplog):
    config = {"model": str(drafters["dflash"]), "num_speculative_tokens": 12, "prompt_lookup_max": 3}
    with caplog.at_level(logging.WARNING, "outrider"):
        LLM(target, speculative_config=config)
    assert "prompt_lookup_max" in caplog.text and "4 tokens deep at most, not 12" in caplog.text


def test_a_misspelt_name_is_not_looked_for_on_the_hub(target):
    with pytest.raises(ValueError, match="did you mean 'lookup'"):
        LLM(target, drafter="lokup")


def test_a_bad_drafter_is_refused_before_the_targets_weights_are_read(target, tmp_path):
    broken = shutil.copytree(target, tmp_path / "target")
    (broken / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(ValueError, match=r"drafter .*absent"):
        LLM(broken, drafter=tmp_path / "absent")
