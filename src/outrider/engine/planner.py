"""Chooses, for the whole batch, the draft nodes that give the most tokens a second."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from outrider.batch import Tree
from outrider.config import Shape
from outrider.interfaces import DraftBudget, StepCosts

_KNOTS = np.log([1, 2, 4, 6, 9, 12, 18, 24, 32, 48, 64, 128, 2**24])
_WIDTHS = np.diff(_KNOTS)
_SLOPES, _TERMS = slice(1, -3), slice(-3, None)
_KNEE = 12  # a first guess at the rows where arithmetic overtakes memory
_FIRST_TERMS = (6e-5, 8e-6, 5e-3)  # a, b and c, likewise
_DEVICE_TERMS = (8e-6, 2e-7, 3e-3)  # the same for a GPU and a model of some billions of weights
_NOISE = 0.05  # of one step's time
_OUTLIER = 2.5  # standard deviations
_CREEP = 0.03  # of an outlier goes to the speed, in case it lasts
_CURIOSITY = 0.8  # of a standard deviation

_EDGES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9)
_DECAY = 0.99  # for each step
_DOUBT = 10.0  # expected hits that a band needs before its own record counts as much as the drafter's


_REBATE, _SALE_ROWS = 0.75, 3
_LEAST_SALE_STEPS, _MOST_SALE_STEPS = 12.0, 150.0
_LESSON_SECONDS = 0.05
_RECORDED_ROWS = 8  # up to this size, a first pass is no guide: it also records itself, which costs as much as its rows

_MAX_NODES = 63  # for each request
_LEAST_PROB = 0.015
_PROBING_SHARE = 0.01  # of the time may go on drafting that does not pay
_CHECKING_SHARE = 0.003  # of the time may go on plain steps, which are the yardstick of every gain
_RECENT = 0.05
_FIRST_CHECK = 5  # steps
_MAX_CREDIT = 4  # steps' worth of time


# How long a step takes, learned from the steps themselves.
#
#     seconds = speed * (curve(rows) + a * context + b * context summed over rows + c * sequences)
#
# `curve` is piecewise linear between logarithms. A Kalman filter tracks all the unknowns. `speed` may drift quickly and
# the rest only slowly, so a neighbour that slows the whole machine is not mistaken for a change in the price of a row.
# Where passes are padded to fixed sizes, `rows` is the padded number, which makes the curve a staircase.


class BatchShape(NamedTuple):
    num_rows: int
    num_sequences: int
    context: int  # cached tokens, summed over sequences
    row_context: int  # the same, summed over rows


class CostModel:
    def __init__(self) -> None:
        middles = np.minimum((_KNOTS[:-1] + _KNOTS[1:]) / 2, math.log(256))
        share = 1 / (1 + np.exp(-2.5 * (middles - math.log(_KNEE))))
        self._state = np.concatenate([[0.0], 0.02 + 0.95 * share, np.log(_FIRST_TERMS)])
        # The knee may lie elsewhere, which moves many slopes together; beyond that, neighbouring slopes are alike.
        shift = 2.5 * share * (1 - share)
        nearby = np.exp(-np.abs(middles[:, None] - middles))
        self._covariance = np.diag([1.0, *np.zeros(len(middles)), 0.5, 0.5, 0.5])
        self._covariance[_SLOPES, _SLOPES] = 0.3 * np.outer(shift, shift) + 0.02 * nearby
        self._drift = self._covariance * 3e-5
        slow = 1 - share  # or the machine may be short of arithmetic from the first rows on
        self._covariance[_SLOPES, _SLOPES] += 0.06 * np.outer(slow, slow) * np.sqrt(nearby)
        self._drift[0, 0] = 0.02**2
        self._chance = np.random.default_rng(0)
        self._buckets: np.ndarray | None = None
        self.num_observations = 0

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        """Start from the times of some numbers of rows, with no context. If `padded`, passes take only these sizes."""
        sizes = sorted(seconds)
        places, heights = np.log(sizes), np.log([seconds[size] for size in sizes])
        ends = np.minimum(_KNOTS, places[-1])
        spans = np.diff(ends)
        slopes = np.diff(np.interp(ends, places, heights)) / np.maximum(spans, 1e-9)
        self._state[_SLOPES] = np.where(spans > 0, slopes.clip(0, 1.5), 1.0)
        self._state[0], self._state[_TERMS] = heights[0], np.log(_DEVICE_TERMS)
        self._covariance[_SLOPES, _SLOPES] *= 0.01
        self._buckets = np.array(sizes) if padded else None

    def _padded(self, rows: Any) -> Any:
        if self._buckets is None:
            return rows
        return np.maximum(self._buckets[np.searchsorted(self._buckets[:-1], rows)], rows)

    def seconds(self, load: BatchShape, max_extra_rows: int, context_per_row: float) -> np.ndarray:
        """The time of this load with 0, 1, ... `max_extra_rows` more rows.

        The curve is drawn at random from those that fit the steps so far, which makes the planner try the sizes,
        larger and smaller, that it knows little about.
        """
        extra = np.arange(max_extra_rows + 1)
        doubt = np.linalg.cholesky(self._covariance[_SLOPES, _SLOPES]) @ self._chance.standard_normal(len(_WIDTHS))
        slopes = self._state[_SLOPES] + _CURIOSITY * doubt
        heights = np.zeros(len(_KNOTS))
        np.cumsum(np.maximum(slopes, 0.01) * _WIDTHS, out=heights[1:])
        curve = np.exp(np.interp(np.log(self._padded(load.num_rows + extra)), _KNOTS, heights))
        speed, (a, b, c) = math.exp(self._state[0]), np.exp(self._state[_TERMS]).tolist()
        fixed = a * load.context + b * load.row_context + c * load.num_sequences
        return speed * (curve + (fixed + b * context_per_row * extra))

    def observe(self, load: BatchShape, seconds: float) -> None:
        state = self._state
        rows = self._padded(load.num_rows)
        spans = np.minimum(np.maximum(math.log(rows) - _KNOTS[:-1], 0), _WIDTHS)
        curve = math.exp(spans @ state[_SLOPES])
        terms = np.exp(state[_TERMS]) * (load.context, load.row_context, load.num_sequences)
        total = curve + terms.sum()
        surprise = math.log(seconds / total) - state[0]
        self.num_observations += 1
        if self.num_observations <= 2:  # the very first step also pays for warming up
            state[0] += surprise
            return
        # Dearer than its rows one at a time: believed, it would bend the curve where no later step goes to mend it.
        if rows > 1 and surprise > math.log((rows + total - curve) / total) + _OUTLIER * _NOISE:
            state[0] += _CREEP * surprise
            return
        gradient = np.concatenate([[total], curve * spans, terms]) / total
        self._covariance += self._drift
        spread = self._covariance @ gradient
        variance = gradient @ spread + _NOISE**2
        gain = spread / variance
        self._covariance -= gain[:, None] * spread
        # An interruption only ever makes a step slower, so a step that is surprisingly fast is believed.
        limited = min(surprise, _OUTLIER * math.sqrt(variance))
        state += gain * limited
        state[0] += _CREEP * (surprise - limited)
        state[_SLOPES] = np.minimum(np.maximum(state[_SLOPES], 0), 1.5)
        state[_TERMS] = np.minimum(state[_TERMS], 0)


class Calibration:
    """Compares the acceptances that a drafter claimed with those that happened, in bands of claimed probability."""

    def __init__(self) -> None:
        self._claimed = [0.0] * (len(_EDGES) + 1)
        self._hits = self._claimed.copy()
        self._ratios = [1.0] * len(self._claimed)

    def path_probs(self, tree: Tree) -> list[float]:
        """Each node's chance of being accepted, which never exceeds its parent's."""
        paths = [1.0]
        for parent, prob in zip(tree.parents[1:], tree.probs[1:], strict=True):
            paths.append(paths[parent] * min(prob * self._ratios[bisect(_EDGES, prob)], 0.99))
        return paths

    def observe(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        """Score whole proposals against the tokens that came. Nodes that were never verified count too, for free."""
        claimed = self._claimed = [value * _DECAY for value in self._claimed]
        hits = self._hits = [value * _DECAY for value in self._hits]
        for tree, tokens in outcomes:
            node: int | None = 0
            for token in tokens:
                parent, node = node, None
                for child in [child for child, its_parent in enumerate(tree.parents) if its_parent == parent]:
                    band = bisect(_EDGES, tree.probs[child])
                    claimed[band] += tree.probs[child]
                    if tree.tokens[child] == token:
                        hits[band] += 1
                        node = child
                if node is None:
                    break
        overall = (sum(hits) + 1) / (sum(claimed) + 1)
        self._ratios = [(hit + _DOUBT * overall) / (claim + _DOUBT) for hit, claim in zip(hits, claimed, strict=True)]


class ObservationThrottle:
    """After a pass has emptied the caches, learning and pricing take 0.4 ms. So a size that has just taught waits."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._clock = 0.0  # the steps' seconds
        self._taught_at: dict[int, float] = {}  # by rows

    def offer(self, load: BatchShape, seconds: float) -> bool:
        """Whether prices are to be drawn anew after this step."""
        now, self._clock = self._clock, self._clock + seconds
        if load.num_rows not in self._taught_at and 1 < load.num_rows <= _RECORDED_ROWS:
            self._taught_at[load.num_rows] = -math.inf
            return True
        if now - self._taught_at.get(load.num_rows, -math.inf) < _LESSON_SECONDS:
            return False
        self._cost.observe(load, seconds)
        self._taught_at[load.num_rows] = now
        return True


