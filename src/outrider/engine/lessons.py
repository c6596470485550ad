"""Which steps teach the cost model, and when rows go on sale so that it hears of larger steps at all."""

import math

import numpy as np

from outrider.engine.cost import CostModel, Load

_REBATE, _SALE_ROWS = 0.75, 3
_LEAST_SALE_STEPS, _MOST_SALE_STEPS = 12.0, 150.0
_LESSON_SECONDS = 0.05
_RECORDED_ROWS = 8  # up to this size, a first pass is no guide: it also records itself, which costs as much as its rows


class Lessons:
    """After a pass has emptied the caches, learning and pricing take 0.4 ms. So a size that has just taught waits."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._clock = 0.0  # the steps' seconds
        self._taught_at: dict[int, float] = {}  # by rows

    def offer(self, load: Load, seconds: float) -> bool:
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


class Sales:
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
