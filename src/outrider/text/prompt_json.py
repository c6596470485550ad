"""Split JSON and JSON Lines text into rows, each with the line where it starts."""

import json
import re
from collections.abc import Iterator
from typing import Any

from outrider.config import checks
from outrider.text.file_text import LineError
from outrider.text.prompt_rows import PROMPT_FIELDS, READ_FIELDS, field_name, is_conversation

TOO_DEEP = "the JSON is nested too deeply; flatten it"

_WRAPPERS = ("prompts", "questions", "data", "rows", "items", "examples", "records", "requests", "instances")
_GAP = re.compile(r"[\s,:]*")


def json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """The items of a lone list, or of the list in a lone wrapper object; otherwise every top-level value."""
    values = list(_values(text, 0))
    if len(values) == 1:
        [(start, value)] = values
        if isinstance(value, dict):
            start, value = _unwrap(text, start, value)
        if isinstance(value, list) and not is_conversation(value):
            values = list(_values(text, start + 1, closer="]"))
    line, counted = 1, 0
    for start, value in values:
        line += text.count("\n", counted, start)
        counted = start
        yield line, value


def _unwrap(text: str, start: int, wrapper: dict[str, Any]) -> tuple[int, Any]:
    keys = [key for key, value in wrapper.items() if field_name(key) in _WRAPPERS and isinstance(value, list)]
    if len(keys) != 1 or any(field_name(key) in PROMPT_FIELDS for key in wrapper):
        return start, wrapper
    members = list(_values(text, start + 1, closer="}"))  # keys and values in turn
    return next(member for (_, key), member in zip(members[::2], members[1::2], strict=True) if key == keys[0])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value and field_name(key) in {*READ_FIELDS, *_WRAPPERS, "content"}:
            raise ValueError(f"{key!r} appears twice in one object; keep one")
        members[key] = value
    return members


def _values(text: str, position: int, closer: str | None = None) -> Iterator[tuple[int, Any]]:
    """The offset and value of each JSON value from `position`, up to `closer` or the end."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_int=checks.json_integer)
    while True:
        gap = _GAP.match(text, position)
        assert gap is not None
        start = gap.end()
        if start == len(text) or text[start] == closer:
            return
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _fault(text, start, error) from None
        yield start, value


def _fault(text: str, start: int, error: Exception) -> LineError:
    line = text.count("\n", 0, start) + 1
    if isinstance(error, RecursionError):
        return LineError(line, TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return LineError(line, str(error))
    # A cut-off row is noticed only on the line after it. In a document of many lines, the place noticed is the best.
    is_row = re.compile(r'\{ *"|\[ *[{"]').match(text, start)
    place = f"line {error.lineno}, column {error.colno}"
    return LineError(
        line if is_row else error.lineno,
        f"is not valid JSON ({error.msg.removesuffix(' at')} at {place}); correct or remove it",
    )
