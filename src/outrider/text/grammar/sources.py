"""Writes each kind of constraint as the text of an llguidance grammar, and builds a matcher from that text."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from outrider.config import StructuredOutputsParams
from outrider.errors import InputError
from outrider.text.grammar.schemas import simplified

# At most one space after a separator and none elsewhere, since a small model will repeat whitespace for ever.
SPACED = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
UNSPACED = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ",", "key_separator": ":"}

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_TAG_FORM = 'it needs "structures", a list of {"begin", "schema", "end"}, and "triggers", a list of strings'

# The parts of Lark that may hold one another's text: strings, comments, regexes, special tokens and inline schemas.
_LARK_PART = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/|(?P<token><[^<>\s]+>)|(?P<json>%json\s*)')

LONGEST_FAILURE = 300  # characters

_MOST_FORCED_BYTES = 2**14  # Bounded, since llguidance tokenizes all forced text again for every token.
_STACK_BYTES = 2**29  # Only address space: memory is used as deep as a grammar recurses.

_stack_size_lock = threading.Lock()  # the size is one setting for the whole process


class GrammarError(InputError):
    """A constraint that does not compile. `reason` is the cause alone, without the field's name or the remedy."""

    def __init__(self, message: str, field: str | None = None, reason: str = "") -> None:
        super().__init__(message, field)
        self.reason = reason


def pieces_of(text: str, markers: Mapping[str, int]) -> list[str | int]:
    """Split `text` into plain strings and the ids of special tokens, which llguidance matches only by id."""
    found = sorted((marker for marker in markers if marker in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
    return [markers.get(part, part) for part in parts if part]


def spell(pieces: list[str | int]) -> str:
    """The result of `pieces_of` as a sequence in Lark."""
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else literal(piece) for piece in pieces if piece != "")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class GrammarSource(NamedTuple):
    text: str
    probing_text: str | None  # only where items must be unique; see unique_items.py
    spells_tags: bool  # whether it has a < in its text, and names no special token


def grammar_source(params: StructuredOutputsParams, markers: Mapping[str, int]) -> GrammarSource:
    if params.regex is not None:
        return GrammarSource(LLMatcher.grammar_from_regex(params.regex), None, "<" in params.regex)
    if params.choice is not None:
        # One terminal, since a rule may have only 2,000 alternatives.
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, dict.fromkeys(params.choice)))
    elif params.grammar is not None:
        lark = _as_lark(params.grammar)
    elif isinstance(params.structural_tag, str):
        lark = _tags(json.loads(params.structural_tag), params, markers)
    else:
        document = _schema(params.json or '{"type": "object"}', params)
        texts = [_for_llguidance(json.loads(document), probing) for probing in _passes(document)]
        return _source(list(map(LLMatcher.grammar_from_json_schema, texts)), "<" in texts[0])
    parts = list(_lark_parts(lark))
    texts = [
        "".join(part if isinstance(part, str) else _for_llguidance(part, probing) for part, _ in parts)
        for probing in _passes(lark)
    ]
    spells_tags = "<" in texts[0] and not any(is_token for _, is_token in parts)
    return _source(list(map(LLMatcher.grammar_from_lark, texts)), spells_tags)


def _passes(text: str) -> tuple[bool, ...]:
    return (False, True) if "uniqueItems" in text or "minProperties" in text else (False,)


def _source(texts: list[str], spells_tags: bool) -> GrammarSource:
    return GrammarSource(texts[0], None if texts[-1] == texts[0] else texts[-1], spells_tags)


def _lark_parts(lark: str) -> Iterator[tuple[str | dict[str, Any], bool]]:
    """A grammar in parts, each with whether it names a special token. Inline schemas are parsed."""
    start = 0
    while found := _LARK_PART.search(lark, start):
        yield lark[start : found.end()], found.lastgroup == "token"
        start = found.end()
        if found.lastgroup == "json" and lark.startswith("{", start):
            schema, start = json.JSONDecoder().raw_decode(lark, start)
            yield schema, False
    yield lark[start:], False


def _for_llguidance(schema: dict[str, Any], probing: bool) -> str:
    options = schema.get("x-guidance", {})
    try:
        return json.dumps(simplified(schema, probing=probing) | {"x-guidance": options}, allow_nan=False)
    except ValueError:
        if isinstance(options, dict) and (options.get("lenient") or options.get("coerce_one_of")):
            return json.dumps(schema)  # Its author has asked llguidance to pass over what it cannot enforce.
        raise


