"""Keeps the measured costs of passes between runs, so that a new process does not start by guessing them.

The file holds only times and the curve that was fitted to them, and nothing that depends on a text.
"""

import json
import platform
from contextlib import suppress
from hashlib import sha256
from time import monotonic
from typing import Any, Protocol

import psutil

from outrider.files import cache_folder, read_json, write_json

_VERSION = 1
_INTERVAL = 10.0  # seconds between two writes


class HasCosts(Protocol):
    def measured_costs(self) -> Any:
        """Something that JSON can hold, or None if too little has been measured."""

    def restore_costs(self, costs: Any) -> None:
        """Start from an earlier run's. For a value of another form it raises, and changes nothing."""


class SavedCosts:
    def __init__(self, settings: object, **parts: HasCosts) -> None:
        """`settings` is all that the costs depend on, beside the machine."""
        machine = platform.node(), platform.machine(), psutil.cpu_count()
        key = sha256(json.dumps([machine, settings]).encode()).hexdigest()[:32]
        self.path, self._parts, self._next_write = cache_folder() / "costs" / f"{key}.json", parts, 0.0
        self._saved: dict[str, Any] = {"format_version": _VERSION}
        # A missing or damaged file only means starting afresh.
        with suppress(ValueError, TypeError, LookupError, ArithmeticError):
            if (saved := read_json(self.path))["format_version"] == _VERSION:
                for name in parts.keys() & saved.keys():
                    parts[name].restore_costs(saved[name])
                self._saved = saved

    def save(self) -> None:
        """Call it when the engine falls idle."""
        if monotonic() < self._next_write:
            return
        if measured := {name: costs for name, part in self._parts.items() if (costs := part.measured_costs())}:
            self._next_write = monotonic() + _INTERVAL
            with suppress(OSError, ValueError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_json(self.path, self._saved | measured)
