"""A smaller model as the drafter, with its LM head pruned to the likely tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.drafters.draft_probs import DraftProbs, DraftProbsReader
from outrider.drafters.learned import (
    CHUNK_ROWS,
    SHORT_BACKLOG,
    DraftKvState,
    DraftPageHashes,
    ExpandRequest,
    LearnedDrafter,
    ScratchTree,
    free_slots,
    segment_of,
)
from outrider.interfaces import Model, RequestView, TargetStates
from outrider.kv_cache import KvCache
from outrider.ops import Norm, Ops, PackedLinear

NUM_FREQUENT = 16384
_MOST_RARE = 1024  # for each request: the latest to appear

_log = logging.getLogger("outrider")


@dataclass
class _Rare:
    num_read: int  # of the request's tokens
    tokens: dict[int, None]
    token_ids: Tensor  # the frequent ones, then these
    rows: Tensor


class PrunedLmHead:
    def __init__(self, ops: Ops, table: Tensor, norm: Norm, whole: PackedLinear, counts: Tensor) -> None:
        """`table` is the whole head, unpacked. Equal `counts` go to the lower id, as a rule the commoner token."""
        self._ops, self._table, self._norm = ops, table, norm
        frequent = counts.argsort(descending=True, stable=True)[:NUM_FREQUENT].sort().values
        self._frequent, self._is_frequent = frequent.to(ops.device), set(frequent.tolist())
        self._weights = ops.pack([table[frequent]], whole.weight_type)
        self._rare: dict[int, _Rare] = {}
        self.saved_bytes = whole.data.nbytes - self._weights.data.nbytes

    def logits(
        self, hidden: Tensor, sizes: Sequence[int], requests: Sequence[RequestView]
    ) -> list[tuple[Tensor, Tensor]]:
        """For each request's rows: their logits, and the token of each column."""
        frequent = self._ops.linear(hidden, self._weights, self._norm).split(sizes)
        normed = torch.rms_norm(hidden, hidden.shape[1:], *self._norm).split(sizes)
        return [
            (torch.cat([logits, rows @ rare.rows.T], 1), rare.token_ids)
            for logits, rows, rare in zip(frequent, normed, map(self._rare_in, requests), strict=True)
        ]

    def release(self, request: RequestView) -> None:
        self._rare.pop(request.id, None)

    def _rare_in(self, request: RequestView) -> _Rare:
        rare = self._rare.get(request.id)
        unread = request.tokens[rare.num_read :] if rare else request.prediction + request.tokens
        tokens = rare.tokens if rare else {}
        new = [t for t in unread if t not in self._is_frequent and t not in tokens and t < len(self._table)]
        if rare is None or new:
            kept = list(tokens | dict.fromkeys(new))[-_MOST_RARE:]
            ids, device = torch.tensor(kept, dtype=torch.int64), self._ops.device
            token_ids = torch.cat([self._frequent, ids.to(device)])
            rare = _Rare(0, dict.fromkeys(kept), token_ids, self._table[ids].to(device, torch.float32))
            self._rare[request.id] = rare
        rare.num_read = len(request.tokens)
        return rare


class DraftModelDrafter(LearnedDrafter):
    taps: tuple[int, ...] = ()
    reach: Literal["before", "beside", "root"] = "beside"

    def __init__(
        self,
        name: str,
        model: Model,
        cut: PrunedLmHead | None,
        cache: KvCache,
        reader: DraftProbsReader,
        max_positions: int,
    ) -> None:
        self.name, self.active = name, True
        self.streamed_bytes = model.streamed_bytes - (cut.saved_bytes if cut else 0)
        self._model, self._cut, self._cache, self._reader = model, cut, cache, reader
        self._max_positions, self._warned = max_positions, False
        self._stamps = DraftPageHashes()
        self._progress: dict[int, DraftKvState] = {}
        self._scratch: dict[int, ScratchTree] = {}

    def room(self, request: RequestView) -> int:
        if len(request.tokens) <= self._max_positions:
            return free_slots(request)
        if not self._warned:
            self._warned = True
            _log.warning("drafter %r has %d positions, and rests in longer requests", self.name, self._max_positions)
        return 0

    def backlog(self, request: RequestView) -> int:
        return len(request.tokens) - 1 - self._progress_of(request).written

    def catch_up(self, request: RequestView) -> None:
        progress, end = self._progress_of(request), len(request.tokens) - 1
        while end - progress.written > SHORT_BACKLOG:
            chunk = Tree.chain(request.tokens[progress.written : min(progress.written + CHUNK_ROWS, end)])
            self._stamps.erase(request, progress)
            self._forward([segment_of(request, chunk, progress.written)])
            progress.written += len(chunk)
            self._stamps.stamp(request, progress)

    def answer(self, questions: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        segments, progresses = [], [self._progress_of(request) for request, _ in questions]
        for (request, nodes), progress in zip(questions, progresses, strict=True):
            if not nodes[0].path:
                self._scratch[request.id] = ScratchTree(request)
                progress.written = min(progress.written, len(request.tokens) - 1)
                self._stamps.erase(request, progress)
            segments.append(self._scratch[request.id].add(nodes, progress.written, 0))
        hidden, rows, end = self._forward(segments), list[int](), 0
        for (request, nodes), segment, progress in zip(questions, segments, progresses, strict=True):
            end += len(segment.tree) - segment.num_earlier
            rows += range(end - len(nodes), end)
            progress.written = len(request.tokens)
            self._stamps.stamp(request, progress)
        hidden = hidden if len(rows) == end else hidden[rows]
        sizes = [len(nodes) for _, nodes in questions]
        outputs: Sequence[tuple[Tensor, Tensor | None]]
        if self._cut is None:
            outputs = [(logits, None) for logits in self._model.logits(hidden).split(sizes)]
        else:
            outputs = self._cut.logits(hidden, sizes, [request for request, _ in questions])
        return [
            self._reader.read(logits, token_ids, request, [node.path for node in nodes], count)
            for (logits, token_ids), (request, nodes) in zip(outputs, questions, strict=True)
        ]

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None:
        pass

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return len(pages)

    def release(self, request: RequestView) -> None:
        self._progress.pop(request.id, None)
        self._scratch.pop(request.id, None)
        self._cache.release(request.id)
        if self._cut is not None:
            self._cut.release(request)

    def _forward(self, segments: Sequence[Segment]) -> Tensor:
        segments = [segment._replace(images=None) for segment in segments]  # they are the target's
        batch = Batch.build(segments, self._cache.device)
        batch.tokens.clamp_(max=self._model.vocab_size - 1)  # the target may have tokens that this model lacks
        batch.positions.clamp_(max=self._max_positions - 1)  # a deep draft may pass the end of a learned table
        return self._model.forward(batch, self._cache)

    def _progress_of(self, request: RequestView) -> DraftKvState:
        progress = self._progress.get(request.id)
        if progress is None or progress.admission != request.num_admissions or not progress.written:
            hashes = request.page_hashes[: (len(request.tokens) - 1) // PAGE_SIZE]
            valid = 0 if self._cache.shape.stateful else self._stamps.count_valid(request.pages, hashes)
            progress = self._progress[request.id] = DraftKvState(request.num_admissions, 0, valid * PAGE_SIZE, valid)
        return progress
