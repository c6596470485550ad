"""Find the prompt in one row of a prompt file, whatever the row's shape."""

import json
from dataclasses import dataclass, field
from typing import Any

from outrider.text.conversation import check_messages
from outrider.text.image_processor import ImageSources
from outrider.text.prompt_settings import REQUEST_SETTING_FIELDS, SETTING_FIELDS, is_missing, read_settings
from outrider.text.tokenizer import check_text

# The fields that can hold the prompt, in order of preference.
PROMPT_FIELDS = ("messages", "conversations", "conversation", "turns", "instruction", "prompt", "question", "text")
LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
_CONTEXT_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
READ_FIELDS = frozenset((*PROMPT_FIELDS, *_CONTEXT_FIELDS, *_SYSTEM_FIELDS, "body", "category"))
_MESSAGE_FIELDS = frozenset(("role", "content", "from", "value"))
# The fields beside a file's list of rows that apply to each of them.
SHARED_FIELDS = frozenset((*_CONTEXT_FIELDS, *_SYSTEM_FIELDS, "category", "sampling_params", *SETTING_FIELDS))
_BODY_FIELDS = ("messages", "prompt", "input", "instructions", "system")
_HARMLESS_FIELDS = ("model", "user", "metadata", "store", "stream")  # These cannot change an answer.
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
    """One prompt: either bare `text`, or `messages` that end with the turn to answer, unless answers are kept.

    Attributes:
        ids: The row's fields that identify it, such as `id` and `custom_id`.
        settings: Its own fields of `SamplingParams`, and its `chat_template_kwargs`.
        columns: All its fields, as the file spells them.
    """

    line: int  # where the row starts, counted from 1
    messages: list[dict[str, Any]] | None
    text: str | None
    category: str | None
    # These are filled only on request.
    ids: dict[str, Any] = field(default_factory=dict, compare=False)
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


def field_name(key: str) -> str:
    """The spelling that keys and headers are compared in."""
    return "_".join(key.lower().replace("-", " ").split())


def is_conversation(value: object) -> bool:
    """Whether `value` is a list of messages, as opposed to a list of rows."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = {field_name(key) for key in value[0]}
    return names >= {"from", "value"} or ("role" in names and names.isdisjoint(PROMPT_FIELDS))


def has_prompt(value: object) -> bool:
    """Whether `value` is an object with a field that can hold a prompt."""
    return isinstance(value, dict) and any(field_name(key) in (*PROMPT_FIELDS, "body") for key in value)


def parse_row(
    line: int, value: object, shared: dict[str, Any], *, keep_answers: bool, keep_fields: bool
) -> tuple[PromptRow, set[str]]:
    """The row, and the names of the request options in it that are not applied. `shared` holds defaults for it."""
    if isinstance(value, str) or is_conversation(value):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError(f'a row cannot be {_excerpt(value)}; write a string or an object such as {{"prompt": "Hi"}}')
    own, defaults = _fields(value, READ_FIELDS), _fields(shared, READ_FIELDS)
    category = str(label).strip() if (label := (defaults | own).get("category")) is not None else None
    ids = {name: item for name, item in own.items() if name in ("id", "uid", "uuid") or name.endswith("_id")}
    fields, options, unused = _split_request(own, value)
    _, default_options, unused_defaults = _split_request(defaults, shared)
    if "history" in fields:
        raise ValueError("earlier turns in 'history' are not read; put the whole conversation in 'messages'")

    prompt = _prompt(defaults | fields, list(value), keep_answers)
    has_system = not isinstance(prompt, str) and prompt[0]["role"] in ("system", "developer")
    sources = (fields,) if has_system else (fields, defaults)
    if system := next((source[name] for source in sources for name in _SYSTEM_FIELDS if source.get(name)), None):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        opening = check_messages([{"role": "system", "content": system}])
        prompt = messages if messages[:1] == opening else opening + messages
    turns, text = (None, prompt) if isinstance(prompt, str) else (prompt, None)
    unused |= unused_defaults
    if not keep_fields:
        return PromptRow(line, turns, text, category), unused | options.keys() | default_options.keys()
    settings = read_settings(default_options) | read_settings(options)
    return PromptRow(line, turns, text, category, ids, settings, value), unused


def _split_request(fields: dict[str, Any], row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """The fields that hold the prompt, those that hold settings, and the names of options that cannot be applied."""
    options, unused = _options(row, SETTING_FIELDS), {"tools", "tool_choice"} & fields.keys()
    # A data set may keep the text that a row was made from as `seed`, and an earlier answer's `logprobs`.
    for name in ("seed", "logprobs"):
        if isinstance(item := options.get(name), list | dict) or (isinstance(item, str) and " " in item.strip()):
            unused.add(name)
            del options[name]
    # OpenAI's batch files hold the request in `body`, and Anthropic's in `params`.
    key = "params" if "body" not in fields and has_prompt(fields.get("params")) else "body"
    for nested in (fields.get("sampling_params"), fields.get(key)):
        if isinstance(nested, dict):
            options |= _options(nested, REQUEST_SETTING_FIELDS)
            unused |= _fields(nested, READ_FIELDS).keys() - {*REQUEST_SETTING_FIELDS, *_BODY_FIELDS, *_HARMLESS_FIELDS}
    if not isinstance(fields.get(key), dict):
        return fields, options, unused
    if not str(fields.get("url", "/completions")).lower().rstrip("/").endswith(("/completions", "/responses")):
        raise ValueError(f"the request is for {fields['url']}, which generates no text; remove the row")
    body = {name: item for name, item in _fields(fields[key], READ_FIELDS).items() if name in _BODY_FIELDS}
    if "input" in body:  # These are the Responses API's names.
        body = {"prompt": body["input"], "system": body.get("instructions")}
    return body, options, unused


def _options(row: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """The fields of these names that are set. White space counts as a value, since a stop string may be a newline."""
    return {name: item for key, item in row.items() if (name := field_name(key)) in names and item not in (None, "")}


def _excerpt(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:40] + "..."


def _fields(row: dict[str, Any], unique: frozenset[str]) -> dict[str, Any]:
    """The row's non-empty fields, under their standard names."""
    fields: dict[str, Any] = {}
    for key, value in row.items():
        name = field_name(key)
        if is_missing(value) or value == [] or (isinstance(value, str) and not value.strip()):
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
