"""Writes an answer as a message of Anthropic's API, whole or as its events."""

import json
from contextlib import suppress

from outrider.server.api_errors import ApiError
from outrider.server.apis.blocks import BlockWriter, ReplyBlock
from outrider.server.apis.messages_request import MessagesTranslation
from outrider.server.apis.translation import pack_reasoning
from outrider.server.preparation import PreparedRequest
from outrider.server.protocol import Object
from outrider.server.responses import COMMENT


class MessageWriter(BlockWriter):
    """A call's input is sent when it is complete, unless its tool asks for `eager_input_streaming`.

    The SDKs parse the input as it arrives, and text that is not JSON would make them fail.
    """

    def __init__(self, translation: MessagesTranslation, prepared: PreparedRequest, model: str, name: str) -> None:
        super().__init__(translation.chat, prepared)
        thinking = translation.body.thinking
        self._hides_reasoning = thinking is not None and thinking.display == "omitted"
        self._eager_tools = translation.eager_tools
        self._head = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": model}
        self._content: list[Object] = []

    def heartbeat(self) -> bytes:
        self._begin_once()
        self._emit("ping")
        return self.events([]) + COMMENT

    def failure(self, error: ApiError) -> bytes:
        self._emit("error", error=error.anthropic_body()["error"])
        return self.events([])

    def _begin(self) -> None:
        empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
        self._emit("message_start", message=self._head | empty | {"usage": self._input_usage() | {"output_tokens": 0}})

    def _open(self, block: ReplyBlock) -> None:
        content: Object = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            content = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        self._content.append(content)
        self._emit("content_block_start", index=block.index, content_block=content)

    def _extend(self, block: ReplyBlock, text: str) -> None:
        if block.kind == "text":
            self._delta(block, type="text_delta", text=text)
        elif block.kind == "reasoning" and not self._hides_reasoning:
            self._delta(block, type="thinking_delta", thinking=text)
        elif block.kind == "call" and block.name in self._eager_tools:
            self._delta(block, type="input_json_delta", partial_json=text)

    def _close(self, block: ReplyBlock) -> None:
        content = self._content[-1]
        if block.kind == "text":
            content["text"] = block.text
        elif block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_reasoning else (block.text, "")
            content |= {"thinking": shown, "signature": pack_reasoning(hidden)}
            self._delta(block, type="signature_delta", signature=content["signature"])
        else:
            content["input"] = _tool_input(block.text)
            if block.name not in self._eager_tools:
                self._delta(block, type="input_json_delta", partial_json=json.dumps(content["input"]))
        self._emit("content_block_stop", index=block.index)

    def _end(self) -> None:
        self._emit("message_delta", delta=self._stop(), usage=self._usage())
        self._emit("message_stop")

    def _result(self) -> Object:
        return self._head | {"content": self._content} | self._stop() | {"usage": self._usage()}

    def _delta(self, block: ReplyBlock, **delta: str) -> None:
        self._emit("content_block_delta", index=block.index, delta=delta)

    def _stop(self) -> Object:
        reason, matched = "end_turn", self._answer.stop_reason
        if self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._finish_reason == "length":
            is_at_limit = len(self._answer.token_ids) == self._chat.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif isinstance(matched, str):
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": matched if reason == "stop_sequence" else None}

    def _input_usage(self) -> Object:
        """In this API the three counts add up to the prompt."""
        num_cached = self._answer.num_cached_tokens
        num_read = len(self._generation.prompt_token_ids) - num_cached
        return {"input_tokens": num_read, "cache_read_input_tokens": num_cached, "cache_creation_input_tokens": 0}

    def _usage(self) -> Object:
        details = {"thinking_tokens": self._num_reasoning_tokens()}
        return self._input_usage() | {"output_tokens": len(self._answer.token_ids), "output_tokens_details": details}


def _tool_input(arguments: str) -> Object:
    """An input must be an object. Other text, such as a call that was cut off, is kept in one that no tool accepts."""
    with suppress(ValueError, RecursionError):
        value = json.loads(arguments or "{}")
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than clients do.
        if isinstance(value, dict):
            return value
    return {"INVALID_JSON": arguments}
