"""The engine of a GPU. Without one it runs on reference ops, and graphs that replay only what they captured."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.environment import use_back_end
from support.fake_planner import ConstantPlanner
from support.internals import cache_shape_of, drafter_loader_of, engine_of
from support.scripted import (
    BUSH,
    FEW,
    Chain,
    Draw,
    Random,
    answer,
    assert_as_if_cold,
    draft_logits,
    greedy,
    ids,
    is_idle,
    paths_of,
    random_tokens,
    token_ids,
    total,
)
from support.tiny import make_model
from support.tiny_heads import make_head
from torch.overrides import TorchFunctionMode

from outrider import LLM
from outrider.batch import PAGE_SIZE, slot_of
from outrider.cuda import drafting, verifier
from outrider.cuda.buffers import Download, Upload, _Mirrored
from outrider.cuda.graph_runner import GraphRunner, TreeSize, TreeSizer
from outrider.cuda.graphs import Graphs
from outrider.engine.engine import Engine
from outrider.interfaces import DraftBudget, StepCosts
from outrider.ops.reference import ReferenceOps

REAL = torch.cuda.is_available()
WORDS = 12  # so few that even a random head is often right, on any branch
SMALL = {"kv_cache_memory_bytes": 1 << 20, "max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8}
PROMPTS = [ids(random_tokens(length, length, WORDS)) for length in (1, 15, 30)]
MIXED = [greedy(14), greedy(22, temperature=1.5, seed=1), greedy(18, temperature=0.8, top_k=5, top_p=0.9, min_p=0.02)]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]


@pytest.fixture(autouse=True)
def refusals(monkeypatch):
    """A capture that is refused only warns. A test that expects one must clear this."""
    found, run = {}, Graphs.run

    def noting(graphs, *args):
        replayed = run(graphs, *args)
        found.update(graphs.refused)
        return replayed

    monkeypatch.setattr(Graphs, "run", noting)
    yield found
    assert not found


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), vocab_size=WORDS)


@pytest.fixture(scope="module")
def heads(tmp_path_factory, target):
    options = {"eagle": {}, "eagle3": {"draft_vocab_size": WORDS - 2}, "dflash": {}}
    return {kind: make_head(tmp_path_factory.mktemp(kind), kind, target, 3, **options[kind]) for kind in options}


@pytest.fixture(scope="module")
def plain(target):
    return on_host(target, drafter="none")


def on_host(folder, **options):
    return LLM(folder, device="cpu", **SMALL | options)


def on_device(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        use_back_end(patch, "triton" if REAL else "reference")
        patch.delenv("OUTRIDER_ISA", raising=False)
        patch.setattr(ReferenceOps, "name", "triton")  # The builder gives such ops a `GraphRunner`.
        llm = LLM(folder, device="cuda" if REAL else "cpu", **SMALL | options)
    assert isinstance(engine_of(llm).runner, GraphRunner)
    return llm, engine_of(llm)


def always_grow(monkeypatch, engine, depth, num_nodes, num_seeds=0):
    """Take the clock out of the planner's choices."""
    engine.planner = ConstantPlanner(DraftBudget([0.0] * num_seeds, costs=StepCosts([0.0] * 256, 1.0, 1.0)))
    monkeypatch.setattr(TreeSizer, "choose", lambda *args: TreeSize(depth, num_nodes))


def poison_before_each_step(monkeypatch, engine):
    """Fill every slot that holds no committed token with NaN, and check that the step writes only where it may."""
    real, sizes = engine.step, []
    layout = engine.ops.twin() if REAL else engine.ops
    views = [view for layer in engine.cache.layers for view in layout._slots(layer)]

    def step():
        live = torch.zeros(engine.cache.num_pages * PAGE_SIZE, dtype=torch.bool)
        for request in engine.scheduler.running:
            live[[slot_of(request.pages, position) for position in range(request.num_committed)]] = True
        live = live.view(-1, PAGE_SIZE).to(engine.ops.device)
        for view in views:
            view[~live] = torch.nan
        before = [view[live] for view in views]
        deltas = real()
        segments = engine.runner.verifier._inputs.exact().segments
        sizes.append(sum(len(segment.tree) for segment in segments))
        written = ~views[0].isnan().all(3).all(2) & ~live
        assert written[:-1].sum() == sizes[-1]
        assert all(torch.equal(view[live], kept) for view, kept in zip(views, before, strict=True))
        return deltas

    monkeypatch.setattr(engine, "step", step)
    return sizes


