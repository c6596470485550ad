"""A request of OpenAI's Responses API, and its translation into a chat request."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from outrider.server.api_errors import ApiError
from outrider.server.apis.response_store import ResponseStore, not_stored
from outrider.server.apis.translation import (
    JsonObject,
    MessageList,
    TranslatedRequest,
    chat_fields,
    function_tool,
    image_part,
    named_tool,
    objects_of,
    schema_format,
    text_part,
    unpack_reasoning,
)
from outrider.server.bodies import load_json, validated
from outrider.server.protocol import HARMLESS, Body, ChatRequest, Items, NumLogprobs, Object

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}  # By the part's type.
_LOGPROBS, _PACKED_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
_LONGEST_NAME = 128
_TEXT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ReasoningConfig(Body):
    effort: str | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Object | None = Field(None, alias="schema")


class TextConfig(Body):
    format: TextFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(TranslatedRequest):
    input: str | Items[Object] | None = Field(None, examples=["Why is the sky blue?"])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    tools: Items[Object] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    include: Items[str] | None = None
    top_logprobs: NumLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Object | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"background": (False,), "conversation": (), "prompt": ()}
    harmless: ClassVar[tuple[str, ...]] = (*HARMLESS, "client_metadata", "max_tool_calls", "stream_options")
    renamed: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
        "logprobs": "top_logprobs",
    }


class DeclaredTool(NamedTuple):
    """A tool as the client knows it. The model knows every tool as a function, under one flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes free text, which the model writes as the argument `input`.


