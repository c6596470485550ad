"""Finds stop strings in a text that arrives a character at a time, with the Aho-Corasick algorithm."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False, repr=False)
class StopState:
    """The longest end of a text that starts a stop string."""

    length: int
    strings: range  # the indices of the sorted stop strings that start with it
    fallback: "StopState | None" = None  # the next longest such end
    match: str | None = None  # the longest stop string that the text ends with
    num_held: int = 0  # the length of the longest end that more text could make into a stop string
    children: dict[str, "StopState"] = field(default_factory=dict)


class StopStrings:
    """The automaton of some stop strings. States are made when a text first reaches them, so long lists cost little.

    Answers on any thread may share one.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(set(strings))
        self._contained: dict[str, bool] = {}
        self.start = StopState(0, range(len(self._strings)))

    def contain(self, text: str) -> bool:
        """Whether `text` is part of any stop string."""
        if text not in self._contained:
            self._contained[text] = any(text in string for string in self._strings)
        return self._contained[text]

    def after(self, state: StopState, letter: str) -> StopState:
        missing: list[tuple[StopState, range]] = []
        parent: StopState | None = state
        while parent is not None and letter not in parent.children:
            if strings := self._going_on(parent, letter):
                missing.append((parent, strings))
            parent = parent.fallback
        state = self.start if parent is None else parent.children[letter]
        for parent, strings in reversed(missing):  # shortest first, since each is the fallback of the next
            length, first, last = parent.length + 1, self._strings[strings[0]], self._strings[strings[-1]]
            match = first if len(first) == length else state.match
            num_held = length if len(last) > length else state.num_held
            state = parent.children[letter] = StopState(length, strings, state, match, num_held)
        return state

    def _going_on(self, state: StopState, letter: str) -> range:
        """Those of the state's strings whose next character is `letter`."""
        key, bounds = itemgetter(slice(state.length, state.length + 1)), (state.strings.start, state.strings.stop)
        return range(
            bisect_left(self._strings, letter, *bounds, key=key), bisect_right(self._strings, letter, *bounds, key=key)
        )