class ExplorationSchedule:
    """If a busy spell has made rows look dear, none is bought to correct that. So now and then a few go on sale."""

    def __init__(self) -> None:
        self._small_steps = 0
        self._wait = _LEAST_SALE_STEPS  # which grows while sales change nothing

    @property
    def is_open(self) -> bool:
        return self._small_steps >= self._wait

    def reduced(self, costs: np.ndarray) -> np.ndarray:
        """The costs of 0, 1, ... drafts. Those past the first few are never on sale."""
        if not self.is_open:
            return costs
        return costs - _REBATE * costs[np.minimum(np.arange(len(costs)), _SALE_ROWS)]

    def note(self, num_drafts: int) -> None:
        """A sale stays open until a step buys something."""
        if num_drafts >= _SALE_ROWS + self.is_open:
            self._small_steps, self._wait = 0, _LEAST_SALE_STEPS
        elif num_drafts and self.is_open:
            self._small_steps, self._wait = 0, min(1.25 * self._wait, _MOST_SALE_STEPS)
        else:
            self._small_steps += 1


class Planner(Protocol):
    reserved_rows: int  # for each speculating request, kept free of prompt chunks

    def budget(self, load: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        """What to ask of the drafter for requests of these lengths, beside `load`. None leaves it idle."""

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        """The part of each proposal to verify."""

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        """Learn from each proposal and the tokens that really came."""

    def charge(self, load: BatchShape | None, seconds: float, draft_seconds: float) -> None:
        """Learn from a step's time, drafting apart. `load` is None for a step that held a prompt chunk."""


class FixedPlanner:
    """The shape that the user asked for, as far as the rows allow."""

    def __init__(self, shape: Shape) -> None:
        self.reserved_rows = len(shape)
        self._budget = DraftBudget([0.0] * len(shape), shape)

    def budget(self, load: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        return self._budget

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        trees = []
        for tree in proposals:
            trees.append(tree if len(tree) <= free_rows else tree.keep(range(free_rows + 1)))
            free_rows -= len(trees[-1]) - 1
        return trees

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        pass

    def charge(self, load: BatchShape | None, seconds: float, draft_seconds: float) -> None:
        pass


class _Prices(NamedTuple):
    min_probs: list[float]
    step_costs: StepCosts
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
        self._step_costs: StepCosts | None = None  # this step's
        self._num_plain_rows, self._num_bought = 1, 0  # likewise
        self._times = [1.0]  # likewise
        self._num_steps = 0
        self._lessons, self._sales = ObservationThrottle(self._cost), ExplorationSchedule()
        self._prices: dict[tuple[int, ...], _Prices] = {}  # since the last lesson

    @property
    def _usual_gain(self) -> float:
        return max(self._usual_tokens / self._usual_time, 1.0)

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        self._cost.seed(seconds, padded)
        self._prices.clear()

    def budget(self, load: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        if self._credit < 0 or self._checking_credit > max(self._usual_gain - 1, 0.05):
            self._checking_credit = 0.0
            return None
        key = load.num_rows, len(contexts), free_rows, load.context >> 8, self._sales.is_open
        if key not in self._prices:
            self._prices = {key: self._price(load, contexts, free_rows)}
        min_probs, step_costs, self._times = self._prices[key]
        self._num_plain_rows = load.num_rows
        self._step_costs = StepCosts(step_costs.row_costs, step_costs.tokens_per_second, step_costs.plain_seconds)
        return DraftBudget(min_probs, step_costs=self._step_costs)

    def _price(self, load: BatchShape, contexts: Sequence[int], free_rows: int) -> _Prices:
        seconds = self._cost.seconds(load, min(free_rows, _MAX_NODES * len(contexts)), sum(contexts) / len(contexts))
        rate = self._usual_gain * load.num_rows / seconds[0]  # a prompt's row counts as a token
        costs = self._sales.reduced((seconds - seconds[0]) * rate)
        # A dear row may lead to cheaper ones. And the drafter's claims may be too modest, so it is asked for more.
        cheapest = np.minimum.accumulate(np.diff(costs)[::-1])[::-1]
        min_probs = np.minimum(np.maximum(0.7 * cheapest, _LEAST_PROB), 0.7)
        spread = np.minimum(np.arange(min(len(cheapest), _MAX_NODES)) * len(contexts), len(cheapest) - 1)
        step_costs = StepCosts(costs.tolist(), float(rate), float(seconds[0]))
        return _Prices(min_probs[spread].tolist(), step_costs, (seconds / seconds[0]).tolist())

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        step_costs = self._step_costs
        assert step_costs is not None
        # The sort is stable and a parent is at least as likely as its child, so any prefix is a set of trees.
        nodes = [
            (prob, index, node)
            for index, tree in enumerate(proposals)
            for node, prob in enumerate(self._calibration.path_probs(tree))
            if node
        ]
        nodes.sort(key=lambda entry: -entry[0])
        count, surplus = step_costs.best_count(prob for prob, _, _ in nodes)
        self._tokens, self._num_bought = 1.0, 0
        self.buy(count, surplus + step_costs.row_costs[count])
        kept = [[0] for _ in proposals]
        for _, index, node in nodes[:count]:
            kept[index].append(node)
        return [tree.keep(nodes) for tree, nodes in zip(proposals, kept, strict=True)]

    def buy(self, num_rows: int, tokens: float) -> None:
        """Add to this step's drafts some that should yield so many tokens."""
        step_costs = self._step_costs
        assert step_costs is not None
        self._num_bought = min(self._num_bought + num_rows, len(step_costs.row_costs) - 1)
        self._tokens += tokens / self._num_plain_rows
        self._time = self._times[self._num_bought]

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        self._calibration.observe(outcomes)

    def charge(self, load: BatchShape | None, seconds: float, draft_seconds: float) -> None:
        unjustified = max(draft_seconds - (self._step_costs.justified_seconds if self._step_costs else 0), 0)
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
        self._tokens, self._time, self._step_costs = 1.0, 1.0, None
