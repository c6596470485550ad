"""From each kind of constraint to the text of a grammar. A ValueError says what is wrong, without naming the field."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from outrider.config import StructuredOutputsParams
from outrider.text.constraints.spelling import SPACED, UNSPACED, literal, pieces_of, spell

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_TAG_FORM = 'it needs "structures", a list of {"begin", "schema", "end"}, and "triggers", a list of strings'


def grammar_source(params: StructuredOutputsParams, markers: Mapping[str, int]) -> str:
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        # One terminal, since a rule may have only 2,000 alternatives.
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, dict.fromkeys(params.choice)))
    elif params.grammar is not None:
        lark = _as_lark(params.grammar)
    elif isinstance(params.structural_tag, str):
        lark = _tags(json.loads(params.structural_tag), params, markers)
    else:
        return LLMatcher.grammar_from_json_schema(_schema(params.json or '{"type": "object"}', params))
    return LLMatcher.grammar_from_lark(lark)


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
        _close(schema)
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


def _close(schema: object) -> None:
    """The parts of an allOf stay open, as each would forbid the others' properties."""
    if isinstance(schema, list):
        for part in schema:
            _close(part)
    elif isinstance(schema, dict):
        for key in _SCHEMAS:
            _close(schema.get(key))
        for key in _MAPS_OF_SCHEMAS:
            if isinstance(schema.get(key), dict):
                _close(list(schema[key].values()))
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)


def _tags(document: dict[str, Any], params: StructuredOutputsParams, markers: Mapping[str, int]) -> str:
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
