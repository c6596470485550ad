"""Find the prompt in one row of a prompt file, whatever the row's shape."""

import json
from dataclasses import dataclass
from typing import Any

from outrider.text.conversation import check_messages
from outrider.text.image_processor import ImageSources
from outrider.text.tokenizer import check_text

# The fields that can hold the prompt, in order of preference.
PROMPT_FIELDS = ("messages", "conversations", "conversation", "turns", "instruction", "prompt", "question", "text")
LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
_CONTEXT_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
READ_FIELDS = frozenset((*PROMPT_FIELDS, *_CONTEXT_FIELDS, *_SYSTEM_FIELDS, "body", "category"))
_MESSAGE_FIELDS = frozenset(("role", "content", "from", "value"))
_BODY_FIELDS = ("model", "messages", "prompt", "input", "instructions")
_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class PromptRow:
    """One prompt: either bare `text`, or `messages` that end with the turn to answer, unless answers are kept."""

    line: int  # where the row starts, counted from 1
    messages: list[dict[str, Any]] | None
    text: str | None
    category: str | None


def field_name(key: str) -> str:
    """The spelling that keys and headers are compared in."""
    return "_".join(key.lower().replace("-", " ").split())


def is_conversation(value: object) -> bool:
    """Whether `value` is a list of messages, as opposed to a list of rows."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = {field_name(key) for key in value[0]}
    return names >= {"from", "value"} or ("role" in names and names.isdisjoint(PROMPT_FIELDS))


def parse_row(line: int, value: object, *, keep_answers: bool = False) -> tuple[PromptRow, set[str]]:
    """The row's prompt, and the names of the request options in it that a `PromptRow` cannot carry."""
    if isinstance(value, str) or is_conversation(value):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError(f'a row cannot be {_excerpt(value)}; write a string or an object such as {{"prompt": "Hi"}}')
    fields = _fields(value, READ_FIELDS)
    category = str(fields["category"]).strip() if "category" in fields else None
    unused = {"tools"} & fields.keys()
    if isinstance(fields.get("body"), dict):
        if not str(fields.get("url", "/completions")).lower().rstrip("/").endswith(("/completions", "/responses")):
            raise ValueError(f"the request is for {fields['url']}, which generates no text; remove the row")
        body = _fields(fields["body"], READ_FIELDS)
        unused = body.keys() - _BODY_FIELDS
        fields = {name: body[name] for name in _BODY_FIELDS if name in body}
        if "input" in fields:  # the Responses API's names
            fields = {"prompt": fields["input"], "system": fields.get("instructions")}
    if "history" in fields:
        raise ValueError("earlier turns in 'history' are not read; put the whole conversation in 'messages'")

    prompt = _prompt(fields, list(value), keep_answers)
    if system := next((fields[name] for name in _SYSTEM_FIELDS if name in fields), None):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        opening = check_messages([{"role": "system", "content": system}])
        prompt = messages if messages[:1] == opening else opening + messages
    if isinstance(prompt, str):
        return PromptRow(line, None, prompt, category), unused
    return PromptRow(line, prompt, None, category), unused


def _excerpt(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:40] + "..."


def _fields(row: dict[str, Any], unique: frozenset[str]) -> dict[str, Any]:
    """The row's non-empty fields, under their standard names."""
    fields: dict[str, Any] = {}
    for key, value in row.items():
        name = field_name(key)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            continue
        if fields.setdefault(name, value) is not value and name in unique and fields[name] != value:
            raise ValueError(f"{name!r} appears twice; keep one")
    return fields


def _prompt(fields: dict[str, Any], keys: list[str], keep_answers: bool) -> str | Messages:
    names = [name for name in PROMPT_FIELDS if name in fields]
    if not names:
        if empty := [key for key in keys if field_name(key) in PROMPT_FIELDS]:
            raise ValueError(f"{empty[0]!r} is empty; fill it in, or remove the row")
        raise ValueError(f"no prompt among the fields {keys}; name it 'prompt', or 'messages' for a conversation")
    name, *others = names
    prompt = _read_field(name, fields[name])
    for other in others:
        if not _restates(other, _read_field(other, fields[other]), prompt):
            raise ValueError(f"both {name!r} and {other!r} could be the prompt; remove or rename one")
    if isinstance(prompt, list):
        return _read_field(name, fields[name], keep_answers=True) if keep_answers else prompt
    context = [_as_text(fields[extra], extra) for extra in _CONTEXT_FIELDS if extra in fields]
    return "\n\n".join([prompt, *context])


def _restates(name: str, other: str | Messages, prompt: str | Messages) -> bool:
    """Data sets often repeat the prompt: beside its conversation, or inside a ready-made training `text`."""
    asked = [prompt] if isinstance(prompt, str) else [_text_of(turn) for turn in prompt if turn["role"] == "user"]
    if isinstance(other, list):
        return other == prompt
    return any(text.strip() in other if name == "text" else text.strip() == other.strip() for text in asked)


def _text_of(turn: dict[str, Any]) -> str:
    [message] = check_messages([turn], images=[])
    return "\n".join(part["text"] for part in message["content"] if "text" in part)


def _as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name!r} is {_excerpt(value)}, not text; write it as one string in double quotes")
    if not value.strip():
        raise ValueError(f"{name!r} is empty; fill it in, or remove the row")
    return check_text(value, repr(name))


def _read_field(name: str, value: object, *, keep_answers: bool = False) -> str | Messages:
    if name in LIST_FIELDS and isinstance(value, str):  # a table's cell holds a list as JSON
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{name!r} is not a JSON list; write it as one, or name the field 'prompt'") from None
    if name == "turns" and isinstance(value, list) and value and not isinstance(value[0], dict):
        return _as_text(value[0], "turns[0]")
    if name in LIST_FIELDS or is_conversation(value):
        return _conversation(name, value, keep_answers)
    return _as_text(value, name)


def _conversation(name: str, value: object, keep_answers: bool) -> Messages:
    if not isinstance(value, list):
        raise ValueError(f"{name!r} is {_excerpt(value)}; write it as a list")
    turns = [_message(turn) if isinstance(turn, dict) else turn for turn in value]
    while not keep_answers and turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        turns.pop()
    images: ImageSources = []
    if turns and check_messages(turns, images=images) and images:
        for place, source in images:
            if not isinstance(source, str):
                raise ValueError(f"{place} holds no image; give a file's path or a data URL")
        return turns
    messages = check_messages(turns) if turns else []
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise ValueError(f"{name!r} has no user message to answer; add one, or remove the row")
    return messages


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    message = {field_name(key): value for key, value in turn.items()}
    _fields(turn, _MESSAGE_FIELDS)  # refuses a field that is there in two spellings
    for ours, theirs in (("role", "from"), ("content", "value")):
        if theirs in message and message.get(ours) is None:
            message[ours] = message.pop(theirs)
    if isinstance(role := message.get("role"), str):
        message["role"] = _SPEAKERS.get(field_name(role), field_name(role))
    if isinstance(parts := message.get("content"), list):
        message["content"] = [
            {field_name(key): value for key, value in part.items()} if isinstance(part, dict) else part
            for part in parts
        ]
    return message
