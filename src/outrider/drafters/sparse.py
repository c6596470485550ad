"""The target's logits for lookup, when on a GPU: each row's top tokens, and one low value for all the others."""

from collections.abc import Iterator

import numpy as np

from outrider.batch import Tree
from outrider.ops import Ops
from outrider.ops.native import core
from outrider.protocols import Committed, RequestView

NUM_TOP_TOKENS = 16

_UNLISTED = -12.0  # a log-probability

Outputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # logits, the tokens to recycle, and normalizers


class SparseLogits:
    def __init__(self) -> None:
        self._table = np.zeros((0, 0), np.float32)

    def passes(self, done: Committed, ops: Ops) -> Iterator[tuple[RequestView, Tree, int, Outputs]]:
        """For each request that gained tokens. Its outputs hold until the next is asked for."""
        vocab_size = done.logits.shape[1]
        top = done.top or ops.top_tokens(done.logits, min(NUM_TOP_TOKENS, vocab_size))
        all_tokens, all_logprobs, end = top.tokens.cpu().numpy(), top.logprobs.cpu().numpy(), 0
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            rows = slice(end, end := end + len(tree))
            if not count:
                continue
            if len(self._table) < len(tree):
                self._table = np.full((len(tree), vocab_size), _UNLISTED, np.float32)
            tokens, logits = all_tokens[rows], self._table[: len(tree)]
            listed = tokens >= 0
            where = listed.nonzero()[0], tokens[listed]
            try:
                logits[where] = all_logprobs[rows][listed]
                recycled = np.ascontiguousarray(tokens[:, : core.NUM_RECYCLED])
                yield request, tree, count, (logits, recycled, np.zeros(len(tree), np.float32))
            finally:
                logits[where] = _UNLISTED
