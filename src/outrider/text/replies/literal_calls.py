"""Reads tool calls whose arguments are literals other than JSON's, and reports them as JSON while they arrive.

Python's are written `[name(key='text')]`, and Gemma 4's `call:name{key:<|"|>text<|"|>}`. One reader serves both.
"""

import json
import re
import sys
from collections.abc import Container
from string import hexdigits
from typing import Any

from outrider.text.replies.events import EventWriter
from outrider.text.replies.reader import Read, Reader, Sink
from outrider.text.replies.tools import NAME_RUN

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 64  # Each level is a generator, which every piece of text passes through.
_GEMMA_QUOTE = '<|"|>'
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_KEYS = {"=": re.compile(r"""[^=,(){}\[\]<'"]*"""), ":": re.compile(r"[^:,{}<]*")}  # By what follows the key.
_BARE_VALUE = re.compile(r"[^,)\]}<]*")
_IN_QUOTES = re.compile(r"""[^'"\\]*""")
_ESCAPES = dict(zip("ntrbf\\'\"/\n", [*"\n\t\r\b\f\\'\"/", ""], strict=True))
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_python_calls(reader: Reader, out: EventWriter, names: Container[str] | None = None) -> Read[bool]:
    """Read a list of calls. False means that the reader's unreleased text is not a call.

    `names` is for text without a marker, where only a tool's name in a list tells a call from an answer.
    """
    yield from reader.space()
    if not (yield from reader.take("[")) and names is not None:
        return False
    while True:
        yield from reader.space()
        name = yield from reader.word(NAME_RUN)
        if not name or (names is not None and name not in names) or not (yield from reader.take("(")):
            return False
        # Arguments without names have no JSON form, so such a call stays text.
        key = yield from reader.word(_KEYS["="])
        if (yield from reader.peek()) != ("=" if key.strip() else ")"):
            return False
        reader.unread(key)
        if not (yield from _read_arguments(reader, out, name, "=", ")")):
            return True
        yield from reader.space()
        has_comma = yield from reader.take(",")
        yield from reader.space()
        if (yield from reader.take("]")) or not has_comma:
            reader.release()
            return True
        reader.release()


def read_gemma_call(reader: Reader, out: EventWriter) -> Read[bool]:
    yield from reader.space()
    if not (yield from reader.take("call:")):
        return False
    name = yield from reader.word(NAME_RUN)
    yield from reader.space()
    if not name or not (yield from reader.take("{")):
        return False
    yield from _read_arguments(reader, out, name, ":", "}")
    return True


def literal_as_json(text: str) -> str:
    """A whole text that is a Python list, tuple or dict, as JSON. Any other text gives ""."""
    reader, pieces = Reader(), list[str]()
    reader.add(text)
    reader.ended = True

    def read() -> Read[None]:
        is_whole = yield from _read_literal(reader, pieces.append, 0)
        yield from reader.space()
        if not is_whole or (yield from reader.peek()):
            pieces.clear()

    next(read(), None)
    return "".join(pieces) if text.lstrip()[:1] in _CLOSING else ""


def _read_arguments(reader: Reader, out: EventWriter, name: str, after_key: str, closing: str) -> Read[bool]:
    """Report a call. Its object stays open unless the arguments are whole, so that no client runs a part of it."""
    out.start_call(name)
    is_whole = yield from _read_items(reader, out.arguments, after_key, closing, 0)
    reader.release()
    return is_whole


def _read_items(reader: Reader, sink: Sink, after_key: str | None, closing: str, depth: int) -> Read[bool]:
    """Read the rest of a list, or of an object whose keys are followed by `after_key`."""
    sink("{" if after_key else "[")
    separator = ""
    while True:
        yield from reader.space()
        if (yield from reader.take(closing)):
            sink("}" if after_key else "]")
            return True
        if after_key is None:
            sink(separator)
        elif key := (yield from _read_key(reader, after_key)):
            sink(f"{separator}{key}: ")
        else:
            return False
        if not (yield from _read_literal(reader, sink, depth)):
            return False
        yield from reader.space()
        if not (yield from reader.take(",")) and (yield from reader.peek()) != closing:
            return False
        separator = ", "


def _read_key(reader: Reader, after_key: str) -> Read[str]:
    pieces: list[str] = []
    if (yield from _read_string(reader, pieces.append)) is None:
        pieces.append(dump((yield from reader.word(_KEYS[after_key])).strip()))
    yield from reader.space()
    return "".join(pieces) if (yield from reader.take(after_key)) else ""


def _read_literal(reader: Reader, sink: Sink, depth: int) -> Read[bool]:
    """Hand `sink` one value as JSON, and say whether it was whole. A word without quotes is a string."""
    yield from reader.space()
    if (is_closed := (yield from _read_string(reader, sink))) is not None:
        return is_closed
    if (opening := (yield from reader.peek())) in _CLOSING:
        reader.advance(1)
        after_key = ":" if opening == "{" else None
        return depth < _MAX_DEPTH and (yield from _read_items(reader, sink, after_key, _CLOSING[opening], depth + 1))
    word = (yield from reader.word(_BARE_VALUE)).strip()
    if not word or "(" in word or not (yield from reader.peek()):
        return False
    try:
        sink(dump(json.loads(PYTHON_WORDS.get(word, word))))
    except ValueError:
        sink(dump(word))
    return True


def _read_string(reader: Reader, sink: Sink) -> Read[bool | None]:
    """Whether the string that comes next was closed, or None if no string comes next."""

    def write(text: str) -> None:
        sink(dump(text)[1:-1])

    for quote in (_GEMMA_QUOTE, '"""', '"', "'"):
        if (yield from reader.take(quote)):
            sink('"')
            if quote == _GEMMA_QUOTE:
                is_closed = bool((yield from reader.until((quote,), write)))
            else:
                is_closed = yield from _read_quoted(reader, quote, write, sink)
            sink('"' if is_closed else "")
            return is_closed
    return None


def _read_quoted(reader: Reader, quote: str, write: Sink, sink: Sink) -> Read[bool]:
    """Read the rest of a Python string. A quote closes it only where a value can end, since models leave some bare."""
    while True:
        yield from reader.run(_IN_QUOTES, write)
        if (yield from reader.take(quote)):
            gap = yield from reader.space()
            if (yield from reader.peek()) in ("", *",:)]}"):
                return True
            write(quote + gap)
        elif (yield from reader.take("\\")):
            sink((yield from _read_escape(reader)))
        elif character := reader.advance(1):
            write(character)
        else:
            return False


def _read_escape(reader: Reader) -> Read[str]:
    """What follows a backslash, as the inside of a JSON string. An unknown escape keeps its backslash."""
    yield from reader.peek()
    kind, digits = reader.advance(1), ""
    size = _NUM_HEX_DIGITS.get(kind, 0)
    while len(digits) < size and (digit := (yield from reader.peek())) and digit in hexdigits:
        digits += reader.advance(1)
    if size and len(digits) == size and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]  # The halves of a surrogate pair must stay escapes.
    return dump(_ESCAPES.get(kind, f"\\{kind}{digits}"))[1:-1]
