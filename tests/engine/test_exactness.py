"""However a request is run, its logits and tokens are those of plain decoding alone, bit for bit."""

import random
from functools import partial

import pytest
import torch
from support.environment import use_back_end
from support.internals import engine_of, model_of, scheduler_of
from support.kernel_checks import KERNEL_SETS
from support.scripted import (
    Branching,
    Chain,
    Custom,
    Random,
    alone,
    answer,
    greedy,
    ids,
    is_idle,
    plain,
    random_tokens,
    recording,
    small_pool,
    speculating,
    token_ids,
    total,
)
from support.tiny import FAMILIES, make_model

from outrider import SamplingParams
from outrider.batch import PAGE_SIZE, Tree
from outrider.config import MAX_TREE_NODES

WEIGHT_TYPES = {name: {"dtype": name} for name in ("float32", "bfloat16", "float16")}
WEIGHT_TYPES |= {name: {"quantization": name} for name in ("int8", "int4")}
DRAFTERS = {
    "right": Chain,
    "wrong": partial(Chain, wrong_at=1),
    "wrong at 3": partial(Chain, wrong_at=3),
    "right path last": Branching,
    "shuffled": partial(Branching, shuffle=True),
    "random": Random,
}
# Sizes that fill no vector, panel or quantisation group exactly.
ODD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 24}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


def traffic(seed):
    """Six prompts, of which some share two pages or more, each with its own way of decoding."""
    rng = random.Random(seed)
    opening = random_tokens(2 * PAGE_SIZE + rng.randrange(8), seed)
    prompts = [opening * (index % 2) + random_tokens(rng.randint(1, 30), rng.random()) for index in range(6)]
    ways = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.3, "speculate": False},
        {"temperature": 0},
        {"temperature": 1.0, "n": 2},
        {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5},
        {"temperature": 1.3, "top_k": 20, "min_p": 0.02},
    ]
    rng.shuffle(ways)
    params = [
        SamplingParams(seed=seed * 10 + index, max_tokens=rng.randint(35, 55), ignore_eos=True, **way)
        for index, way in enumerate(ways)
    ]
    return [ids(prompt) for prompt in prompts], params


def run_and_compare(llm, prompts, params, expected):
    expected_results, expected_draws = expected
    with recording(llm) as draws:
        results = llm.generate(prompts, params)
    assert token_ids(results) == token_ids(expected_results)
    # One draw for each token that was asked for, so the comparisons cannot pass by being empty.
    assert len(draws) == sum(map(len, token_ids(results))) == sum(each.n * each.max_tokens for each in params) > 0
    assert draws.keys() == expected_draws.keys()
    assert [place for place in draws if draws[place] != expected_draws[place]] == []
    assert is_idle(llm)
    return results


def check_under_pressure(folder, seed, drafter_names, **options):
    """In batches, in chunks, from prefix hits, and in a pool that holds two of the requests."""
    prompts, params = traffic(seed)
    reference = plain(folder, **options)
    expected = alone(reference, prompts, params)
    for name in drafter_names:
        limits = small_pool(reference, 10) | {"max_num_batched_tokens": 31 + seed % 13}
        llm = speculating(folder, DRAFTERS[name](expected[1]), 12, **limits, **options)
        results = run_and_compare(llm, prompts, params, expected)
        assert scheduler_of(llm).num_preemptions > 0
        # In so small a pool, the pages behind a sliding window are evicted before another prompt can use them.
        assert any(result.num_cached_tokens for result in results) or engine_of(llm).cache.has_window_pages
        assert total(results, "num_draft_tokens") > 100
        assert (total(results, "num_accepted_tokens") == 0) == (name == "wrong")


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_each_kernel_set_and_weight_type(tmp_path, monkeypatch, kernel_set, weight_type):
    monkeypatch.setenv("OUTRIDER_ISA", kernel_set)
    seed = list(WEIGHT_TYPES).index(weight_type)
    folder = make_model(tmp_path, seed=seed, **ODD)
    assert engine_of(plain(folder, **WEIGHT_TYPES[weight_type])).ops.name == kernel_set
    check_under_pressure(folder, seed, DRAFTERS, **WEIGHT_TYPES[weight_type])


