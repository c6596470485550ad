"""One step: schedule, draft, run the target once, accept and commit. Plain decoding is a tree of one node."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from time import perf_counter

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.engine.accept import accept, logprobs_of, pruned
from outrider.engine.planner import BatchShape, Planner
from outrider.engine.request import Request, select
from outrider.engine.scheduler import Scheduler
from outrider.interfaces import AuxHiddenStates, DraftBudget, Drafter, Model, StepResult, TargetStates
from outrider.kv_cache import KvCache
from outrider.ops import Ops, TopTokens
from outrider.ops.devices import using
from outrider.outputs import Step

_SCORED_ROWS = 48  # prompt rows whose logits are held at once


@dataclass(slots=True, eq=False)
class ScheduledRequest:
    """One request's share of a step."""

    request: Request
    rows: Tree  # a chunk of known tokens, or one known token and drafts
    num_known: int
    proposal: Tree | None = None  # all that the drafter offered
    accepted: list[int] = field(default_factory=list)
    num_new_tokens: int = 0
    # What a device does without the host:
    grown: range = range(0)  # the grower's nodes that fill the last of `rows`
    picks: list[int] | None = None  # the target's token after each scored row
    num_moved: int = 0  # accepted nodes down to this depth are in place

    @property
    def num_scored(self) -> int:
        """The last known token and its drafts need logits. A prompt's other rows need none."""
        return len(self.rows) - self.num_known + 1 if self.num_known == self.request.num_pending else 0

    @property
    def segment(self) -> Segment:
        request = self.request
        return Segment(self.rows, request.num_committed, request.pages, images=request.images, owner=request.id)


@dataclass(slots=True)
class StepState:
    """A step from when its rows are chosen until they are committed."""

    work: list[ScheduledRequest]
    drafted: list[ScheduledRequest]
    batch: Batch
    taps: AuxHiddenStates | None
    load: BatchShape | None  # None if a prompt chunk rides along
    started: float
    draft_seconds: float
    top: TopTokens | None = None  # of the scored rows, if a device sent them


