"""Grows a step's trees from any mix of drafters, within each request's grammar. csrc/drafting does the work."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

from outrider.batch import Tree
from outrider.config import Shape
from outrider.drafters.draft_probs import cursor_of
from outrider.drafters.learned import LearnedDrafter
from outrider.interfaces import DraftBudget, Proposal, RequestView
from outrider.ops.native import core

LARGEST = 2**30  # Larger lengths and ranks are clipped to this, which fits the native code's integers.

_TOP_K = 6  # candidates from each drafter at each node, unless a fixed shape names a lower rank
_NODES_PER_PASS = 12  # for each request
_MAX_PASSES = 10  # of each learned drafter in a step


class TextMatcher(Protocol):
    def matcher(self, request: RequestView) -> Any:
        """A `core.Matcher` for the request's text as it stands."""


class TreeGrower:
    """Mixes the drafters' probabilities, builds the best trees, and calls a learned drafter back for each pass."""

    def __init__(
        self,
        learned: Sequence[LearnedDrafter] = (),
        target_bytes: int = 1,
        *,
        calibrated: bool = False,
        guided: bool = False,
    ) -> None:
        """A lone matching drafter is `calibrated` if it needs no mixer, and `guided` if it only suggests nodes."""
        self._learned = list(learned)
        self.controllers = [core.DepthController(drafter.streamed_bytes / target_bytes) for drafter in learned]
        self._native = core.Grower(calibrated, guided, _TOP_K, _NODES_PER_PASS, _MAX_PASSES)

    def grow(self, requests: Sequence[RequestView], matching: Sequence[TextMatcher], budget: DraftBudget) -> Proposal:
        trees, seconds = self._native.grow(
            list(requests),
            [[drafter.matcher(request) for drafter in matching] for request in requests],
            [cursor_of(request) for request in requests],
            self._learned,
            self.controllers,
            budget.min_probs,
            None if budget.shape is None else parents_and_ranks(budget.shape),
            budget.chains,
            budget.costs and budget.costs.row_costs,
        )
        return Proposal([Tree(*columns) for columns in trees], seconds)

    def observe(self, request: RequestView, count: int) -> dict[int, bool]:
        """Train the mixer on the last `count` tokens. Returns, by drafter, whether its first choice was right."""
        return dict(self._native.observe(request.id, request.tokens[len(request.tokens) - count :]))

    def release(self, request: RequestView) -> None:
        self._native.observe(request.id, ())


@lru_cache(maxsize=8)
def parents_and_ranks(shape: Shape) -> list[tuple[int, int]]:
    nodes = {path: node for node, path in enumerate(((), *shape))}
    return [(nodes[path[:-1]], min(path[-1], LARGEST)) for path in shape]
