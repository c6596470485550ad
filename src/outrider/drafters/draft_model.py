"""A smaller model as the drafter, with its LM head pruned to the likely tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.drafters.draft_probs import DraftProbs, DraftProbsReader
from outrider.drafters.learned import (
    SHORT_BACKLOG,
    DraftKvState,
    ExpandRequest,
    LearnedDrafter,
    ScratchTree,
    free_slots,
    segment_of,
)
from outrider.interfaces import Model, RequestView
from outrider.kv_cache import KvCache
from outrider.ops import Norm, Ops, PackedLinear
from outrider.ops.interface import WEIGHT_TYPES
from outrider.ops.stored import STORED, dense

NUM_FREQUENT = 16384
_MAX_RARE = 1024  # for each request; the latest to appear are kept
_CHUNK_ROWS = 256  # in one pass of catching up

_log = logging.getLogger("outrider")


class _Text(Protocol):
    id: int
    tokens: list[int]
    prediction: list[int]


@dataclass
class _RareTokens:
    num_read: int  # of the request's tokens
    tokens: dict[int, None]
    token_ids: Tensor  # the frequent ones, then these
    rows: Tensor  # of the LM head


class PrunedLmHead:
    """An LM head for the most frequent tokens, and for the rare ones that occur in each request's text."""

    def __init__(self, ops: Ops, table: Tensor, norm: Norm, whole: PackedLinear, counts: Tensor) -> None:
        """`table` is the whole head, unpacked. Equal `counts` go to the lower id, as a rule the commoner token."""
        self._ops, self._table, self._norm = ops, table, norm
        frequent = counts.argsort(descending=True, stable=True)[:NUM_FREQUENT].sort().values
        self._frequent, self._is_frequent = frequent.to(ops.device), set(frequent.tolist())
        weight_type = whole.weight_type if whole.weight_type in WEIGHT_TYPES else STORED
        self._weights = ops.pack([table.index_select(0, frequent.to(table.device))], weight_type)
        self._rare: dict[int, _RareTokens] = {}
        self.saved_bytes = whole.data.nbytes - self._weights.data.nbytes

    def logits(self, hidden: Tensor, sizes: Sequence[int], requests: Sequence[_Text]) -> list[tuple[Tensor, Tensor]]:
        """For each request's rows: their logits, and the token of each column."""
        frequent = self._ops.linear(hidden, self._weights, self._norm).split(sizes)
        normed = torch.rms_norm(hidden, hidden.shape[1:], *self._norm).split(sizes)
        return [
            (torch.cat([logits, rows @ rare.rows.T], 1), rare.token_ids)
            for logits, rows, rare in zip(frequent, normed, map(self._rare_in, requests), strict=True)
        ]

    def release(self, request: RequestView) -> None:
        self._rare.pop(request.id, None)

    def _rare_in(self, request: _Text) -> _RareTokens:
        rare = self._rare.get(request.id)
        unread = request.tokens[rare.num_read :] if rare else request.prediction + request.tokens
        tokens = rare.tokens if rare else {}
        new = [t for t in unread if t not in self._is_frequent and t not in tokens and t < len(self._table)]
        if rare is None or new:
            kept = list(tokens | dict.fromkeys(new))[-_MAX_RARE:]
            ids, device = torch.tensor(kept, dtype=torch.int64), self._ops.device
            token_ids = torch.cat([self._frequent, ids.to(device)])
            rows = dense(self._table.index_select(0, ids.to(self._table.device)))
            rare = _RareTokens(0, dict.fromkeys(kept), token_ids, rows.to(device, torch.float32))
            self._rare[request.id] = rare
        rare.num_read = len(request.tokens)
        return rare