class Engine:
    def __init__(
        self, model: Model, ops: Ops, cache: KvCache, scheduler: Scheduler, drafter: Drafter | None, planner: Planner
    ) -> None:
        self.model, self.ops, self.cache, self.scheduler = model, ops, cache, scheduler
        self.drafter, self.planner = drafter, planner
        self.counts: dict[str, int] = {}  # on a device: how often each fast path was taken, and missed
        self._taps: AuxHiddenStates | None = None
        if drafter is not None and drafter.taps:
            shape = scheduler.max_rows, len(drafter.taps), model.hidden_size
            self._taps = AuxHiddenStates(drafter.taps, torch.empty(shape, dtype=torch.float32, device=cache.device))

    def add(self, request: Request) -> None:
        longest = max(map(len, request.images.blocks), default=0) if request.images else 0
        if longest > self.scheduler.max_rows:
            raise ValueError(f"an image's {longest} tokens must run in one pass; raise max_num_batched_tokens to that")
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """End a request wherever it is. This is harmless to one that has ended, or was never added."""
        request.finish_reason = request.finish_reason or "abort"
        self._retire(request)

    def step(self) -> None:
        try:
            with using(self.ops.device), torch.inference_mode():
                self._step()
        except BaseException:
            self._recover()
            raise

    def _recover(self) -> None:
        """Ctrl-C can land between any two lines, so trust only each request's tokens and rebuild the rest."""
        interrupted = self.scheduler.running
        self.scheduler.reset()
        for request in interrupted:
            request.replay()
            if request.finish_reason:
                self._retire(request)

    def _step(self) -> None:
        if (one := self._begin()) is not None:
            self._finish(one, self.model.forward(one.batch, self.cache, one.taps))

    def _begin(self) -> StepState | None:
        started = perf_counter()
        work = [
            ScheduledRequest(
                request, Tree.chain(request.tokens[request.num_committed : request.num_committed + count]), count
            )
            for request, count in self.scheduler.schedule(self.planner.reserved_rows, self.drafter)
        ]
        if not work:
            return None
        # Requests that speculate go first, so that their logits lie together for the drafter.
        work.sort(key=lambda item: not (item.request.is_decoding and item.request.params.speculate))
        only_decoding = all(item.request.is_decoding for item in work)
        drafted, draft_seconds = self._draft(work)
        load = shape_of(work)
        batch, taps = self._batch(work), self._taps_for(work, load.num_rows)
        return StepState(work, drafted, batch, taps, load if only_decoding else None, started, draft_seconds)

    def _batch(self, work: list[ScheduledRequest]) -> Batch:
        return Batch.build([item.segment for item in work], self.cache.device)

    def _finish(self, one: StepState, hidden: Tensor) -> None:
        self._conclude(one, self._logits(one.work, hidden))

    def _conclude(self, one: StepState, logits: Tensor) -> None:
        work, taps, draft_seconds = one.work, one.taps, one.draft_seconds
        committed_rows = self._accept_and_commit(work, logits)

        step_seconds = perf_counter() - one.started - draft_seconds
        if taps is not None:
            self._share_states(work, committed_rows, taps)
        draft_seconds += self._observe(one, logits)
        for item in work:
            if item.request.finish_reason:
                self._retire(item.request)
        if self.drafter is not None:
            self.planner.charge(one.load, step_seconds, draft_seconds)

    def _draft(self, work: list[ScheduledRequest]) -> tuple[list[ScheduledRequest], float]:
        started = perf_counter()
        items = [item for item in work if item.request.is_decoding and item.request.params.speculate]
        if self.drafter is None or not items:
            return [], 0.0
        requests, load = [item.request for item in items], shape_of(work)
        free_rows = self.scheduler.max_rows - load.num_rows
        budget = free_rows and self.planner.budget(load, [request.num_committed for request in requests], free_rows)
        if not budget:
            return [], 0.0
        for request in requests:
            self.scheduler.reserve(request, 1 + self.drafter.scratch_slots)
        if self.cache.shape.stateful:
            budget = replace(budget, chains=True)
        proposals = [
            _usable(tree, request, self.model.vocab_size)
            for tree, request in zip(self._propose(self.drafter, requests, budget), requests, strict=True)
        ]
        if budget.chains:
            proposals = [tree.likeliest_chain() for tree in proposals]
        for item, proposal, tree in zip(items, proposals, self.planner.choose(proposals, free_rows), strict=True):
            num_rows = self.scheduler.reserve(item.request, len(tree))
            item.proposal, item.rows = proposal, tree if num_rows == len(tree) else tree.keep(range(num_rows))
        return items, perf_counter() - started

    def _propose(self, drafter: Drafter, requests: Sequence[Request], budget: DraftBudget) -> list[Tree]:
        return drafter.propose(requests, budget, self.cache)

    def _taps_for(self, work: list[ScheduledRequest], num_rows: int) -> AuxHiddenStates | None:
        """The drafter's taps, widened by the layers that this pass's requests ask for."""
        asked = {layer for item in work for layer in item.request.params.hidden_state_layers or ()}
        if not asked:
            return self._taps
        layers = tuple(sorted(asked.union(self._taps.layers if self._taps else ())))
        shape = num_rows, len(layers), self.model.hidden_size
        return AuxHiddenStates(layers, torch.empty(shape, dtype=torch.float32, device=self.cache.device))

    def _logits(self, work: list[ScheduledRequest], hidden: Tensor) -> Tensor:
        rows: list[int] = []
        start = 0
        for item in work:
            if item.request.lacks_prompt_logprobs:
                self._score_prompt(item.request, hidden[start : start + item.num_known])
            start += len(item.rows)
            rows += range(start - item.num_scored, start)
        if len(rows) < start:
            hidden = hidden[torch.tensor(rows, dtype=torch.int64).to(hidden.device, non_blocking=True)]
        return self.model.logits(hidden)

    def _score_prompt(self, request: Request, hidden: Tensor) -> None:
        assert request.prompt_logprobs is not None and request.params.prompt_logprobs is not None
        offset = request.num_committed + 1  # a row scores the token after it
        end = min(offset + len(hidden), request.num_prompt_tokens)
        for first in range(len(request.prompt_logprobs), end, _SCORED_ROWS):
            last = min(first + _SCORED_ROWS, end)
            logits = self.model.logits(hidden[first - offset : last - offset])
            tokens = request.tokens[first:last]
            request.prompt_logprobs += logprobs_of(self.ops, logits, tokens, request.params.prompt_logprobs)

    def _accept_and_commit(self, work: list[ScheduledRequest], logits: Tensor) -> list[list[int]]:
        paths, committed_rows, start = [], [], 0
        for item in work:
            request = item.request
            if item.num_scored:
                tree = item.rows if item.num_known == 1 else Tree.chain(request.tokens[-1:])
                before = request.num_generated
                item.accepted = accept(self.ops, request, tree, logits[start : start + len(tree)], item.picks)
                item.num_new_tokens = request.num_generated - before
                _record(request, tree, item.accepted, is_first=before == 0)
                start += len(tree)
            committed_rows.append([*range(item.num_known), *item.accepted])
            moved, left = item.accepted[: item.num_moved], item.accepted[item.num_moved :]
            paths.append((request.pages, request.num_committed, [*range(item.num_known + len(moved)), *left]))
        self.cache.commit(paths)
        for item, rows in zip(work, committed_rows, strict=True):
            self.scheduler.commit(item.request, len(rows))
            if not item.request.finish_reason:
                self.cache.settle(item.request.id, item.request.num_committed)
        return committed_rows

    def _share_states(
        self, work: list[ScheduledRequest], committed_rows: list[list[int]], taps: AuxHiddenStates
    ) -> None:
        """Give the committed rows' states to the requests that asked, and then to the drafter."""
        tapped, first = [], 0
        for item, rows in zip(work, committed_rows, strict=True):
            request = item.request
            start, rows = request.num_committed - len(rows), [first + row for row in rows]
            if request.hidden_states is not None:
                request.hidden_states.record(start, taps, rows)
            if self._taps is not None and request.params.speculate:
                will_draft = item.num_known == 1 and request.is_decoding and not request.finish_reason
                tapped.append((request, start, rows, will_draft))
            first += len(item.rows)
        if self.drafter is not None and self._taps is not None:
            # Answers share one copy. A drafter may keep theirs for long, which must not keep a prompt's alive too.
            layers, answers = self._taps.layers, [rows for _, _, rows, will_draft in tapped if will_draft]
            copies = iter(select(taps, list(chain(*answers)), layers).split_with_sizes(list(map(len, answers))))
            self.drafter.absorb(
                [
                    TargetStates(request, start, next(copies) if will_draft else select(taps, rows, layers), will_draft)
                    for request, start, rows, will_draft in tapped
                ]
            )

    def _observe(self, one: StepState, logits: Tensor) -> float:
        if self.drafter is None or not (drafted := one.drafted):
            return 0.0
        started = perf_counter()
        requests, trees = [item.request for item in drafted], [item.rows for item in drafted]
        counts = [item.num_new_tokens for item in drafted]
        self.drafter.observe(StepResult(requests, trees, counts, logits[: sum(map(len, trees))], one.top), self.cache)
        self.planner.score(
            [
                (item.proposal, item.request.tokens[-item.num_new_tokens :])
                for item in drafted
                if item.proposal and item.num_new_tokens
            ]
        )
        return perf_counter() - started

    def _retire(self, request: Request) -> None:
        request.listener.on_finish()
        if not request.retired:
            request.retired = True
            if self.drafter is not None and request.params.speculate:
                self.drafter.release(request)
        if request.constraint is not None:
            request.constraint.close()
        self.cache.release(request.id)
        self.scheduler.remove(request)


