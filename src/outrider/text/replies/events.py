"""What a reply parser reports."""

from dataclasses import dataclass
from typing import Protocol

from outrider.text.markers import Thinking as Thinking


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """A new tool call. The calls of a reply count from 0."""

    index: int
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of a call's arguments, as JSON text."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments


class ReplyParser(Protocol):
    """Parses one reply. The joined events do not depend on how the text is split."""

    def feed(self, text: str) -> list[Event]:
        """The events that `text` settles. Text that may still turn out to be a marker is held back."""

    def finish(self) -> list[Event]:
        """The events for whatever was held back."""


class EventWriter:
    """Collects a parser's events, and drops the whitespace that only separates reasoning, content and calls."""

    def __init__(self, *, expects_calls: bool) -> None:
        self.num_calls = 0
        self._expects_calls = expects_calls
        self._events: list[Event] = []
        self._has_reasoning = self._has_content = self._trims_start = False
        self._reasoning_space: list[str] = []
        self._content_space: list[str] = []

    def start_reasoning(self) -> None:
        self._trims_start = True

    def reasoning(self, text: str) -> None:
        text = _hold_trailing_space(text if self._has_reasoning else text.lstrip(), self._reasoning_space)
        if text:
            self._has_reasoning = True
            self._events.append(Reasoning(text))

    def content(self, text: str) -> None:
        if self._expects_calls:
            text = _hold_trailing_space(text, self._content_space)
        if self._trims_start and not self._has_content:
            text = text.lstrip()
        if text:
            self._has_content = True
            self._events.append(Content(text))

    def start_call(self, name: str) -> None:
        self._events.append(CallStart(self.num_calls, name))
        self.num_calls += 1
        self._trims_start = True

    def arguments(self, text: str) -> None:
        if text:
            self._events.append(CallArguments(self.num_calls - 1, text))

    def finish(self) -> None:
        if not self.num_calls:
            self._expects_calls = False
            self.content("".join(self._content_space))
        self._content_space.clear()

    def drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events


def _hold_trailing_space(text: str, held: list[str]) -> str:
    """The text that can be sent now. Trailing whitespace waits in `held` until more text follows it."""
    body = text.rstrip()
    if not body:
        held.append(text)
        return ""
    released = "".join(held) + body
    held[:] = [text[len(body) :]]
    return released
