"""Check a conversation, and bring it into the form that chat templates read."""

from collections.abc import Mapping
from typing import Any

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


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


def check_messages(messages: object, *, template: str = "") -> list[dict[str, Any]]:
    """Copy `messages`, with a string as every content. A role outside `ROLES` must be one that `template` names."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of at least one message, such as [{_EXAMPLE}]")
    return [_check_message(message, f"messages[{index}]", template) for index, message in enumerate(messages)]


def _check_message(message: object, name: str, template: str) -> dict[str, Any]:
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
    checked["content"] = _content_text(checked.get("content", ""), f"{name}.content")
    if reasoning is not None:
        # Templates disagree on this field's name, so Transformers offers it to them under both.
        checked.setdefault("thinking", reasoning)
        checked["reasoning_content"] = reasoning
    return checked


def _content_text(content: object, name: str) -> str:
    if not isinstance(content, list | tuple):
        return check_text(content, name)
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Mapping):
            kind = part.get("type", "text" if "text" in part else next(iter(part), None))
            if kind not in _TEXT_PARTS:
                raise ValueError(f"{name}[{index}] has type {kind!r}, but only text is supported; remove that part")
            texts.append(check_text(part.get("text"), f"{name}[{index}].text"))
        else:
            texts.append(check_text(part, f"{name}[{index}]"))
    return "\n".join(texts)  # vLLM's separator
