"""Write grammars in llguidance's Lark dialect."""

import json
from collections.abc import Mapping

from outrider.text.constraints.spelling import SPACED, pieces_of, spell
from outrider.text.replies.thinking import Thinking
from outrider.text.replies.tools import Schema

_COMPOSING_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def call_rules(
    schemas: dict[str, Schema], arguments_key: str, *, several: bool, beside_json: bool = False
) -> list[str]:
    """Rules for an `answer` of calls. They hold no markers, so that any tokenizer can spell them.

    The lexer is greedy, so calls that stand `beside_json` must be cut into the lexemes that JSON has.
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
        # Each schema is a document of its own, so its references keep their root.
        rules.append(json_rule(f"arguments_{index}", _closed(schema)))
    return rules


def json_rule(name: str, schema: Schema) -> str:
    own = schema.get("x-guidance", {})
    spacing = SPACED | own if isinstance(own, dict) else own
    return f"{name}: %json {json.dumps(schema | {'x-guidance': spacing})}"


def grammar(answer_rules: list[str], thinking: Thinking | None, token_ids: Mapping[str, int]) -> str:
    """A whole grammar: reasoning, if any, and then the rule `answer`."""
    if thinking is None:
        return "\n".join(["start: answer", *answer_rules])
    opening = "" if thinking.is_open else spell(pieces_of(thinking.start, token_ids))
    rules = [
        "start: reasoning answer" if thinking.is_open else "start: reasoning? answer",
        rf"reasoning: {opening} thought /\n{{1,2}}/?",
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
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    lists_all = "properties" in schema and set(schema.get("required", ())) <= schema["properties"].keys()
    closing = {"additionalProperties": False} if lists_all and not _COMPOSING_KEYS & schema.keys() else {}
    return {"type": "object"} | closing | schema
