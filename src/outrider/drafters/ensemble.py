"""One tree from any mix of drafters.

Matching drafters give an opinion on any path at once. Learned ones need a pass. So a step alternates: grow the best
tree from the opinions so far, and have a learned drafter run the likeliest nodes that it has not seen. Where lookup
guesses well, the tree already runs several levels deep, and one pass of a draft model advances through all of them.
"""

import logging
from collections.abc import Sequence

from outrider.config import Shape
from outrider.drafters.draft_passes import SPARE_SLOTS, DraftDepthController, consult_while_it_pays, fill_shapes
from outrider.drafters.draft_probs import DraftProbs
from outrider.drafters.learned import LearnedDrafter
from outrider.drafters.lookup import MatchingDrafter
from outrider.drafters.tree_builder import DrafterSet, TreeBuilder, num_candidates
from outrider.interfaces import DraftBudget, Drafter, Proposal, RequestView, StepResult, TargetStates

_CANDIDATES = 6  # from each drafter at each node, unless a fixed shape names a lower rank
_PAUSED_STEPS = 8  # without a call to `propose`, after which the planner counts as having paused drafting
_MOST_RERUN_PAGES = 32  # of a prefix hit, for the sake of a head that was paused when they were filled

_log = logging.getLogger("outrider")

_LEAST_TRIES = 24
_TRIES_FOR_EACH_HIT = 20


class Ensemble(Drafter):
    def __init__(
        self,
        matching: Sequence[MatchingDrafter],
        learned: Sequence[LearnedDrafter] = (),
        *,
        guide: MatchingDrafter | None = None,
        target_bytes: int = 1,
        shape: Shape | None = None,
    ) -> None:
        """A `guide` replaces `matching`. It suggests rows for a draft model's passes, but adds nothing to trees."""
        self.learned = learned
        self.taps = tuple(sorted({tap for drafter in learned for tap in drafter.taps}))
        self.scratch_slots = len(shape or ()) + SPARE_SLOTS if learned else 0
        self._matching = [guide] if guide else matching
        self.num_top_tokens = max((drafter.num_top_tokens for drafter in self._matching), default=0)
        self._panel = DrafterSet(learned, self._matching, guided=guide is not None)
        self._accounts = [DraftDepthController(drafter.streamed_bytes / target_bytes) for drafter in learned]
        self._watches = [AcceptanceMonitor(drafter.name) for drafter in learned]
        self._guesses: dict[int, TreeBuilder] = {}  # by request, until its pass is observed
        self._fixed, self._steps_unasked = shape is not None, 0
        self._rest_those_that_do_not_pay()

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        count = num_candidates(_CANDIDATES, budget.shape)
        everyone = [TreeBuilder(self._panel, request, count, budget.chains) for request in requests]
        self._guesses.update((guesses.request.id, guesses) for guesses in everyone)
        self._steps_unasked, seconds = 0, 0.0
        if budget.shape is not None:
            trees = fill_shapes(self._panel, everyone, budget.shape)
        else:
            drafts = [guesses.grow(budget.min_probs) for guesses in everyone]
            for number, account in enumerate(self._accounts):
                drafts, spent = consult_while_it_pays(self._panel, number, account, everyone, drafts, budget)
                seconds += spent
            trees = [draft.tree for draft in drafts]
        self._rest_those_that_do_not_pay()
        return Proposal(trees, seconds)

    def observe(self, done: StepResult) -> None:
        if done.states:
            self._share_states(done.states)
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            if (guesses := self._guesses.pop(request.id, None)) and count:
                guesses.learn(request.tokens[-count:])
                for number, watch in enumerate(self._watches):
                    if number in guesses.root.opinions:
                        watch.record(guesses.root.opinions[number], request.tokens[-count])
        for drafter in self._matching:
            drafter.observe(done)

    def _share_states(self, target_states: Sequence[TargetStates]) -> None:
        self._steps_unasked += any(len(item.request.tokens) > item.request.num_prompt_tokens for item in target_states)
        for drafter in self.learned:
            drafter.active &= self._fixed or self._steps_unasked < _PAUSED_STEPS
            if drafter.taps == self.taps:
                drafter.add_target_states(target_states)
            elif drafter.taps:
                own = [self.taps.index(tap) for tap in drafter.taps]
                drafter.add_target_states([item._replace(states=item.states[:, own]) for item in target_states])

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        usable = min((drafter.usable_prefix(pages, hashes) for drafter in self.learned), default=len(pages))
        return usable if self._fixed or len(pages) - usable <= _MOST_RERUN_PAGES else len(pages)

    def release(self, request: RequestView) -> None:
        self._guesses.pop(request.id, None)
        for matching in self._matching:
            matching.release(request)
        for learned in self.learned:
            learned.release(request)

    def wait_until_ready(self) -> None:
        for drafter in self._matching:
            drafter.wait_until_ready()

    def _rest_those_that_do_not_pay(self) -> None:
        for drafter, account in zip(self.learned, self._accounts, strict=True):
            drafter.active = self._fixed or account.pays


class AcceptanceMonitor:
    def __init__(self, name: str) -> None:
        self._name = name
        self._tries = self._hits = 0
        self._warned = False

    def record(self, opinion: DraftProbs, token: int) -> None:
        self._tries += 1
        self._hits += next(iter(opinion), None) == token
        if not self._warned and self._tries >= _LEAST_TRIES + _TRIES_FOR_EACH_HIT * self._hits:
            self._warned = True
            _log.warning(
                "drafter %r guessed %d of %d tokens, so it may not suit this model; `outrider check` can tell why",
                self._name,
                self._hits,
                self._tries,
            )
