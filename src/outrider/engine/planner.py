"""Buys rows at their measured price: for the whole batch, the draft nodes that give the most tokens a second."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from outrider.batch import Tree
from outrider.config import Shape
from outrider.engine.calibration import Calibration
from outrider.engine.cost import CostModel, Load
from outrider.engine.lessons import Lessons, Sales
from outrider.protocols import Budget, Market

_MAX_NODES = 63  # for each request
_LEAST_PROB = 0.015
_PROBING_SHARE = 0.01  # of the time may go on drafting that does not pay
_CHECKING_SHARE = 0.003  # of the time may go on plain steps, which are the yardstick of every gain
_RECENT = 0.05
_FIRST_CHECK = 5  # steps
_MAX_CREDIT = 4  # steps' worth of time


class Planner(Protocol):
    reserved_rows: int  # for each speculating request, kept free of prompt chunks

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        """What to ask of the drafter for requests of these lengths, beside `load`. None leaves it idle."""

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        """The part of each proposal to verify."""

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        """Learn from each proposal and the tokens that really came."""

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        """Learn from a step's time, drafting apart. `load` is None for a step that held a prompt chunk."""


class FixedPlanner:
    """The shape that the user asked for, as far as the rows allow."""

    def __init__(self, shape: Shape) -> None:
        self.reserved_rows = len(shape)
        self._budget = Budget([0.0] * len(shape), shape)

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        return self._budget

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        trees = []
        for tree in proposals:
            trees.append(tree if len(tree) <= free_rows else tree.keep(range(free_rows + 1)))
            free_rows -= len(trees[-1]) - 1
        return trees

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        pass

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        pass


class _Prices(NamedTuple):
    min_probs: list[float]
    market: Market
    times: list[float]  # by drafts, against a plain step; a sale does not lower them


class AdaptivePlanner:
    """A row is worth buying if it is likelier to yield a token than its time would be, at the usual rate.

    Drafting runs on credit: it earns the time that its nodes should save, and pays the time that it takes. In debt it
    is paused, while a small allowance accrues towards the next try.
    """

    reserved_rows = 0

    def __init__(self) -> None:
        self._cost = CostModel()
        self._calibration = Calibration()
        self._credit = float(_MAX_CREDIT)  # in steps
        self._checking_credit = 0.0
        self._usual_draft_share = 1.0  # of a step
        # Recent steps' tokens and time, and this step's, as multiples of a plain step's.
        self._usual_tokens, self._usual_time = 1.5, 1.0
        self._tokens, self._time = 1.0, 1.0
        self._market: Market | None = None  # this step's
        self._num_plain_rows, self._num_bought = 1, 0  # likewise
        self._times = [1.0]  # likewise
        self._num_steps = 0
        self._lessons, self._sales = Lessons(self._cost), Sales()
        self._prices: dict[tuple[int, ...], _Prices] = {}  # since the last lesson

    @property
    def _usual_gain(self) -> float:
        return max(self._usual_tokens / self._usual_time, 1.0)

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        self._cost.seed(seconds, padded)
        self._prices.clear()

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        if self._credit < 0 or self._checking_credit > max(self._usual_gain - 1, 0.05):
            self._checking_credit = 0.0
            return None
        key = load.num_rows, len(contexts), free_rows, load.context >> 8, self._sales.is_open
        if key not in self._prices:
            self._prices = {key: self._price(load, contexts, free_rows)}
        min_probs, market, self._times = self._prices[key]
        self._num_plain_rows = load.num_rows
        self._market = Market(market.row_costs, market.tokens_per_second, market.plain_seconds)
        return Budget(min_probs, market=self._market)

    def _price(self, load: Load, contexts: Sequence[int], free_rows: int) -> _Prices:
        seconds = self._cost.seconds(load, min(free_rows, _MAX_NODES * len(contexts)), sum(contexts) / len(contexts))
        rate = self._usual_gain * load.num_rows / seconds[0]  # a prompt's row counts as a token
        costs = self._sales.reduced((seconds - seconds[0]) * rate)
        # A dear row may lead to cheaper ones. And the drafter's claims may be too modest, so it is asked for more.
        cheapest = np.minimum.accumulate(np.diff(costs)[::-1])[::-1]
        min_probs = np.minimum(np.maximum(0.7 * cheapest, _LEAST_PROB), 0.7)
        spread = np.minimum(np.arange(min(len(cheapest), _MAX_NODES)) * len(contexts), len(cheapest) - 1)
        market = Market(costs.tolist(), float(rate), float(seconds[0]))
        return _Prices(min_probs[spread].tolist(), market, (seconds / seconds[0]).tolist())

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        market = self._market
        assert market is not None
        # The sort is stable and a parent is at least as likely as its child, so any prefix is a set of trees.
        nodes = [
            (prob, index, node)
            for index, tree in enumerate(proposals)
            for node, prob in enumerate(self._calibration.path_probs(tree))
            if node
        ]
        nodes.sort(key=lambda entry: -entry[0])
        count, surplus = market.best_purchase(prob for prob, _, _ in nodes)
        self._tokens, self._num_bought = 1.0, 0
        self.buy(count, surplus + market.row_costs[count])
        kept = [[0] for _ in proposals]
        for _, index, node in nodes[:count]:
            kept[index].append(node)
        return [tree.keep(nodes) for tree, nodes in zip(proposals, kept, strict=True)]

    def buy(self, num_rows: int, tokens: float) -> None:
        """Add to this step's drafts some that should yield so many tokens."""
        market = self._market
        assert market is not None
        self._num_bought = min(self._num_bought + num_rows, len(market.row_costs) - 1)
        self._tokens += tokens / self._num_plain_rows
        self._time = self._times[self._num_bought]

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        self._calibration.observe(outcomes)

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        unjustified = max(draft_seconds - (self._market.justified_seconds if self._market else 0), 0)
        # One interruption while drafting must not buy a long pause.
        share = min(unjustified / seconds, 3 * self._usual_draft_share)
        if share:
            self._usual_draft_share += 0.3 * (share - self._usual_draft_share)
        self._credit = min(self._credit + _PROBING_SHARE + self._tokens / self._time - 1 - share, _MAX_CREDIT)
        if load is not None:
            self._num_steps += 1
            self._sales.note(load.num_rows - load.num_sequences)
            if self._lessons.offer(load, seconds):
                self._prices.clear()
            self._usual_tokens += _RECENT * (self._tokens - self._usual_tokens)
            self._usual_time += _RECENT * (self._time * (1 + min(draft_seconds / seconds, 1)) - self._usual_time)
            self._checking_credit += math.inf if self._num_steps == _FIRST_CHECK else _CHECKING_SHARE
        self._tokens, self._time, self._market = 1.0, 1.0, None
