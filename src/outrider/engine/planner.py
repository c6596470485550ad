"""Chooses, for the whole batch, the draft nodes that give the most expected tokens a second.

A step calls `budget` before drafting, `plan` before the target's pass, and `observe` after it. What belongs to one step
travels in its `Plan`, so a pipeline can have several in flight. scripts/ablate_planner.py measures what each part adds.
"""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from outrider.batch import Tree
from outrider.config import Shape
from outrider.interfaces import DraftBudget, ExpertUse, StepCosts

_KNOTS = np.log([1, 2, 4, 6, 9, 12, 18, 24, 32, 48, 64, 128, 2**24])  # log rows at which the cost curve may bend
_WIDTHS = np.diff(_KNOTS)
_SLOPES, _TERMS = slice(1, -4), slice(-4, None)  # of the filter's state, which starts with the log of `scale`
_PRIOR_KNEE = 12  # rows at which a pass turns from memory-bound to compute-bound
_PRIOR_TERMS = (6e-5, 8e-6, 5e-3)  # a, b and c on a CPU
_GPU_PRIOR_TERMS = (8e-6, 2e-7, 3e-3)  # a, b and c on a GPU, for a model of some billions of weights
_PRIOR_DIVERSITY, _DIVERSITY_DECAY = 0.85, 0.1  # see `ExpertForecast`
_NOISE = 0.05  # standard deviation of a step's log time
_SCALE_DRIFT, _CURVE_DRIFT = 0.02**2, 3e-5  # process noise: a variance, and a share of the prior covariance
_OUTLIER_SIGMAS = 2.5
_OUTLIER_WEIGHT = 0.03  # share of an outlier's excess that still moves `scale`, in case the slowdown lasts
_THOMPSON_SIGMAS = 0.8
_OBSERVATION_INTERVAL = 0.05  # seconds
_LEAST_SAVED = 16  # observations
_RESTORED_DOUBT = 0.02  # share of the prior covariance

_BAND_EDGES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9)
_BAND_DECAY = 0.99  # for each step
_BAND_PRIOR = 10.0  # predicted acceptances at which a band's own ratio weighs as much as the overall ratio

_EXPLORATION_DISCOUNT, _EXPLORATION_ROWS = 0.75, 3
_MIN_EXPLORATION_WAIT, _MAX_EXPLORATION_WAIT = 12.0, 150.0  # steps

_MAX_NODES = 63  # for each request
_MIN_PROB = 0.015
_RETRY_SHARE = 0.01  # of the time, which may go on drafting that saves none
_MAX_SAVINGS = 4.0  # steps
_SMOOTHING = 0.05  # weight of the newest step in the moving averages of tokens and time


class BatchShape(NamedTuple):
    """The sizes that a step's time depends on."""

    num_rows: int
    num_sequences: int
    context: int  # cached tokens, summed over sequences
    row_context: int  # cached tokens, summed over rows


@dataclass(frozen=True, slots=True)
class Plan:
    """The drafts that one step verifies. `Plan()` is a step without drafts."""

    trees: Sequence[Tree] = ()  # what to verify of each proposal
    proposals: Sequence[Tree] = ()  # all that the drafter offered
    budget: DraftBudget | None = None
    num_plain_rows: int = 1  # the step's rows without drafts
    num_drafts: int = 0
    expected_tokens: float = 0.0  # from the drafts of the whole batch

    def add_drafts(self, num_rows: int, tokens: float) -> "Plan":
        """Return this plan with more drafts, grown on a GPU, that are expected to yield `tokens` in all."""
        return replace(self, num_drafts=self.num_drafts + num_rows, expected_tokens=self.expected_tokens + tokens)


class StepTime(NamedTuple):
    shape: BatchShape | None  # None if the step held a prompt chunk
    seconds: float  # without drafting
    draft_seconds: float
    justified_seconds: float  # the part of `draft_seconds` that the drafter has already weighed against its gain
    num_experts: float | None = None  # the distinct ones that the pass ran in an average layer


