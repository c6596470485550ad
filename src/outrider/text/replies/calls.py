"""Reads text that is still arriving: first the `Reader`, and then tool calls written as JSON and as XML.

A `Read` is a generator that yields while it waits for more text, and returns its result. A parser built from reads is
plain sequential code, whose output does not depend on how its input was split.
"""

import json
import re
from collections.abc import Callable, Container, Generator
from typing import Any, TypeVar

from outrider.text.replies.events import EventWriter
from outrider.text.replies.tools import Schema

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")

_ARGUMENT_KEYS = ("arguments", "parameters")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")

_NAME = re.compile(r"[^<>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Reader:
    """A cursor that only moves forward. It keeps the text that it passes, which is content if it proves no call."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._passed: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def release(self) -> str:
        """The text read since the last release."""
        passed = "".join(self._passed)
        self._passed.clear()
        return passed

    def advance(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self._passed.append(piece)
        return piece

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str) -> Read[bool]:
        """Pass `literal` if it comes next."""
        while not self._text.startswith(literal, self._at):
            if self.ended or not self._may_start(literal, self._at):
                return False
            yield
        self.advance(len(literal))
        return True

    def take_closing(self, literal: str) -> Read[bool]:
        """As `take`, but also pass a `literal` that the end of the reply cut short."""
        if (yield from self.take(literal)):
            return True
        if self.ended and self._may_start(literal, self._at):
            self.advance(len(literal))
            return True
        return False

    def run(self, characters: re.Pattern[str], sink: Sink) -> Read[None]:
        """Pass a run of characters. The pattern is a starred character class."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match
            sink(self.advance(match.end() - self._at))
            if self._at < len(self._text):
                return

    def word(self, characters: re.Pattern[str]) -> Read[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def space(self) -> Read[str]:
        return self.word(_SPACE)

    def until(self, marker: str | None, sink: Sink) -> Read[bool]:
        """Hand `sink` the text before `marker`, and pass the marker. False if the reply ends first."""
        while True:
            found = self._text.find(marker, self._at) if marker else -1
            sink(self.advance((found if found >= 0 else self._settled(marker)) - self._at))
            self.release()
            if marker and found >= 0:
                self.advance(len(marker))
                return True
            if self.ended:
                return False
            yield

    def _settled(self, marker: str | None) -> int:
        """Where the text ends that cannot be the start of `marker`."""
        end = len(self._text)
        if not marker or self.ended:
            return end
        return next((at for at in range(max(self._at, end - len(marker)), end) if self._may_start(marker, at)), end)

    def _may_start(self, literal: str, at: int) -> bool:
        return literal.startswith(self._text[at : at + len(literal)])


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
    name = _decode(fields.get("name", ""))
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


def read_xml_call(reader: Reader, out: EventWriter, schemas: dict[str, Schema]) -> Read[bool]:
    """Read one <function=...> element. False means that the reader's unreleased text is not a call."""
    name = yield from _read_tag(reader, "<function=")
    if not name:
        return False
    out.start_call(name)
    out.arguments("{")
    reader.release()
    schema = schemas.get(name, {})
    properties = schema.get("properties", {})
    separator = ""
    while key := (yield from _read_tag(reader, "<parameter=")):
        out.arguments(f"{separator}{_dump(key)}: ")
        separator = ", "
        closed = yield from _read_parameter(reader, out, _types(properties.get(key), schema))
        reader.release()
        if not closed:
            return True
    if not (yield from reader.peek()):
        # The object stays open, so that a call that was cut off cannot pass for a whole one.
        reader.release()
        return True
    out.arguments("}")
    if (yield from reader.take_closing("</function>")):
        reader.release()
    return True


def _read_tag(reader: Reader, opening: str) -> Read[str]:
    yield from reader.space()
    if not (yield from reader.take_closing(opening)):
        return ""
    name = yield from reader.word(_NAME)
    return name.strip() if (yield from reader.take(">")) else ""


def _read_parameter(reader: Reader, out: EventWriter, types: set[str]) -> Read[bool]:
    if types == {"string"}:
        out.arguments('"')
        closed = yield from _read_text(reader, lambda piece: out.arguments(_dump(piece)[1:-1]))
        out.arguments('"' if closed else "")
        return closed
    pieces: list[str] = []
    closed = yield from _read_text(reader, pieces.append)
    out.arguments(_typed("".join(pieces), types))
    return closed


def _read_text(reader: Reader, sink: Sink) -> Read[bool]:
    """Read a parameter's value, without the one newline on each side that belongs to the tags."""
    held = ""

    def without_last_newline(piece: str) -> None:
        nonlocal held
        text = held + piece
        held = "\n" if text.endswith("\n") else ""
        sink(text.removesuffix("\n"))

    yield from reader.take("\n")
    return (yield from reader.until("</parameter>", without_last_newline))


def _typed(text: str, types: set[str]) -> str:
    """An XML parameter's text as JSON, of a type that its schema allows, or else as a string."""
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        kind = _TYPE_NAMES[type(value)]
        allowed = "string" not in types or kind in types or (kind == "integer" and "number" in types)
        return _dump(value if allowed and kind != "string" else text)
    except (ValueError, RecursionError):
        return _dump(text)


def _types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, through unions and references."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        types.update(str(name) for name in _as_list(node.get("type")))
        types.update(_TYPE_NAMES[type(value)] for value in _as_list(node.get("enum")) + _as_list(node.get("const")))
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(node.get(key))
        if isinstance(node.get("$ref"), str):
            target: Any = root
            for part in node["$ref"].split("/")[1:]:
                target = target.get(part) if isinstance(target, dict) else None
            pending.append(target)
    return types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
