"""From OpenAI's messages to those that chat templates read."""

import json
from dataclasses import dataclass, field
from typing import Any

from outrider.server.api_errors import ApiError
from outrider.server.media import Fetcher, decode_data_url, is_data_url
from outrider.server.protocol import Message, Object
from outrider.text.images import MAX_IMAGES

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_KINDS = ("image_url", "image", "input_image")
_TOOLS_PREAMBLE = """\
You can call these functions, each given as JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


@dataclass
class Conversation:
    """Every part is built anew, because the Python API would read a string in an image part as a local path."""

    messages: list[Object] = field(default_factory=list)
    remote: list[tuple[Object, str, str]] = field(default_factory=list)  # an image's part, its URL and its place
    num_images: int = 0
    num_characters: int = 0

    @classmethod
    def of(cls, messages: list[Message]) -> "Conversation":
        conversation = cls()
        for index, message in enumerate(messages):
            conversation._add(message, f"messages[{index}]")
        return conversation

    def fetch_images(self, fetcher: Fetcher) -> None:
        for part, url, name in self.remote:
            part["image"] = fetcher.fetch(url, name)

    def _add(self, message: Message, name: str) -> None:
        built = {**(message.model_extra or {}), "role": message.role, "content": message.content}
        for key in ("function_call", "audio"):
            if built.get(key) is not None:
                raise ApiError(f"{name}.{key} is not supported; use text, images and tool_calls", f"{name}.{key}")
        if message.content is None and isinstance(built.get("refusal"), str):
            built["content"] = built["refusal"]
        if isinstance(message.content, list):
            built["content"] = [self._part(part, f"{name}.content[{i}]") for i, part in enumerate(message.content)]
        if message.tool_calls:
            built["tool_calls"] = [_call(call, f"{name}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)]
        self.num_characters += len(text_of(built))
        self.messages.append(built)

    def _part(self, part: Object | str, name: str) -> Object:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        kind = str(part.get("type") or next((key for key in ("text", *_IMAGE_KINDS) if key in part), None))
        if kind in _TEXT_KEYS:
            if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                raise ApiError(f"{name}.{_TEXT_KEYS[kind]} must be a string", name)
            return {"type": "text", "text": text}
        if kind not in _IMAGE_KINDS:
            raise ApiError(f"{name} has type {kind[:40]!r}; use 'text' or 'image_url'", name)
        self.num_images += 1
        if self.num_images > MAX_IMAGES:
            raise ApiError(f"messages hold more than {MAX_IMAGES} images; send fewer", "messages")
        source = part.get("image_url") or part.get("image") or part.get("url")
        if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
            raise ApiError(f'{name} holds no URL; write it as {{"image_url": {{"url": "data:..."}}}}', name)
        image = {"type": "image", "image": decode_data_url(url, name) if is_data_url(url) else b""}
        if not is_data_url(url):
            self.remote.append((image, url, name))
        return image


def text_of(message: Object) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def spell_out_tools(messages: list[Object], tools: list[Object] | None) -> list[Object]:
    """Write tools, calls and results as text in the Hermes style, for a template that knows none of them."""
    spelled: list[Object] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool" and message["content"] is not None:
            parts = [_text(f"<tool_response>\n{text_of(message)}\n</tool_response>")]
            parts += [part for part in _parts(message) if "image" in part]
            if before.get("role") == "tool":
                parts = _parts(spelled.pop()) + parts
            message = {"role": "user", "content": parts}
        elif calls := message.get("tool_calls"):
            parts = [_text(f"<tool_call>\n{_json(call['function'])}\n</tool_call>") for call in calls]
            message = {**message, "tool_calls": None, "content": _parts(message) + parts}
        spelled.append(message)
    if not tools:
        return spelled
    preamble = _text(_TOOLS_PREAMBLE.format(tools="\n".join(map(_json, tools))))
    if spelled and spelled[0]["role"] == "system":
        return [{**spelled[0], "content": [*_parts(spelled[0]), preamble]}, *spelled[1:]]
    return [{"role": "system", "content": [preamble]}, *spelled]


def _parts(message: Object) -> list[Object]:
    content = message.get("content") or []
    return [_text(content)] if isinstance(content, str) else content


def _text(text: str) -> Object:
    return {"type": "text", "text": text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(call: Object, name: str) -> Object:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError(f"{name}.function must be an object with a name and arguments", f"{name}.function")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"{name}.function.arguments must be the JSON text of an object", f"{name}.function.arguments")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