def _as_lark(grammar: str) -> str:
    if re.search(r"(?m)^[ \t]*\??start[ \t]*:(?!:=)", grammar) or not re.search(r"(?m)^[ \t]*[\w-]+\s*::=", grammar):
        return grammar
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises the bare class
        raise ValueError(f"as GBNF: {error}") from None


def _schema(text: str, params: StructuredOutputsParams) -> str:
    schema = json.loads(text)
    if params.disable_additional_properties:
        _forbid_additional_properties(schema)
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    if params.whitespace_pattern:
        spacing = own | {"whitespace_pattern": params.whitespace_pattern}
    elif params.disable_any_whitespace:
        spacing = own | UNSPACED
    elif own.get("whitespace_flexible") or own.get("whitespace_pattern"):
        spacing = own
    else:
        spacing = SPACED | own
    return json.dumps(schema | {"x-guidance": spacing})


def _forbid_additional_properties(schema: object) -> None:
    """Forbid unlisted properties throughout, except in an allOf, where each part would forbid the others'."""
    if isinstance(schema, list):
        for part in schema:
            _forbid_additional_properties(part)
    elif isinstance(schema, dict):
        for key in _SCHEMAS:
            _forbid_additional_properties(schema.get(key))
        for key in _MAPS_OF_SCHEMAS:
            if isinstance(schema.get(key), dict):
                _forbid_additional_properties(list(schema[key].values()))
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)


def _tags(document: dict[str, Any], params: StructuredOutputsParams, markers: Mapping[str, int]) -> str:
    """The Lark grammar of a structural tag: free text, in which each trigger must start one of the structures."""
    structures, triggers = document.get("structures"), document.get("triggers")
    if not (isinstance(structures, list) and isinstance(triggers, list) and structures):
        raise ValueError(_TAG_FORM)
    if not all(isinstance(trigger, str) and trigger for trigger in triggers):
        raise ValueError(_TAG_FORM)
    rules, tags = [], []
    for index, structure in enumerate(structures):
        match structure:
            case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
                trigger = min(filter(begin.startswith, triggers), key=len, default=None)
            case _:
                raise ValueError(_TAG_FORM)
        if trigger is None:
            raise ValueError(f"no trigger starts {begin!r}")
        first, *_ = pieces = pieces_of(begin, markers)
        if isinstance(first, int):
            opening = f"TEXT {spell(pieces)}"
        else:
            trigger, name = first[: len(trigger)], f"trigger_{triggers.index(trigger)}"
            rules.append(f"{name}[lazy]: TEXT {literal(trigger)}")
            opening = f"{name} {spell([first[len(trigger) :], *pieces[1:]])}"
        tags.append(f"{opening} body_{index} {spell(pieces_of(end, markers))}")
        rules.append(f"body_{index}: %json {_schema(json.dumps(schema), params)}")
    return "\n".join(["start: tag* TEXT", "tag: " + " | ".join(tags), "TEXT: /(?s:.*)/", *dict.fromkeys(rules)])


def failure(matcher: LLMatcher) -> str:
    """llguidance's error, on one line. It has no error codes: `stop_reason` says "InternalError" for all."""
    if matcher.get_error().startswith("NoExtension"):
        return "no token can come next"
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:LONGEST_FAILURE]


def build(source: str, vocabulary: LLTokenizer) -> LLMatcher:
    """A matcher at the start of this grammar. A ValueError gives the reason for a `GrammarError`."""
    return _on_a_deep_stack(partial(_start_of, source, vocabulary))


def _start_of(source: str, vocabulary: LLTokenizer) -> LLMatcher:
    start = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    copy = start.deep_copy()  # some grammars fail only at their first mask
    if len(copy.compute_ff_bytes()) > _MOST_FORCED_BYTES:
        raise ValueError(f"its fixed opening must be shortened to {_MOST_FORCED_BYTES} bytes")
    copy.compute_bitmask()
    if copy.is_error():
        raise ValueError(failure(copy))
    return start


def _on_a_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    """Run `work` on a thread with a large stack, since llguidance recurses along chains of rules or references."""
    with ThreadPoolExecutor(1, "outrider-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()