def test_graphs_match_eager_passes_as_a_batch_shrinks_across_page_edges(target, plain, monkeypatch):
    monkeypatch.setattr(verifier, "BUCKETS", (4, 8))
    prompts = [ids(random_tokens(length, length, WORDS)) for length in range(7, 15)]
    params = [greedy(count, logprobs=2 if count == 22 else None) for count in (4, 4, 4, 9, 9, 14, 14, 22)]
    options = {"drafter": "none", "enable_prefix_caching": False, "max_num_batched_tokens": 128}
    llm, engine = on_device(target, **options)
    engine.runner.warm_up(engine.planner)
    num_graphs, sizes = len(engine.runner.graphs), poison_before_each_step(monkeypatch, engine)
    results = llm.generate(prompts, params)
    eager_llm, eager = on_device(target, enforce_eager=True, **options)
    expected = eager_llm.generate(prompts, params)

    assert list(dict.fromkeys(sizes)) == [84, 8, 5, 3, 1]
    assert token_ids(results) == token_ids(expected) == token_ids(plain.generate(prompts, params))
    for ours, theirs in zip(results[-1].outputs[0].logprobs, expected[-1].outputs[0].logprobs, strict=True):
        assert [x.logprob for x in ours.values()] == pytest.approx([x.logprob for x in theirs.values()], abs=1e-4)
    assert (engine.runner.counts["graph_passes"], engine.runner.counts["eager_passes"]) == (21, 1)
    assert (eager.runner.counts["graph_passes"], eager.runner.counts["eager_passes"]) == (0, 22)
    assert not len(eager.runner.graphs)
    assert len(engine.runner.graphs) == num_graphs == 5 and not engine.runner.graphs.refused


@pytest.mark.parametrize("exact", [False, True] if REAL else [False])
@pytest.mark.parametrize("weights", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=["bfloat16", "int8"])
def test_narrow_weights_give_the_logits_of_the_cpu_in_graphs(target, heads, weights, exact):
    """Only these use cuBLAS and the tensor cores. The text is forced, so that a near tie cannot part the answers."""
    params = [greedy(6, logprobs=WORDS, allowed_token_ids=[3]), greedy(6)]

    def logprobs(llm):
        entries = llm.generate(PROMPTS[1:], params)[0].outputs[0].logprobs
        return torch.tensor([[entry[token].logprob for token in range(WORDS)] for entry in entries])

    options = weights | {"batch_invariant": exact, "max_num_seqs": 2}
    llm, engine = on_device(target, drafter=heads["eagle3"], num_speculative_tokens=2, **options)
    ours = logprobs(llm)
    assert engine.runner.counts["graph_passes"] and engine.runner.counts["device_drafts"]
    error = (ours - logprobs(on_host(target, drafter="none", **options))).abs().mean()
    assert error < (0.4 if "quantization" in weights else 0.1)  # each back end rounds to its own int8 grid
    if exact:
        assert torch.equal(ours, logprobs(on_device(target, drafter="none", enforce_eager=True, **options)[0]))


def assert_same_steps(folder, prompts, params, **options):
    params = [replace(one, trace=True) for one in params]
    expected = on_host(folder, **options).generate(prompts, params)
    llm, engine = on_device(folder, **options)
    results = llm.generate(prompts, params)
    assert token_ids(results) == token_ids(expected)
    assert [result.outputs[0].steps for result in results] == [result.outputs[0].steps for result in expected]
    assert engine.runner.counts["device_drafts"] and not engine.runner.counts["host_drafts"] and is_idle(llm)
    return results, engine


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_the_device_grows_the_trees_that_the_host_does_at_every_step(target, heads, plain, kind):
    params = [*MIXED[:2], greedy(18, temperature=1.5, top_k=5)]
    results, engine = assert_same_steps(target, PROMPTS, params, drafter=heads[kind], speculative_token_tree=BUSH)
    assert token_ids(results) == token_ids(plain.generate(PROMPTS, params)) and not engine.runner.graphs.refused
    assert all(result.outputs[0].metrics.num_accepted_tokens for result in results)
    assert any(step.accepted[:1] == [2] for result in results for step in result.outputs[0].steps)