class DraftModelDrafter(LearnedDrafter):
    """It needs only the request's tokens, so it can always catch up."""

    expands = "subtree"

    def __init__(
        self,
        name: str,
        model: Model,
        pruned_head: PrunedLmHead | None,
        cache: KvCache,
        reader: DraftProbsReader,
        max_positions: int,
    ) -> None:
        super().__init__(name, model.streamed_bytes - (pruned_head.saved_bytes if pruned_head else 0), cache)
        self._reader = reader
        self._model, self._pruned_head, self._max_positions, self._warned = model, pruned_head, max_positions, False
        self._scratch: dict[int, ScratchTree] = {}

    def max_nodes(self, request: RequestView) -> int:
        if len(request.tokens) <= self._max_positions:
            return free_slots(request)
        if not self._warned:
            self._warned = True
            _log.warning("drafter %r has %d positions, and skips longer requests", self.name, self._max_positions)
        return 0

    def backlog(self, request: RequestView) -> int:
        return len(request.tokens) - 1 - self._kv_state(request).written

    def catch_up(self, request: RequestView) -> None:
        kv, end = self._kv_state(request), len(request.tokens) - 1
        while end - kv.written > SHORT_BACKLOG:
            chunk = Tree.chain(request.tokens[kv.written : min(kv.written + _CHUNK_ROWS, end)])
            self._page_hashes.invalidate(request, kv)
            self._forward([segment_of(request, chunk, kv.written)._replace(num_known=len(chunk))])
            kv.written += len(chunk)
            self._page_hashes.record_hashes(request, kv)

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        segments, kv_states = [], [self._kv_state(request) for request, _ in work]
        for (request, nodes), kv in zip(work, kv_states, strict=True):
            if not nodes[0]:
                self._scratch[request.id] = ScratchTree(request)
                kv.written = min(kv.written, len(request.tokens) - 1)
                self._page_hashes.invalidate(request, kv)
            segments.append(self._scratch[request.id].add(nodes, kv.written, 0))
        hidden, rows, end = self._forward(segments), list[int](), 0
        for (request, nodes), segment, kv in zip(work, segments, kv_states, strict=True):
            end += len(segment.tree) - segment.num_earlier
            rows += range(end - len(nodes), end)
            kv.written = len(request.tokens)
            self._page_hashes.record_hashes(request, kv)
        hidden = hidden if len(rows) == end else hidden[rows]
        sizes = [len(nodes) for _, nodes in work]
        outputs: Sequence[tuple[Tensor, Tensor | None]]
        if self._pruned_head is None:
            outputs = [(logits, None) for logits in self._model.logits(hidden).split(sizes)]
        else:
            outputs = self._pruned_head.logits(hidden, sizes, [request for request, _ in work])
        return [
            self._reader.read(logits, token_ids, request, nodes, count)
            for (logits, token_ids), (request, nodes) in zip(outputs, work, strict=True)
        ]

    def release(self, request: RequestView) -> None:
        super().release(request)
        self._scratch.pop(request.id, None)
        self.cache.release(request.id)
        if self._pruned_head is not None:
            self._pruned_head.release(request)

    def _forward(self, segments: Sequence[Segment]) -> Tensor:
        segments = [segment._replace(images=None) for segment in segments]  # they are the target's
        batch = Batch.build(segments, self.cache.device)
        batch.tokens.clamp_(max=self._model.vocab_size - 1)  # the target may have tokens that this model lacks
        batch.positions.clamp_(max=self._max_positions - 1)  # a deep draft may pass the end of a learned table
        return self._model.forward(batch, self.cache)

    def _kv_state(self, request: RequestView) -> DraftKvState:
        kv = self._kv_states.get(request.id)
        if kv is None or kv.admission != request.num_admissions or not kv.written:
            hashes = request.page_hashes[: (len(request.tokens) - 1) // PAGE_SIZE]
            valid = 0 if self.cache.shape.has_state else self._page_hashes.count_valid(request.pages, hashes)
            kv = self._kv_states[request.id] = DraftKvState(request.num_admissions, 0, valid * PAGE_SIZE, valid)
        return kv