def shape_of(work: Sequence[ScheduledRequest]) -> BatchShape:
    rows = context = row_context = 0
    for item in work:
        rows += len(item.rows)
        context += item.request.num_committed
        row_context += len(item.rows) * item.request.num_committed
    return BatchShape(rows, len(work), context, row_context)


def _usable(tree: Tree, request: Request, vocab_size: int) -> Tree:
    """Without the nodes past the request's last position or outside its grammar, and any that hold nonsense."""
    root = request.tokens[-1:]
    if tree.tokens[:1] != root or tree.parents[:1] != [-1] or not len(tree) == len(tree.parents) == len(tree.probs):
        return Tree.chain(root)
    room = {0: request.max_length - len(request.tokens) - 1}  # a step also yields a token that is no draft
    for node in range(1, len(tree)):
        left = room.get(tree.parents[node], 0)
        if left > 0 and 0 <= tree.tokens[node] < vocab_size and 0 <= tree.probs[node] <= 1:
            room[node] = left - 1
    tree = tree if len(room) == len(tree) else tree.keep(list(room))
    return tree if request.constraint is None else pruned(tree, request.constraint.ahead)


def _record(request: Request, tree: Tree, accepted: list[int], is_first: bool) -> None:
    metrics, elapsed = request.metrics, perf_counter() - request.arrival
    if is_first:
        metrics.first_token_seconds = elapsed
        return
    metrics.decode_seconds = elapsed - metrics.first_token_seconds
    metrics.num_steps += 1
    metrics.num_draft_tokens += len(tree) - 1
    metrics.num_accepted_tokens += len(accepted)
    if request.params.trace:
        request.steps.append(Step(tree.tokens, tree.parents, accepted))
