"""Drafters that read the target's hidden states: EAGLE, EAGLE-3 and MTP step by step, and DFlash a block at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.drafters.draft_probs import DraftPath, DraftProbs, DraftProbsReader
from outrider.drafters.learned import (
    SHORT_BACKLOG,
    DraftKvState,
    ExpandRequest,
    LearnedDrafter,
    ScratchTree,
    free_slots,
    segment_of,
)
from outrider.interfaces import RequestView, TargetStates
from outrider.kv_cache import KvCache
from outrider.models.heads import BlockHead, StepHead
from outrider.ops import Ops, PackedLinear

_KEPT_STATES = 256  # A paused head keeps between this many states of a request and twice as many.
NUM_SHARED = 32768  # the tokens that are kept of an LM head that is shared with the target
_RECENT, _MOST_RARE = 48, 4  # With more rare tokens than this among the recent ones, the whole LM head is used.


class FrequentTokens:
    """The rows of the target's LM head for the most frequent tokens. The whole one can outweigh a head ten times."""

    def __init__(self, ops: Ops, table: Tensor, whole: PackedLinear, counts: Tensor, weight_type: str) -> None:
        self.token_ids = counts.argsort(descending=True, stable=True)[:NUM_SHARED].sort().values
        self.weights = ops.pack([table.index_select(0, self.token_ids)], weight_type)
        self._known = set(self.token_ids.tolist())
        self.saved_bytes = whole.data.nbytes - self.weights.data.nbytes

    def suits(self, request: RequestView) -> bool:
        """False for another language than that of the counts."""
        return sum(token not in self._known for token in request.tokens[-_RECENT:]) <= _MOST_RARE


