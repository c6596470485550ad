"""The drafters that match text and need no model: lookup, ngram and suffix. csrc/lookup does the work."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from outrider.batch import Tree
from outrider.config import MAX_TREE_NODES
from outrider.drafters.grower import LARGEST, TreeGrower, parents_and_ranks
from outrider.interfaces import DraftBudget, Drafter, Proposal, RequestView, StepResult
from outrider.ops import Ops
from outrider.ops.native import core

SCORER_PATH = Path(__file__).parent / "data" / "scorer.npy"

_MIN_PROB = 0.005  # of a node in the tree that `matcher` reads
_NUM_TOP_TOKENS = 16  # of each row, when the logits lie on a GPU
_UNLISTED_LOGPROB = -12.0  # of every other token

# A request that gained tokens, its verified tree, the number gained, and the rows' logits, top tokens and normalizers.
_Verified = tuple[RequestView, Tree, int, tuple[np.ndarray, np.ndarray, np.ndarray]]


class MatchingDrafter(Drafter):
    """Keeps each request's native state, and a corpus of earlier requests. A subclass implements `_draft`."""

    calibrated = False

    def __init__(self, corpus_tokens: int) -> None:
        self.corpus = core.Corpus(min(corpus_tokens, LARGEST))
        self._sequences: dict[int, Any] = {}
        self._grower = TreeGrower()  # for requests with a grammar, which `_draft` does not consult

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        limits = core.Budget(budget.min_probs, parents_and_ranks(budget.shape or ()))
        trees = [
            Tree(*self._draft(self._sequence(request, len(request.tokens)), limits))
            if request.params.structured_outputs is None
            else self._grower.grow([request], [self], budget).trees[0]
            for request in requests
        ]
        return Proposal(trees)

    def observe(self, done: StepResult) -> None:
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            if request.params.structured_outputs is not None:
                self._grower.observe(request, count)

    def matcher(self, request: RequestView) -> Any:
        limits = core.Budget([_MIN_PROB] * MAX_TREE_NODES, [])
        return core.TreeMatcher(*self._draft(self._sequence(request, len(request.tokens)), limits))

    def release(self, request: RequestView) -> None:
        self._grower.release(request)
        self._sequences.pop(request.id, None)
        if len(request.tokens) > request.num_prompt_tokens:
            self.corpus.add(request.tokens, _salt(request))

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        """Return a tree's tokens, parents and probabilities, given a `core.Sequence` and a `core.Budget`."""
        raise NotImplementedError

    def _sequence(self, request: RequestView, length: int) -> Any:
        """The request's native state, caught up with this many of its tokens."""
        sequence = self._sequences.get(request.id)
        if sequence is None:
            temperature = 0 if request.params.top_k == 1 else request.params.temperature
            sequence = self._sequences[request.id] = core.Sequence(
                request.num_prompt_tokens, _salt(request), request.noise_key, temperature, request.prediction
            )
        if len(sequence) < length:
            sequence.extend(request.tokens[len(sequence) : length])
        return sequence


class NgramDrafter(MatchingDrafter):
    def __init__(self, shortest: int, longest: int) -> None:
        super().__init__(corpus_tokens=0)
        self._lengths = min(shortest, LARGEST), min(longest, LARGEST)

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        return core.draft_ngram(sequence, *self._lengths, limits)


class SuffixDrafter(MatchingDrafter):
    def __init__(self, longest: int, corpus_tokens: int) -> None:
        super().__init__(corpus_tokens)
        self._longest = min(longest, LARGEST)

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        return core.draft_suffix(sequence, self.corpus, self._longest, limits)


def _salt(request: RequestView) -> int:
    return int.from_bytes(request.salt[:8], "little")


class LookupDrafter(MatchingDrafter):
    """A small online-trained scorer merges matches, the target's top tokens and a phrase prior."""

    calibrated = True
    num_top_tokens = _NUM_TOP_TOKENS

    def __init__(self, ops: Ops, corpus_tokens: int, prior: Future[Any] | None) -> None:
        """Drafting starts at once, and gains the `prior` when that is ready."""
        super().__init__(corpus_tokens)
        self.native = core.Lookup(self.corpus)
        self.native.load_scorer(np.load(SCORER_PATH))
        self._ops = ops
        self._pending_prior = prior
        self._sparse_logits = np.zeros((0, 0), np.float32)

    def matcher(self, request: RequestView) -> Any:
        self._take_prior_if_ready()
        return core.LookupMatcher(self.native, self._sequence(request, len(request.tokens)))

    def observe(self, done: StepResult) -> None:
        if not done.requests:
            return
        super().observe(done)
        rows = self._dense_rows(done) if done.top is None and done.logits.is_cpu else self._sparse_rows(done)
        for request, tree, count, outputs in rows:
            sequence = self._sequence(request, len(request.tokens) - count)
            self.native.observe(sequence, tree.tokens, tree.parents, request.tokens[-count:], *outputs)

    def _dense_rows(self, done: StepResult) -> Iterator[_Verified]:
        top = self._ops.top_tokens(done.logits, min(core.NUM_RECYCLED, done.logits.shape[1]))
        logits, tokens, normalizers = done.logits.numpy(), top.tokens.numpy(), top.normalizers.numpy()
        start = 0
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            rows = slice(start, start := start + len(tree))
            if count:
                yield request, tree, count, (logits[rows], tokens[rows], normalizers[rows])

    def _sparse_rows(self, done: StepResult) -> Iterator[_Verified]:
        """Rebuild a GPU's logits from their top tokens, to save copying them. Each result overwrites the last."""
        vocab_size = done.logits.shape[1]
        top = done.top or self._ops.top_tokens(done.logits, min(_NUM_TOP_TOKENS, vocab_size))
        all_tokens, all_logprobs, end = top.tokens.cpu().numpy(), top.logprobs.cpu().numpy(), 0
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            rows = slice(end, end := end + len(tree))
            if not count:
                continue
            if len(self._sparse_logits) < len(tree):
                self._sparse_logits = np.full((len(tree), vocab_size), _UNLISTED_LOGPROB, np.float32)
            tokens, logits = all_tokens[rows], self._sparse_logits[: len(tree)]
            listed = tokens >= 0
            where = listed.nonzero()[0], tokens[listed]
            try:
                logits[where] = all_logprobs[rows][listed]
                recycled = np.ascontiguousarray(tokens[:, : core.NUM_RECYCLED])
                yield request, tree, count, (logits, recycled, np.zeros(len(tree), np.float32))
            finally:
                logits[where] = _UNLISTED_LOGPROB

    def wait_until_ready(self) -> None:
        if self._pending_prior is not None:
            if (prior := self._pending_prior.result()) is not None:
                self.native.use_prior(prior)
            self._pending_prior = None

    def _take_prior_if_ready(self) -> None:
        if self._pending_prior is not None and self._pending_prior.done():
            self.wait_until_ready()

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        self._take_prior_if_ready()
        return self.native.propose(sequence, limits)
