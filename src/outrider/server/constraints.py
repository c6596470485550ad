"""Decides from a request's fields what constrains its answer, and how the answer's text will be parsed."""

import json
from collections.abc import Callable
from functools import partial

from outrider.server.api_errors import ApiError
from outrider.server.protocol import ChatRequest, GenerationRequest, Object, ResponseFormat
from outrider.text.grammar.sources import UNSPACED
from outrider.text.replies import ReplyFormat, ReplyParser


def may_compile_grammar(body: GenerationRequest) -> bool:
    """Whether preparing this request may have to compile a grammar, which can take seconds."""
    return constraint_of(body) is not None or (
        isinstance(body, ChatRequest) and body.tool_choice not in ("auto", "none")
    )


def constrained_part(opened: str, body: ChatRequest, reply_format: ReplyFormat) -> str:
    """The text of an open message that its constraint goes on from. A forced call follows the text instead."""
    if not opened or constraint_of(body) is None or body.tool_choice not in ("auto", "none"):
        return ""
    if (thinking := reply_format.thinking) and opened.lstrip().startswith(thinking.start):
        return opened.partition(thinking.end)[2].lstrip()
    return opened


def constraint_and_parser(
    body: ChatRequest, reply_format: ReplyFormat, prompt: str, prefill: str
) -> tuple[str | None, Object | None, Callable[[], ReplyParser] | None]:
    """The field that constrains a chat, its `structured_outputs`, and a factory of reply parsers. Each may be None."""
    source, constraint = constraint_of(body) or (None, None)
    schema = json_schema_of(constraint) if constraint else None
    tools, parallel = None if body.tool_choice == "none" or prefill else body.tools, body.parallel_tool_calls
    if tools and (source or body.tool_choice != "auto"):
        if body.tool_choice != "auto":  # the answer is a call, so it has no content to constrain
            grammar = reply_format.tool_grammar(tools, body.tool_choice, parallel=parallel, prompt_tail=prompt)
            if source and source != "response_format":
                raise ApiError(f"{source} and tool_choice each constrain the answer; keep one", source)
            source = "tools"
        elif schema is not None:
            grammar = reply_format.call_or_json(tools, schema, parallel=parallel, prompt_tail=prompt)
        else:
            raise ApiError(f'{source} leaves no way to call tools; ask for JSON, or set tool_choice "none"', source)
        return source, {"grammar": grammar}, partial(reply_format.parser, prompt, tools, constrained=True)
    if source:
        if schema is None or (after_reasoning := reply_format.after_reasoning(schema, prompt)) is None:
            return source, constraint, None
        return source, {"grammar": after_reasoning}, partial(reply_format.parser, prompt, None)
    if tools and not reply_format.parses_tools:
        message = 'tool_choice "auto" needs this model\'s format of calls; start the server with --tool-call-parser'
        raise ApiError(message, "tool_choice")
    needs_parser = tools or reply_format.thinking or reply_format.response_template
    return None, None, partial(reply_format.parser, prompt, tools) if needs_parser else None


def constraint_of(body: GenerationRequest) -> tuple[str, Object] | None:
    """The field that constrains the answer, and its meaning as `structured_outputs`."""
    found = {}
    if body.response_format is not None and body.response_format.type != "text":
        found["response_format"] = _as_structured_outputs(body.response_format)
    if body.structured_outputs is not None:
        found["structured_outputs"] = {k: v for k, v in body.structured_outputs.items() if v is not None}
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            found[f"guided_{kind}"] = {kind: value}
    if len(found) > 1:
        raise ApiError(f"{' and '.join(found)} each constrain the answer; keep one", next(iter(found)))
    return next(iter(found.items()), None)


def json_schema_of(constraint: Object) -> Object | None:
    """A constraint as one JSON schema. None if it is not for JSON, or has an option that a schema cannot express."""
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


def _as_structured_outputs(response_format: ResponseFormat) -> Object:
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.type == "structural_tag":
        return {"structural_tag": json.dumps({"type": "structural_tag", **(response_format.model_extra or {})})}
    if response_format.json_schema is None:
        raise ApiError('response_format.json_schema is missing; give {"name": ..., "schema": ...}', "response_format")
    return {"json": response_format.json_schema.schema_}
