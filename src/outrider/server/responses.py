"""Writes a chat's or a completion's JSON from the engine's deltas: each choice, usage and metrics, and the whole."""

import json
import secrets
import string
import time
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from outrider.llm.output_processor import Generation
from outrider.outputs import OutputDelta
from outrider.server.api_errors import ApiError, to_json
from outrider.server.logprobs import Entry, TextOffsets, TokenSpeller, chat_logprobs, prompt_logprobs, text_logprobs
from outrider.server.preparation import PreparedRequest
from outrider.server.protocol import ChatRequest, CompletionRequest, Object, StreamOptions
from outrider.text.replies import CallArguments, CallStart, Content, Event, Reasoning, ReplyParser

_ID_LETTERS = string.ascii_letters + string.digits

DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"

# A streamed choice is sent only if one of these holds something.
_CONTENT_KEYS = ("delta", "text", "finish_reason", "logprobs", "token_ids", "prompt_logprobs")


class Writer(Protocol):
    """Writes one request's response in the shape of its API: with `whole`, or else as server-sent events."""

    def whole(self) -> bytes: ...

    def events(self, deltas: list[OutputDelta]) -> bytes:
        """What these deltas add, and the stream's end once all answers have ended."""

    def heartbeat(self) -> bytes:
        """What keeps a silent stream open."""

    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that has failed."""


class ReplyReader:
    """Turns the deltas of one answer to a chat into reasoning, content and calls, for all three APIs."""

    def __init__(self, body: ChatRequest, parser: ReplyParser | None) -> None:
        self._is_parallel, self._parser = body.parallel_tool_calls, parser
        self._arguments: list[str] | None = None  # The pieces of the latest call's arguments.

    def read(self, delta: OutputDelta) -> list[Event]:
        text = delta.text
        if self._parser is None:
            return [Content(text)] if text else []
        events = self._parser.feed(text) + (self._parser.finish() if delta.finish_reason else [])
        kept = [e for e in events if self._is_parallel or isinstance(e, Content | Reasoning) or not e.index]
        for event in kept:
            if isinstance(event, CallStart):
                self._arguments = []
            elif isinstance(event, CallArguments) and self._arguments is not None:
                self._arguments.append(event.text)
        return kept

    def finish_reason(self, delta: OutputDelta) -> str | None:
        if self._arguments is None or delta.finish_reason != "stop":
            return delta.finish_reason
        if isinstance(delta.stop_reason, str):
            try:
                json.loads("".join(self._arguments))
            except (ValueError, RecursionError):
                return "stop"  # A stop string fell within the call, which a client must then not run.
        return "tool_calls"


class ChatChoice:
    """Writes one choice of a chat completion from its deltas."""

    def __init__(
        self, number: int, body: ChatRequest, speller: TokenSpeller, echo: str, parser: ReplyParser | None
    ) -> None:
        self._number, self._body, self._speller, self._echo = number, body, speller, echo
        self._reader, self._is_first = ReplyReader(body, parser), True

    def write(self, delta: OutputDelta) -> Object:
        body = self._body
        message = self._message(self._reader.read(delta))
        if self._is_first:
            message = {"role": "assistant", **message, "content": self._echo + message.get("content", "")}
            if not message["content"] and ("tool_calls" in message or ("reasoning" in message and not body.stream)):
                message["content"] = None
        self._is_first = False
        choice = _choice_fields(self._number, delta) | {"delta" if body.stream else "message": message}
        choice["finish_reason"] = self._reader.finish_reason(delta)
        if body.logprobs:
            choice["logprobs"] = chat_logprobs(
                self._speller, delta.token_ids, delta.logprobs, body.top_logprobs, body.return_tokens_as_token_ids
            )
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _message(self, events: list[Event]) -> Object:
        message: Object = {}
        calls: dict[int, Object] = {}
        for event in events:
            if isinstance(event, Content):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                if self._body.include_reasoning:
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
            elif isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                calls[event.index] = {"id": new_call_id(), "type": "function", "function": function}
            else:
                calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
        if calls:
            message["tool_calls"] = [{"index": i, **call} if self._body.stream else call for i, call in calls.items()]
        return message


class TextChoice:
    """Writes one choice of a text completion from its deltas."""

    def __init__(
        self, number: int, body: CompletionRequest, speller: TokenSpeller, echo: str, generation: Generation
    ) -> None:
        self._number = number
        self._body, self._speller, self._echo, self._generation = body, speller, echo, generation
        self._offsets = TextOffsets(speller, body.skip_special_tokens)
        self._is_first = True

    def write(self, delta: OutputDelta) -> Object:
        body, generation = self._body, self._generation
        if body.max_tokens == 0:
            delta = OutputDelta(generation_id=delta.generation_id, index=delta.index, finish_reason="length")
        choice = _choice_fields(self._number, delta) | {
            "text": self._echo + delta.text if self._is_first else delta.text
        }
        if body.logprobs is not None:
            choice["logprobs"] = self._logprobs(delta)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if self._is_first:
                choice["prompt_token_ids"] = generation.prompt_token_ids
        if body.prompt_logprobs is not None and self._is_first:
            choice["prompt_logprobs"] = prompt_logprobs(self._speller, prompt_scores(generation))
        self._is_first = False
        return choice

    def _logprobs(self, delta: OutputDelta) -> Object:
        tokens, offsets = delta.token_ids, []
        entries: Sequence[Entry | None] = delta.logprobs
        if self._body.echo and self._is_first:
            prompt = self._generation.prompt_token_ids
            tokens, entries = prompt + tokens, [*prompt_scores(self._generation), *entries]
            offsets = self._offsets.in_prompt(prompt, self._echo)
        offsets += self._offsets.in_answer(delta.token_ids)
        return text_logprobs(self._speller, tokens, entries, offsets, self._body.return_tokens_as_token_ids)


def prompt_scores(generation: Generation) -> list[Entry | None]:
    """The prompt's log-probabilities. Choice 0 computes them and runs first, so they precede any choice's tokens."""
    return generation.answers[0].prompt_logprobs or []


def _choice_fields(number: int, delta: OutputDelta) -> Object:
    choice: Object = {"index": number, "logprobs": None, "finish_reason": delta.finish_reason}
    if delta.finish_reason:
        choice["stop_reason"] = delta.stop_reason
    return choice


def new_call_id() -> str:
    """A random id of nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(9))


