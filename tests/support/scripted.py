"""Drafters that know the answer, or part of it, and a record of every token that an engine draws."""

import random
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

from outrider import LLM, SamplingParams
from outrider.batch import PAGE_SIZE, Tree
from outrider.drafters.draft_probs import DraftProbsReader
from outrider.interfaces import Drafter, Proposal
from support.internals import cache_shape_of, engine_of, scheduler_of

BUSH = [(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1), (0, 0, 0), (1, 0, 1)]
FEW = {"allowed_token_ids": [5, 6, 7]}  # so that even a random drafter is often right, on any branch


class Draw(NamedTuple):
    token: int
    logits: bytes


@contextmanager
def recording(llm):
    """Yields the draws by (noise key, position), so requests are told apart by their seeds and choice indices."""
    ops, draws = engine_of(llm).ops, {}
    real = ops.sample

    def sample(logits, filters, key, position):
        token = real(logits, filters, key, position)
        draws[key, position] = Draw(token, logits.numpy().tobytes())
        return token

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "sample", sample)
        yield draws


@contextmanager
def draft_logits():
    """Yields every row of draft logits, by the request's text and the path of drafts after it."""
    rows, real = {}, DraftProbsReader.read

    def read(self, logits, columns, request, paths, count):
        rows.update(
            {(tuple(request.tokens), tuple(path)): row.clone() for path, row in zip(paths, logits, strict=True)}
        )
        return real(self, logits, columns, request, paths, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftProbsReader, "read", read)
        yield rows


def plain(folder, **options):
    return LLM(folder, drafter="none", enable_prefix_caching=False, **options)


def speculating(folder, drafter, num_drafts, **options):
    """An LLM that asks `drafter` for this many nodes. None leaves their number to the adaptive planner."""
    llm = LLM(folder, drafter="ngram", num_speculative_tokens=num_drafts, **options)
    engine_of(llm).drafter = drafter
    return llm


def alone(llm, prompts, params):
    """The result of each prompt run by itself, and the draws."""
    with recording(llm) as draws:
        return [llm.generate(*request)[0] for request in zip(prompts, params, strict=True)], draws


def answer(llm, prompt, params):
    return llm.generate(prompt, params)[0].outputs[0]


def greedy(max_tokens, **fields):
    return SamplingParams(**{"temperature": 0, "seed": 0, "ignore_eos": True, "max_tokens": max_tokens} | fields)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def random_tokens(length, seed=0, vocab_size=320):
    return random.Random(seed).choices(range(3, vocab_size), k=length)


def token_ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def total(results, metric):
    return sum(getattr(output.metrics, metric) for result in results for output in result.outputs)


def is_idle(llm):
    scheduler = scheduler_of(llm)
    return not (scheduler.running or scheduler.waiting) and scheduler.pool.num_available == scheduler.pool.num_pages


def small_pool(llm, num_pages):
    """The options that give a model like this one so many pages."""
    page_bytes = cache_shape_of(llm).page_bytes
    return {"kv_cache_memory_bytes": num_pages * page_bytes, "max_model_len": num_pages * PAGE_SIZE}


class Scripted(Drafter):
    """Drafts from the draws of an earlier run. Checks that the engine keeps to the `Drafter` protocol."""

    def __init__(self, draws):
        self.draws = draws
        self.released = []

    def draft(self, request, num_nodes):
        raise NotImplementedError

    def right(self, request, depth):
        draw = self.draws.get((request.noise_key, len(request.tokens) + depth - 1))
        return draw.token if draw else 3

    def wrong(self, request, depth, rank=0):
        return [token for token in range(3, rank + 5) if token != self.right(request, depth)][rank]

    def propose(self, requests, budget):
        assert all(request.params.speculate and request.id not in self.released for request in requests)
        return Proposal([self.draft(request, budget.max_nodes) for request in requests])

    def observe(self, done):
        start = 0
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            assert tree.tokens[0] == request.tokens[-count - 1] and request.id not in self.released
            start += len(tree)
        assert len(done.logits) == start

    def release(self, request):
        assert request.id not in self.released
        self.released.append(request.id)


