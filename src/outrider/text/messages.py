"""Checks a conversation's messages, and copies them with the many spellings of their parts reduced to one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from outrider.errors import InputError
from outrider.text.image_processor import ImageSources
from outrider.text.markers import thinking_of
from outrider.text.tokenizer import check_text

Turn = dict[str, Any]  # A message that has been read.
Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": its source, "field": its place}

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # By the part's type.
THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")
_MAY_BE_EMPTY = ("assistant", "tool", "function", "ipython")  # A reply can be all reasoning, and a tool return nothing.
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_JSON_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\],]', re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?$")


def read_messages(messages: object, template: str, takes_images: bool) -> list[Turn]:
    """Copies without null values. A role outside `ROLES` must be one that the template names."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, such as [{_EXAMPLE}]", "messages")
    copies = []
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{field} must be an object such as {_EXAMPLE}, not {type(message).__name__}", field)
        copy = {key: value for key, value in message.items() if value is not None}
        role = copy.get("role")
        if role not in ROLES and not (isinstance(role, str) and role and any(q + role + q in template for q in "'\"")):
            found = "missing" if role is None else repr(role)
            raise InputError(f"{field}.role is {found}; use 'system', 'user', 'assistant' or 'tool'", f"{field}.role")
        field += ".content"
        if isinstance(content := content_of(copy), list | tuple):
            parts = [_read_part(part, f"{field}[{i}]", takes_images) for i, part in enumerate(content)]
            copy["content"] = _without_thinking(parts, copy, template)
        elif content is not None:
            copy["content"] = _read_text(content, field)
        elif role not in _MAY_BE_EMPTY:
            raise InputError(f"{field} is missing or null; give the message's text", field)
        copies.append(copy)
    return copies


def _read_text(text: object, field: str) -> str:
    return check_text(valid_unicode(text) if isinstance(text, str) else text, field)


def _read_part(part: object, field: str, takes_images: bool) -> Part:
    if not isinstance(part, Mapping):
        return text_part(_read_text(part, field))
    kind = part.get("type", "text" if "text" in part else next(iter(part), None))
    if isinstance(kind, str) and (key := TEXT_KEYS.get(kind)):
        return text_part(_read_text(part.get(key), f"{field}.{key}"))
    if kind in THINKING_TYPES:
        thought = part.get(kind) or part.get("text") or ""
        pieces = thought if isinstance(thought, list) else [thought]  # Mistral's API nests text parts in it.
        texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in pieces)
        return {"type": "thinking", "thinking": "".join(_read_text(text, f"{field}.{kind}") for text in texts)}
    if kind not in _IMAGE_TYPES:
        raise InputError(f"{field} has type {kind!r}, but only text and images are supported; remove that part", field)
    if not takes_images:
        remedy = "remove that part, or send it to a vision-language model"
        raise InputError(f"{field} has type {kind!r}, but only text is supported here; {remedy}", field)
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return {"type": "image", "image": source.get("url") if isinstance(source, Mapping) else source, "field": field}


def _without_thinking(parts: list[Part], message: Turn, template: str) -> list[Part]:
    """An assistant's thinking parts become its reasoning. Any other role's are examples, and become text."""
    if not any("thinking" in part for part in parts):
        return parts
    if message["role"] != "assistant":
        write = thinking.around if (thinking := thinking_of(template)) and not thinking.is_harmony else str
        return [text_part(write(part["thinking"])) if "thinking" in part else part for part in parts]
    if not reasoning_of(message) and (thoughts := [part["thinking"] for part in parts if part.get("thinking")]):
        message["reasoning_content"] = "\n".join(thoughts)
    return [part for part in parts if "thinking" not in part]


def valid_unicode(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, which a client leaves when it cuts UTF-16."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy of messages or of a template's variables, with every string changed. Images are left alone."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping) and not (value.get("type") == "image" and "field" in value):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    return [map_texts(change, item) for item in value] if isinstance(value, list | tuple) else value


def parse_tool_call(call: Any, field: str) -> dict[str, Any]:
    """A call in OpenAI's form, with its arguments as the dict that templates expect in place of JSON text."""
    field += ".function"
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{field} must be an object with a name and arguments", field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _read_arguments(valid_unicode(arguments).strip())
    if not isinstance(arguments, dict):
        raise InputError(f"{field}.arguments must be the JSON text of an object", f"{field}.arguments")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_arguments(text: str) -> object:
    """Whatever a reply can hold is accepted: an object that was cut is closed, and a malformed one is kept as text."""
    is_object = text.startswith("{")
    for candidate in chain([text], _completions(text) if is_object else ()):
        with suppress(ValueError, RecursionError):
            return {} if candidate in ("", "null") else json.loads(candidate)
    return {"arguments": text} if is_object else None


def _completions(text: str) -> Iterator[str]:
    """Ways to close JSON that was cut: after its last value, within a string, or without its unfinished member."""
    closings, member_start = [], 0
    for token in _JSON_STRUCTURE.finditer(text):
        if token[0] in "{[":
            closings.append("}" if token[0] == "{" else "]")
            member_start = token.end()
        elif token[0] in "}]":
            del closings[-1:]
        elif token[0] == ",":
            member_start = token.start()
    if closing := "".join(reversed(closings)):
        for start in (text, text + '"', _UNFINISHED_ESCAPE.sub('"', text), text[:member_start]):
            yield start + closing


def content_of(message: Mapping[str, Any]) -> Any:
    """A message's content. OpenAI's API gives the text of a refusal in a field of its own."""
    content, refusal = message.get("content"), message.get("refusal")
    return refusal if content is None and isinstance(refusal, str) else content


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message whose parts have been read. Parts are joined with a newline, as in vLLM."""
    content = content_of(message) or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def reasoning_of(message: Turn) -> Any:
    return next((message[key] for key in REASONING_KEYS if key in message), None)


def parts_of(message: Turn) -> list[Part]:
    content = message.get("content") or []
    return [text_part(content)] if isinstance(content, str) else content


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def for_template(message: Turn, template: str, images: ImageSources | None) -> Turn:
    """A text model's template reads a content as one string, and a vision-language model's as a list of parts."""
    content = message.get("content", "")
    parts = [text_part(content)] if isinstance(content, str) else content
    # Many vision templates read a system message or a tool's result as a string, though a user's turn has parts.
    is_plain = message["role"] != "user" and "is string" in template and all("text" in part for part in parts)
    if images is None or is_plain:
        message["content"] = "\n".join(part["text"] for part in parts)
    else:
        images += [(part["field"], part["image"]) for part in parts if "image" in part]
        message["content"] = [{"type": "image"} if "image" in part else part for part in parts]
    if (reasoning := reasoning_of(message)) is not None:
        # Templates disagree on this field's name, so Transformers offers it to them under both.
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    return message


def without_null_keywords(schema: Any) -> Any:
    """A tool, or a part of one, without the `required: null` and `properties: null` that typed clients write."""
    if isinstance(schema, list):
        return [without_null_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum", "examples") else without_null_keywords(value)
        for key, value in schema.items()
        if value is not None or key not in ("required", "properties")
    }
