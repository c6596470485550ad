"""Keeps the items of an array from repeating under `uniqueItems`, which no grammar can do.

A second matcher follows the answer in a probing grammar, which also allows a certain value in place of each such array.
At an opening bracket, the array is therefore one of these if the probing grammar allows that value and the real one
does not. The same keeps the names of an object from repeating under `minProperties`.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from outrider.text.grammar.schemas import ARRAY_PROBE, OBJECT_PROBE

_PROBES = {text[0]: text[1:] for text in (json.dumps(probe).encode() for probe in (ARRAY_PROBE, OBJECT_PROBE))}
_MOST_BRANCHES = 256  # The search for a new item gives up after this many, and assumes that there is one.
_SPACES = b" \t\r\n"


class _OpenValue(NamedTuple):
    """An array that is being written, or an object, whose items are then its names."""

    item: bytes | None = b""  # the current one so far, without whitespace; None within a property's value
    texts: frozenset[bytes] = frozenset()  # of the earlier items
    values: frozenset[str] = frozenset()  # of the same items, in one spelling for each value
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False

    @property
    def may_repeat(self) -> bool:
        return self.item is not None and any(text.startswith(self.item) for text in self.texts)


class _Repeated(Exception):
    pass


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _after_byte(value: _OpenValue, byte: int) -> _OpenValue | None:
    """None once the value is closed."""
    item, texts, values, depth, in_string, is_escaped = value
    if in_string:
        in_string, is_escaped = is_escaped or byte != ord('"'), not is_escaped and byte == ord("\\")
    elif byte in _SPACES:
        return value
    elif depth == 0 and byte in b",:]}":
        if item:
            if (spelling := json.dumps(json.loads(item, parse_float=_number), sort_keys=True)) in values:
                raise _Repeated
            texts, values = texts | {item}, values | {spelling}
        return None if byte in b"]}" else _OpenValue(b"" if byte == ord(",") else None, texts, values)
    else:
        in_string, depth = byte == ord('"'), depth + (byte in b"[{") - (byte in b"]}")
    item = None if item is None else item + bytes([byte])
    return _OpenValue(item, texts, values, depth, in_string, is_escaped)


def _after(values: list[_OpenValue], text: Iterable[int]) -> list[_OpenValue] | None:
    """The values that are open after more text. None if it completes an item that repeats."""
    try:
        for byte in text:
            values = [after for value in values if (after := _after_byte(value, byte))]
    except (_Repeated, ValueError):  # An item that Python cannot read, such as a huge integer, cannot be compared.
        return None
    return values


def single_bytes(vocabulary: LLTokenizer) -> dict[int, int]:
    """The token of each byte that JSON may hold."""
    tokens = {b: vocabulary.greedy_tokenize(chr(b)) for b in (*range(0x21, 0x80), *_SPACES)}
    tokens |= {b: vocabulary.tokenize_bytes(bytes([b])) for b in range(0x80, 0xF5)}
    return {b: ids[0] for b, ids in tokens.items() if vocabulary.decode_bytes(ids[:1]) == bytes([b])}


class UniqueItems:
    """One answer's state. Each method takes the answer's own matcher, as it stands before the token."""

    def __init__(self, probing: LLMatcher, vocabulary: LLTokenizer, byte_tokens: dict[int, int]) -> None:
        self._probing, self._vocabulary, self._byte_tokens = probing, vocabulary, byte_tokens
        self._open: list[_OpenValue] = []

    def copy(self) -> "UniqueItems":
        copy = UniqueItems(self._probing.deep_copy(), self._vocabulary, self._byte_tokens)
        copy._open = self._open
        return copy

    def repeats(self, native: LLMatcher, token: int) -> bool:
        """Whether a token that the grammar allows would repeat an item, or leave no way to write a new one."""
        if (values := self._after_token(native, token)) is None:
            return True
        return any(value.may_repeat for value in values) and not self._can_differ(native, token, values)

    def advance(self, native: LLMatcher, token: int) -> bool:
        """Whether the items are still unique."""
        values = self._after_token(native, token)
        self._open = values or []
        return values is not None and self._probing.consume_token(token)

    def _after_token(self, native: LLMatcher, token: int) -> list[_OpenValue] | None:
        text = b"" if self._vocabulary.is_special_token(token) else self._vocabulary.decode_bytes([token])
        values: list[_OpenValue] | None = self._open
        for count, byte in enumerate(text, 1):
            if values and (values := _after(values, [byte])) is None:
                return None
            probe = self._spelled(text[:count] + _PROBES[byte]) if byte in _PROBES else []
            if probe and self._probing.validate_tokens(probe) == len(probe) > native.validate_tokens(probe):
                values = [*(values or ()), _OpenValue()]
        return values

    def _spelled(self, text: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in text] if self._byte_tokens.keys() >= set(text) else []

    def _can_differ(self, native: LLMatcher, token: int, values: list[_OpenValue]) -> bool:
        """Whether the grammar allows some text after the token that makes each current item unlike the earlier ones."""
        unvisited = [(native, token, values, False)]
        for _ in range(_MOST_BRANCHES):
            if not unvisited:
                return False
            before, token, values, is_space = unvisited.pop()
            state = before.deep_copy()
            state.consume_token(token)
            forced = state.compute_ff_bytes()
            if (after_forced := _after(values, forced)) is None:
                continue
            if not any(value.may_repeat for value in after_forced):
                return True
            state.consume_tokens(self._spelled(forced))
            for byte, token in self._byte_tokens.items():
                if state.validate_tokens([token]) and (after := _after(after_forced, [byte])) is not None:
                    if not any(value.may_repeat for value in after):
                        return True
                    if not (after == after_forced and is_space):  # More whitespace would change nothing.
                        unvisited.append((state, token, after, after == after_forced))
        return True
