"""The default drafter. It needs no model of its own; csrc/lookup does the work."""

from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from outrider.batch import Tree
from outrider.cache import Cache
from outrider.drafters.matching import MatchingDrafter
from outrider.drafters.nodes import Opinion
from outrider.drafters.sparse import NUM_TOP_TOKENS, Outputs, SparseLogits
from outrider.ops import Ops
from outrider.ops.native import core
from outrider.protocols import Committed, RequestView

SCORER_PATH = Path(__file__).parent / "data" / "scorer.npy"


class LookupDrafter(MatchingDrafter):
    calibrated = True
    num_top_tokens = NUM_TOP_TOKENS

    def __init__(self, ops: Ops, corpus_tokens: int, prior: Future[Any] | None) -> None:
        """Drafting starts at once, and gains the `prior` when that is ready."""
        super().__init__(corpus_tokens)
        self.native = core.Lookup(self.corpus)
        self.native.load_scorer(np.load(SCORER_PATH))
        self._ops = ops
        self._coming = prior
        self._sparse = SparseLogits()

    def opinion(self, request: RequestView, path: list[int], count: int) -> Opinion:
        self._take_prior_if_ready()
        return self.native.guess(self._sequence(request, len(request.tokens)), path, count)

    def observe(self, done: Committed, cache: Cache) -> None:
        super().observe(done, cache)
        passes = self._whole(done) if done.top is None and done.logits.is_cpu else self._sparse.passes(done, self._ops)
        for request, tree, count, outputs in passes:
            sequence = self._sequence(request, len(request.tokens) - count)
            self.native.observe(sequence, tree.tokens, tree.parents, request.tokens[-count:], *outputs)

    def _whole(self, done: Committed) -> Iterator[tuple[RequestView, Tree, int, Outputs]]:
        top = self._ops.top_tokens(done.logits, min(core.NUM_RECYCLED, done.logits.shape[1]))
        logits, tokens, normalizers = done.logits.numpy(), top.tokens.numpy(), top.normalizers.numpy()
        start = 0
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            rows = slice(start, start := start + len(tree))
            if count:
                yield request, tree, count, (logits[rows], tokens[rows], normalizers[rows])

    def wait_until_ready(self) -> None:
        if self._coming is not None:
            if (prior := self._coming.result()) is not None:
                self.native.use_prior(prior)
            self._coming = None

    def _take_prior_if_ready(self) -> None:
        if self._coming is not None and self._coming.done():
            self.wait_until_ready()

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        self._take_prior_if_ready()
        return self.native.propose(sequence, limits)
