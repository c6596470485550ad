"""A row's own settings: the fields of a request, in any common spelling, under the names of `SamplingParams`."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from outrider.config import SamplingParams
from outrider.config.checks import options_of

TEMPLATE_KWARGS = "chat_template_kwargs"  # The one setting that is not a field of `SamplingParams`.

_OPTIONS = {name: option for name, option in options_of(SamplingParams).items() if option.has_flag}
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
}
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_TRANSLATED = ("response_format", "reasoning_effort", "top_logprobs", TEMPLATE_KWARGS, *_GUIDED)

# Data sets use the two names that are left out for results, so those are settings only inside a request.
SETTING_FIELDS = frozenset((*_OPTIONS, *_ALIASES, *_TRANSLATED)) - {"prediction", "trace"}
REQUEST_SETTING_FIELDS = SETTING_FIELDS | {"prediction", "trace"}


def is_missing(value: object) -> bool:
    """Whether a value is null, or the NaN that pandas and Python write for a gap."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def read_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Translate fields of `REQUEST_SETTING_FIELDS`. `SamplingParams` checks the values once it is given them."""
    settings: dict[str, Any] = {}
    for field, value in fields.items():
        name, value = _translated(_ALIASES.get(field, field), _typed(_ALIASES.get(field, field), value))
        if not is_missing(value) and settings.setdefault(name, value) != value:
            raise ValueError(f"{field!r} contradicts another field that sets {name}; keep one")
    top = settings.pop("top_logprobs", 0)
    if settings.get("logprobs") is True or top:  # The chat API has a switch and a count, where ours is one count.
        settings["logprobs"] = top
    if not isinstance(settings.get(TEMPLATE_KWARGS, {}), dict):
        raise ValueError(f'{TEMPLATE_KWARGS!r} is not a JSON object; write one such as {{"enable_thinking": false}}')
    if (effort := settings.pop("reasoning_effort", None)) is not None:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        settings[TEMPLATE_KWARGS] = variables | settings.get(TEMPLATE_KWARGS, {})
    return settings


def _typed(name: str, value: Any) -> Any:
    """A table holds every value as text, and pandas writes the integers of a column with gaps as floats."""
    kind = int if name == "top_logprobs" else _OPTIONS[name].scalar if name in _OPTIONS else None
    if isinstance(value, str) and kind is float:
        with suppress(ValueError):
            value = float(value.replace(",", "."))  # No such setting reaches a thousand, so a comma is a decimal one.
    elif isinstance(value, str) and kind in (int, bool):
        if re.fullmatch(r"\s*\d+([.,\s]\d{3})+\s*", value):
            raise ValueError(f"{name!r} is {value!r:.40}, whose separator is ambiguous; write only digits")
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower().replace("nan", "null"))
    elif isinstance(value, str) and kind is None and name not in ("guided_regex", "guided_grammar"):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            is_strings = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
            value = parsed if is_strings or name not in ("stop", "bad_words") else value
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _translated(name: str, value: Any) -> tuple[str, Any]:
    match name, value:
        case ("response_format", {"type": "text"}) | ("logprobs", False):
            return name, None
        case "response_format", {"type": "json_object"}:
            return "structured_outputs", {"json_object": True}
        case "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}:
            return "structured_outputs", {"json": schema}
        case "response_format", _:
            raise ValueError("'response_format' is not understood; give type 'json_object', or a json_schema.schema")
        case "prediction", {"content": str(text)}:
            return name, text
        case ("bad_words", str()) | ("stop_token_ids" | "allowed_token_ids", int()):
            return name, [value]
    return ("structured_outputs", {name.removeprefix("guided_"): value}) if name in _GUIDED else (name, value)