class ResponsesTranslation:
    """The chat request that stands for a request of the Responses API.

    Attributes:
        items: The whole conversation, with what the request only referred to.
        declared: The tools, by the names that the model calls them.
        ignored: What the request holds that had no effect.
        num_loaded_bytes: How much came from the store. `max_bytes` limits it.
    """

    def __init__(self, body: ResponsesRequest, store: ResponseStore, max_bytes: int) -> None:
        self.body, self._store, self._max_bytes, self._list = body, store, max_bytes, MessageList()
        self.declared: dict[str, DeclaredTool] = {}
        self.ignored: list[str] = []
        self.num_loaded_bytes = 0
        self._tools: list[Object] = []
        self.packs_reasoning = _PACKED_REASONING in (body.include or ())
        for tool in objects_of(body.tools, "tools"):
            self._add_tool(tool)
        if body.instructions:  # They are no item, so a later response does not inherit them.
            self._list.add("system", [text_part(body.instructions)])
        items = self._resolved_items()
        self.items = [item.fields for item in items]
        for item in items:
            self._add_item(item)
        if not (messages := self._list.finished()):
            raise ApiError("input is missing or empty; give a text, or a list of messages", "input")
        fields = chat_fields(body) | self._tool_choice() | self._options()
        self.chat = validated(ChatRequest, fields | {"messages": messages, "tools": self._tools or None})

    def _resolved_items(self) -> list[JsonObject]:
        body, items = self.body, []
        if body.previous_response_id:
            if (previous := self._store.find(body.cache_salt, body.previous_response_id)) is None:
                raise not_stored(body.previous_response_id, "previous_response_id", "previous_response_not_found")
            items = objects_of(self._load(previous.conversation), "previous_response_id")
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        for item in objects_of(given, "input"):
            if _type_of(item) == "item_reference":
                item_id = item.need("id", str)
                stored = self._store.find(body.cache_salt, response_id_of(item_id))
                if stored is None or item_id not in stored.output:
                    raise not_stored(item_id, f"{item.path}.id")
                item = JsonObject(self._load(stored.output[item_id]), item.path)
            items.append(item)
        return items

    def _load(self, text: bytes) -> Any:
        self.num_loaded_bytes += len(text)
        if self.num_loaded_bytes > self._max_bytes:
            message = "the stored items that the request refers to are larger than --max-body-bytes; refer to fewer"
            raise ApiError(message, "input", 413)
        return load_json(text)

    def _add_item(self, item: JsonObject) -> None:
        kind = _type_of(item)
        if kind == "message":
            if (role := item.need("role", str)) not in _ROLES:
                raise item.unsupported("role", f"use one of {', '.join(_ROLES)}")
            self._list.add(
                role, [part for part in _parts(item, "content") if role != "assistant" or part.get("text") != ""]
            )
        elif kind == "reasoning":
            content, summary = (
                "\n".join(p.need("text", str) for p in item.children(k)) for k in ("content", "summary")
            )
            self._list.add_reasoning(content or unpack_reasoning(item.get("encrypted_content", str)) or summary)
        elif kind == "function_call":
            self._list.add_call(item.need("call_id", str), _flat_name(item), item.get("arguments", str) or "{}")
        elif kind == "custom_tool_call":
            arguments = json.dumps({"input": item.need("input", str)}, ensure_ascii=False)
            self._list.add_call(item.need("call_id", str), _flat_name(item), arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._list.add_result(item.get("call_id", str), _parts(item, "output"))
        elif kind in ("additional_tools", "tool_search_output"):
            for tool in item.children("tools"):
                self._add_tool(tool, may_repeat=True)
        elif kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_") or kind == "compaction":
            self.ignored.append(f"input.{kind}")  # These are of hosted tools, or only OpenAI can read them.
        else:
            raise item.unsupported("type", "send messages, reasoning, tool calls and their outputs")

    def _add_tool(self, tool: JsonObject, namespace: str | None = None, *, may_repeat: bool = False) -> None:
        kind, description = tool.need("type", str), tool.get("description", str)
        if kind == "namespace" and namespace is None:
            first = len(self._tools)
            for member in tool.children("tools"):
                self._add_tool(member, tool.need("name", str), may_repeat=may_repeat)
            if description and self._tools[first:]:  # Once is enough for the model.
                function = self._tools[first]["function"]
                function["description"] = f"{description}\n\n{function.get('description', '')}".rstrip()
            return
        if kind not in ("function", "custom"):
            self.ignored.append(f"tools.{kind}")
            return
        name = _flat_name(tool, namespace)
        if may_repeat and name in self.declared:
            return
        self.declared[name] = DeclaredTool(tool.need("name", str), namespace, kind == "custom")
        if kind == "function":
            self._tools.append(function_tool(name, description, tool.get("parameters", dict), tool.get("strict", bool)))
            return
        lines = [description, 'Pass the whole text as the string argument "input".']
        if tool.get("format", dict) and (grammar := tool.child("format").get("definition", str)):
            lines.append(f"The text must follow this grammar:\n{grammar}")
        self._tools.append(function_tool(name, "\n".join(filter(None, lines)), _TEXT_SCHEMA, None))

    def _tool_choice(self) -> Object:
        choice: Any = self.body.tool_choice
        has_hosted = any(name.startswith("tools.") for name in self.ignored)
        if isinstance(choice, dict):
            given = JsonObject(choice, "tool_choice")
            kind = given.need("type", str)
            if kind in ("function", "custom"):
                return {"tool_choice": named_tool(self._chosen_name(given))}
            choice = None
            if kind == "allowed_tools":
                allowed = [tool for tool in given.children("tools") if tool.get("type", str) in ("function", "custom")]
                names = set(map(self._chosen_name, allowed))
                self._tools = [tool for tool in self._tools if tool["function"]["name"] in names]
                choice = given.get("mode", str) or "auto"
        if choice is None or (choice == "required" and has_hosted and not self._tools):
            self.ignored.append("tool_choice")
            return {}
        return {"tool_choice": choice}

    def _chosen_name(self, choice: JsonObject) -> str:
        name = _flat_name(choice)
        if name in self.declared:
            return name
        if found := next((flat for flat, tool in self.declared.items() if tool.name == name), None):
            return found
        raise ApiError(f"{choice.path} names {name!r}, which is not in tools; name one of them", choice.path)

    def _options(self) -> Object:
        body, reasoning, text = self.body, self.body.reasoning or ReasoningConfig(), self.body.text or TextConfig()
        fields: Object = {"parallel_tool_calls": body.parallel_tool_calls, "reasoning_effort": reasoning.effort}
        fields["max_completion_tokens"] = body.max_output_tokens
        if body.top_logprobs or _LOGPROBS in (body.include or ()):
            fields |= {"logprobs": True, "top_logprobs": body.top_logprobs}
        if (form := text.format) is not None and form.type == "json_schema":
            if form.schema_ is None:
                raise ApiError("text.format.schema is missing; give a JSON schema", "text.format.schema")
            fields["response_format"] = schema_format(form.schema_)
        elif form is not None:
            fields["response_format"] = {"type": form.type}
        self.ignored += [f"reasoning.{key}" for key, value in (reasoning.model_extra or {}).items() if value]
        self.ignored += [f"text.{key}" for key in text.model_extra or ()]
        self.ignored += [f"include.{key}" for key in body.include or () if key not in (_LOGPROBS, _PACKED_REASONING)]
        self.ignored += ["text.verbosity"] if text.verbosity not in (None, "medium") else []
        self.ignored += ["truncation"] if body.truncation == "auto" else []
        return fields


def new_item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id holds its response's, so that a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def _type_of(item: JsonObject) -> str:
    return item.get("type", str) or (
        "item_reference" if "id" in item.fields and "role" not in item.fields else "message"
    )


def _flat_name(item: JsonObject, namespace: str | None = None) -> str:
    name, namespace = item.need("name", str), namespace or item.get("namespace", str) or ""
    if len(namespace) + len(name) > _LONGEST_NAME:
        message = f"{item.path}.name is over {_LONGEST_NAME} characters with its namespace; shorten it"
        raise ApiError(message, f"{item.path}.name")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _parts(item: JsonObject, key: str) -> list[Object]:
    parts = []
    for part in item.children(key):
        kind = part.need("type", str)
        if kind in _TEXT_KEYS:
            parts.append(text_part(part.need(_TEXT_KEYS[kind], str)))
        elif kind == "input_image":
            parts.append(image_part(part.need("image_url", str)))
        else:
            raise part.unsupported("type", "send input_text, or input_image with an image_url")
    return parts