def usage_details(generations: Sequence[Generation], prediction: list[int] | None) -> Object:
    num_cached = sum(generation.answers[0].num_cached_tokens for generation in generations)
    details: Object = {"prompt_tokens_details": {"cached_tokens": num_cached}}
    if prediction is not None:
        answers = [answer.token_ids for generation in generations for answer in generation.answers]
        num_accepted = sum(common_length(prediction, answer) for answer in answers)
        details["completion_tokens_details"] = {
            "accepted_prediction_tokens": num_accepted,
            "rejected_prediction_tokens": len(prediction) * len(answers) - num_accepted,
        }
    return details


def common_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common subsequence. It is bit-parallel: one integer holds a row of the DP table."""
    short, long = sorted((first, second), key=len)
    places: dict[int, int] = {}
    for place, token in enumerate(short):
        places[token] = places.get(token, 0) | 1 << place
    row = ones = (1 << len(short)) - 1  # a zero marks a place where the row's value rises
    for token in long:
        if matches := row & places.get(token, 0):
            row = ((row + matches) | (row - matches)) & ones
    return len(short) - row.bit_count()


def response_metrics(generations: Sequence[Generation]) -> Object:
    """A response's `metrics`. Counts are summed over the answers, and times run from the request's arrival."""
    answers = [answer for generation in generations for answer in generation.answers]
    each = [answer.metrics for answer in answers]
    histogram = sum((generation.acceptance_histogram for generation in generations), Counter[int]())
    num_drafted, num_accepted = sum(m.num_draft_tokens for m in each), sum(m.num_accepted_tokens for m in each)
    num_steps, num_rounds, longest = sum(m.num_steps for m in each), histogram.total(), max(histogram, default=0)
    num_later_tokens = sum(len(answer.token_ids) - 1 for answer in answers)
    first = min(m.first_token_seconds for m in each)
    decode = max(m.first_token_seconds + m.decode_seconds for m in each) - first
    return {
        "queue_seconds": min(answer.queue_seconds for answer in answers),
        "first_token_seconds": first,
        "decode_seconds": decode,
        "tokens_per_second": num_later_tokens / decode if decode > 0 else None,
        "num_steps": num_steps,
        "speculative_decoding": {
            "mean_acceptance_length": 1 + num_accepted / max(num_rounds, 1),
            "draft_acceptance_rate": num_accepted / max(num_drafted, 1),
            "acceptance_histogram": [histogram[length] for length in range(longest + 1)],
            "num_spec_steps": num_rounds,
            "num_spec_tokens": longest,
            "num_draft_tokens": num_drafted,
            "num_verified_draft_tokens": num_drafted,
            "num_accepted_draft_tokens": num_accepted,
        },
    }


def sse_event(value: Object) -> bytes:
    return f"data: {to_json(value)}\n\n".encode()


class ResponseWriter:
    """The `Writer` of a chat or a completion."""

    def __init__(
        self,
        body: ChatRequest | CompletionRequest,
        speller: TokenSpeller,
        prepared: PreparedRequest,
        model: str,
        name: str,
    ) -> None:
        self._body, self._speller = body, speller
        self._generations, self._prediction = prepared.generations, prepared.prediction
        self._options = body.stream_options or StreamOptions()
        self._choices: dict[tuple[int, int], ChatChoice | TextChoice] = {}  # By generation id and choice.
        for generation, echo in zip(prepared.generations, prepared.echoes, strict=True):
            for index in range(body.n):
                key, number = (generation.id, index), len(self._choices)
                if isinstance(body, ChatRequest):
                    parser = prepared.new_parser() if prepared.new_parser else None
                    self._choices[key] = ChatChoice(number, body, speller, echo, parser)
                else:
                    self._choices[key] = TextChoice(number, body, speller, echo, generation)
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{name}", "object": kind, "created": int(time.time()), "model": model}
        self._is_first = True
        self._num_prompt_tokens = sum(len(generation.prompt_token_ids) for generation in self._generations)
        self._num_tokens, self._only_scores = 0, isinstance(body, CompletionRequest) and body.max_tokens == 0
        path = prepared.hidden_states_path
        self._kv_transfer_params = {"kv_transfer_params": {"hidden_states_path": str(path)}} if path else {}

    def whole(self) -> bytes:
        """Each choice is encoded by itself, since its objects take ten times the memory of its text."""
        choices = [
            to_json(self._choice(answer) | (self._trace(answer) if self._body.trace else {})).encode()
            for generation in self._generations
            for answer in generation.answers
        ]
        head, tail = to_json(self._head), to_json(self._first_fields() | self._last_fields(with_usage=True))
        return b'%b,"choices":[%b],%b' % (head[:-1].encode(), b",".join(choices), tail[1:].encode())

    def events(self, deltas: list[OutputDelta]) -> bytes:
        """One event for each delta that adds something. Once all answers have ended, usage and [DONE] follow."""
        written, last = [], None
        for chunk in filter(None, map(self._chunk, deltas)):
            written.append(sse_event(last) if last else b"")
            last = chunk
        if not all(generation.finished for generation in self._generations):
            return b"".join(written) + (sse_event(last) if last else b"")
        assert last is not None
        if self._options.include_usage:
            written.append(sse_event(last))
            last = self._head | {"choices": []}
        last |= self._last_fields(with_usage=bool(self._options.include_usage))
        return b"".join([*written, sse_event(last), DONE])

    def heartbeat(self) -> bytes:
        return COMMENT

    def failure(self, error: ApiError) -> bytes:
        return sse_event(error.body()) + DONE

    def _choice(self, delta: OutputDelta) -> Object:
        self._num_tokens += 0 if self._only_scores else len(delta.token_ids)
        return self._choices[delta.generation_id, delta.index].write(delta)

    def _chunk(self, delta: OutputDelta) -> Object | None:
        choice = self._choice(delta)
        chunk = self._head | {"choices": [choice]}
        if self._body.trace:
            chunk |= self._trace(delta)
        elif not any(map(choice.get, _CONTENT_KEYS)):
            return None
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        if self._is_first:
            self._is_first = False
            chunk |= self._first_fields()
        return chunk

    def _first_fields(self) -> Object:
        """The first event's extra fields. A chat has one prompt, so its ids and logprobs are outside the choices."""
        body, generation, fields = self._body, self._generations[0], dict[str, object]()
        if isinstance(body, ChatRequest) and body.return_token_ids:
            fields["prompt_token_ids"] = generation.prompt_token_ids
        if isinstance(body, ChatRequest) and body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._speller, prompt_scores(generation))
        return fields

    def _last_fields(self, *, with_usage: bool) -> Object:
        fields = {"usage": self._usage() | usage_details(self._generations, self._prediction)} if with_usage else {}
        return fields | {"metrics": response_metrics(self._generations)} | self._kv_transfer_params

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_tokens,
        }

    def _trace(self, delta: OutputDelta) -> Object:
        steps = [
            {
                "tokens": [self._speller.text(token) for token in step.tokens],
                "token_ids": step.tokens,
                "parents": step.parents,
                "accepted": step.accepted,
            }
            for step in delta.steps
        ]
        return {"outrider": {"pieces": [piece._asdict() for piece in delta.pieces], "steps": steps}}
