"""What the translations of both APIs' requests into a chat request share."""

import base64
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import create_model

from outrider.server.api_errors import ApiError
from outrider.server.protocol import SAMPLING_FIELDS, ChatRequest, ModelRequest, Object

T = TypeVar("T")

# The fields of a chat request that both APIs take as they are. Each API gives one answer, and no prompt's scores.
_CHAT_FIELDS = (
    *(name for name in SAMPLING_FIELDS if name not in ("n", "max_tokens", "prompt_logprobs", "trace")),
    *("stream", "request_id", "prediction", "structured_outputs", "chat_template", "chat_template_kwargs"),
)
_KINDS = {str: "a string", bool: "true or false", int: "an integer", dict: "an object", list: "a list"}
_PACKED = "outrider:"

if TYPE_CHECKING:

    class TranslatedRequest(ModelRequest):  # Those that the translations read.
        stream: bool
        cache_salt: str | None
        chat_template_kwargs: Object | None
else:
    _FIELDS = {name: (field.annotation, field) for name in _CHAT_FIELDS for field in [ChatRequest.model_fields[name]]}
    TranslatedRequest = create_model("TranslatedRequest", __base__=ModelRequest, **_FIELDS)


def chat_fields(body: TranslatedRequest) -> Object:
    return {name: getattr(body, name) for name in _CHAT_FIELDS if name in body.model_fields_set}


class JsonObject:
    """An object within a request. It knows its place there, so that an error names the field at fault.

    Both APIs have dozens of kinds of blocks and items, most of which are only skipped. So they have no pydantic models.
    """

    def __init__(self, value: object, path: str) -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path} must be an object", path)
        self.fields: Object = value
        self.path = path

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.fields.get(key)
        return None if value is None else self.need(key, kind)

    def need(self, key: str, kind: type[T]) -> T:
        if type(value := self.fields.get(key)) is not kind:
            raise ApiError(f"{self.path}.{key} must be {_KINDS[kind]}", f"{self.path}.{key}")
        return value

    def child(self, key: str) -> "JsonObject":
        return JsonObject(self.fields.get(key), f"{self.path}.{key}")

    def children(self, key: str) -> list["JsonObject"]:
        return objects_of(self.fields.get(key), f"{self.path}.{key}")

    def unsupported(self, key: str, remedy: str) -> ApiError:
        found = str(self.fields.get(key))[:60]
        return ApiError(f"{self.path}.{key} {found!r} is not supported; {remedy}", f"{self.path}.{key}")


def objects_of(value: object, path: str) -> list[JsonObject]:
    """A list of objects. Both APIs let a string stand for a list of one text, and null for an empty one."""
    items = [text_part(value)] if isinstance(value, str) else [] if value is None else value
    if not isinstance(items, list):
        raise ApiError(f"{path} must be a list", path)
    return [JsonObject(item, f"{path}[{index}]") for index, item in enumerate(items)]


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def image_part(url: str) -> Object:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, schema: Any, strict: bool | None) -> Object:
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def named_tool(name: str) -> Object:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Object) -> Object:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class MessageList:
    """Collects chat messages. An assistant's reasoning, texts and calls in a row make one message, as they were one."""

    def __init__(self) -> None:
        self.messages: list[Object] = []

    def add(self, role: str, parts: list[Object], *, joins: bool = False) -> Object:
        """With `joins`, the parts go into the last message if that has the same role."""
        if not ((joins or role == "assistant") and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": []})
        self.messages[-1]["content"] += parts
        return self.messages[-1]

    def add_reasoning(self, text: str) -> None:
        if text:
            self.add("assistant", []).setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.add("assistant", []).setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, parts: list[Object]) -> None:
        self.add("tool", parts)["tool_call_id"] = call_id

    def finished(self) -> list[Object]:
        for message in self.messages:
            message["content"] = message["content"] or ""
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        return self.messages


def pack_reasoning(text: str) -> str:
    """Reasoning for a field that clients send back unread: a signature, or encrypted content. It is only encoded."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """The text that `pack_reasoning` was given. It is empty for another server's value."""
    if packed is None or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""
