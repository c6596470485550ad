"""Which replica gets a prompt: the one where the work ahead of it, and its own, is least."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.batch import PAGE_SIZE

_LONGEST_GUESS = 256  # tokens of an answer: max_tokens is often far above what is written
_WASTE = 2  # a prompt token that another replica holds delays this answer, and takes its time from others too


def page_keys(tokens: Sequence[int], scope: object) -> list[int]:
    """One for each full page, covering the scope and all up to that page's end. A collision only costs a miss."""
    keys, key = [], hash(scope)
    for start in range(0, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        keys.append(key := hash((key, *tokens[start : start + PAGE_SIZE])))
    return keys


def answer_work(max_tokens: int) -> int:
    return min(max_tokens, _LONGEST_GUESS)


@dataclass(eq=False)
class Lane:
    """What the front believes of one replica. It is never asked, so a slow one delays no choice."""

    index: int
    capacity: int  # answers in one batch
    num_kept_pages: int  # about what its prefix cache keeps; 0 if it has none
    num_answers: int = 0
    num_routed: int = 0
    work: int = 0  # tokens that it has yet to read or write
    last_turn: int = 0
    _pages: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently used first

    @property
    def has_room(self) -> bool:
        return self.num_answers < self.capacity

    def num_cached(self, keys: Sequence[int]) -> int:
        return PAGE_SIZE * next((index for index, key in enumerate(keys) if key not in self._pages), len(keys))

    def remember(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives what follows it
            self._pages[key] = None
            self._pages.move_to_end(key)
        while len(self._pages) > self.num_kept_pages:
            self._pages.popitem(last=False)


def choose(lanes: Sequence[Lane], keys: Sequence[int]) -> Lane:
    """Some lane must have room. Equals take turns."""
    with_room = (lane for lane in lanes if lane.has_room)
    best = min(with_room, key=lambda lane: (lane.work - _WASTE * lane.num_cached(keys), lane.last_turn))
    best.last_turn = max(lane.last_turn for lane in lanes) + 1
    return best
