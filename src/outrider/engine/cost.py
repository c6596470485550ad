"""How long a step takes, learned from the steps themselves.

    seconds = speed * (curve(rows) + a * context + b * context summed over rows + c * sequences)

`curve` is piecewise linear between logarithms. A Kalman filter tracks all the unknowns. `speed` may drift quickly and
the rest only slowly, so a neighbour that slows the whole machine is not mistaken for a change in the price of a row.
Where passes are padded to fixed sizes, `rows` is the padded number, which makes the curve a staircase.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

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


class Load(NamedTuple):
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

    def seconds(self, load: Load, max_extra_rows: int, context_per_row: float) -> np.ndarray:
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

    def observe(self, load: Load, seconds: float) -> None:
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
