"""What the reports of `bench` and `check` share."""

from collections.abc import Sequence
from typing import Any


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
