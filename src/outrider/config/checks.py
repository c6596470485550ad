"""How an option is declared, and the checks of single values.

`option` declares a field of `SamplingParams` or `EngineOptions` with its help text and its check. The command line's
flags and the server's request fields are derived from those declarations. A check takes the option's name and value,
and returns the value as a plain Python type or raises an `InputError` that names the option.
"""

import dataclasses
import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, NamedTuple, Self, get_args

from outrider.errors import InputError


class UnknownOptionError(InputError, TypeError):
    """An option that does not exist: an InputError like all bad input, and a TypeError like any bad keyword."""


class Option(NamedTuple):
    """The declaration of one option. A bool, int, float or str is checked by its annotation and its bounds."""

    help: str  # One sentence for --help, where "{default}" is replaced by the default.
    metavar: str | None = None  # The placeholder in --help, unless it is the type's usual one.
    check: Callable[[str, Any], object] | None = None  # Replaces the check by annotation, and is also given None.
    ge: int | None = None
    gt: int | None = None  # Only for floats, and only 0.
    le: int | None = None
    repeats: bool = False  # Whether the flag may be given several times, to make a list.
    example: str | None = None  # Set if the flag's value is JSON. It is shown when that JSON is invalid.
    has_flag: bool = True
    # `options_of` reads these from the field.
    default: Any = None
    scalar: type | None = None  # bool, int, float or str, or None for any other type.
    nullable: bool = False


def option(default: Any, help: str, metavar: str | None = None, **details: Any) -> Any:
    """A dataclass field with an `Option` in its metadata."""
    return dataclasses.field(default=default, metadata={"option": Option(help, metavar, **details)})


@cache
def options_of(owner: type) -> dict[str, Option]:
    """The fields of a dataclass that were declared with `option`, by name."""
    options = {}
    for field in dataclasses.fields(owner):
        if "option" in field.metadata:
            types = set(get_args(field.type) if isinstance(field.type, UnionType) else [field.type])
            scalar = next((kind for kind in (bool, int, float, str) if types - {NoneType} == {kind}), None)
            options[field.name] = field.metadata["option"]._replace(
                default=field.default, scalar=scalar, nullable=NoneType in types
            )
    return options


def check_options(instance: Any) -> None:
    """Check each option of a frozen dataclass, and store its value in the checked form."""
    for name in options_of(instance.__class__):
        set_option(instance, name, getattr(instance, name))


def set_option(instance: Any, name: str, value: object) -> None:
    with blaming(name):
        object.__setattr__(instance, name, _checked(name, value, options_of(instance.__class__)[name]))


def _checked(name: str, value: object, declared: Option) -> object:
    if declared.check is not None:
        return declared.check(name, value)
    if declared.scalar is None or (value is None and declared.nullable):
        return value
    if declared.scalar is bool:
        return flag(name, value)
    if declared.scalar is str:
        return optional_text(name, value)
    if declared.gt is not None:
        assert declared.gt == 0
        return positive(name, value, declared.le)
    return (integer if declared.scalar is int else number)(name, value, declared.ge, declared.le)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Make `field` the faulty field of any `InputError` in the block, unless the error names a part of it."""
    try:
        yield
    except InputError as error:
        if top_level(error.field) != field:
            error.field = field
        raise


def top_level(field: str | None) -> str:
    """The option that a field is part of: "messages" for "messages[2].role"."""
    return (field or "").partition(".")[0].partition("[")[0]


class KnownKeywords:
    """Base of a dataclass whose constructor answers an unknown keyword with the nearest known one."""

    _other_keywords: ClassVar[Collection[str]] = ()  # `vllm_keywords.taking` sets it.

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls) if field.init]  # type: ignore[arg-type]
        refuse_unknown(cls.__name__, (name for name in keywords if name not in cls._other_keywords), known)
        return super().__new__(cls)


def refuse_unknown(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            remedy = f"did you mean {close[0]!r}?" if close else f"its options are {', '.join(sorted(known))}"
            raise UnknownOptionError(f"{owner} has no option {name!r}; {remedy}", name)


def invalid(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}", name)


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and _within(int(value), low, high):
        return int(value)
    raise invalid(name, f"an integer{_bounds(low, high)}", value)


def size(name: str, value: object) -> int:
    """A positive integer, or its text. As in vLLM, k, m, g and t are powers of 1,000, and their capitals of 1,024."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    if found := re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30}(?=[kmgt]))?)([kmgtKMGT]?)", value.strip()):
        digits, suffix = found.groups()
        unit = (1000 if suffix.islower() else 1024) ** ("kmgt".index(suffix.lower()) + 1) if suffix else 1
        if (result := int(Fraction(digits) * unit)) >= 1:
            return result
    raise invalid(name, "an integer of at least 1, or a size such as 8k (8,000), 8K (8,192) or 1.5g", value)


def optional_size(name: str, value: object) -> int | None:
    return None if value is None else size(name, value)


def json_integer(digits: str) -> int:
    """A `parse_int` for `json.loads`. It rewords Python's error for huge numbers, which is meant for programmers."""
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
