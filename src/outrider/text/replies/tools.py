"""Check a request's `tools` and `tool_choice`, and write the grammars that force a call."""

import json
import re
from collections.abc import Mapping
from typing import Any

from outrider.errors import InputError
from outrider.text.grammar.sources import SPACED, pieces_of, spell
from outrider.text.markers import Thinking
from outrider.text.messages import without_null_keywords

Tool = dict[str, Any]
Schema = dict[str, Any]

MAX_TOOLS = 512  # a grammar has an alternative for each, and llguidance fails near 2,000
NAME_CHARACTERS = r"[A-Za-z0-9_.:-]"
NAME_RUN = re.compile(NAME_CHARACTERS + "*")

_NAME = re.compile(NAME_CHARACTERS + "{1,128}")
_SHAPE = '{"type": "function", "function": {"name": ...}}'

_COMPOSING_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames", "minProperties"}


def check_tools(tools: Any, tool_choice: Any) -> None:
    """Check a request's `tools` and `tool_choice`. Either may be None."""
    if tools is not None and not isinstance(tools, list):
        raise _invalid("tools", f"is not a list; pass a list of {_SHAPE}")
    if tools and len(tools) > MAX_TOOLS:
        raise _invalid("tools", f"has {len(tools)} entries; pass {MAX_TOOLS} at most")
    names: dict[str, None] = {}
    for index, tool in enumerate(tools or []):
        name = _check_tool(tool, f"tools[{index}]")
        if name in names:
            raise _invalid(f"tools[{index}].function.name", f"repeats {name!r}; give each tool its own name")
        names[name] = None
    if tool_choice in (None, "none", "auto"):
        return
    chosen = chosen_name(tool_choice)
    if chosen is None and tool_choice != "required":
        raise _invalid("tool_choice", f'is not understood; use "none", "auto", "required" or {_SHAPE}')
    if not names:
        raise _invalid("tool_choice", "demands a call, but there are no tools; pass tools, or leave tool_choice out")
    if chosen is not None and chosen not in names:
        raise _invalid("tool_choice", f"names {chosen!r}, which is not in tools; use one of {', '.join(names)}")


def chosen_name(tool_choice: Any) -> str | None:
    function = _function(tool_choice)
    return function["name"] if function and isinstance(function.get("name"), str) else None


def parameter_schemas(tools: list[Tool]) -> dict[str, Schema]:
    """Each tool's schema by its name. A tool that declares none takes no arguments."""
    functions = (tool["function"] for tool in tools)
    return {f["name"]: without_null_keywords(f.get("parameters")) or {"properties": {}} for f in functions}


def _function(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or value.get("type", "function") != "function":
        return None
    return value["function"] if isinstance(value.get("function"), dict) else None


def _check_tool(tool: Any, field: str) -> str:
    """Check one tool, and return its name."""
    if (function := _function(tool)) is None:
        raise _invalid(field, f"is not a function tool; write it as {_SHAPE}")
    name, schema, field = function.get("name"), function.get("parameters"), f"{field}.function"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _invalid(f"{field}.name", "is missing or invalid; use 1 to 128 of a-z, A-Z, 0-9 and _ - . :")
    if not isinstance(function.get("description"), str | None):
        raise _invalid(f"{field}.description", "is not a string; pass a string, or leave it out")
    if schema is None:
        return name
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise _invalid(f"{field}.parameters", 'does not describe an object; use a schema of "type": "object"')
    if not isinstance(schema.get("properties"), dict | None):
        raise _invalid(f"{field}.parameters.properties", "is not an object; map each name to its schema")
    required = schema.get("required")
    if not isinstance(required, list | None) or not all(isinstance(key, str) for key in required or ()):
        raise _invalid(f"{field}.parameters.required", "is not a list of strings; list the required names")
    return name


def _invalid(field: str, fault: str) -> InputError:
    return InputError(f"{field} {fault}", field)


def call_rules(
    schemas: dict[str, Schema], arguments_key: str, *, several: bool, beside_json: bool = False
) -> list[str]:
    """Lark rules whose `answer` is a JSON call, or a list of `several`. They use no special tokens.

    Set `beside_json` if plain JSON is an alternative to a call. llguidance's lexer is greedy, so a call must then be
    split into the same lexemes as JSON is.
    """
    rules = [
        'answer: "[" call ("," " "? call)* "]"' if several else "answer: call",
        "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
    ]
    for index, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "{arguments_key}":') + ' " "?'
        if beside_json:
            key, value, second = (json.dumps(json.dumps(word)) for word in ("name", name, arguments_key))
            head = f'"{{" {key} /: ?/ {value} /, ?/ {second} /: ?/'
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(arguments_rule(index, schema))
    return rules


def arguments_rule(index: int, schema: Schema) -> str:
    # Each schema is a document of its own, so its references keep their root.
    return json_rule(f"arguments_{index}", _closed(schema))


def json_rule(name: str, schema: Schema) -> str:
    own = schema.get("x-guidance", {})
    spacing = SPACED | own if isinstance(own, dict) else own
    return f"{name}: %json {json.dumps(schema | {'x-guidance': spacing})}"


def grammar(answer_rules: list[str], thinking: Thinking | None, token_ids: Mapping[str, int]) -> str:
    """A whole grammar: reasoning, if any, and then the rule `answer`."""
    if thinking is None:
        return "\n".join(["start: answer", *answer_rules])
    opening = "" if thinking.is_open else spell(pieces_of(thinking.start, token_ids))
    gap = spell(pieces_of("<|start|>assistant", token_ids)) if thinking.is_harmony else r"/\n{1,2}/?"
    rules = [
        "start: reasoning answer" if thinking.is_open else "start: reasoning? answer",
        f"reasoning: {opening} thought {gap}",
    ]
    end = "".join(f"\\x{{{ord(character):x}}}" for character in thinking.end)
    spelling = spell(pieces_of(thinking.end, token_ids))
    if spelling.startswith("<["):
        # The parser sees only text, so it would take the marker spelled in ordinary tokens for the real one.
        rules += [f"thought: THOUGHT? {spelling}", f"THOUGHT: /(?s:.+)/ & ~/(?s:.*){end}(?s:.*)/"]
    else:
        rules.append(f"thought[lazy]: /(?s:.*){end}/")
    return "\n".join(rules + answer_rules)


def _closed(schema: Schema) -> Schema:
    """The schema with unlisted arguments forbidden, unless it says otherwise or is composed of other schemas."""
    lists_all = "properties" in schema and set(schema.get("required", ())) <= schema["properties"].keys()
    closing = {"additionalProperties": False} if lists_all and not _COMPOSING_KEYS & schema.keys() else {}
    return {"type": "object"} | closing | schema
