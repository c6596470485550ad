"""Reads tool calls that are written as JSON."""

import json
import re
from collections.abc import Container
from typing import Any

from outrider.text.replies.events import EventWriter
from outrider.text.replies.reader import Read, Reader, Sink
from outrider.text.replies.tools import NAME_RUN

_ARGUMENT_KEYS = ("arguments", "parameters")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")


def read_json_calls(reader: Reader, out: EventWriter, names: Container[str] | None = None) -> Read[bool]:
    """Read a list of calls, or calls in a row. False means that the reader's unreleased text is not a call.

    `names` is for text without a marker, where only a tool's name tells a call from an answer in JSON.
    """
    yield from reader.space()
    is_list = yield from reader.take("[")
    while True:
        yield from reader.space()
        if not (yield from _read_call(reader, out, names)):
            return False
        reader.release()
        yield from reader.space()
        if (yield from reader.take(",")) or (yield from reader.take(";")):
            yield from reader.space()
        if (yield from reader.peek()) != "{":
            break
    if is_list and (yield from reader.take("]")):
        reader.release()
    return True


def _read_call(reader: Reader, out: EventWriter, names: Container[str] | None) -> Read[bool]:
    if not (yield from reader.take("{")):
        return False
    fields: dict[str, str] = {}
    started = False
    while (key := (yield from _read_key(reader))) is not None:
        name = _name(fields, names)
        if name and not started and key in _ARGUMENT_KEYS and (yield from reader.peek()) == "{":
            started = True
            out.start_call(name)
            yield from read_value(reader, out.arguments)
            reader.release()
        else:
            pieces: list[str] = []
            yield from read_value(reader, pieces.append)
            fields[key] = "".join(pieces)
            if names is not None and not started and key == "name" and not _name(fields, names):
                return False
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
    closed = yield from reader.take("}")
    if started:
        return closed or not (yield from reader.peek())
    name, arguments = _name(fields, names), _late_arguments(fields)
    if not closed or not name or arguments is None:
        return False
    out.start_call(name)
    out.arguments(arguments)
    return True


def _name(fields: dict[str, str], names: Container[str] | None) -> str | None:
    name = _decode(fields.get("name") or fields.get("function", ""))  # Small models often write the second.
    return name if isinstance(name, str) and (names is None or name in names) else None


def _late_arguments(fields: dict[str, str]) -> str | None:
    """Arguments that could not stream: they came before the name, inside a string, or not at all."""
    text = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
    if text is None:
        return "{}" if fields.keys() <= {"name", "type", "id"} else None
    if text == "null":
        return "{}"
    if isinstance(inner := _decode(text), str):
        text = inner
    return text if isinstance(_decode(text), dict) else None


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _read_key(reader: Reader) -> Read[str | None]:
    yield from reader.space()
    if (yield from reader.peek()) != '"':
        return None
    pieces: list[str] = []
    yield from _read_string(reader, pieces.append)
    yield from reader.space()
    if not (yield from reader.take(":")):
        return None
    yield from reader.space()
    return _decode("".join(pieces))


def read_value(reader: Reader, sink: Sink) -> Read[None]:
    """Hand `sink` one JSON value as written. A "<" outside a string starts a marker, and so ends an unclosed value."""
    if (yield from reader.peek()) not in ('"', "{", "["):
        yield from reader.run(_SCALAR, sink)
        return
    depth = 0
    while (character := (yield from reader.peek())) not in ("", "<"):
        if character == '"':
            yield from _read_string(reader, sink)
        else:
            depth += 1 if character in "{[" else -1
            sink(reader.advance(1))
        if not depth:
            return
        yield from reader.run(_BETWEEN_STRINGS, sink)


def _read_string(reader: Reader, sink: Sink) -> Read[None]:
    sink(reader.advance(1))
    while True:
        yield from reader.run(_IN_STRING, sink)
        character = reader.advance(1)
        sink(character)
        if character != "\\":
            return
        yield from reader.peek()
        sink(reader.advance(1))


def read_mistral_call(reader: Reader, out: EventWriter) -> Read[bool]:
    """Read what follows [TOOL_CALLS]: a list of calls, or a name, perhaps an id, and the arguments."""
    yield from reader.space()
    if not (name := (yield from reader.word(NAME_RUN))):
        return (yield from read_json_calls(reader, out))
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.word(NAME_RUN)
    yield from reader.take("[ARGS]")
    yield from reader.space()
    if (yield from reader.peek()) != "{":
        return False
    out.start_call(name)
    yield from read_value(reader, out.arguments)
    reader.release()
    return True
