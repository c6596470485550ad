"""Merges any mix of drafters into one tree for each request.

A matching drafter gives probabilities after any path at once, but a learned one needs a pass. So a step alternates:
build the best tree from the probabilities so far, and have a learned drafter expand its likeliest new nodes. Where
lookup is confident the tree is already several levels deep, and one pass of a draft model advances through them all.
"""

import logging
from collections.abc import Sequence
from typing import Any

from outrider.config import Shape
from outrider.drafters.draft_passes import SPARE_SLOTS, DraftDepthController, expand_adaptively, expand_fixed_shape
from outrider.drafters.learned import LearnedDrafter
from outrider.drafters.lookup import MatchingDrafter
from outrider.drafters.tree_builder import DrafterSet, TreeBuilder
from outrider.interfaces import DraftBudget, Drafter, Proposal, RequestView, StepResult, TargetStates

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
        self.scratch_slots = len(shape or ()) + SPARE_SLOTS if any(one.uses_target_pages for one in learned) else 0
        self._matching = [guide] if guide else matching
        self.num_top_tokens = max((drafter.num_top_tokens for drafter in self._matching), default=0)
        self._drafters = DrafterSet(learned, self._matching, guided=guide is not None)
        self._calibrated = matching[0] if [one.calibrated for one in matching] == [True] else None  # needs no mixer
        self._controllers = [DraftDepthController(drafter.streamed_bytes / target_bytes) for drafter in learned]
        self._monitors = [AcceptanceMonitor(drafter.name) for drafter in learned if not is_default]
        self._builders: dict[int, TreeBuilder] = {}  # by request, from `propose` until `observe`
        self._fixed, self._num_paused_steps = shape is not None, 0
        self._update_active()

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        self._num_paused_steps = 0
        if (costs := budget.costs) is not None:
            for controller in self._controllers:
                controller.start_step(costs, len(requests))
            if self._calibrated is not None and not any(controller.may_run for controller in self._controllers):
                self._update_active()
                return self._calibrated.propose(requests, budget)
        builders = [TreeBuilder(self._drafters, request, budget) for request in requests]
        self._builders.update((builder.request.id, builder) for builder in builders)
        seconds, guided = 0.0, self._drafters.guided
        if budget.shape is not None:
            expand_fixed_shape(self.learned, builders)
        drafts = [builder.build() for builder in builders]
        if costs is not None:
            for drafter_id, (drafter, controller) in enumerate(zip(self.learned, self._controllers, strict=True)):
                drafts, spent = expand_adaptively(drafter, drafter_id, controller, builders, drafts, costs, guided)
                seconds += spent
        self._update_active()
        return Proposal([draft.tree for draft in drafts], seconds)

    def observe(self, done: StepResult) -> None:
        if done.states:
            self._share_states(done.states)
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            if (builder := self._builders.pop(request.id, None)) and count:
                builder.update_mixer(request.tokens[-count:])
                for drafter_id, monitor in enumerate(self._monitors):
                    if (probs := builder.root.probs.get(drafter_id)) is not None:
                        monitor.record(next(iter(probs), None) == request.tokens[-count])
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
        self._builders.pop(request.id, None)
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
