"""A job's updates as a response's JSON, whole or in server-sent events."""

import time
from pathlib import Path

from outrider.llm.updates import Update
from outrider.server.choices import ChatChoice, TextChoice, prompt_scores
from outrider.server.driver import Job
from outrider.server.errors import to_json
from outrider.server.logprobs import Spelling, prompt_logprobs
from outrider.server.preparation import Plan
from outrider.server.protocol import ChatRequest, CompletionRequest, Object, StreamOptions
from outrider.server.usage import response_metrics, usage, usage_details

DONE = b"data: [DONE]\n\n"

_NEWS = ("delta", "text", "finish_reason", "logprobs", "token_ids", "prompt_logprobs")


def event(value: Object) -> bytes:
    return f"data: {to_json(value)}\n\n".encode()


class Writer:
    def __init__(
        self, body: ChatRequest | CompletionRequest, plan: Plan, job: Job, spelling: Spelling, model: str, name: str
    ) -> None:
        self._body, self._plan, self._job, self._spelling = body, plan, job, spelling
        self._options = body.stream_options or StreamOptions()
        self._choices: list[ChatChoice | TextChoice] = []
        for generation, echo in zip(plan.generations, plan.echoes, strict=True):
            for _ in range(body.n):
                if isinstance(body, ChatRequest):
                    parser = plan.new_parser() if plan.new_parser else None
                    self._choices.append(ChatChoice(body, spelling, echo, parser))
                else:
                    self._choices.append(TextChoice(body, spelling, echo, generation))
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{name}", "object": kind, "created": int(time.time()), "model": model}
        self._is_first = True
        self._handle: Object = {}

    def name_states(self, path: Path) -> None:
        self._handle = {"kv_transfer_params": {"hidden_states_path": str(path)}}

    def whole(self, updates: list[Update]) -> bytes:
        updates.sort(key=lambda update: update.index)
        choices = [self._choices[update.index].write(update) for update in updates]
        if self._body.trace:
            choices = [choice | self._trace(update) for choice, update in zip(choices, updates, strict=True)]
        return to_json(self._head | {"choices": choices} | self._opening() | self._closing(with_usage=True)).encode()

    def events(self, updates: list[Update]) -> bytes:
        """One event for each update that has something to say. Those that end the job end the stream."""
        chunks = [chunk for update in updates if (chunk := self._chunk(update))]
        if self._job.num_open:
            return b"".join(map(event, chunks))
        if self._options.include_usage:
            chunks.append(self._head | {"choices": []})
        chunks[-1] |= self._closing(with_usage=bool(self._options.include_usage))
        return b"".join(map(event, chunks)) + DONE

    def _chunk(self, update: Update) -> Object | None:
        choice = self._choices[update.index].write(update)
        chunk = self._head | {"choices": [choice]}
        if self._body.trace:
            chunk |= self._trace(update)
        elif not any(map(choice.get, _NEWS)):
            return None
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        if self._is_first:
            self._is_first = False
            chunk |= self._opening()
        return chunk

    def _opening(self) -> Object:
        """A chat has one prompt, so what concerns it stands outside the choices."""
        body, generation, fields = self._body, self._plan.generations[0], dict[str, object]()
        if isinstance(body, ChatRequest) and body.return_token_ids:
            fields["prompt_token_ids"] = generation.prompt_token_ids
        if isinstance(body, ChatRequest) and body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._spelling, prompt_scores(generation))
        return fields

    def _closing(self, *, with_usage: bool) -> Object:
        fields = {"usage": self._usage() | usage_details(self._job, self._plan.prediction)} if with_usage else {}
        return fields | {"metrics": response_metrics(self._job)} | self._handle

    def _usage(self) -> Object:
        return usage(self._job, sum(choice.num_tokens for choice in self._choices))

    def _trace(self, update: Update) -> Object:
        steps = [
            {
                "tokens": [self._spelling.text(token) for token in step.tokens],
                "token_ids": step.tokens,
                "parents": step.parents,
                "accepted": step.accepted,
            }
            for step in update.steps
        ]
        return {"outrider": {"pieces": [piece._asdict() for piece in update.pieces], "steps": steps}}
