"""One step of generation. Plain decoding is the same step, with a tree of one node for each request."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from time import perf_counter

import torch

from outrider.batch import Tree
from outrider.engine.accept import accept, usable_nodes
from outrider.engine.model_runner import ModelOutput, ModelRunner, ScheduledRequest, StepState, shape_of
from outrider.engine.planner import Planner, StepTime
from outrider.engine.request import Request, select_states
from outrider.engine.saved_costs import SavedCosts
from outrider.engine.scheduler import Scheduler
from outrider.interfaces import AuxHiddenStates, Drafter, StepResult, TargetStates
from outrider.outputs import EngineStats, OutputDelta


class Engine:
    """Not thread-safe: `EngineLoop` is its only caller."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, drafter: Drafter | None, planner: Planner) -> None:
        self.runner, self.scheduler, self.drafter, self.planner = runner, scheduler, drafter, planner
        self.model, self.ops, self.cache = runner.model, runner.ops, runner.cache
        self.saved_costs: SavedCosts | None = None
        self._in_flight = deque[StepState]()
        self._to_resend: list[Request] = []
        if drafter is not None:
            drafter.attach(self.cache)

    @torch.inference_mode()
    def step(self) -> list[OutputDelta]:
        """Run one pass of the target, and return what the answers have gained. If it raises, call `recover`."""
        with self.runner.stepping():
            # A pipeline has a step under way in each stage. With any other runner, this launches exactly one.
            while self._can_launch() and (state := self._schedule()):
                self._draft(state)
                self.runner.launch(state)
                state.shape = shape_of(state.work) if state.is_decode_only else None
                self._in_flight.append(state)
            if not self._in_flight:
                return self._deltas([])
            state = self._in_flight.popleft()
            output = self.runner.run(state)
            self._accept_and_commit(state, output)
            seconds = perf_counter() - state.started - state.draft_seconds - output.queued_seconds
            self._observe(state, output, seconds)
            return self._deltas([item.request for item in state.work])

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """End a request without a delta. One that is in flight keeps its pages until the pass that writes them ends."""
        request.finish_reason = "abort"
        if request not in self.scheduler.in_flight:
            self._retire(request)

    @property
    def is_aborting(self) -> bool:
        """Whether an aborted request still holds pages, which further steps will free."""
        return any(request.finish_reason for request in self.scheduler.in_flight)

    def recover(self, requests: Collection[Request]) -> None:
        """Rebuild all state from the requests' tokens, since Ctrl-C can stop a step between any two lines.

        `requests` are those whose last delta has not been delivered. Deltas may have been lost with the step, so the
        next step reports each of them from its first token.
        """
        self._in_flight.clear()
        self.runner.discard()
        interrupted = self.scheduler.running
        self.scheduler.reset()
        for request in interrupted:
            request.replay()
            if request.finish_reason:
                self._retire(request)
        for request in requests:
            request.forget_deltas()
        self._to_resend = list(requests)

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=pool.num_pages,
            num_held_pages=pool.num_pages - pool.num_available,
            num_touched_pages=pool.num_touched,
            num_preemptions=scheduler.num_preemptions,
            gpu_counts=dict(self.runner.counts),
        )

    def _can_launch(self) -> bool:
        if not self._in_flight:
            return True
        return len(self._in_flight) < self.runner.max_in_flight and not self.scheduler.must_preempt()

    def _schedule(self) -> StepState | None:
        started, work = perf_counter(), []
        for request, count in self.scheduler.schedule(
            self.planner.reserved_rows, self.drafter, self.runner.max_in_flight
        ):
            if request.queue_seconds is None:
                request.queue_seconds = started - request.arrival
            known = request.tokens[request.num_committed : request.num_committed + count]
            work.append(ScheduledRequest(request, Tree.chain(known), count))
        # Requests that speculate go first, so that their logits lie together for the drafter.
        work.sort(key=lambda item: not item.request.wants_drafts)
        return StepState(work, started, all(item.request.is_decoding for item in work)) if work else None

    def _draft(self, state: StepState) -> None:
        """The planner sets a budget, the drafter proposes trees within it, and the planner picks what to verify."""
        started = perf_counter()
        requests = [item.request for item in state.work if item.request.wants_drafts]
        if self.drafter is None or not requests:
            return
        shape = shape_of(state.work)
        free_rows = self.scheduler.max_rows - shape.num_rows
        contexts = [request.num_committed for request in requests]
        if not free_rows or (budget := self.planner.budget(shape, contexts, free_rows)) is None:
            return
        if not self.cache.shape.branches:
            budget = replace(budget, chains=True)
        for request in requests:
            self.scheduler.reserve(request, 1 + self.drafter.scratch_slots)
        proposal = self.drafter.propose(requests, budget)
        trees = [usable_nodes(*pair, self.model.vocab_size) for pair in zip(proposal.trees, requests, strict=True)]
        if budget.chains:
            trees = [tree.likeliest_chain() for tree in trees]
        state.plan = self.planner.plan(shape, budget, trees, free_rows)
        for item, tree in zip(state.work, state.plan.trees, strict=False):
            num_rows = self.scheduler.reserve(item.request, len(tree))
            item.rows = tree if num_rows == len(tree) else tree.keep(range(num_rows))
        state.grows_on_device, state.justified_seconds = proposal.grows_on_device, proposal.justified_seconds
        state.draft_seconds = perf_counter() - started

    def _accept_and_commit(self, state: StepState, output: ModelOutput) -> None:
        end = 0
        for index, item in enumerate(state.work):
            request, rows = item.request, slice(end, end := end + item.num_scored)
            if item.num_scored and not request.finish_reason:
                tree = item.rows if item.num_known == 1 else Tree.chain(request.tokens[-1:])
                before, sampled = request.num_generated, output.sampled[index] if output.sampled else None
                item.accepted = accept(self.ops, request, tree, output.logits[rows], sampled)
                item.num_new_tokens = request.num_generated - before
                request.record_step(tree, item.accepted, is_first=before == 0)
        self.runner.commit(state)
        first = 0
        for item in state.work:
            request, rows_kept = item.request, item.committed_rows
            if request.hidden_states is not None and output.aux is not None:
                request.hidden_states.record(request.num_committed, output.aux, [first + row for row in rows_kept])
            self.scheduler.commit(request, len(rows_kept))
            if not request.finish_reason:
                self.cache.settle(request.id, request.num_committed, item.accepted)
            first += len(item.rows)

    def _observe(self, state: StepState, output: ModelOutput, seconds: float) -> None:
        """Show the drafter and the planner how the step went. `seconds` is its time without drafting."""
        if self.drafter is None:
            return
        started, drafted = perf_counter(), state.drafted
        trees, counts = [item.rows for item in drafted], [item.num_new_tokens for item in drafted]
        logits = output.logits[: sum(map(len, trees))]
        states = _target_states(state.work, output.aux, self.drafter.taps)
        self.drafter.observe(StepResult([item.request for item in drafted], trees, counts, logits, output.top, states))
        # A head that reads a prompt's states does work that is no cost of this step's drafts.
        is_drafting_cost = drafted and (state.is_decode_only or not states)
        draft_seconds = state.draft_seconds + (perf_counter() - started if is_drafting_cost else 0.0)
        new_tokens = [item.request.tokens[len(item.request.tokens) - item.num_new_tokens :] for item in drafted]
        time = StepTime(state.shape, seconds, draft_seconds, state.justified_seconds, output.num_experts)
        self.planner.observe(state.plan, new_tokens, time)

    def _deltas(self, requests: list[Request]) -> list[OutputDelta]:
        """Retire the requests that have ended, and collect what they and the others have to report."""
        for request in requests:
            if request.finish_reason:
                self._retire(request)
        requests, self._to_resend = [*self._to_resend, *requests], []
        return [delta for request in requests if (delta := request.take_delta())]

    def _retire(self, request: Request) -> None:
        if not request.retired:
            request.retired = True
            if self.drafter is not None and request.params.speculate:
                self.drafter.release(request)
        request.close()
        self.cache.release(request.id)
        self.scheduler.remove(request)
        if self.saved_costs is not None and not self.scheduler.running:
            self.saved_costs.save()


def _target_states(
    work: list[ScheduledRequest], aux: AuxHiddenStates | None, layers: tuple[int, ...]
) -> list[TargetStates]:
    """The hidden states of the rows that were just committed, for a drafter that reads these layers."""
    if aux is None or not layers:
        return []
    parts, first = [], 0
    for item in work:
        if (request := item.request).params.speculate:
            rows = [first + row for row in item.committed_rows]
            will_draft = item.num_known == 1 and request.is_decoding and not request.finish_reason
            parts.append((request, request.num_committed - len(rows), rows, will_draft))
        first += len(item.rows)
    # Decoding requests share one copy. The drafter may keep that for long, so a prompt's many rows get their own.
    decoding = [rows for _, _, rows, will_draft in parts if will_draft]
    shared = iter(select_states(aux, list(chain(*decoding)), layers).split_with_sizes(list(map(len, decoding))))
    return [
        TargetStates(request, start, next(shared) if will_draft else select_states(aux, rows, layers), will_draft)
        for request, start, rows, will_draft in parts
    ]
