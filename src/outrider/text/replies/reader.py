"""Read text that is still arriving.

A read is a generator that yields while it lacks text. A parser built from reads is plain sequential code, which
cannot tell how its input was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Reader:
    """A cursor that only moves forward, and remembers what it passed in case that has to become content."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._passed: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def release(self) -> str:
        """The text read since the last release."""
        passed = "".join(self._passed)
        self._passed.clear()
        return passed

    def advance(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self._passed.append(piece)
        return piece

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str) -> Read[bool]:
        """Pass `literal` if it comes next."""
        while not self._text.startswith(literal, self._at):
            if self.ended or not self._may_start(literal, self._at):
                return False
            yield
        self.advance(len(literal))
        return True

    def take_closing(self, literal: str) -> Read[bool]:
        """As `take`, but also pass a `literal` that the end of the reply cut short."""
        if (yield from self.take(literal)):
            return True
        if self.ended and self._may_start(literal, self._at):
            self.advance(len(literal))
            return True
        return False

    def run(self, characters: re.Pattern[str], sink: Sink) -> Read[None]:
        """Pass a run of characters. The pattern is a starred character class."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match
            sink(self.advance(match.end() - self._at))
            if self._at < len(self._text):
                return

    def word(self, characters: re.Pattern[str]) -> Read[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def space(self) -> Read[str]:
        return self.word(_SPACE)

    def until(self, marker: str | None, sink: Sink) -> Read[bool]:
        """Hand `sink` the text before `marker`, and pass the marker. False if the reply ends first."""
        while True:
            found = self._text.find(marker, self._at) if marker else -1
            sink(self.advance((found if found >= 0 else self._settled(marker)) - self._at))
            self.release()
            if marker and found >= 0:
                self.advance(len(marker))
                return True
            if self.ended:
                return False
            yield

    def _settled(self, marker: str | None) -> int:
        end = len(self._text)
        if not marker or self.ended:
            return end
        return next((at for at in range(max(self._at, end - len(marker)), end) if self._may_start(marker, at)), end)

    def _may_start(self, literal: str, at: int) -> bool:
        return literal.startswith(self._text[at : at + len(literal)])