class Planner(Protocol):
    reserved_rows: int  # for each speculating request, kept free of prompt chunks

    def budget(self, shape: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        """Say what to draft for requests of these lengths, or None to skip drafting. `shape` holds no drafts yet."""

    def plan(self, shape: BatchShape, budget: DraftBudget, proposals: Sequence[Tree], free_rows: int) -> Plan:
        """Choose the part of each proposal to verify. `shape` is the one that `budget` was given."""

    def observe(self, plan: Plan, new_tokens: Sequence[Sequence[int]], time: StepTime) -> None:
        """Learn from a finished step, drafted or not. `new_tokens` has an entry, perhaps empty, for each proposal."""

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        """Start from warm-up times by number of rows, without context. If `padded`, passes take only these sizes."""


class FixedPlanner:
    """Verifies the tree shape that the user asked for, as far as the free rows allow."""

    def __init__(self, shape: Shape) -> None:
        self.reserved_rows = len(shape)
        self._budget = DraftBudget([0.0] * len(shape), shape)

    def budget(self, shape: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        return self._budget

    def plan(self, shape: BatchShape, budget: DraftBudget, proposals: Sequence[Tree], free_rows: int) -> Plan:
        trees, left = [], free_rows
        for tree in proposals:
            trees.append(tree if len(tree) <= left else tree.keep(range(left + 1)))
            left -= len(trees[-1]) - 1
        return Plan(tuple(trees), tuple(proposals), budget, shape.num_rows, free_rows - left)

    def observe(self, plan: Plan, new_tokens: Sequence[Sequence[int]], time: StepTime) -> None:
        pass

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        pass


class ExpertForecast:
    """Predicts how many distinct experts some rows touch in a layer.

    If rows chose at random, that would be E * (1 - (1 - k / E) ** rows). But neighbouring tokens choose alike, so they
    count as only rows ** diversity, and that exponent is learned from the counts that the kernel reports.
    """

    def __init__(self, use: ExpertUse) -> None:
        self._num_experts, self._top_k, self._diversity = use.num_experts, use.top_k, _PRIOR_DIVERSITY
        self._missed = 1 - use.top_k / use.num_experts

    def extra_reads(self, rows: Any, num_touched: float | None = None) -> Any:
        """The experts that these rows read beyond the first row's, as a multiple of those."""
        expected = self._num_experts * (1 - self._missed ** (rows**self._diversity))
        return (expected if num_touched is None else min(num_touched, self._num_experts)) / self._top_k - 1

    def observe(self, rows: int, num_touched: float) -> None:
        if rows > 1 and self._top_k <= num_touched < 0.98 * self._num_experts:
            as_if_random = math.log(1 - num_touched / self._num_experts) / math.log(self._missed)
            self._diversity += _DIVERSITY_DECAY * (math.log(as_if_random, rows) - self._diversity)


class CostModel:
    """Predicts a step's time. An extended Kalman filter fits this formula to the times of past steps:

        seconds = scale * (curve(rows) + a * context + b * row_context + c * sequences + d * extra expert reads)

    `curve` is piecewise linear on log-log axes. `scale` may drift quickly and the rest only slowly, so a process that
    slows the whole machine is not mistaken for a change in the cost of a row. Where passes are padded to the sizes of
    CUDA graphs, `rows` is the padded number, which makes the curve a staircase.
    """

    def __init__(self, experts: ExpertUse | None = None) -> None:
        self._forecast = ExpertForecast(experts) if experts else None
        self._prior_expert_term = experts.byte_share if experts else 1.0
        middles = np.minimum((_KNOTS[:-1] + _KNOTS[1:]) / 2, math.log(256))
        compute_bound = 1 / (1 + np.exp(-2.5 * (middles - math.log(_PRIOR_KNEE))))
        self._state = np.concatenate(
            [[0.0], 0.02 + 0.95 * compute_bound, np.log([*_PRIOR_TERMS, self._prior_expert_term])]
        )
        # The slopes are correlated in three ways: the knee may lie elsewhere, neighbouring slopes are alike, and the
        # machine may be compute-bound from the first row. The last does not change over time, so it adds no drift.
        knee, memory_bound = 2.5 * compute_bound * (1 - compute_bound), 1 - compute_bound
        nearby = np.exp(-np.abs(middles[:, None] - middles))
        self._covariance = np.diag([1.0, *np.zeros(len(middles)), 0.5, 0.5, 0.5, 0.1])
        self._covariance[_SLOPES, _SLOPES] = 0.3 * np.outer(knee, knee) + 0.02 * nearby
        self._drift = self._covariance * _CURVE_DRIFT
        self._drift[0, 0] = _SCALE_DRIFT
        self._covariance[_SLOPES, _SLOPES] += 0.06 * np.outer(memory_bound, memory_bound) * np.sqrt(nearby)
        self._rng = np.random.default_rng(0)
        self._padded_sizes: np.ndarray | None = None
        self._num_observations = 0

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        sizes = sorted(seconds)
        log_sizes, log_times = np.log(sizes), np.log([seconds[size] for size in sizes])
        ends = np.minimum(_KNOTS, log_sizes[-1])
        spans = np.diff(ends)
        slopes = np.diff(np.interp(ends, log_sizes, log_times)) / np.maximum(spans, 1e-9)
        self._state[_SLOPES] = np.where(spans > 0, slopes.clip(0, 1.5), 1.0)
        self._state[0], self._state[_TERMS] = log_times[0], np.log([*_GPU_PRIOR_TERMS, 0.1 * self._prior_expert_term])
        self._covariance[_SLOPES, _SLOPES] *= 0.01
        self._padded_sizes = np.array(sizes) if padded else None

    def measured_costs(self) -> list[Any] | None:
        return [self._state.tolist(), self._covariance.tolist()] if self._num_observations >= _LEAST_SAVED else None

    def restore_costs(self, costs: list[Any]) -> None:
        """The machine may be busier now, so some of the first doubt comes back, and `scale` is measured anew."""
        state = np.array(costs[0], float).reshape(self._state.shape)
        covariance = np.array(costs[1], float).reshape(self._covariance.shape) + _RESTORED_DOUBT * self._covariance
        if not (np.abs(state) < 50).all() or not (np.abs(np.linalg.cholesky(covariance)) < 50).all():
            raise ValueError("not the state of a filter")
        self._state, self._covariance = state, covariance

    def seconds(self, shape: BatchShape, max_extra_rows: int, context_per_row: float) -> np.ndarray:
        """Return the time of this batch with 0, 1, ... `max_extra_rows` more rows.

        This is Thompson sampling: the curve is a random draw from the filter's posterior, so the planner tries the
        sizes, larger and smaller, whose times are uncertain.
        """
        extra = np.arange(max_extra_rows + 1)
        noise = np.linalg.cholesky(self._covariance[_SLOPES, _SLOPES]) @ self._rng.standard_normal(len(_WIDTHS))
        slopes = self._state[_SLOPES] + _THOMPSON_SIGMAS * noise
        heights = np.zeros(len(_KNOTS))
        np.cumsum(np.maximum(slopes, 0.01) * _WIDTHS, out=heights[1:])
        curve = np.exp(np.interp(np.log(self._padded(shape.num_rows + extra)), _KNOTS, heights))
        scale, (a, b, c, d) = math.exp(self._state[0]), np.exp(self._state[_TERMS]).tolist()
        fixed = a * shape.context + b * shape.row_context + c * shape.num_sequences
        if self._forecast is not None:
            curve += d * self._forecast.extra_reads(shape.num_rows + extra)
        return scale * (curve + (fixed + b * context_per_row * extra))

    def observe(self, shape: BatchShape, seconds: float, num_experts: float | None = None) -> None:
        state, reads = self._state, 0.0
        if self._forecast is not None:
            reads = max(self._forecast.extra_reads(shape.num_rows, num_experts), 0)
            self._forecast.observe(shape.num_rows, num_experts or 0)
        spans = np.minimum(np.maximum(math.log(self._padded(shape.num_rows)) - _KNOTS[:-1], 0), _WIDTHS)
        curve = math.exp(spans @ state[_SLOPES])
        terms = np.exp(state[_TERMS]) * (shape.context, shape.row_context, shape.num_sequences, reads)
        total = curve + terms.sum()
        residual = math.log(seconds / total) - state[0]
        self._num_observations += 1
        if self._num_observations <= 2:  # Two steps set only `scale`, because the first includes warming up.
            state[0] += residual
            return
        gradient = np.concatenate([[total], curve * spans, terms]) / total
        self._covariance += self._drift
        cross_covariance = self._covariance @ gradient
        variance = gradient @ cross_covariance + _NOISE**2
        gain = cross_covariance / variance
        self._covariance -= gain[:, None] * cross_covariance
        # Outliers are clipped on the slow side only, because an interruption never makes a step faster.
        clipped = min(residual, _OUTLIER_SIGMAS * math.sqrt(variance))
        state += gain * clipped
        state[0] += _OUTLIER_WEIGHT * (residual - clipped)
        state[_SLOPES] = np.minimum(np.maximum(state[_SLOPES], 0), 1.5)
        state[_TERMS] = np.minimum(state[_TERMS], 0)

    def _padded(self, rows: Any) -> Any:
        if self._padded_sizes is None:
            return rows
        return np.maximum(self._padded_sizes[np.searchsorted(self._padded_sizes[:-1], rows)], rows)


class Calibration:
    """Corrects a drafter's probabilities by the ratio of actual to predicted acceptances, in bands of probability."""

    def __init__(self) -> None:
        self._predicted = [0.0] * (len(_BAND_EDGES) + 1)
        self._hits = self._predicted.copy()
        self._ratios = [1.0] * len(self._predicted)

    def path_probs(self, tree: Tree) -> list[float]:
        """Return each node's probability of being accepted, which never exceeds its parent's."""
        paths = [1.0]
        for parent, prob in zip(tree.parents[1:], tree.probs[1:], strict=True):
            paths.append(paths[parent] * min(prob * self._ratios[bisect(_BAND_EDGES, prob)], 0.99))
        return paths

    def observe(self, proposals: Sequence[Tree], new_tokens: Sequence[Sequence[int]]) -> None:
        """Score whole proposals: the new tokens also show whether an unverified child of their path was right."""
        predicted = self._predicted = [value * _BAND_DECAY for value in self._predicted]
        hits = self._hits = [value * _BAND_DECAY for value in self._hits]
        for tree, tokens in zip(proposals, new_tokens, strict=True):
            node: int | None = 0
            for token in tokens:
                parent, node = node, None
                for child in [child for child, its_parent in enumerate(tree.parents) if its_parent == parent]:
                    band = bisect(_BAND_EDGES, tree.probs[child])
                    predicted[band] += tree.probs[child]
                    if tree.tokens[child] == token:
                        hits[band] += 1
                        node = child
                if node is None:
                    break
        prior_hits = _BAND_PRIOR * (sum(hits) + 1) / (sum(predicted) + 1)
        self._ratios = [(hit + prior_hits) / (total + _BAND_PRIOR) for hit, total in zip(hits, predicted, strict=True)]


class ObservationThrottle:
    """Lets each number of rows update the cost model at most once in `_OBSERVATION_INTERVAL`.

    An update and the new `StepCosts` after it take about 0.4 ms, because the pass has just emptied the CPU's caches.
    """

    def __init__(self) -> None:
        self._elapsed = 0.0  # the sum of the steps' seconds
        self._observed_at: dict[int, float] = {}  # by number of rows

    def admit(self, num_rows: int, seconds: float) -> bool:
        now, self._elapsed = self._elapsed, self._elapsed + seconds
        if now - self._observed_at.get(num_rows, -math.inf) < _OBSERVATION_INTERVAL:
            return False
        self._observed_at[num_rows] = now
        return True


class ExplorationSchedule:
    """Lowers the cost of the first few drafts after a run of steps with hardly any.

    A busy spell can leave the cost model sure that rows are slow, and then no step has the rows to correct it.
    """

    def __init__(self) -> None:
        self._num_small_steps = 0
        self._wait = _MIN_EXPLORATION_WAIT  # It grows while exploring changes nothing.

    @property
    def is_active(self) -> bool:
        return self._num_small_steps >= self._wait

    def adjust(self, row_costs: np.ndarray) -> np.ndarray:
        """Return the costs of 0, 1, ... drafts as this step should see them."""
        if not self.is_active:
            return row_costs
        return row_costs - _EXPLORATION_DISCOUNT * row_costs[np.minimum(np.arange(len(row_costs)), _EXPLORATION_ROWS)]

    def observe(self, num_drafts: int) -> None:
        """Count a step. Exploration stays active until a step verifies a draft."""
        if num_drafts >= _EXPLORATION_ROWS + self.is_active:
            self._num_small_steps, self._wait = 0, _MIN_EXPLORATION_WAIT
        elif num_drafts and self.is_active:
            self._num_small_steps, self._wait = 0, min(1.25 * self._wait, _MAX_EXPLORATION_WAIT)
        else:
            self._num_small_steps += 1


class AdaptivePlanner:
    """Verifies a draft if it is expected to yield more tokens than its row's time would at the recent throughput.

    The planner also sums the time that drafts are expected to save, less the time that drafting takes. While the sum
    is negative, drafting is paused. Every step adds `_RETRY_SHARE` to it, so a paused drafter is tried again.
    """

    reserved_rows = 0

    def __init__(self, experts: ExpertUse | None = None) -> None:
        self._cost_model, self._calibration = CostModel(experts), Calibration()
        self._throttle, self._exploration = ObservationThrottle(), ExplorationSchedule()
        self._savings = _MAX_SAVINGS  # in steps
        self._mean_draft_share = 1.0  # drafting time over step time
        self._mean_tokens, self._mean_time = 1.5, 1.0  # of recent steps, as multiples of a plain step's
        self._cached: tuple[tuple[int, ...], DraftBudget] | None = None  # dropped when the cost model changes

    def seed(self, seconds: Mapping[int, float], padded: bool) -> None:
        self._cost_model.seed(seconds, padded)
        self._cached = None

    def measured_costs(self) -> list[Any] | None:
        return self._cost_model.measured_costs()

    def restore_costs(self, costs: list[Any]) -> None:
        self._cost_model.restore_costs(costs)

    def budget(self, shape: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget | None:
        if self._savings < 0:
            return None
        key = shape.num_rows, len(contexts), free_rows, shape.context >> 8, self._exploration.is_active
        if self._cached is None or self._cached[0] != key:
            self._cached = key, self._compute_budget(shape, contexts, free_rows)
        return self._cached[1]

    def _compute_budget(self, shape: BatchShape, contexts: Sequence[int], free_rows: int) -> DraftBudget:
        max_drafts = min(free_rows, _MAX_NODES * len(contexts))
        seconds = self._cost_model.seconds(shape, max_drafts, sum(contexts) / len(contexts))
        speedup = max(self._mean_tokens / self._mean_time, 1.0)
        tokens_per_second = speedup * shape.num_rows / seconds[0]  # A prompt's row counts as a token.
        row_costs = self._exploration.adjust((seconds - seconds[0]) * tokens_per_second)
        # A draft's threshold is the lowest cost of any row from its own on, because a slow row may lead to fast ones.
        # It is lowered further, because calibration may find the drafter's probabilities too low.
        lowest = np.minimum.accumulate(np.diff(row_costs)[::-1])[::-1]
        min_probs = np.minimum(np.maximum(0.7 * lowest, _MIN_PROB), 0.7)
        # The requests share the rows, so a request's n-th draft is taken to follow n drafts of every request.
        rows = np.minimum(np.arange(min(max_drafts, _MAX_NODES)) * len(contexts), max_drafts - 1)
        costs = StepCosts(
            row_costs=row_costs.tolist(),
            tokens_per_second=float(tokens_per_second),
            plain_seconds=float(seconds[0]),
            relative_times=(seconds / seconds[0]).tolist(),
        )
        return DraftBudget(min_probs[rows].tolist(), costs=costs)

    def plan(self, shape: BatchShape, budget: DraftBudget, proposals: Sequence[Tree], free_rows: int) -> Plan:
        costs = budget.costs
        assert costs is not None
        # The sort is stable and a parent is at least as likely as its child, so any prefix is a set of trees.
        nodes = [
            (prob, index, node)
            for index, tree in enumerate(proposals)
            for node, prob in enumerate(self._calibration.path_probs(tree))
            if node
        ]
        nodes.sort(key=lambda entry: -entry[0])
        count, net_tokens = costs.best_count(prob for prob, _, _ in nodes)
        kept = [[0] for _ in proposals]
        for _, index, node in nodes[:count]:
            kept[index].append(node)
        trees = tuple(map(Tree.keep, proposals, kept))
        return Plan(trees, tuple(proposals), budget, shape.num_rows, count, net_tokens + costs.row_costs[count])

    def observe(self, plan: Plan, new_tokens: Sequence[Sequence[int]], time: StepTime) -> None:
        # These are the step's expected tokens and predicted time, as multiples of a plain step's.
        tokens, relative_time = 1 + plan.expected_tokens / plan.num_plain_rows, 1.0
        if plan.budget is not None and (costs := plan.budget.costs) is not None:
            relative_time = costs.relative_times[min(plan.num_drafts, len(costs.relative_times) - 1)]
            self._calibration.observe(plan.proposals, new_tokens)
        # The drafting time is clipped, so that one interruption does not cause a long pause.
        share = min(max(time.draft_seconds - time.justified_seconds, 0) / time.seconds, 3 * self._mean_draft_share)
        if share:
            self._mean_draft_share += 0.3 * (share - self._mean_draft_share)
        self._savings = min(self._savings + _RETRY_SHARE + tokens / relative_time - 1 - share, _MAX_SAVINGS)
        if (shape := time.shape) is None:
            return
        self._exploration.observe(shape.num_rows - shape.num_sequences)
        if self._throttle.admit(shape.num_rows, time.seconds):
            self._cost_model.observe(shape, time.seconds, time.num_experts)
            self._cached = None
        relative_time *= 1 + min(time.draft_seconds / time.seconds, 1)
        self._mean_tokens += _SMOOTHING * (tokens - self._mean_tokens)
        self._mean_time += _SMOOTHING * (relative_time - self._mean_time)
