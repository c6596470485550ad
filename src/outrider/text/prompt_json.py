"""Cutting a prompt file in JSON or JSON Lines into rows."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from outrider.config import checks
from outrider.text.prompt_rows import READ_FIELDS, SHARED_FIELDS, field_name, has_prompt, is_conversation
from outrider.text.text_files import LineError

TOO_DEEP = "the JSON is nested too deeply; flatten it"

# Narrow enough to leave a prompt such as "[INST] Hello" or "{name} is" alone.
_START = re.compile(r"""\s*(\{\s*["'][^\n]*?["']\s*:|\[\s*["{\[\]])""")
_WRAPPERS = ("prompts", "questions", "data", "rows", "items", "examples", "records", "requests", "instances")
_GAP = re.compile(r"[\s,:]*")


def starts_as_json(text: str) -> bool:
    """Whether the first line shows the file to be JSON. A question about JSON does not, nor a value above prose."""
    if not _START.match(text):
        return False
    first, _, rest = (part.strip() for part in text.lstrip().partition("\n"))
    try:
        values = [value for _, value in _values(first, 0)]
    except LineError:  # The line opens a longer document, is a damaged row, or is prose.
        return (first.endswith(tuple('{}[],:"')) and not _is_followed_by_prose(first)) or _is_json(text)
    return not rest or rest[0] in '{["' or has_prompt(values[0]) or is_conversation(values[0])


def _is_followed_by_prose(line: str) -> bool:
    try:
        end = json.JSONDecoder().raw_decode(line)[1]
    except (ValueError, RecursionError):
        return False
    return not line[end:].lstrip(", \t").startswith(("{", "["))


def _is_json(text: str) -> bool:
    try:
        return bool(list(_values(text, 0)))
    except LineError:
        return False


def json_rows(text: str, warn: Callable[[str], None]) -> tuple[list[tuple[int, Any]], dict[str, Any]]:
    """Each row with its first line, and the fields that a wrapper gives to all of them.

    The rows are those inside a lone list or object, or else every top-level value.
    """
    values, shared = list(_values(text, 0)), dict[str, Any]()
    if len(values) == 1:
        [(start, value)] = values
        if isinstance(value, dict) and (frame := _frame_rows(value)):
            values = [(start, row) for row in frame]
        elif isinstance(value, dict) and (key := _rows_key(value, warn)):
            shared = {name: item for name, item in value.items() if field_name(name) in SHARED_FIELDS}
            members = list(_values(text, start + 1, closer="}"))  # Keys and values come in turn.
            start, value = next(
                item for (_, name), item in zip(members[::2], members[1::2], strict=True) if name == key
            )
        if isinstance(value, list) and not is_conversation(value):
            values = list(_values(text, start + 1, closer="]"))
    rows, line, counted = [], 1, 0
    for start, value in values:
        line += text.count("\n", counted, start)
        counted = start
        rows.append((line, value))
    return rows, shared


def _rows_key(wrapper: dict[str, Any], warn: Callable[[str], None]) -> str | None:
    """The key of the list of rows, if the object is a wrapper around one."""
    keys = [key for key, value in wrapper.items() if field_name(key) in _WRAPPERS and isinstance(value, list)]
    if keys and has_prompt(wrapper):
        warn(f"it is read as one row, and its list {keys[0]!r} is not read. If that holds the prompts, keep only it")
        return None
    if len(keys) != 1:
        return None
    for key, value in wrapper.items():
        could_matter = isinstance(value, list) or has_prompt(value) or field_name(key) == "instructions"
        if value and could_matter and key != keys[0] and field_name(key) not in SHARED_FIELDS:
            warn(f"the rows are taken from {keys[0]!r}, and {key!r} is not read")
    return keys[0]


def _frame_rows(frame: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a table as pandas writes it: by column, by row label, or split into `columns` and `data`."""
    match frame:
        case {"columns": list(names), "data": list(data)} if all(isinstance(name, str) for name in names):
            is_even = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
            return [dict(zip(names, cells, strict=True)) for cells in data] if is_even else None
    parts = list(frame.values())
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if not has_prompt(frame):
        rows = frame if all(map(has_prompt, parts)) and "params" not in frame else {}
    elif all(part.keys() == parts[0].keys() for part in parts) and (parts[1:] or all(map(str.isdecimal, parts[0]))):
        rows = {label: {name: column[label] for name, column in frame.items()} for label in parts[0]}
    else:
        return None
    if list(rows) == list(map(str, range(len(rows)))):
        return list(rows.values())
    return [row if "id" in map(field_name, row) else {"id": label, **row} for label, row in rows.items()]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        is_lost = key in members and members[key] != value
        if is_lost and (
            field_name(key) in {*READ_FIELDS, *_WRAPPERS, "content"} or has_prompt(value) or key.isdecimal()
        ):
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
    # The parser notices a cut-off row only on the next line, so a row is named by its first line. In a document that
    # spans many lines, the parser's own position is more useful.
    is_row = re.compile(r'\{ *"|\[ *[{"]').match(text, start)
    place = f"line {error.lineno}, column {error.colno}"
    return LineError(
        line if is_row else error.lineno,
        f"is not valid JSON ({error.msg.removesuffix(' at')} at {place}); correct or remove it",
    )
