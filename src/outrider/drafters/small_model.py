"""A smaller model as the drafter. It needs only the tokens, so it can always catch up."""

import logging
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.cache import Cache
from outrider.drafters.cut_head import CutHead
from outrider.drafters.learned import CHUNK_ROWS, SHORT_BACKLOG, Learned, Question
from outrider.drafters.nodes import Opinion
from outrider.drafters.opinions import OpinionReader
from outrider.drafters.scratch import Scratch, free_slots, segment_of
from outrider.drafters.slots import Progress, Stamps
from outrider.protocols import Model, RequestView, Tapped

_log = logging.getLogger("outrider")


class SmallModel(Learned):
    taps: tuple[int, ...] = ()
    reach: Literal["before", "beside", "root"] = "beside"

    def __init__(
        self, name: str, model: Model, cut: CutHead | None, cache: Cache, reader: OpinionReader, max_positions: int
    ) -> None:
        self.name, self.active = name, True
        self.streamed_bytes = model.streamed_bytes - (cut.saved_bytes if cut else 0)
        self._model, self._cut, self._cache, self._reader = model, cut, cache, reader
        self._max_positions, self._warned = max_positions, False
        self._stamps = Stamps()
        self._progress: dict[int, Progress] = {}
        self._scratch: dict[int, Scratch] = {}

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

    def answer(self, questions: Sequence[Question], count: int) -> list[list[Opinion]]:
        segments, progresses = [], [self._progress_of(request) for request, _ in questions]
        for (request, nodes), progress in zip(questions, progresses, strict=True):
            if not nodes[0].path:
                self._scratch[request.id] = Scratch(request)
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

    def absorb(self, tapped: Sequence[Tapped]) -> None:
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

    def _progress_of(self, request: RequestView) -> Progress:
        progress = self._progress.get(request.id)
        if progress is None or progress.admission != request.num_admissions or not progress.written:
            hashes = request.page_hashes[: (len(request.tokens) - 1) // PAGE_SIZE]
            valid = 0 if self._cache.shape.stateful else self._stamps.count_valid(request.pages, hashes)
            progress = self._progress[request.id] = Progress(request.num_admissions, 0, valid * PAGE_SIZE, valid)
        return progress