class Chain(Scripted):
    """The right tokens, but for the one at depth `wrong_at`."""

    def __init__(self, draws, wrong_at=None):
        super().__init__(draws)
        self._wrong_at = wrong_at

    def draft(self, request, num_nodes):
        depths = range(1, num_nodes + 1)
        drafts = [(self.wrong if depth == self._wrong_at else self.right)(request, depth) for depth in depths]
        return Tree.chain([request.tokens[-1], *drafts])


class Branching(Scripted):
    """Four nodes a level: a wrong token with the next right one under it, another wrong one, and the right one last."""

    def __init__(self, draws, shuffle=False):
        super().__init__(draws)
        self._random = random.Random(0) if shuffle else None

    def draft(self, request, num_nodes):
        tokens, parents, tip = [request.tokens[-1]], [-1], 0
        for depth in range(1, num_nodes // 4 + 1):
            tokens += [self.wrong(request, depth), self.right(request, depth + 1)]
            tokens += [self.wrong(request, depth, 1), self.right(request, depth)]
            parents += [tip, len(parents), tip, tip]
            tip = len(tokens) - 1
        tree = Tree(tokens, parents, [1.0] * len(tokens))
        return tree.keep(self._any_order(parents)) if self._random else tree

    def _any_order(self, parents):
        order, ready = [], [0]
        while ready:
            order.append(ready.pop(self._random.randrange(len(ready))))
            ready += [node for node, parent in enumerate(parents) if parent == order[-1]]
        return order


class Random(Scripted):
    """Trees of any size and shape, in which half the nodes hold their depth's right token. Siblings may be equal."""

    def __init__(self, draws, vocab_size=320):
        super().__init__(draws)
        self._random, self._vocab_size = random.Random(0), vocab_size

    def draft(self, request, num_nodes):
        rng, tree, depths = self._random, Tree.chain([request.tokens[-1]]), [0]
        for node in range(1, rng.randint(0, num_nodes) + 1):
            tree.parents.append(rng.choice([node - 1, rng.randrange(node)]))
            depths.append(depths[tree.parents[-1]] + 1)
            tree.tokens.append(rng.choice([self.right(request, depths[-1]), rng.randrange(self._vocab_size)]))
            tree.probs.append(rng.uniform(0.5, 1))
        return tree


class Custom(Scripted):
    """Proposes whatever a function of the request returns."""

    def __init__(self, function):
        super().__init__({})
        self._function = function

    def draft(self, request, num_nodes):
        return self._function(request)


def assert_as_if_cold(rows, target, drafter, at_least=8):
    """Each row equals what a fresh request gives in its first step, having only just read the same text."""
    cold = LLM(target, drafter=drafter, speculative_token_tree=BUSH, enable_prefix_caching=False)
    with draft_logits() as expected:
        for text in {text for text, _ in rows}:
            answer(cold, ids(text[:-1]), greedy(5, **FEW))
    shared = [key for key in rows if key in expected]
    assert {text for text, path in shared if not path} == {text for text, _ in rows} and len(shared) >= at_least
    for key in shared:
        torch.testing.assert_close(rows[key], expected[key], atol=1e-4, rtol=0)


def paths_of(tokens, parents):
    paths = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return set(paths)


def first_logits(llm, tokens):
    """The logits that the token after this prompt is drawn from."""
    with recording(llm) as draws:
        llm.generate(ids(tokens), greedy(1))
    [draw] = draws.values()
    return torch.frombuffer(bytearray(draw.logits), dtype=torch.float32)


def assert_about_as_close_as_int8(llm, model):
    """Random models magnify rounding by any factor, so the yardstick is what int8 does to the same weights."""
    prompts, runs = (
        [random_tokens(20, seed) for seed in range(9)],
        (plain(model, dtype="float32"), plain(model, quantization="int8"), llm),
    )
    exact, *others = (torch.stack([first_logits(run, prompt) for prompt in prompts]) for run in runs)
    int8, found = (((logits - exact).norm(dim=1) / exact.norm(dim=1)).median() for logits in others)
    assert 0 < found < min(2 * int8, 0.4)
