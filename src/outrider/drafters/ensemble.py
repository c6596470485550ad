"""Several drafters as one: their shared trees, the target's states that they read, and when each is paused."""

import logging
from collections.abc import Sequence
from typing import Any

from outrider.config import Shape
from outrider.drafters.grower import TreeGrower
from outrider.drafters.learned import LearnedDrafter
from outrider.drafters.lookup import MatchingDrafter
from outrider.interfaces import DraftBudget, Drafter, Proposal, RequestView, StepResult, TargetStates
from outrider.kv_cache import KvCache
from outrider.ops.native import core

_PAUSED_STEPS = 8  # without a call to `propose`, after which the planner counts as having paused drafting
_MAX_RERUN_PAGES = 32  # of a prefix hit, which the target runs again for a head that never wrote them
_MIN_TRIES, _TRIES_PER_HIT = 24, 20  # before a warning that a drafter is almost never right

_log = logging.getLogger("outrider")


class Ensemble(Drafter):
    def __init__(
        self,
        matching: Sequence[MatchingDrafter],
        learned: Sequence[LearnedDrafter] = (),
        *,
        guide: MatchingDrafter | None = None,
        target_bytes: int = 1,
        shape: Shape | None = None,
        is_default: bool = False,
    ) -> None:
        """A `guide` replaces `matching`. It suggests nodes for a draft model to expand, but adds nothing to trees."""
        self.learned = learned
        self.taps = tuple(sorted({tap for drafter in learned for tap in drafter.taps}))
        if any(drafter.uses_target_pages for drafter in learned):
            self.scratch_slots = len(shape or ()) + core.SPARE_SLOTS
        self._matching = [guide] if guide else matching
        self.num_top_tokens = max((drafter.num_top_tokens for drafter in self._matching), default=0)
        self._calibrated = matching[0] if [one.calibrated for one in matching] == [True] else None  # needs no mixer
        self._grower = TreeGrower(learned, target_bytes, calibrated=self._calibrated is not None, guided=bool(guide))
        self._controllers = self._grower.controllers
        self._monitors = [AcceptanceMonitor(drafter.name) for drafter in learned if not is_default]
        self._fixed, self._num_paused_steps = shape is not None, 0
        self._update_active()

    def attach(self, target_cache: KvCache) -> None:
        for drafter in self.learned:
            drafter.attach(target_cache)

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        self._num_paused_steps = 0
        if (costs := budget.costs) is not None:
            for controller in self._controllers:
                controller.start_step(costs.plain_seconds, costs.tokens_per_second, len(requests))
            if self._calibrated is not None and not any(controller.may_run for controller in self._controllers):
                self._update_active()
                return self._calibrated.propose(requests, budget)
        proposal = self._grower.grow(requests, self._matching, budget)
        self._update_active()
        return proposal

    def observe(self, done: StepResult) -> None:
        if done.states:
            self._share_states(done.states)
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            hits = self._grower.observe(request, count)
            for index, monitor in enumerate(self._monitors):
                if index in hits:
                    monitor.record(hits[index])
        for drafter in self._matching:
            drafter.observe(done)

    def _share_states(self, target_states: Sequence[TargetStates]) -> None:
        requests = [item.request for item in target_states]
        self._num_paused_steps += any(len(request.tokens) > request.num_prompt_tokens for request in requests)
        for drafter in self.learned:
            drafter.active &= self._fixed or self._num_paused_steps < _PAUSED_STEPS
            if drafter.taps == self.taps:
                drafter.add_target_states(target_states)
            elif drafter.taps:
                own = [self.taps.index(tap) for tap in drafter.taps]
                drafter.add_target_states([item._replace(states=item.states[:, own]) for item in target_states])

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        usable = min((drafter.usable_prefix(pages, hashes) for drafter in self.learned), default=len(pages))
        return usable if self._fixed or len(pages) - usable <= _MAX_RERUN_PAGES else len(pages)

    def release(self, request: RequestView) -> None:
        self._grower.release(request)
        for matching in self._matching:
            matching.release(request)
        for learned in self.learned:
            learned.release(request)

    def wait_until_ready(self) -> None:
        for drafter in self._matching:
            drafter.wait_until_ready()

    def measured_costs(self) -> list[Any] | None:
        costs = [controller.measured_costs() for controller in self._controllers]
        return costs if all(costs) else None

    def restore_costs(self, costs: list[Any]) -> None:
        for controller, own in zip(self._controllers, costs, strict=True):
            controller.restore_costs(own)

    def _update_active(self) -> None:
        for drafter, controller in zip(self.learned, self._controllers, strict=True):
            drafter.active = self._fixed or controller.is_useful


class AcceptanceMonitor:
    """Warns once if a drafter's first choice is almost never right. The text itself would not show it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tries = self._hits = 0
        self._warned = False

    def record(self, is_hit: bool) -> None:
        self._tries += 1
        self._hits += is_hit
        if not self._warned and self._tries >= _MIN_TRIES + _TRIES_PER_HIT * self._hits:
            self._warned = True
            _log.warning(
                "drafter %r guessed %d of %d tokens, so it may not suit this model; `outrider check` can tell why",
                self._name,
                self._hits,
                self._tries,
            )
