"""Checks on single values. Each returns the value in its plain Python type, or raises a ValueError that names it."""

import dataclasses
import difflib
import math
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self


class UnknownOptionError(ValueError, TypeError):
    """An option that does not exist: a ValueError like all bad input, and a TypeError like any bad keyword."""


class KnownKeywords:
    """Base of a dataclass whose constructor answers an unknown keyword with the nearest known one."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls) if field.init]  # type: ignore[arg-type]
        refuse_unknown(cls.__name__, keywords, known)
        return super().__new__(cls)


def refuse_unknown(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            remedy = f"did you mean {close[0]!r}?" if close else f"its options are {', '.join(sorted(known))}"
            raise UnknownOptionError(f"{owner} has no option {name!r}; {remedy}")


def invalid(name: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and _within(int(value), low, high):
        return int(value)
    raise invalid(name, f"an integer{_bounds(low, high)}", value)


def json_integer(digits: str) -> int:
    """For `parse_int`. Python refuses thousands of digits, with advice that only a programmer can follow."""
    try:
        return int(digits)
    except ValueError:
        raise ValueError(f"a number has {len(digits):,} digits; shorten it") from None


def optional_integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int | None:
    return None if value is None else integer(name, value, low, high)


def number(name: str, value: object, low: float | None = None, high: float | None = None) -> float:
    result = _finite(value)
    if result is None or not _within(result, low, high):
        raise invalid(name, f"a finite number{_bounds(low, high)}", value)
    return result


def positive(name: str, value: object, high: float | None = None) -> float:
    result = _finite(value)
    if result is None or result <= 0 or not _within(result, None, high):
        raise invalid(name, "a finite number above 0" + ("" if high is None else f" and at most {high}"), value)
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, "true or false", value)
    return value


def optional_text(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise invalid(name, "a string", value)
    return value


def location(name: str, value: object, wanted: str = "a Hub id or a folder") -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise invalid(name, wanted, value)
    return text


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def items(name: str, value: object, wanted: str) -> tuple[object, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, wanted, value)
    return tuple(value)


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def _within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)


def _bounds(low: float | None, high: float | None) -> str:
    if low is None:
        return "" if high is None else f" of at most {high}"
    return f" of at least {low}" if high is None else f" from {low} to {high}"
