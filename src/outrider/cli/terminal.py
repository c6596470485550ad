"""Writing to the terminal. Text from a model or a file is never read as markup or as control sequences."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

GREEN, DIM = "32", "2"

# C0 and C1 controls, but for tab and line feed. A carriage return could overwrite what is already shown.
_CONTROLS: dict[int, str] = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): ""}


def write(text: str, colour: str | None = None) -> None:
    """Write a result to standard output. A pipe or a file gets the text exactly."""
    _write(sys.stdout, text, colour)


def note(text: str, colour: str | None = None) -> None:
    """Write a line to standard error."""
    _write(sys.stderr, text, colour, end="\n")


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def neutralise(text: str) -> str:
    return text.translate(_CONTROLS)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("outrider"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"outrider: warning: {record.getMessage()}")


def _write(stream: TextIO, text: str, colour: str | None, end: str = "") -> None:
    if stream.isatty():
        text = neutralise(text)
    stream.write(f"\x1b[{colour}m{text}\x1b[0m{end}" if colour and has_colour(stream) else text + end)
    stream.flush()


def number(value: object, form: str) -> str:
    return "-" if value is None else form.format(value)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Never wrapped or cut to the terminal's width, so that it can be pasted whole."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([row[0].ljust(first), *(cell.rjust(width) for cell, width in zip(row[1:], widths, strict=True))])
        for row in rows
    ]


def sampling_of(report: dict[str, Any]) -> str:
    sampling = report["sampling"]
    mode = f"temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedy"
    return f"{mode}, up to {sampling['max_tokens']} new tokens"
