"""Drafters that read the target's hidden states: EAGLE, EAGLE-3 and MTP step by step, and DFlash a block at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.drafters.draft_probs import DraftProbs, DraftProbsReader
from outrider.drafters.learned import (
    SHORT_BACKLOG,
    DraftKvState,
    DraftPageHashes,
    ExpandRequest,
    LearnedDrafter,
    ScratchTree,
    free_slots,
    segment_of,
)
from outrider.interfaces import RequestView, TargetStates
from outrider.kv_cache import KvCache
from outrider.models.heads import BlockHead, StepHead

_KEPT_STATES = 256  # for each request, while paused


class _HeadDrafter(LearnedDrafter):
    """Keeps a head's slots up with the target. Slot i is made from the state at position i - `shift`.

    States cannot be had again, so after a long pause the head attends only to the slots after the gap.
    """

    shift: int

    def __init__(self, name: str, head: StepHead | BlockHead, cache: KvCache, reader: DraftProbsReader) -> None:
        self.name, self.taps, self.streamed_bytes, self.active = name, head.taps, head.streamed_bytes, True
        self._cache, self._reader = cache, reader
        self._stamps = DraftPageHashes()
        self._progress: dict[int, DraftKvState] = {}

    def _has_states(self, request: RequestView) -> bool:
        """False when a preempted request is back from a prefix hit, and the target has yet to run a row of it."""
        progress = self._progress.get(request.id)
        return progress is not None and progress.admission == request.num_admissions

    def backlog(self, request: RequestView) -> int:
        return len(request.tokens) - 1 - self._progress[request.id].written

    def catch_up(self, request: RequestView) -> None:
        if self.backlog(request) > SHORT_BACKLOG:
            self._write([request])

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None:
        due = []
        for request, start, states, will_draft in target_states:
            if not self._has_states(request):
                self._progress[request.id] = self._start(request, start)
            progress = self._progress[request.id]
            progress.states.append(states)
            for position in range(start | (PAGE_SIZE - 1), start + len(states), PAGE_SIZE):
                if self.shift and progress.whole and request.page_hashes:
                    progress.last_states[position // PAGE_SIZE] = states[position - start, None].clone()
            # Other requests may soon hit the pages of a prompt or a finished answer, so these do not wait.
            if self.active and not will_draft:
                due.append(request)
            elif start + len(states) - progress.states_start > 2 * _KEPT_STATES:
                self._skip_to(progress, start + len(states) - _KEPT_STATES)
        self._write(due)

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return self._stamps.count_valid(pages, hashes) if self.active else len(pages)

    def release(self, request: RequestView) -> None:
        self._progress.pop(request.id, None)

    def _start(self, request: RequestView, start: int) -> DraftKvState:
        valid = self._stamps.count_valid(request.pages, request.page_hashes[: start // PAGE_SIZE])
        progress = DraftKvState(request.num_admissions, self.shift, max(start, self.shift), valid, states_start=start)
        if valid * PAGE_SIZE < start:
            progress.floor, progress.written, progress.whole = start + self.shift, start + self.shift, False
        elif valid and (state := self._stamps.last_state(request.pages[valid - 1])) is not None:
            progress.states, progress.states_start = [state], start - 1
        return progress

    def _skip_to(self, progress: DraftKvState, position: int) -> None:
        progress.states = [torch.cat(progress.states)[position - progress.states_start :].clone()]
        progress.states_start, progress.whole, progress.last_states = position, False, {}
        progress.floor = progress.written = position + self.shift

    def _take_states(self, request: RequestView, end: int) -> Tensor:
        """Those for the unwritten slots before `end`, which then count as written."""
        progress = self._progress[request.id]
        self._stamps.erase(request, progress)
        states = progress.states[0] if len(progress.states) == 1 else torch.cat(progress.states)
        count = end - progress.written
        progress.states = [states[count:].clone()] if count < len(states) else []
        progress.states_start, progress.written = end - self.shift, end
        return states[:count]

    def _write(self, requests: Sequence[RequestView]) -> None:
        """Fill the slots of every token that the target has run."""
        segments, states = [], []
        for request in requests:
            progress = self._progress[request.id]
            start, end = progress.written, progress.states_start + sum(map(len, progress.states))
            if start < end:
                segments.append(segment_of(request, Tree.chain(request.tokens[start:end]), start, 0, progress.floor))
                states.append(self._take_states(request, end))
        if segments:
            self._store(torch.cat(states), Batch.build(segments, self._cache.device))
        self.stamp(requests)

    def stamp(self, requests: Sequence[RequestView]) -> None:
        """Offer the full pages that have been written to prefix hits."""
        for request in requests:
            self._stamps.stamp(request, self._progress[request.id], with_states=self.shift > 0)

    def _store(self, states: Tensor, batch: Batch) -> None:
        raise NotImplementedError


class EagleDrafter(_HeadDrafter):
    """A row takes its token and the state before it: the target's where that is known, and else the head's own."""

    reach: Literal["before", "beside", "root"] = "before"
    shift = 1

    def __init__(self, name: str, head: StepHead, cache: KvCache, reader: DraftProbsReader) -> None:
        super().__init__(name, head, cache, reader)
        self.head, self.cache = head, cache
        self._scratch: dict[int, tuple[ScratchTree, list[Tensor]]] = {}  # with the feedback of each of its rows

    def room(self, request: RequestView) -> int:
        return free_slots(request) if self._has_states(request) else 0

    def keep_up(self, requests: Sequence[RequestView], most_backlog: int) -> None:
        """If any request has fallen further behind, catch up with all of them in one pass."""
        if any(self.backlog(request) > most_backlog for request in requests):
            self._write(requests)

    def roots(self, requests: Sequence[RequestView], max_rows: int) -> tuple[list[Segment], list[Tensor]]:
        """The rows up to each request's root, and their states, for a pass that the caller runs and then stamps."""
        if sum(self.backlog(request) + 1 for request in requests) > max_rows:
            self._write([request for request in requests if self.backlog(request) >= max_rows // len(requests)])
        segments = []
        for request in requests:
            start, floor = self._progress[request.id].written, self._progress[request.id].floor
            segments.append(segment_of(request, Tree.chain(request.tokens[start:]), start, 0, floor))
        return segments, [self._take_states(request, len(request.tokens)) for request in requests]

    def answer(self, questions: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        segments, inputs, rows, end = [], [], list[int](), 0
        from_target = not questions[0].nodes[0].path  # a step's first pass runs every root, and nothing else
        for request, nodes in questions:
            progress = self._progress[request.id]
            if from_target:
                self._scratch[request.id] = ScratchTree(request), []
            scratch, feedback = self._scratch[request.id]
            segments.append(scratch.add(nodes, progress.written, progress.floor))
            if from_target:
                inputs.append(self._take_states(request, len(request.tokens)))
            else:
                inputs.append(torch.stack([feedback[scratch.rows[node.parent]] for node in nodes if node.parent]))
            end += len(inputs[-1])
            rows += range(end - len(nodes), end)
        features = self.head.features(torch.cat(inputs)) if from_target else torch.cat(inputs)
        output = self.head.forward(Batch.build(segments, self._cache.device), features, self._cache)[rows]
        sizes, opinions = [len(nodes) for _, nodes in questions], []
        depths = [len(node.path) for _, nodes in questions for node in nodes]
        all_logits = self.head.logits(self.head.at_depths(output, depths)).split(sizes)
        all_feedback = self.head.feedback(output).split(sizes)
        for (request, nodes), logits, states in zip(questions, all_logits, all_feedback, strict=True):
            self._scratch[request.id][1].extend(states)
            self._stamps.stamp(request, self._progress[request.id], with_states=True)
            opinions.append(self._reader.read(logits, self.head.token_ids, request, [n.path for n in nodes], count))
        return opinions

    def release(self, request: RequestView) -> None:
        super().release(request)
        self._scratch.pop(request.id, None)

    def _store(self, states: Tensor, batch: Batch) -> None:
        self.head.forward(batch, self.head.features(states), self._cache)


class DFlashDrafter(_HeadDrafter):
    """One pass over a block of masks foretells several positions, each whatever the tokens before it turn out to be."""

    reach: Literal["before", "beside", "root"] = "root"
    shift = 0

    def __init__(
        self,
        name: str,
        head: BlockHead,
        cache: KvCache,
        reader: DraftProbsReader,
        forward: Callable[[Batch], Tensor] | None = None,
    ) -> None:
        """`forward` replaces the head's own, on a GPU with a CUDA graph."""
        super().__init__(name, head, cache, reader)
        self.head = head
        self._forward = forward or partial(head.forward, cache=cache)

    def room(self, request: RequestView) -> int:
        return int(self._has_states(request) and free_slots(request) >= self.head.block_size)

    def answer(self, questions: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        requests = [request for request, _ in questions]
        self._write(requests)
        segments = []
        for request in requests:
            progress = self._progress[request.id]
            self._stamps.erase(request, progress)
            block = Tree.chain(self.head.block(request.tokens[-1]))
            segments.append(segment_of(request, block, progress.written, 0, progress.floor))
        opinions, batch = [], Batch.build(segments, self._cache.device)
        for request, logits in zip(requests, self.head.logits(self._forward(batch)), strict=True):
            # The paths are unknown. Only their lengths matter to the noise, and a penalty sees the last token again.
            paths = [request.tokens[-1:] * depth for depth in range(len(logits))]
            opinions.append(self._reader.read(logits, self.head.token_ids, request, paths, count))
        return opinions

    def _store(self, states: Tensor, batch: Batch) -> None:
        self.head.store_context(states, batch, self._cache)
