"""The form that an answer must take. Whether a schema or grammar compiles is checked later, against a tokenizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from outrider.config import checks

MAX_GRAMMAR_CHARACTERS = 2**18
KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_JSON_OPTIONS = ("disable_any_whitespace", "whitespace_pattern", "disable_additional_properties")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(checks.KnownKeywords):
    """A constraint on the answer, with vLLM's names. Give exactly one of the first six. JSON is stored as text.

    Attributes:
        json: A JSON schema, as a dict, its text or a pydantic class.
        regex: A regular expression that the whole answer matches.
        choice: The answer is one of these strings.
        grammar: A grammar in llguidance's Lark dialect, or in GBNF.
        json_object: The answer is any JSON object.
        structural_tag: Free text in which each trigger starts a tag that holds JSON, as a dict or its text.
        disable_any_whitespace: Allow no whitespace between JSON's parts. The default is one space after , and :.
        whitespace_pattern: A regular expression for the whitespace between JSON's parts.
        disable_additional_properties: An object that lists properties takes no others, unless it says so.
    """

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        normalised = {
            "json": _document("json", self.json),
            "regex": _text("regex", self.regex),
            "choice": _choices(self.choice),
            "grammar": _text("grammar", self.grammar),
            "json_object": _flag("json_object", self.json_object) or None,
            "structural_tag": _document("structural_tag", self.structural_tag),
            "disable_any_whitespace": _flag("disable_any_whitespace", self.disable_any_whitespace),
            "whitespace_pattern": _text("whitespace_pattern", self.whitespace_pattern) or None,
            "disable_additional_properties": _flag("disable_additional_properties", self.disable_additional_properties),
        }
        if self.whitespace_pattern == "":
            normalised["disable_any_whitespace"] = True
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise ValueError(
                f"structured_outputs sets {' and '.join(given) or 'no constraint'}; "
                f"give exactly one of {', '.join(KINDS)}"
            )
        for name in _JSON_OPTIONS:
            if getattr(self, name) and self.kind in ("regex", "choice", "grammar"):
                raise ValueError(f"structured_outputs.{name} applies to JSON, not to {self.kind}; leave it out")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ValueError("structured_outputs.whitespace_pattern contradicts disable_any_whitespace; give only one")

    @property
    def kind(self) -> str:
        """The name of the field that holds the constraint."""
        return next(kind for kind in KINDS if getattr(self, kind) is not None)


def structured_outputs(value: object) -> StructuredOutputsParams | None:
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise checks.invalid("structured_outputs", "a StructuredOutputsParams, or a dict such as {'json': {}}", value)
    checks.refuse_unknown("structured_outputs", map(str, value), [f.name for f in fields(StructuredOutputsParams)])
    return StructuredOutputsParams(**value)


def _flag(name: str, value: object) -> bool:
    return value is not None and checks.flag(f"structured_outputs.{name}", value)


def _text(name: str, value: object) -> str | None:
    text = checks.optional_text(f"structured_outputs.{name}", value)
    if text is None:
        return None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"structured_outputs.{name} has {len(text)} characters; shorten it to {MAX_GRAMMAR_CHARACTERS} at most"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"structured_outputs.{name} holds a lone surrogate; give valid Unicode") from None
    return _plain(text)


def _plain(text: str) -> str:
    """Not of a subclass such as an enum, which the process that tries grammars would have to import."""
    return "".join(text)


def _document(name: str, value: Any) -> str | None:
    """As text, which keeps the order of the keys, can be hashed, and is safe from later changes by the caller."""
    if value is None:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    text = _text(name, value) if isinstance(value, str) else None
    try:
        document = value if text is None else json.loads(text)
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"structured_outputs.{name} is not valid JSON ({error}); give a JSON object") from None
    if not isinstance(document, dict):
        raise checks.invalid(f"structured_outputs.{name}", "a JSON object, as a dict or its text", value)
    return _text(name, text)


def _choices(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = checks.items("structured_outputs.choice", value, "a list of strings")
    strings = tuple(_plain(item) for item in items if isinstance(item, str))
    if not items or len(strings) < len(items):
        raise checks.invalid("structured_outputs.choice", "a list of one or more strings", value)
    _text("choice", "|".join(strings))
    return strings
