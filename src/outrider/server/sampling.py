"""From a request's fields to `SamplingParams`."""

import json
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams
from outrider.files import read_optional_json
from outrider.server.errors import ApiError
from outrider.server.options import DEFAULTED_FIELDS, ServerOptions
from outrider.server.protocol import GenerationRequest, Object, ResponseFormat
from outrider.text.constraints.spelling import UNSPACED

_SAME_NAME = (
    *DEFAULTED_FIELDS,
    *("n", "seed", "min_tokens", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids"),
    *("bad_words", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("prompt_logprobs", "speculate", "cache_salt"),
)


def default_sampling(folder: Path, options: ServerOptions) -> dict[str, Any]:
    """The flags' values, and then the model's own."""
    path = folder / "generation_config.json"
    config = read_optional_json(path) if options.generation_config == "auto" else {}
    config = {**config, "max_tokens": config.get("max_new_tokens")}
    defaults = {name: config[name] for name in DEFAULTED_FIELDS if config.get(name) is not None} | options.sampling
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; pass --generation-config vllm to ignore that file") from None
    return defaults


def sampling_fields(body: GenerationRequest, defaults: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplingParams` that both kinds of completion share."""
    if body.best_of not in (None, body.n):
        raise ApiError("best_of is not supported unless it equals n; leave it out", "best_of")
    if body.stream_options is not None and not body.stream:
        raise ApiError("stream_options needs stream; set stream to true, or leave it out", "stream_options")
    fields = defaults | {name: value for name in _SAME_NAME if (value := getattr(body, name)) is not None}
    fields["trace"] = True  # the metrics need the shape of each tree
    if body.max_tokens is None and "max_tokens" in body.model_fields_set:
        fields["max_tokens"] = None
    if body.prediction is not None:
        content = body.prediction.content
        fields["prediction"] = content if isinstance(content, str) else "".join(part.text for part in content)
    return fields


def constraint_of(body: GenerationRequest) -> tuple[str, Object] | None:
    """The field that constrains the answer, and its meaning as `structured_outputs`."""
    found = {}
    if body.response_format is not None and body.response_format.type != "text":
        found["response_format"] = _translated(body.response_format)
    if body.structured_outputs is not None:
        found["structured_outputs"] = {k: v for k, v in body.structured_outputs.items() if v is not None}
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            found[f"guided_{kind}"] = {kind: value}
    if len(found) > 1:
        raise ApiError(f"{' and '.join(found)} each constrain the answer; keep one", next(iter(found)))
    return next(iter(found.items()), None)


def json_schema_of(constraint: Object) -> Object | None:
    """The schema of a constraint that asks for JSON, and sets no option that a schema cannot carry."""
    given = {key: value for key, value in constraint.items() if value is not False}
    spacing = {"x-guidance": UNSPACED} if given.pop("disable_any_whitespace", False) else {}
    if given == {"json_object": True}:
        return {"type": "object"} | spacing
    schema = given.get("json") if len(given) == 1 else None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        return None
    return schema | spacing if isinstance(schema, dict) else None


def unread_options(body: GenerationRequest) -> list[str]:
    """Unknown keys within known fields."""
    parts = {"stream_options": body.stream_options, "response_format": body.response_format}
    if body.response_format is not None and body.response_format.type == "structural_tag":
        del parts["response_format"]
    names = [f"{name}.{key}" for name, part in parts.items() if part for key in part.model_extra or ()]
    if (form := body.response_format) and form.json_schema and form.type != "json_schema":
        names.append("response_format.json_schema")
    return names


def _translated(response_format: ResponseFormat) -> Object:
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.type == "structural_tag":
        return {"structural_tag": json.dumps({"type": "structural_tag", **(response_format.model_extra or {})})}
    if response_format.json_schema is None:
        raise ApiError('response_format.json_schema is missing; give {"name": ..., "schema": ...}', "response_format")
    return {"json": response_format.json_schema.schema_}
