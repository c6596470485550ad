"""A request of Anthropic's Messages API, and its translation into a chat request."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outrider.server.api_errors import ApiError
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
from outrider.server.bodies import validated
from outrider.server.protocol import Body, ChatRequest, Count, Items, Object, Phrase


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Object] | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TranslatedRequest):
    messages: Items[AnthropicMessage] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: str | Items[Object] | None = None
    tools: Items[Object] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The earlier name of output_config.format.

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    harmless: ClassVar[tuple[str, ...]] = ("metadata", "cache_control", "service_tier", "speed", "inference_geo")
    renamed: ClassVar[Mapping[str, str]] = {
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "stop": "stop_sequences",
    }

    @property
    def takes_any_model(self) -> bool:
        """Claude Code sends its side tasks to Claude models of its own choice, whatever model it was given."""
        return (self.model or "").startswith("claude-")


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1, lt=2**31)
    stop_sequences: Annotated[Items[Phrase], Field(max_length=64)] | None = None


class MessagesTranslation:
    """The chat request that stands for a request of the Messages API.

    Attributes:
        ignored: What the request holds that had no effect.
        eager_tools: The tools whose input is to be streamed as it is written.
    """

    def __init__(self, body: CountTokensRequest, *, thinks_by_default: bool) -> None:
        self.body, self._list = body, MessageList()
        self.ignored: list[str] = []
        self.eager_tools: set[str] = set()
        fields = chat_fields(body) | self._conversation() | self._tools() | self._thinking(thinks_by_default)
        if isinstance(body, MessagesRequest):
            fields |= {"max_tokens": body.max_tokens} | ({"stop": body.stop_sequences} if body.stop_sequences else {})
        config = body.output_config or OutputConfig()
        if form := config.format or body.output_format:
            fields["response_format"] = schema_format(form.schema_)
        self.ignored += [f"output_config.{key}" for key in config.model_extra or ()]
        self.chat = validated(ChatRequest, fields | {"reasoning_effort": config.effort})

    def _conversation(self) -> Object:
        if self.body.system:
            self._list.add("system", self._parts(objects_of(self.body.system, "system")))
        for index, message in enumerate(self.body.messages):
            blocks = objects_of(message.content, f"messages[{index}].content")
            if message.role == "assistant":
                self._add_reply(blocks)
                continue
            # Results come first, since templates expect them right after their calls.
            results = [block for block in blocks if block.fields.get("type") == "tool_result"]
            for block in results:
                parts = self._parts(block.children("content"))
                label = [text_part("Error:")] if block.get("is_error", bool) else []
                self._list.add_result(block.need("tool_use_id", str), label + parts)
            parts = self._parts([block for block in blocks if block.fields.get("type") != "tool_result"])
            if parts or not blocks:
                self._list.add(message.role, parts, joins=True)
        messages = self._list.finished()
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if not messages:
            raise ApiError("messages hold nothing to answer; add a user's message", "messages")
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        return {"messages": messages, "continue_final_message": is_prefill}

    def _add_reply(self, blocks: list[JsonObject]) -> None:
        self._list.add("assistant", [])
        for block in blocks:
            kind = block.need("type", str)
            if kind == "thinking":
                self._list.add_reasoning(block.get("thinking", str) or unpack_reasoning(block.get("signature", str)))
            elif kind == "tool_use":
                arguments = json.dumps(block.get("input", dict) or {}, ensure_ascii=False)
                self._list.add_call(block.need("id", str), block.need("name", str), arguments)
            else:
                self._list.add("assistant", [part for part in self._parts([block]) if part != text_part("")])

    def _parts(self, blocks: list[JsonObject]) -> list[Object]:
        return [part for block in blocks for part in self._block_parts(block)]

    def _block_parts(self, block: JsonObject) -> list[Object]:
        kind = block.need("type", str)
        if kind == "text":
            return [text_part(block.need("text", str))]
        if kind == "image":
            return [image_part(_image_url(block.child("source")))]
        if kind == "document":
            return _labels(block, "title", "context") + self._document(block.child("source"))
        if kind == "search_result":
            return _labels(block, "title", "source") + self._parts(block.children("content"))
        if kind == "tool_reference":
            return [text_part(f"The tool {block.need('tool_name', str)} can be called.")]
        if kind == "compaction":
            return _labels(block, "content")
        if kind in ("redacted_thinking", "container_upload") or kind.endswith(("_tool_use", "_tool_result")):
            self.ignored.append(f"messages.{kind}")  # Only Anthropic's own servers can read these.
            return []
        raise block.unsupported("type", "send text, images, plain-text documents, tool calls and their results")

    def _document(self, source: JsonObject) -> list[Object]:
        kind = source.need("type", str)
        if kind not in ("text", "content"):
            raise source.unsupported("type", "a PDF cannot be read here, so send the document's text")
        return [text_part(source.need("data", str))] if kind == "text" else self._parts(source.children("content"))

    def _tools(self) -> Object:
        tools, hosted = [], []
        for tool in objects_of(self.body.tools, "tools"):
            if (kind := tool.get("type", str)) not in (None, "custom"):
                self.ignored.append(f"tools.{kind}")
                hosted.append(tool.fields.get("name"))
                continue
            name, description = tool.need("name", str), tool.get("description", str)
            if examples := tool.get("input_examples", list):
                description = f"{description or ''}\nExamples: {json.dumps(examples, ensure_ascii=False)}".lstrip()
            tools.append(function_tool(name, description, tool.get("input_schema", dict), tool.get("strict", bool)))
            if tool.get("eager_input_streaming", bool):
                self.eager_tools.add(name)
        fields: Object = {"tools": tools or None}
        if (choice := self.body.tool_choice) is None:
            return fields
        if choice.type == "tool" and choice.name is None:
            raise ApiError("tool_choice.name is missing; name one of the tools", "tool_choice.name")
        if hosted and (choice.name in hosted if choice.type == "tool" else choice.type == "any" and not tools):
            self.ignored.append("tool_choice")
            return fields
        meanings = {"auto": "auto", "none": "none", "any": "required", "tool": named_tool(choice.name or "")}
        is_parallel = not choice.disable_parallel_tool_use
        return fields | {"tool_choice": meanings[choice.type], "parallel_tool_calls": is_parallel}

    def _thinking(self, by_default: bool) -> Object:
        """This API thinks only on request, and its clients take the first block for the answer otherwise."""
        thinking = self.body.thinking
        is_on = by_default if thinking is None else thinking.type != "disabled"
        fields: Object = {"chat_template_kwargs": {"enable_thinking": is_on} | (self.body.chat_template_kwargs or {})}
        if is_on and thinking is not None and thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = thinking.budget_tokens
        return fields


def _labels(block: JsonObject, *keys: str) -> list[Object]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]


def _image_url(source: JsonObject) -> str:
    kind = source.need("type", str)
    if kind not in ("base64", "url"):
        raise source.unsupported("type", "send the image as base64")
    if kind == "url":
        return source.need("url", str)
    return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
