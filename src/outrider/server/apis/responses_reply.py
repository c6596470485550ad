"""Writes an answer as a response of OpenAI's Responses API, whole or as its events, and stores it."""

import time
import uuid
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import from_json

from outrider.outputs import OutputDelta
from outrider.server.api_errors import ApiError, to_json
from outrider.server.apis.blocks import BlockWriter, ReplyBlock
from outrider.server.apis.response_store import ResponseStore, StoredResponse
from outrider.server.apis.responses_request import DeclaredTool, ResponsesTranslation, new_item_id
from outrider.server.apis.translation import pack_reasoning
from outrider.server.logprobs import TokenSpeller, chat_logprobs
from outrider.server.preparation import PreparedRequest
from outrider.server.protocol import Object
from outrider.server.responses import COMMENT

_HEARTBEATS_PER_EVENT = 10  # Codex gives up after minutes with no event, and does not count comments.

# By the item's type: the prefix of its id, the name of the events for its text, and the key of that text.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class OutputWriter(BlockWriter):
    def __init__(
        self,
        translation: ResponsesTranslation,
        store: ResponseStore,
        speller: TokenSpeller,
        prepared: PreparedRequest,
        model: str,
        _name: str,
    ) -> None:
        super().__init__(translation.chat, prepared)
        self._translation, self._store, self._speller = translation, store, speller
        self._sequence, self._heartbeats = count(), count(1)
        self._item: Object = {}  # The open one.
        self._logprobs: list[Object] = []  # Of the tokens since the last message.
        self._num_sent_logprobs = 0
        body, params = translation.body, self._generation.params
        text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
        self._response: Object = {
            # The id is random whatever the request's is, since it gives access to the stored conversation.
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "model": model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "store": body.store and store.max_bytes > 0,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": body.tools or [],
            "text": {"format": {"type": "text"}} | text,
            "reasoning": {"effort": self._chat.reasoning_effort, "summary": None},
            "truncation": "disabled",
            "metadata": body.metadata or {},
        }
        echoed = "instructions", "previous_response_id", "max_output_tokens", "tool_choice", "parallel_tool_calls"
        self._response |= {name: getattr(body, name) for name in (*echoed, "top_logprobs")}

    def heartbeat(self) -> bytes:
        self._begin_once()
        if next(self._heartbeats) % _HEARTBEATS_PER_EVENT == 0:
            self._emit("response.in_progress", response=self._response)
        return self.events([]) + COMMENT

    def failure(self, error: ApiError) -> bytes:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._emit("error", code=code, message=str(error), param=error.param)
        self._emit("response.failed", response=self._response | failed)
        return self.events([])

    def _emit(self, kind: str, **fields: Any) -> None:
        super()._emit(kind, sequence_number=next(self._sequence), **fields)

    def _apply(self, delta: OutputDelta) -> None:
        if (chat := self._chat).logprobs:
            entries = chat_logprobs(self._speller, delta.token_ids, delta.logprobs, chat.top_logprobs, as_ids=False)
            self._logprobs += entries["content"]
        super()._apply(delta)

    def _begin(self) -> None:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    def _open(self, block: ReplyBlock) -> None:
        item: Object = {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "call":
            tool = self._translation.declared.get(block.name, DeclaredTool(block.name))
            kind = "custom_tool_call" if tool.is_custom else "function_call"
            item = {"type": kind, "call_id": block.call_id, "name": tool.name, _ITEM_TYPES[kind][2]: ""}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
        item_id = new_item_id(_ITEM_TYPES[item["type"]][0], self._response["id"], block.index)
        self._item = {"id": item_id, **item, "status": "in_progress"}
        self._emit("response.output_item.added", output_index=block.index, item=self._item)
        if block.kind != "call":
            self._emit("response.content_part.added", **self._place(block), part=_part(block, []))

    def _extend(self, block: ReplyBlock, text: str) -> None:
        if self._item["type"] != "custom_tool_call":  # Its text is known only once the JSON around it is read.
            self._delta(block, text)

    def _close(self, block: ReplyBlock) -> None:
        item, place, text = self._item, self._place(block), block.text
        _, name, key = _ITEM_TYPES[item["type"]]
        is_cut = self._finish_reason == "length" or (self._finish_reason == "stop" and block.kind == "call")
        if item["type"] == "custom_tool_call":
            self._delta(block, text := _free_text(text))
        elif block.kind == "call" and not text and not is_cut:
            self._delta(block, text := "{}")
        extra: Object = {"logprobs": self._logprobs} if block.kind == "text" else {}
        extra |= {"name": item["name"]} if item["type"] == "function_call" else {}
        self._emit(f"response.{name}.done", **place, **{key: text}, **extra)
        if block.kind == "call":
            item[key] = text
        else:
            item["content"] = [_part(block, self._logprobs)]
            self._emit("response.content_part.done", **place, part=item["content"][0])
        if block.kind == "text":
            self._logprobs, self._num_sent_logprobs = [], 0
        elif block.kind == "reasoning" and self._translation.packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = "incomplete" if is_cut else "completed"
        self._response["output"].append(item)
        self._emit("response.output_item.done", output_index=block.index, item=item)

    def _end(self) -> None:
        response, num_in, num_out = self._response, len(self._generation.prompt_token_ids), len(self._answer.token_ids)
        response["usage"] = {
            "input_tokens": num_in,
            "input_tokens_details": {"cached_tokens": self._answer.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": num_out,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": num_in + num_out,
        }
        if self._finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if response["store"]:  # Before the client hears of the end, since it may refer to the response at once.
            output = {item["id"]: to_json(item).encode() for item in response["output"]}
            conversation = to_json(self._translation.items + response["output"]).encode()
            entry = StoredResponse(to_json(response).encode(), conversation, output)
            response["store"] = self._store.put(self._translation.body.cache_salt, response["id"], entry)
        self._emit(f"response.{response['status']}", response=response)

    def _result(self) -> Object:
        return self._response

    def _place(self, block: ReplyBlock) -> Object:
        place = {"item_id": self._item["id"], "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _delta(self, block: ReplyBlock, text: str) -> None:
        fields = self._place(block)
        if block.kind == "text":
            fields["logprobs"], self._num_sent_logprobs = self._logprobs[self._num_sent_logprobs :], len(self._logprobs)
        self._emit(f"response.{_ITEM_TYPES[self._item['type']][1]}.delta", **fields, delta=text)


def _part(block: ReplyBlock, logprobs: list[Object]) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _free_text(arguments: str) -> str:
    """A custom tool's text: the call's one string argument, whatever the model named it, or else all that it wrote."""
    with suppress(ValueError):
        value = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value.get("input")
        if isinstance(value, str):
            return value
    return arguments
