"""Whether a learned drafter's next pass is worth its time. One rule sets its depth, pauses it, and tries it again.

A pass gives opinions on some nodes. It should raise the tree's worth in proportion to their chances of being reached,
and the ratio is learned. A pass that falls short of its cost is made only when an allowance covers the loss.
"""

import math

from outrider.protocols import Market

_KNEE = 12  # about the rows that double the time of a pass
_PROBING_SHARE = 0.01  # of the time
_ALLOWANCE = 3.0  # in plain steps: at the start, and the most that is kept while the drafter pays
_FIRST_YIELDS = (0.8, 0.55, 0.55)  # by the pass's number in its step; the last also covers later ones
_SERIES = 2  # a step's passes together are worth about this many times the first
# Plain steps for each step left. A good drafter saves a fifth of lookup's time, and an answer may end early.
_MOST_AT_STAKE = 0.14
_RECENT = 0.06
_IDLE_STEPS = 8


class Account:
    def __init__(self, relative_size: float) -> None:
        """Until a pass has been timed, it is taken to cost `relative_size` of the target's."""
        self._relative_size = relative_size
        self._pass_seconds = 0.0  # for one row
        self._row_seconds = 0.0  # in a long run of rows
        self._timed_passes = self._timed_rows = False
        self._most_at_first = math.inf  # a first timing may include compiling kernels
        self._gains, self._masses = [3 * value for value in _FIRST_YIELDS], [3.0] * len(_FIRST_YIELDS)
        self._allowance = _ALLOWANCE
        self._steps_since_profit = 0 if relative_size < 0.5 else _IDLE_STEPS

    @property
    def pays(self) -> bool:
        return self._steps_since_profit < _IDLE_STEPS

    def start_step(self, market: Market, num_requests: int) -> None:
        self._allowance += _PROBING_SHARE
        self._steps_since_profit += 1
        self._most_at_first = max(2 * self._relative_size, 1) * market.plain_seconds
        if not self._timed_passes:
            self._pass_seconds = self._relative_size * market.plain_seconds / _slowdown(num_requests)
        if not self._timed_rows:
            self._row_seconds = self._pass_seconds / _KNEE

    def least_prob(self, market: Market, number: int) -> float:
        """Of a node that is worth one more row in a pass."""
        return 0.7 * self._pass_seconds / _KNEE * market.tokens_per_second / max(self._yield(number), 0.05)

    def allows(self, market: Market, number: int, mass: float, rows: int, backlog: int, steps_left: float) -> bool:
        """`mass` sums the chances of the pass's nodes. The `backlog` is run first, and serves all the steps left."""
        worth = self._yield(number) * mass / market.tokens_per_second - self._pass_seconds * _slowdown(rows)
        affordable = steps_left * min(_SERIES * worth, _MOST_AT_STAKE * market.plain_seconds)
        if affordable > backlog * self._row_seconds:
            self._steps_since_profit = 0
            self._allowance = min(self._allowance, _ALLOWANCE)
            return True
        loss = (backlog * self._row_seconds - worth) / market.plain_seconds
        if loss > self._allowance:
            return False
        self._allowance -= loss
        return True

    def record_pass(self, number: int, mass: float, gain: float, rows: int, seconds: float) -> None:
        number = min(number, len(self._gains) - 1)
        self._gains[number] += gain - _RECENT * self._gains[number]
        self._masses[number] += mass - _RECENT * self._masses[number]
        seconds /= _slowdown(rows)
        first = min(seconds, self._most_at_first)
        self._pass_seconds = _follow(self._pass_seconds, seconds) if self._timed_passes else first
        self._timed_passes = True

    def record_backlog(self, rows: int, seconds: float) -> None:
        seconds /= _slowdown(rows) * _KNEE
        first = min(seconds, self._most_at_first / _KNEE)
        self._row_seconds = _follow(self._row_seconds, seconds) if self._timed_rows else first
        self._timed_rows = True

    def _yield(self, number: int) -> float:
        number = min(number, len(self._gains) - 1)
        return max(self._gains[number] / self._masses[number], 0.0)


def _slowdown(rows: int) -> float:
    return math.hypot(1, rows / _KNEE)


def _follow(usual: float, seconds: float) -> float:
    """A pass that was slow may have been interrupted, but one that was fast was fast."""
    return min(usual + 0.2 * (min(seconds, 2 * usual) - usual), 1.25 * seconds)
