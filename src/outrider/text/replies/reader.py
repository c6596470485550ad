"""Reads text that is still arriving.

A `Read` is a generator that yields while it waits for more text, and returns its result. A parser built from reads is
plain sequential code, whose output does not depend on how its input was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Reader:
    """A cursor that only moves forward. It keeps the text that it passes, which is content if it proves no call."""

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

    def until(self, markers: tuple[str, ...], sink: Sink) -> Read[str]:
        """Hand `sink` the text before the first of `markers`, and pass and return that one. "" if the reply ends."""
        while True:
            found = _any_of(markers).search(self._text, self._at)
            sink(self.advance((found.start() if found else self._settled(markers)) - self._at))
            self.release()
            if found:
                return self.advance(len(found[0]))
            if self.ended:
                return ""
            yield

    def unread(self, text: str) -> None:
        """Go back over `text`, which is the last that was read, and release whatever came before it."""
        self.release()
        if self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def _settled(self, markers: tuple[str, ...]) -> int:
        """Where the text ends that cannot be the start of a marker."""
        end = len(self._text)
        if not markers or self.ended:
            return end
        places = range(max(self._at, end - max(map(len, markers))), end)
        return next((at for at in places for marker in markers if self._may_start(marker, at)), end)

    def _may_start(self, literal: str, at: int) -> bool:
        return literal.startswith(self._text[at : at + len(literal)])


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