@pytest.mark.parametrize("seed", range(10, 18))
def test_each_family(tmp_path, seed):
    folder = make_model(tmp_path, FAMILIES[seed % 4], seed=seed)
    check_under_pressure(folder, seed, ["shuffled", "random"], **WEIGHT_TYPES["int8" if seed < 14 else "bfloat16"])


@pytest.mark.parametrize("window", [1, 2, 8, 16, 37])
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_a_sliding_window_follows_depth_and_not_slot(tmp_path, monkeypatch, kernel_set, window):
    monkeypatch.setenv("OUTRIDER_ISA", kernel_set)
    layers = ["sliding_attention", "full_attention"]
    folder = make_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=window, layer_types=layers)
    check_under_pressure(folder, window, ["wrong at 3", "shuffled", "random"], quantization="int8")


@pytest.mark.parametrize("name", ["right", "right path last", "random"])
def test_trees_sized_by_the_planner(model, name):
    prompts, params = traffic(20)
    expected = alone(plain(model), prompts, params)
    results = run_and_compare(speculating(model, DRAFTERS[name](expected[1]), None), prompts, params, expected)
    assert total(results, "num_accepted_tokens") > 0


@pytest.mark.parametrize("wrong_at", [1, 2, 3, 4, 5, 6, None])
def test_a_rejection_at_each_depth_and_each_place_in_a_page(model, wrong_at):
    prompts = [ids(random_tokens(length, length)) for length in range(1, PAGE_SIZE + 2)]
    params = [greedy(43, seed=seed) for seed in range(len(prompts))]
    expected = alone(plain(model), prompts, params)
    results = run_and_compare(speculating(model, Chain(expected[1], wrong_at), 6), prompts, params, expected)
    steps = -(-42 // (wrong_at or 7))
    assert [result.outputs[0].metrics.num_steps for result in results] == [steps] * len(prompts)


@pytest.mark.parametrize("name", ["right", "shuffled"])
def test_the_largest_tree_over_a_long_context(model, name):
    prompts, params = [ids(random_tokens(200))], [greedy(312, temperature=0.7)]
    expected = alone(plain(model), prompts, params)
    llm = speculating(model, DRAFTERS[name](expected[1]), MAX_TREE_NODES)
    assert total(run_and_compare(llm, prompts, params, expected), "num_steps") <= 5


@pytest.mark.parametrize("rows", [1, 2, 7, 16, 49])
def test_chunks_of_any_size(model, rows):
    prompts = [ids(random_tokens(length, length)) for length in (5, 50, 17)]
    params = [greedy(20, seed=seed) for seed in range(3)]
    expected = alone(plain(model), prompts, params)
    run_and_compare(plain(model, max_num_batched_tokens=rows), prompts, params, expected)


def test_the_number_of_threads_changes_no_bit(model):
    prompts, params = traffic(21)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = alone(plain(model, quantization="int8"), prompts, params)
        torch.set_num_threads(3)
        llm = speculating(model, Branching(expected[1]), 32, quantization="int8")
        assert total(run_and_compare(llm, prompts, params, expected), "num_accepted_tokens") > 0
    finally:
        torch.set_num_threads(before)


def test_the_reference_ops_verify_trees_too(model, monkeypatch):
    use_back_end(monkeypatch, "reference")
    monkeypatch.delenv("OUTRIDER_ISA", raising=False)  # naming both is refused
    prompts, params = [ids(random_tokens(13))], [greedy(30)]
    expected, draws = alone(plain(model), prompts, params)
    results = speculating(model, Branching(draws, shuffle=True), 12).generate(prompts, params)
    assert token_ids(results) == token_ids(expected) and len(token_ids(results)[0]) == len(draws) == 30
    assert total(results, "num_steps") == 8


def test_the_drafter_sees_the_logits_of_every_node(model):
    seen = []

    class Watching(Branching):
        def observe(self, done):
            rows = iter(done.logits)
            for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
                paths = {-1: request.tokens[: -count - 1]}
                for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
                    paths[node] = [*paths[parent], token]
                    seen.append((paths[node], next(rows).numpy().tobytes()))

    # A plain request and a prompt's chunks share the passes, and their logits are not the drafter's.
    prompts = [ids(random_tokens(length, length)) for length in (3, 14, 9, 60)]
    params = [greedy(10, seed=seed, speculate=seed > 0) for seed in range(4)]
    reference = plain(model)
    drafter = Watching(alone(reference, prompts, params)[1], shuffle=True)
    speculating(model, drafter, 8, max_num_batched_tokens=32).generate(prompts, params)
    assert len(seen) > 50
    for path, logits in seen:
        [draw] = alone(reference, [ids(path)], [greedy(1)])[1].values()
        assert draw.logits == logits


@pytest.mark.parametrize("weight_type", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_a_rejected_node_full_of_nan_harms_no_one(model, monkeypatch, kernel_set, weight_type):
    monkeypatch.setenv("OUTRIDER_ISA", kernel_set)
    prompts = [ids(random_tokens(length, length)) for length in (9, 20, 31)]
    params = [greedy(30, seed=seed, logit_bias={0: -100}) for seed in range(3)]
    expected = alone(plain(model, **WEIGHT_TYPES[weight_type]), prompts, params)

    class Poisoning(Branching):
        def wrong(self, request, depth, rank=0):
            return 0

    llm = speculating(model, Poisoning(expected[1]), 12, max_num_seqs=1, **WEIGHT_TYPES[weight_type])
    model_of(llm).embedding[0] = torch.nan
    assert total(run_and_compare(llm, prompts, params, expected), "num_accepted_tokens") > 0
    with pytest.raises(ValueError, match="no finite logit"):
        llm.generate(ids([0] * 40), greedy(5))
    run_and_compare(llm, prompts, params, expected)


NONSENSE = {
    "ids out of range": lambda root: Tree([root, -1, 320, 2**40, 5], [-1, 0, 0, 0, 2], [1.0] * 5),
    "impossible chances": lambda root: Tree([root, 5, 6, 7], [-1, 0, 0, 0], [1.0, float("nan"), -1.0, 2.0]),
    "parents after children": lambda root: Tree([root, 5, 6, 7, 8], [-1, 2, 1, 3, 99], [1.0] * 5),
    "a second root": lambda root: Tree([root, 5, 6], [-1, -1, -2], [1.0] * 3),
    "a root with a parent": lambda root: Tree([root, 5], [1, 0], [1.0] * 2),
    "another root": lambda root: Tree.chain([(root + 1) % 320, 5]),
    "no root": lambda root: Tree([], [], []),
    "lists of unequal length": lambda root: Tree([root, 5, 6], [-1, 0], [1.0]),
}


@pytest.mark.parametrize("num_drafts", [4, None])
@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_from_a_drafter_is_not_verified(model, name, num_drafts):
    prompt, proposals = ids(random_tokens(10)), []

    def draft(request):
        proposals.append(NONSENSE[name](request.tokens[-1]))
        return proposals[-1]

    output = answer(speculating(model, Custom(draft), num_drafts), prompt, greedy(12))
    assert output.token_ids == answer(plain(model), prompt, greedy(12)).token_ids and len(output.token_ids) == 12
    assert proposals and output.metrics.num_draft_tokens == 0


@pytest.mark.parametrize("num_drafts", [4, None])
def test_a_drafter_that_ignores_its_budget_is_held_to_the_rows_of_a_pass(model, num_drafts):
    prompt = ids(random_tokens(10))
    drafter = Custom(lambda request: Tree([request.tokens[-1], *range(320)], [-1] + [0] * 320, [1.0] * 321))
    output = answer(speculating(model, drafter, num_drafts, max_num_batched_tokens=40), prompt, greedy(12, trace=True))
    assert output.token_ids == answer(plain(model), prompt, greedy(12)).token_ids and len(output.token_ids) == 12
    assert 1 < max(len(step.tokens) for step in output.steps) <= 40
