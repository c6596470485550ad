"""Writing to the terminal: results, notes and tables.

Text from a model or a file is never read as markup or as control sequences.
"""

import errno
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from outrider.outputs import CompletionOutput

DEFAULT_MAX_TOKENS = 1024

GREEN, DIM = "32", "2"

# Escapes for the C0 and C1 controls except tab and line feed. A carriage return is dropped, as it overwrites text.
_CONTROLS: dict[int, str] = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): ""}


def write(text: str, colour: str | None = None) -> None:
    """Write a result to standard output. A pipe or a file gets the text exactly."""
    try:
        _write(sys.stdout, text, colour)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write to standard output ({cause_of(error)})") from None


def cause_of(error: OSError) -> str:
    """The system's own words for a failure, with the remedy if the disk is full."""
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"{error.strerror}; free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else cause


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
    """Align rows as a table. It is never wrapped or cut to the terminal's width, so that it can be pasted whole."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([row[0].ljust(first), *(cell.rjust(width) for cell, width in zip(row[1:], widths, strict=True))])
        for row in rows
    ]


def sampling_of(report: dict[str, Any]) -> str:
    sampling = report["sampling"]
    mode = f"temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedy"
    return f"{mode}, up to {sampling['max_tokens']} new tokens"


def write_report(report: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    write((json.dumps(report, indent=2) if as_json else as_text(report)) + "\n")


def speed_line(outputs: list[CompletionOutput]) -> str:
    """The speed of one prompt's answers, which are decoded together."""
    num_tokens = sum(len(output.token_ids) for output in outputs)
    num_decoded = num_tokens - len(outputs)
    num_steps = sum(output.metrics.num_steps for output in outputs)
    first = min(output.metrics.first_token_seconds for output in outputs)
    last = max(output.metrics.first_token_seconds + output.metrics.decode_seconds for output in outputs)
    parts = [counted(num_tokens, "token")]
    if num_steps and last > first:
        parts += [f"{num_decoded / (last - first):.1f} tokens/s", f"{num_decoded / num_steps:.2f} tokens/step"]
    return ", ".join([*parts, f"first token in {first:.2f} s"])
