"""The markers around a model's reasoning, and where a prompt leaves off with respect to them."""

import re
from dataclasses import dataclass

_ASSISTANT_HEADER = re.compile(r"assistant\W{0,8}$", re.IGNORECASE)
_TURN_MARKER = re.compile(r"<[|｜]|</s>|\[/INST\]")


@dataclass(frozen=True)
class Thinking:
    """Reasoning that starts with `start`, unless the prompt wrote that and `is_open` is set, and ends with `end`."""

    start: str = "<think>"
    end: str = "</think>"
    is_open: bool = False

    def after(self, prompt_tail: str) -> "Thinking | None":
        """The reasoning that may follow a prompt; None if the prompt has closed it."""
        if prompt_tail.rstrip().endswith(self.end):
            return None
        before, found, rest = prompt_tail.rpartition(self.start)
        # A marker that a user's message merely mentions opens nothing.
        is_prefill = _ASSISTANT_HEADER.search(before[-32:]) and not _TURN_MARKER.search(rest)
        if not found or (rest.strip() and not is_prefill):
            return self
        return None if self.end in rest else Thinking(self.start, self.end, is_open=True)
