"""How deep and how large a tree to grow on the device. The host never sees it grow, so it settles this first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider.protocols import Market

_DECAY = 0.998  # for each step. As a size's record fades, hope takes over, and it is tried again
_HOPE = 2.0  # tries that the first guess counts as
_RECENT = 0.2


class Size(NamedTuple):
    depth: int
    num_nodes: int  # for each request
    tokens: float = 0.0  # expected of them in the whole batch


class Sizer:
    """Keeps the chance that a step accepts a grown node at each depth, among the n likeliest, for each n.

    Nodes are in order of likelihood, so one step also tells what every smaller tree would have yielded.
    """

    def __init__(self, max_depth: int, max_nodes: int) -> None:
        self._depths, self._counts = np.arange(1, max_depth + 1)[:, None], np.arange(max_nodes + 1)
        each = 0.7 + 0.2 * np.log1p(self._counts) / np.log1p(max_nodes)
        self._hoped = _HOPE * each**self._depths * (self._counts >= self._depths)
        self._hits, self._tries = np.zeros_like(self._hoped), np.zeros_like(self._hoped)
        self._pass_seconds: dict[int, float] = {}  # by the binary length of the number of requests

    def choose(self, market: Market, num_requests: int, num_bought: int, most_nodes: int) -> Size | None:
        """The best size beside the drafts that are already bought, or None if growing does not pay."""
        self._hits *= _DECAY
        self._tries *= _DECAY
        costs = np.array(market.row_costs[num_bought::num_requests][: min(most_nodes + 1, len(self._counts))])
        chances = ((self._hits + self._hoped) / (self._tries + _HOPE))[:, : len(costs)]
        tokens = num_requests * np.maximum.accumulate(chances.cumsum(0), axis=1)
        seconds = self._pass_seconds.get((num_requests - 1).bit_length(), 0.0) * (self._depths + 1)
        worth = tokens - (costs - costs[0]) - seconds * market.tokens_per_second
        level, count = divmod(int(worth.argmax()), len(costs))
        return Size(level + 1, count, float(tokens[level, count])) if worth[level, count] > 0 else None

    def score(self, depth: int, num_nodes: int, accepted: Sequence[tuple[int, int]]) -> None:
        """Learn from one tree. Each accepted node is its depth and its rank among the grown nodes, both from 1."""
        self._tries[:depth, : num_nodes + 1] += 1
        for level, rank in accepted:
            self._hits[level - 1, rank : num_nodes + 1] += level <= depth

    def charge(self, num_requests: int, depth: int, seconds: float) -> None:
        """Starting and finishing a tree count as one more pass. A slow one may have been interrupted."""
        key, seconds = (num_requests - 1).bit_length(), seconds / (depth + 1)
        usual = self._pass_seconds.get(key, seconds)
        self._pass_seconds[key] = min(usual + _RECENT * (min(seconds, 2 * usual) - usual), 1.25 * seconds)
