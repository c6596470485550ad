"""Ends an answer's reasoning once it has used its `thinking_token_budget`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class ReasoningMarks(NamedTuple):
    """The text around a model's reasoning. It is followed as text, since one mark can be spelled in several ways."""

    start: str
    end: str
    is_open: bool  # Whether the prompt has already written `start`.
    closing: Sequence[int]  # The tokens that end the reasoning by force.


class ReasoningBudget:
    """Counts the tokens of an answer's first block of reasoning."""

    def __init__(self, marks: ReasoningMarks, budget: int, spell: Callable[[int], str]) -> None:
        self._marks, self._budget, self._spell = marks, budget, spell
        self.restart()

    def restart(self) -> None:
        self._count = 0 if self._marks.is_open else None
        self._tail, self.is_over = "", False

    @property
    def forced(self) -> int | None:
        """The token that must come next, if any."""
        if self.is_over or self._count is None or self._count < self._budget:
            return None
        return self._marks.closing[self._count - self._budget]

    def advance(self, token: int) -> None:
        if self.is_over:
            return
        marks, forced, text = self._marks, self.forced, self._tail + self._spell(token)
        if self._count is None:
            self._count = 0 if marks.start in text else None
        elif forced is None:
            self._count, self.is_over = self._count + 1, marks.end in text
        elif token == forced:  # A grammar may have forbidden it, in which case it is tried again.
            self._count += 1
            self.is_over = self._count == self._budget + len(marks.closing)
        self._tail = text[-max(len(marks.start), len(marks.end)) :]
