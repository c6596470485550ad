"""One answer's updates as entries of `choices`. An unstreamed answer is a single update."""

import json
import secrets
import string
from collections.abc import Sequence

from outrider.llm.generation import Generation
from outrider.llm.updates import Update
from outrider.server.logprobs import Entry, Offsets, Spelling, chat_logprobs, prompt_logprobs, text_logprobs
from outrider.server.protocol import ChatRequest, CompletionRequest, Object
from outrider.text.replies import CallStart, Content, Event, Reasoning, ReplyParser

_ID_LETTERS = string.ascii_letters + string.digits


class ChatChoice:
    def __init__(self, body: ChatRequest, spelling: Spelling, echo: str, parser: ReplyParser | None) -> None:
        self.num_tokens = 0
        self._body, self._spelling, self._echo, self._parser = body, spelling, echo, parser
        self._is_first, self._has_calls = True, False
        self._arguments: list[str] = []  # of the last call

    def write(self, update: Update) -> Object:
        body = self._body
        message = self._message(self._events(update))
        if self._is_first:
            message = {"role": "assistant", **message, "content": self._echo + message.get("content", "")}
            if not message["content"] and ("tool_calls" in message or ("reasoning" in message and not body.stream)):
                message["content"] = None
        self._is_first = False
        self.num_tokens += len(update.token_ids)
        choice = _ending(update) | {"delta" if body.stream else "message": message}
        if self._has_calls and update.finish_reason == "stop" and not self._is_cut_off(update):
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = chat_logprobs(
                self._spelling, update.token_ids, update.logprobs, body.top_logprobs, body.return_tokens_as_token_ids
            )
        if body.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    def _is_cut_off(self, update: Update) -> bool:
        """Whether a stop string fell within a call, which a client must then not run."""
        if not isinstance(update.stop_reason, str):
            return False
        try:
            json.loads("".join(self._arguments))
        except (ValueError, RecursionError):
            return True
        return False

    def _events(self, update: Update) -> list[Event]:
        text = update.text
        if self._parser is None:
            return [Content(text)] if text else []
        return self._parser.feed(text) + (self._parser.finish() if update.finish_reason else [])

    def _message(self, events: list[Event]) -> Object:
        message: Object = {}
        calls: dict[int, Object] = {}
        for event in events:
            if isinstance(event, Content):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                if self._body.include_reasoning:
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
            elif event.index and not self._body.parallel_tool_calls:
                continue
            elif isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                calls[event.index] = {"id": _call_id(), "type": "function", "function": function}
                self._arguments = []
            else:
                calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
                self._arguments.append(event.text)
        if calls:
            self._has_calls = True
            message["tool_calls"] = [{"index": i, **call} if self._body.stream else call for i, call in calls.items()]
        return message


class TextChoice:
    def __init__(self, body: CompletionRequest, spelling: Spelling, echo: str, generation: Generation) -> None:
        self.num_tokens = 0
        self._body, self._spelling, self._echo, self._generation = body, spelling, echo, generation
        self._offsets = Offsets(spelling, body.skip_special_tokens)
        self._is_first = True

    def write(self, update: Update) -> Object:
        body, generation = self._body, self._generation
        if body.max_tokens == 0:
            update = Update(update.index, [], [], [], [], "length", None)
        choice = _ending(update) | {"text": self._echo + update.text if self._is_first else update.text}
        if body.logprobs is not None:
            choice["logprobs"] = self._logprobs(update)
        if body.return_token_ids:
            choice["token_ids"] = update.token_ids
            if self._is_first:
                choice["prompt_token_ids"] = generation.prompt_token_ids
        if body.prompt_logprobs is not None and self._is_first:
            choice["prompt_logprobs"] = prompt_logprobs(self._spelling, prompt_scores(generation))
        self._is_first = False
        self.num_tokens += len(update.token_ids)
        return choice

    def _logprobs(self, update: Update) -> Object:
        tokens, offsets = update.token_ids, []
        entries: Sequence[Entry | None] = update.logprobs
        if self._body.echo and self._is_first:
            prompt = self._generation.prompt_token_ids
            tokens, entries = prompt + tokens, [*prompt_scores(self._generation), *entries]
            offsets = self._offsets.in_prompt(prompt, self._echo)
        offsets += self._offsets.in_answer(update.token_ids)
        return text_logprobs(self._spelling, tokens, entries, offsets, self._body.return_tokens_as_token_ids)


def prompt_scores(generation: Generation) -> list[Entry | None]:
    """The first answer scores the prompt. Prompts run in order, so it is done before any answer has a token."""
    return generation.requests[0].prompt_logprobs or []


def _ending(update: Update) -> Object:
    choice: Object = {"index": update.index, "logprobs": None, "finish_reason": update.finish_reason}
    if update.finish_reason:
        choice["stop_reason"] = update.stop_reason
    return choice


def _call_id() -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(9))