class _HeadDrafter(LearnedDrafter):
    """Fills a head's KV cache from the target's hidden states. Slot i is made from the state at position i - `shift`.

    The target does not recompute old states, so after a long pause the head attends only to the slots after the gap.
    """

    shift: int

    def __init__(self, name: str, head: StepHead | BlockHead, cache: KvCache, reader: DraftProbsReader) -> None:
        super().__init__(name, head.streamed_bytes, cache)
        self.taps, self._reader, self._token_ids = head.taps, reader, head.token_ids
        self._frequent: FrequentTokens | None = None

    def prune(self, frequent: FrequentTokens) -> None:
        self._frequent, self.streamed_bytes = frequent, self.streamed_bytes - frequent.saved_bytes

    def _lm_head(self, work: Sequence[ExpandRequest]) -> tuple[PackedLinear | None, Tensor | None]:
        """The rows to use in place of the head's own LM head, if any, and the token of each column."""
        if self._frequent is not None and all(self._frequent.suits(request) for request, _ in work):
            return self._frequent.weights, self._frequent.token_ids
        return None, self._token_ids

    def _has_states(self, request: RequestView) -> bool:
        """False when a preempted request is back from a prefix hit, and the target has yet to run a row of it."""
        kv = self._kv_states.get(request.id)
        return kv is not None and kv.admission == request.num_admissions

    def backlog(self, request: RequestView) -> int:
        return len(request.tokens) - 1 - self._kv_states[request.id].written

    def catch_up(self, request: RequestView) -> None:
        if self.backlog(request) > SHORT_BACKLOG:
            self._write([request])

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None:
        due = []
        for request, start, states, will_draft in target_states:
            if not self._has_states(request):
                self._kv_states[request.id] = self._start(request, start)
            kv = self._kv_states[request.id]
            kv.states.append(states)
            for position in range(start | (PAGE_SIZE - 1), start + len(states), PAGE_SIZE):
                if self.shift and kv.gapless and request.page_hashes:
                    kv.last_states[position // PAGE_SIZE] = states[position - start, None].clone()
            # Other requests may soon hit the pages of a prompt or a finished answer, so those are written now.
            if self.active and not will_draft:
                due.append(request)
            elif start + len(states) - kv.states_start > 2 * _KEPT_STATES:
                self._skip_to(kv, start + len(states) - _KEPT_STATES)
        self._write(due)

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return self._page_hashes.count_valid(pages, hashes) if self.active else len(pages)

    def _start(self, request: RequestView, start: int) -> DraftKvState:
        valid = self._page_hashes.count_valid(request.pages, request.page_hashes[: start // PAGE_SIZE])
        kv = DraftKvState(request.num_admissions, self.shift, max(start, self.shift), valid, states_start=start)
        if valid * PAGE_SIZE < start:
            kv.floor, kv.written, kv.gapless = start + self.shift, start + self.shift, False
        elif valid and (state := self._page_hashes.last_state(request.pages[valid - 1])) is not None:
            kv.states, kv.states_start = [state], start - 1
        return kv

    def _skip_to(self, kv: DraftKvState, position: int) -> None:
        kv.states = [torch.cat(kv.states)[position - kv.states_start :].clone()]
        kv.states_start, kv.gapless, kv.last_states = position, False, {}
        kv.floor = kv.written = position + self.shift

    def _take_states(self, request: RequestView, end: int) -> Tensor:
        """Remove and return the states for the unwritten slots before `end`. Those slots then count as written."""
        kv = self._kv_states[request.id]
        self._page_hashes.invalidate(request, kv)
        states = kv.states[0] if len(kv.states) == 1 else torch.cat(kv.states)
        count = end - kv.written
        kv.states = [states[count:].clone()] if count < len(states) else []
        kv.states_start, kv.written = end - self.shift, end
        return states[:count]

    def _write(self, requests: Sequence[RequestView]) -> None:
        """Fill the slots of every token that the target has run."""
        segments, states = [], []
        for request in requests:
            kv = self._kv_states[request.id]
            start, end = kv.written, kv.states_start + sum(map(len, kv.states))
            if start < end:
                segments.append(segment_of(request, Tree.chain(request.tokens[start:end]), start, 0, kv.floor))
                states.append(self._take_states(request, end))
        if segments:
            self._store(torch.cat(states), Batch.build(segments, self.cache.device))
        self.record_hashes(requests)

    def record_hashes(self, requests: Sequence[RequestView]) -> None:
        """Make the full pages that have been written available to prefix hits."""
        for request in requests:
            self._page_hashes.record_hashes(request, self._kv_states[request.id], with_states=self.shift > 0)

    def _store(self, states: Tensor, batch: Batch) -> None:
        raise NotImplementedError


class EagleDrafter(_HeadDrafter):
    """EAGLE, EAGLE-3 and MTP. A row reads a token and the previous state: the target's if known, or else the head's."""

    expands = "level"
    shift = 1

    def __init__(self, name: str, head: StepHead, cache: KvCache, reader: DraftProbsReader) -> None:
        super().__init__(name, head, cache, reader)
        self.head = head
        self._scratch: dict[int, tuple[ScratchTree, list[Tensor]]] = {}  # with the head's output state at each row

    def max_nodes(self, request: RequestView) -> int:
        return free_slots(request) if self._has_states(request) else 0

    def keep_up(self, requests: Sequence[RequestView], max_backlog: int) -> None:
        """If any request's backlog is over the limit, catch up with all of them in one pass."""
        if any(self.backlog(request) > max_backlog for request in requests):
            self._write(requests)

    def roots(self, requests: Sequence[RequestView], max_rows: int) -> tuple[list[Segment], list[Tensor]]:
        """The rows up to each request's root, and their states. The caller runs them, then calls `record_hashes`."""
        if sum(self.backlog(request) + 1 for request in requests) > max_rows:
            self._write([request for request in requests if self.backlog(request) >= max_rows // len(requests)])
        segments = []
        for request in requests:
            start, floor = self._kv_states[request.id].written, self._kv_states[request.id].floor
            segments.append(segment_of(request, Tree.chain(request.tokens[start:]), start, 0, floor))
        return segments, [self._take_states(request, len(request.tokens)) for request in requests]

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        segments, inputs, rows, end = [], [], list[int](), 0
        _, first_paths = work[0]
        from_target = first_paths[0] == ()  # A step's first pass runs every root, and nothing else.
        for request, nodes in work:
            kv = self._kv_states[request.id]
            if from_target:
                self._scratch[request.id] = ScratchTree(request), []
            scratch, feedback = self._scratch[request.id]
            segments.append(scratch.add(nodes, kv.written, kv.floor))
            if from_target:
                inputs.append(self._take_states(request, len(request.tokens)))
            else:
                inputs.append(torch.stack([feedback[scratch.rows[path[:-1]]] for path in nodes]))
            end += len(inputs[-1])
            rows += range(end - len(nodes), end)
        features = self.head.features(torch.cat(inputs)) if from_target else torch.cat(inputs)
        output = self.head.forward(Batch.build(segments, self.cache.device), features, self.cache)[rows]
        sizes, probs = [len(nodes) for _, nodes in work], []
        depths = [len(path) for _, nodes in work for path in nodes]
        lm_head, token_ids = self._lm_head(work)
        all_logits = self.head.logits(self.head.at_depths(output, depths), lm_head).split(sizes)
        all_feedback = self.head.feedback(output).split(sizes)
        for (request, nodes), logits, states in zip(work, all_logits, all_feedback, strict=True):
            self._scratch[request.id][1].extend(states)
            self._page_hashes.record_hashes(request, self._kv_states[request.id], with_states=True)
            probs.append(self._reader.read(logits, token_ids, request, nodes, count))
        return probs

    def release(self, request: RequestView) -> None:
        super().release(request)
        self._scratch.pop(request.id, None)

    def _store(self, states: Tensor, batch: Batch) -> None:
        self.head.forward(batch, self.head.features(states), self.cache)


class _Block(NamedTuple):
    """The likeliest tokens at each slot of a request's last block."""

    length: int  # of the text that it follows
    hidden: Tensor
    logits: Tensor
    columns: Tensor  # of the head's own LM head


class DFlashDrafter(_HeadDrafter):
    """One pass over a block of mask tokens predicts several positions, each independently of the drafts before it."""

    expands = "block"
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
        self.infers_nodes = head.rescorer is not None
        self._forward = forward or partial(head.forward, cache=cache)
        self._blocks: dict[int, _Block] = {}  # by request, if the head rescores

    def max_nodes(self, request: RequestView) -> int:
        return int(self._has_states(request) and free_slots(request) >= self.head.block_size)

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        requests = [request for request, _ in work]
        self._write(requests)
        segments = []
        for request in requests:
            kv = self._kv_states[request.id]
            self._page_hashes.invalidate(request, kv)
            block = Tree.chain(self.head.block(request.tokens[-1]))
            segments.append(segment_of(request, block, kv.written, 0, kv.floor))
        y, (lm_head, token_ids) = self._forward(Batch.build(segments, self.cache.device)), self._lm_head(work)
        all_logits, probs = self.head.logits(y, lm_head), []
        if (rescorer := self.head.rescorer) is not None:
            top, columns = all_logits.topk(min(rescorer.num_candidates, all_logits.shape[2]))
            columns = columns if lm_head is None or token_ids is None else token_ids[columns]
            for request, *parts in zip(requests, self.head.hidden(y), top, columns, strict=True):
                self._blocks[request.id] = _Block(len(request.tokens), *parts)
            return [[self.without_pass(request, nodes[0], count) or {}] for request, nodes in work]
        for request, logits in zip(requests, all_logits, strict=True):
            # The paths are unknown. Only their lengths matter to the noise, and a penalty sees the last token again.
            paths = [(request.tokens[-1],) * depth for depth in range(len(logits))]
            probs.append(self._reader.read(logits, token_ids, request, paths, count))
        return probs

    def without_pass(self, request: RequestView, path: DraftPath, count: int) -> DraftProbs | None:
        block, depth, rescorer = self._blocks.get(request.id), len(path), self.head.rescorer
        if rescorer is None or block is None or block.length != len(request.tokens) or depth >= len(block.logits):
            return None
        columns, tokens = block.columns[depth], [request.tokens[-1], *path]
        logits, confidence = rescorer(block.hidden, block.logits[depth], columns, tokens)
        token_ids = columns if self._token_ids is None else self._token_ids[columns]
        [probs] = self._reader.read(logits[None], token_ids, request, [path], count)
        if confidence is None or not probs:
            return probs
        # The head's own confidence replaces its first choice's probability, and the others share at most the rest.
        (best, prob), *others = probs.items()
        scale = min(1.0, (1 - confidence) / max(1 - prob, 1e-6), confidence / prob)
        return {best: confidence} | {token: share * scale for token, share in others}

    def release(self, request: RequestView) -> None:
        super().release(request)
        self._blocks.pop(request.id, None)

    def _store(self, states: Tensor, batch: Batch) -> None:
        self.head.store_context(states, batch, self.cache)
