"""Check a conversation, and bring it into the form that chat templates read."""

from collections.abc import Mapping
from typing import Any

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "image_pil", "input_image")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_EXAMPLE = '{"role": "user", "content": "Hello"}'

Found = list[tuple[str, object]]  # each image's place in the messages, and its source


def check_text(text: object, name: str) -> str:
    """Return `text` if it is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} holds a lone surrogate (U+{ord(text[error.start]):04X}) at character {error.start}, "
            "which is not valid Unicode; remove it, or supply the text as UTF-8"
        ) from None
    return text


def check_messages(messages: object, *, template: str = "", images: Found | None = None) -> list[dict[str, Any]]:
    """Copy `messages`, with a string as every content. A role outside `ROLES` must be one that `template` names.

    Given a list for `images`, each content is a list of parts instead, and the list receives the images unopened.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of at least one message, such as [{_EXAMPLE}]")
    return [_check_message(message, f"messages[{index}]", template, images) for index, message in enumerate(messages)]


def _check_message(message: object, name: str, template: str, images: Found | None) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ValueError(f"{name} must be an object such as {_EXAMPLE}, not {type(message).__name__}")
    checked = {key: value for key, value in message.items() if value is not None}
    role = checked.get("role")
    if role not in ROLES and not (isinstance(role, str) and role and any(q + role + q in template for q in "'\"")):
        found = "missing" if role is None else repr(role)
        raise ValueError(f"{name}.role is {found}; use 'system', 'user', 'assistant' or 'tool'")

    reasoning = next((checked[key] for key in _REASONING_KEYS if key in checked), None)
    calls_tool = checked.get("tool_calls") or checked.get("function_call")
    if "content" not in checked and not (role == "assistant" and (calls_tool or reasoning)):
        raise ValueError(f"{name}.content is missing or null; give the message's text")
    parts = _parts(checked.get("content", ""), f"{name}.content", images)
    # Templates read a system message or a tool's result as a string, even where a user's turn has parts.
    as_text = images is None or (role != "user" and "is string" in template and all("text" in part for part in parts))
    checked["content"] = "\n".join(part["text"] for part in parts) if as_text else parts  # vLLM's separator
    if reasoning is not None:
        # Templates disagree on this field's name, so Transformers offers it to them under both.
        checked.setdefault("thinking", reasoning)
        checked["reasoning_content"] = reasoning
    return checked


def _parts(content: object, name: str, images: Found | None) -> list[dict[str, str]]:
    if not isinstance(content, list | tuple):
        return [{"type": "text", "text": check_text(content, name)}]
    return [_part(part, f"{name}[{index}]", images) for index, part in enumerate(content)]


def _part(part: object, name: str, images: Found | None) -> dict[str, str]:
    if not isinstance(part, Mapping):
        return {"type": "text", "text": check_text(part, name)}
    kind = part.get("type", "text" if "text" in part else next(iter(part), None))
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": check_text(part.get("text"), f"{name}.text")}
    if kind not in _IMAGE_PARTS:
        raise ValueError(f"{name} has type {kind!r}, but only text and images are supported; remove that part")
    if images is None:
        raise ValueError(
            f"{name} has type {kind!r}, but only text is supported here; remove that part, "
            "or send it to a vision-language model"
        )
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    images.append((name, source.get("url") if isinstance(source, Mapping) else source))
    return {"type": "image"}
