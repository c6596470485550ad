"""Reads tool calls whose arguments stand between tags, as Qwen3-Coder and GLM write them.

Such a value has no quotes, so its type comes from the tool's schema.
"""

import json
import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from outrider.text.replies.events import EventWriter
from outrider.text.replies.literal_calls import PYTHON_WORDS, dump, literal_as_json
from outrider.text.replies.reader import Read, Reader, Sink
from outrider.text.replies.tools import NAME_RUN, Schema

_NAME = re.compile(r"[^<>\n]*")
_VALUE_ENDS = ("</parameter>", "<parameter=", "</function>", "</tool_call>")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def read_xml_call(reader: Reader, out: EventWriter, schemas: dict[str, Schema], *, any_name: bool) -> Read[bool]:
    """Read one <function=...> element. False means that the reader's unreleased text is not a call."""
    name = yield from _read_tag(reader, "<function=")
    if not name or not (any_name or name in schemas):
        return False
    out.start_call(name)
    out.arguments("{")
    reader.release()
    schema = schemas.get(name, {})
    properties = schema.get("properties", {})
    unseen, separator = set(properties), ""
    while key := (yield from _read_tag(reader, "<parameter=")):
        out.arguments(f"{separator}{dump(key)}: ")
        unseen.discard(key)
        separator = ", "
        read = partial(_read_text, reader, unseen if properties else None)
        closed = yield from _read_parameter(read, out, _types(properties.get(key), schema))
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


def read_glm_call(reader: Reader, out: EventWriter, schemas: dict[str, Schema]) -> Read[bool]:
    """Read a name, and pairs of <arg_key> and <arg_value>. False means that the unreleased text is not a call."""
    name = yield from reader.word(NAME_RUN)
    yield from reader.space()
    has_key = yield from reader.take("<arg_key>")
    if not name or not (has_key or (yield from reader.take("</tool_call>"))):
        return False
    if not has_key:
        reader.unread("</tool_call>")
    out.start_call(name)
    out.arguments("{")
    schema, separator = schemas.get(name, {}), ""
    while has_key:
        pieces: list[str] = []
        if not (yield from reader.until(("<arg_value>",), pieces.append)):
            return True
        key = "".join(pieces).partition("</arg_key>")[0].strip()
        out.arguments(f"{separator}{dump(key)}: ")
        separator = ", "
        types = _types(schema.get("properties", {}).get(key), schema)
        yield from _read_parameter(partial(reader.until, ("</arg_value>",)), out, types)
        yield from reader.space()
        has_key = yield from reader.take_closing("<arg_key>")  # This also holds at the end of a call that was cut off.
        reader.release()
    out.arguments("}")
    return True


def _read_tag(reader: Reader, opening: str) -> Read[str]:
    yield from reader.space()
    if not (yield from reader.take_closing(opening)):
        return ""
    name = yield from reader.word(_NAME)
    return name.strip() if (yield from reader.take(">")) else ""


def _read_parameter(read: Callable[[Sink], Read[str]], out: EventWriter, types: set[str]) -> Read[bool]:
    """Report the value that `read` finds, and say whether it was closed. Only a string can stream."""
    if types == {"string"}:
        out.arguments('"')
        closing = yield from read(lambda piece: out.arguments(dump(piece)[1:-1]))
        out.arguments('"' if closing else "")
    else:
        pieces: list[str] = []
        closing = yield from read(pieces.append)
        out.arguments(_typed("".join(pieces), types))
    return bool(closing)


def _read_text(reader: Reader, unseen: Container[str] | None, sink: Sink) -> Read[str]:
    """Read a parameter's value, without the one newline on each side that belongs to the tags, and return its end.

    Models sometimes leave out </parameter>. The value then ends at an `unseen` parameter, or with the call.
    """
    held = ""

    def without_last_newline(piece: str) -> None:
        nonlocal held
        text = held + piece
        held = "\n" if text.endswith("\n") else ""
        sink(text.removesuffix("\n"))

    yield from reader.take("\n")
    while (marker := (yield from reader.until(_VALUE_ENDS, without_last_newline))) == "<parameter=":
        key = yield from reader.word(_NAME)
        if unseen is None or key.strip() in unseen:
            reader.unread(marker + key)
            return marker
        without_last_newline(marker + key)
    if marker in ("", "</parameter>"):
        return marker
    # A closing tag is part of the value if the value's own closing tag follows before the next call.
    ahead = [marker]
    following = yield from reader.until(("</parameter>", "<function="), ahead.append)
    if following == "</parameter>":
        without_last_newline("".join(ahead))
    else:
        reader.unread("".join(ahead) + following)
    return marker


def _typed(text: str, types: set[str]) -> str:
    """A parameter's text as JSON, of a type that its schema allows, or else as a string."""
    for spelling in (PYTHON_WORDS.get(text.strip(), text), None):
        if spelling is None:  # Models also write lists and objects as Python does.
            spelling = literal_as_json(text) if types & {"array", "object"} else ""
        try:
            value = json.loads(spelling)
            kind = _TYPE_NAMES[type(value)]
            allowed = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            return dump(value if allowed and kind != "string" else text)
        except (ValueError, RecursionError):
            continue
    return dump(text)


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
