"""Read calls written as `<function=name><parameter=key>value</parameter></function>`, and turn them into JSON."""

import json
import re
from typing import Any

from outrider.text.replies.events import EventWriter
from outrider.text.replies.reader import Read, Reader, Sink
from outrider.text.replies.tools import Schema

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


def read_xml_call(reader: Reader, out: EventWriter, schemas: dict[str, Schema]) -> Read[bool]:
    """If False, what the reader holds is no call."""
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
    """One newline on each side of a value belongs to the tags."""
    held = ""

    def without_last_newline(piece: str) -> None:
        nonlocal held
        text = held + piece
        held = "\n" if text.endswith("\n") else ""
        sink(text.removesuffix("\n"))

    yield from reader.take("\n")
    return (yield from reader.until("</parameter>", without_last_newline))


def _typed(text: str, types: set[str]) -> str:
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