def test_filters_narrow_the_candidates_as_on_the_host(target, heads):
    filters = [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.4}]
    params = [greedy(10, temperature=3.0, **fields) for fields in filters]
    assert_same_steps(target, PROMPTS, params, drafter=heads["eagle3"], num_speculative_tokens=3)


@pytest.mark.parametrize("name", ["dflash", "target"])
def test_passes_of_drafters_that_the_host_grows_are_graphs_too(target, heads, name):
    options = {"drafter": heads.get(name, target), "speculative_token_tree": BUSH}
    with draft_logits() as expected:
        on_host(target, **options).generate(PROMPTS, MIXED)
    llm, engine = on_device(target, **options)
    with draft_logits() as rows:
        results = llm.generate(PROMPTS, MIXED)
    shared = rows.keys() & expected.keys()
    assert len(shared) > 0.9 * len(expected) and total(results, "num_accepted_tokens") > 0
    for key in shared:
        torch.testing.assert_close(rows[key].cpu(), expected[key], atol=1e-3, rtol=0)
    captured = {kind for (kind, _), replay in engine.runner.graphs._replays.items() if replay}
    assert {"block head's pass", "draft model's pass"} & captured and not engine.runner.graphs.refused


@pytest.mark.parametrize(("kind", "captured"), [("llama", True), ("three", False)])
def test_mtp_layers_grow_on_the_device_whether_or_not_they_can_be_captured(tmp_path, refusals, kind, captured):
    if not hasattr(getattr(transformers.modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("MTP needs a later Transformers")
    from support.tiny_mtp import with_mtp

    folder, *_ = with_mtp(tmp_path, kind)
    options = {"drafter": "mtp", "speculative_token_tree": BUSH, "model_impl": "transformers"}
    _, engine = assert_same_steps(folder, PROMPTS, [greedy(count) for count in (9, 7, 7)], **options)
    assert bool(engine.runner.counts["graph_passes"]) == captured != bool(refusals)
    refusals.clear()


@pytest.mark.parametrize("name", ["eagle1", "eagle3"])
def test_a_planned_tree_is_upstreams(shared, monkeypatch, name):
    folder = shared / "fixtures" / name
    expected = load_file(folder / "expected.safetensors")
    top_k, depth, size = expected["tree_params"].tolist()
    monkeypatch.setattr(drafting, "_WIDTH", top_k)
    llm, engine = on_device(folder.parent / "target-llama", drafter=folder, max_model_len=None)
    always_grow(monkeypatch, engine, depth + 1, size - 1)
    step = answer(llm, ids(expected["prompt_ids"].tolist()), greedy(10, trace=True)).steps[0]
    assert paths_of(step.tokens, step.parents) == paths_of(
        *(expected[f"tree_{column}"].tolist() for column in ("tokens", "parents"))
    )


def test_the_heads_tree_joins_lookups_without_repeating_it(target, heads, plain, monkeypatch):
    llm, engine = on_device(target, drafter=["lookup", heads["eagle3"]], enable_prefix_caching=False)
    always_grow(monkeypatch, engine, 3, 10, num_seeds=4)
    poison_before_each_step(monkeypatch, engine)
    seeds, grow = [], engine.drafter.grow
    monkeypatch.setattr(engine.drafter, "grow", lambda *args: (seeds.extend(args[1]), grow(*args)))
    output = answer(llm, PROMPTS[2], params := replace(MIXED[1], max_tokens=40, trace=True))
    assert output.token_ids == answer(plain, PROMPTS[2], params).token_ids and not engine.runner.graphs.refused
    pairs = list(zip(seeds, output.steps, strict=False))[:-3]
    for seed, step in pairs:
        assert step.tokens[: len(seed)] == seed.tokens
        assert len(paths_of(step.tokens, step.parents)) == len(step.tokens) == len(seed) + 10
    assert any(0 < parent < len(seed) for seed, step in pairs for parent in step.parents[len(seed) :])
    assert {node < len(seed) for seed, step in pairs for node in step.accepted} == {True, False}


@pytest.mark.parametrize("names", [["lookup"], ["lookup", "ngram", "eagle"], ["dflash"], ["eagle", "eagle3"]], ids=str)
def test_planned_drafts_leave_the_text_alone(target, heads, plain, names):
    llm, engine = on_device(target, drafter=[heads.get(name, name) for name in names], max_num_batched_tokens=24)
    results = llm.generate(PROMPTS, MIXED)
    assert token_ids(results) == token_ids(plain.generate(PROMPTS, MIXED))
    assert total(results, "num_draft_tokens") > 0 and is_idle(llm) and not engine.runner.graphs.refused
    assert (
        bool(engine.runner.counts["host_drafts"]) == ("lookup" not in names)
        and not engine.runner.counts["host_acceptances"]
    )


@pytest.mark.parametrize("drafter", [Chain, Random])
def test_the_device_commits_the_path_that_the_host_walks(target, plain, drafter, monkeypatch):
    """Random trees have equal siblings. The chain lies off its slots, and is longer than the device moves."""
    params, draws = [greedy(45, temperature=1.0)], {}
    [expected] = token_ids(plain.generate(PROMPTS[1:2], params))
    llm, engine = on_device(target, drafter="ngram", num_speculative_tokens=20, enable_prefix_caching=False)

    class Knowing(drafter):
        def draft(self, request, num_nodes):
            draws.update({(request.noise_key, 15 + index): Draw(token, b"") for index, token in enumerate(expected)})
            tree = super().draft(request, num_nodes - 1)
            tree.tokens.insert(1, self.wrong(request, 1))
            tree.parents[1:] = [0, *(parent + (parent > 0) for parent in tree.parents[1:])]
            tree.probs.append(1.0)
            return tree

    engine.drafter = Knowing(draws) if drafter is Chain else Knowing(draws, WORDS)
    poison_before_each_step(monkeypatch, engine)
    results = llm.generate(PROMPTS[1:2], params)
    assert token_ids(results) == [expected]
    assert total(results, "num_accepted_tokens") >= (38 if drafter is Chain else 8)


def test_requests_that_need_the_host_or_end_in_mid_path_share_a_batch_with_the_others(target, heads, plain):
    word = answer(plain, PROMPTS[1], MIXED[1]).token_ids[6]
    options = [
        {"presence_penalty": 1.0},
        {"logprobs": 2, "prompt_logprobs": 1},
        {"stop_token_ids": [word]},
        {"stop": [f"w{word}"], "min_tokens": 3},
        {"speculate": False},
        {"hidden_state_layers": [1], "max_tokens": 4},
    ]
    params = [replace(MIXED[1], **{"max_tokens": 12} | fields) for fields in options]
    llm, engine = on_device(target, drafter=heads["eagle"], speculative_token_tree=BUSH)
    results, expected = (one.generate([PROMPTS[1]] * len(params), params) for one in (llm, plain))
    for ours, theirs in zip(results, expected, strict=True):
        ours, theirs = ours.outputs[0], theirs.outputs[0]
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
    assert total(results, "num_accepted_tokens") > 0
    assert (
        engine.runner.counts["host_acceptances"]
        and engine.runner.counts["device_acceptances"]
        and engine.runner.counts["graph_passes"]
    )


def test_the_host_takes_over_a_heads_state_when_only_a_steered_request_is_left(target, heads, plain):
    llm, engine = on_device(target, drafter=heads["eagle3"], speculative_token_tree=BUSH)
    params = [greedy(5), greedy(16, **FEW)]
    with draft_logits() as rows:
        results = llm.generate(PROMPTS[1:], params)
    assert token_ids(results) == token_ids(plain.generate(PROMPTS[1:], params))
    assert engine.runner.counts["device_drafts"] and engine.runner.counts["host_drafts"]
    assert_as_if_cold({key: row.cpu() for key, row in rows.items()}, target, heads["eagle3"])


def test_a_head_drafts_the_same_after_a_pause_preemption_and_prefix_hits(target, heads, plain, monkeypatch):
    options = {"drafter": heads["eagle"], "num_speculative_tokens": 2}
    host = on_host(target, **options)
    page_bytes = cache_shape_of(host).page_bytes + drafter_loader_of(host).page_bytes
    seven_pages = 15 * page_bytes // 2  # a GPU also counts the state that is kept for each
    llm, engine = on_device(target, **options, kv_cache_memory_bytes=seven_pages, max_model_len=96)
    prompts, params = [PROMPTS[2]] * 2, [greedy(56, temperature=1.0, seed=seed, trace=True) for seed in (1, 2)]
    budget, steps = engine.planner.budget, iter(range(1000))
    monkeypatch.setattr(engine.planner, "budget", lambda *args: None if 2 < next(steps) < 40 else budget(*args))
    results = llm.generate(prompts, params)
    assert token_ids(results) == token_ids(plain.generate(prompts, params)) and engine.scheduler.num_preemptions
    for prompt, one, result in zip(prompts, params, results, strict=True):
        output, length, drafts = result.outputs[0], 1, {}
        for step in output.steps:
            if len(step.tokens) == 3:
                drafts[length] = step.tokens
            length += len(step.accepted) + 1
        assert max(drafts) > 40
        for length in sorted(drafts)[-3:]:
            text = ids(prompt["prompt_token_ids"] + output.token_ids[: length - 1])
            assert answer(host, text, replace(one, max_tokens=5)).steps[0].tokens == drafts[length]


class Reads(TorchFunctionMode):
    """Counts the tensors whose values reach Python, but for those in a download's own memory."""

    def __init__(self, download):
        super().__init__()
        self.names, self.paused, self._memory = [], False, download._host_bytes

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("item", "tolist", "numpy", "cpu", "__int__", "__float__", "__bool__", "__index__", "nonzero"):
            fetched = 0 <= args[0].data_ptr() - self._memory.data_ptr() < len(self._memory)
            self.names += [] if fetched or self.paused else [name]
        return func(*args, **kwargs or {})


@contextmanager
def only_events_may_wait(monkeypatch):
    """A real GPU also knows of the waits that hide inside torch."""
    wait = _Mirrored.wait
    set_mode = torch.cuda.set_sync_debug_mode if REAL else lambda mode: None
    with monkeypatch.context() as patch:
        patch.setattr(_Mirrored, "wait", lambda mirrored: (set_mode("default"), wait(mirrored), set_mode("error")))
        try:
            yield
        finally:
            set_mode("default")


def test_after_warming_up_a_step_replays_graphs_and_reads_the_device_once(target, heads, plain, monkeypatch):
    attend, calls = ReferenceOps.attend, Counter()

    def as_a_kernel(*args):
        reads.paused = True
        result = attend(*args)
        reads.paused = False
        return result

    def counted(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.update([name]), real(*args))[1])

    monkeypatch.setattr(drafting, "_DEPTH", 3)
    llm, engine = on_device(target, drafter=["lookup", heads["eagle3"]], max_num_seqs=2, max_num_batched_tokens=24)
    reads = Reads(engine.runner.verifier._outputs)
    monkeypatch.setattr(ReferenceOps, "attend", as_a_kernel)
    engine.runner.warm_up(engine.planner)
    num_graphs = len(engine.runner.graphs)
    always_grow(monkeypatch, engine, 3, 6, num_seeds=3)
    for owner, name in ((Download, "fetch"), (Upload, "send"), (Engine, "step")):
        counted(owner, name)
    with reads:
        with only_events_may_wait(monkeypatch):
            results = llm.generate(PROMPTS[:2], MIXED[:2])
        assert reads.names == [] and calls["fetch"] == calls["step"] == engine.runner.counts["graph_passes"]
        assert calls["send"] == calls["step"] + engine.runner.counts["device_drafts"] > calls["step"]
        answer(llm, PROMPTS[0], greedy(2, logprobs=1))
        assert reads.names
    assert token_ids(results) == token_ids(plain.generate(PROMPTS[:2], MIXED[:2]))
    assert (
        total(results, "num_accepted_tokens") > 0
        and len(engine.runner.graphs) == num_graphs
        and not engine.runner.graphs.refused
    )
