"""The course of one HTTP request, from its body to its last byte."""

import asyncio
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from outrider.llm.runner import Runner
from outrider.llm.updates import Update
from outrider.server.body import IgnoredFields, parse_body, read_body
from outrider.server.conversation import Conversation
from outrider.server.driver import Driver, Job
from outrider.server.errors import ApiError, json_response
from outrider.server.exchange import as_api_error, naming_fields, while_connected
from outrider.server.logprobs import Spelling
from outrider.server.media import Fetcher
from outrider.server.metrics import Meters
from outrider.server.options import ServerOptions
from outrider.server.preparation import Plan, Preparer, may_compile, prompts_of
from outrider.server.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    Message,
    ModelRequest,
    TokenizeRequest,
)
from outrider.server.states import Order, StateStore
from outrider.server.writer import DONE, Writer, event

T = TypeVar("T")
M = TypeVar("M", bound=ModelRequest)

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Service:
    def __init__(self, runner: Runner, options: ServerOptions) -> None:
        self.runner, self.options = runner, options
        self.meters = Meters(options.names[0], lambda: self.driver.status())
        self.driver: Driver = _driver_for(runner, self.meters)
        self._preparer, self._spelling = Preparer(runner, options), Spelling(runner.tokenizer)
        self._ignored = IgnoredFields()
        self._states = None if options.extraction is None else StateStore(runner, options.extraction)
        self._workers = ThreadPoolExecutor(4, "outrider-prepare")
        # Apart, so that a slow host holds up only images, a slow grammar only grammars, and neither an answer.
        self._compilers = ThreadPoolExecutor(2, "outrider-compile")
        self._fetchers = ThreadPoolExecutor(8, "outrider-fetch")
        self._writers = ThreadPoolExecutor(2, "outrider-write")
        self._num_pending = 0
        self.meters.gauge("outrider:num_pending", "Answers that count against the limit.", lambda: self._num_pending)
        page_bytes = runner.cache_shape.page_bytes + runner.drafters.page_bytes
        self.meters.gauge(
            "outrider:kv_cache_resident_bytes",
            "Memory of the pages that have been used.",
            lambda: self.driver.status().num_touched_pages * page_bytes,
        )

    def check_model(self, name: str | None) -> None:
        if name and name not in self.options.names:
            raise ApiError(f"model {name[:200]!r} is not served here; use {self.options.names[0]!r}", "model", 404)

    async def chat(self, request: Request, send: Send) -> None:
        arrival, body = perf_counter(), await self._body(request, ChatRequest)
        async with while_connected(request.receive):
            with self._places(body.n, "n"):
                with naming_fields(body, "messages"):
                    plan = await self._plan(self._preparer.chat, body, await self._conversation(body.messages))
                await self._answer(request, send, body, plan, arrival)

    async def completion(self, request: Request, send: Send) -> None:
        arrival, body = perf_counter(), await self._body(request, CompletionRequest)
        async with while_connected(request.receive):
            with self._places(body.n * len(prompts_of(body)), "prompt"):
                with naming_fields(body, "prompt"):
                    plan = await self._plan(self._preparer.completion, body)
                await self._answer(request, send, body, plan, arrival)

    async def render(self, request: Request, send: Send) -> None:
        body = await self._body(request, ChatRequest)
        with self._places(1, "messages"), naming_fields(body, "messages"):
            tokens, _, _ = await self._work(self._preparer.chat_prompt, body, await self._conversation(body.messages))
            fields = {"model": body.model or self.options.names[0], "token_ids": tokens}
            response = await self._work(json_response, fields, 200, self._ignored.headers(body))
        await response(request.scope, request.receive, send)

    async def tokenize(self, request: Request, send: Send) -> None:
        body = await self._body(request, TokenizeRequest)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("give either prompt or messages", "prompt")
        with self._places(1, "prompt"), naming_fields(body, "prompt" if body.messages is None else "messages"):
            if body.messages is None:
                tokens = await self._work(self._preparer.encode, body.prompt, body.add_special_tokens is not False)
            else:
                arguments = body, await self._conversation(body.messages), bool(body.add_special_tokens)
                tokens, _, _ = await self._work(self._preparer.encode_chat, *arguments)
            response = await self._work(self._tokenized, body, tokens)
        await response(request.scope, request.receive, send)

    async def detokenize(self, request: Request, send: Send) -> None:
        body = await self._body(request, DetokenizeRequest)
        with self._places(1, "tokens"):
            text = await self._work(self._decode, body.tokens)
        await json_response({"prompt": text}, headers=self._ignored.headers(body))(request.scope, request.receive, send)

    def _tokenized(self, body: TokenizeRequest, tokens: list[int]) -> Response:
        names = [self._spelling.name(token, as_id=False) for token in tokens] if body.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": self.runner.max_model_len, "tokens": tokens}
        return json_response(fields | {"token_strs": names}, headers=self._ignored.headers(body))

    def _decode(self, tokens: list[int]) -> str:
        size = max(self.runner.spec.vocab_size, self.runner.tokenizer.vocab_size)
        if max(tokens, default=0) >= size:
            raise ApiError(f"tokens holds id {max(tokens)}, which is out of range; use 0 to {size - 1}", "tokens")
        return self.runner.tokenizer.decode(tokens, skip_special_tokens=False)

    async def _work(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    async def _plan(self, prepare: Callable[..., Plan], body: GenerationRequest, *arguments: Any) -> Plan:
        pool = self._compilers if may_compile(body) else self._workers
        return await asyncio.get_running_loop().run_in_executor(pool, prepare, body, *arguments)

    async def _write(self, write: Callable[[list[Update]], bytes], updates: list[Update]) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._writers, write, updates)

    async def _body(self, request: Request, kind: type[M]) -> M:
        with self._places(1, "n"):
            body = await self._work(parse_body, await read_body(request, self.options.max_body_bytes), kind)
        self.check_model(body.model)
        return body

    async def _conversation(self, messages: list[Message]) -> Conversation:
        conversation = await self._work(Conversation.of, messages)
        if conversation.num_images and not self.runner.blueprint.takes_images:
            raise ApiError("messages hold an image, but this model takes only text; leave it out", "messages")
        if conversation.remote:
            fetcher = Fetcher(self.options.allowed_media_domains, self.options.max_body_bytes)
            await asyncio.get_running_loop().run_in_executor(self._fetchers, conversation.fetch_images, fetcher)
        return conversation

    @contextmanager
    def _places(self, count: int, name: str) -> Iterator[None]:
        limit = self.options.max_pending
        if count > limit:
            raise ApiError(f"the request asks for {count} answers, and --max-pending is {limit}; split it", name)
        if self._num_pending + count > limit:
            raise ApiError(f"the queue of {limit} answers is full; try again shortly", status=429)
        self._num_pending += count
        try:
            yield
        finally:
            self._num_pending -= count

    async def _answer(
        self, request: Request, send: Send, body: ChatRequest | CompletionRequest, plan: Plan, arrival: float
    ) -> None:
        given = request.headers.get("x-request-id", "")
        name = body.request_id or (given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex)
        order = self._order(body, plan)
        headers = {"X-Request-Id": name} | self._ignored.headers(body, plan.ignored + (order.ignored if order else []))
        job = Job(plan.generations, streams=body.stream, traces=body.trace, arrival=arrival)
        writer = await self._work(Writer, body, plan, job, self._spelling, body.model or self.options.names[0], name)
        self.driver.submit(job)
        try:
            # The status waits for the first token, since the engine may yet refuse the request.
            updates = await self._take(job, writer, order)
            if body.stream:
                return await self._stream(send, job, writer, order, updates, headers)
            while job.num_open:
                updates += await self._take(job, writer, order)
            response = Response(await self._write(writer.whole, updates), 200, headers, "application/json")
            return await response(request.scope, request.receive, send)
        finally:
            self.driver.release(job)

    def _order(self, body: GenerationRequest, plan: Plan) -> Order | None:
        if self._states is not None:
            return self._states.order(body, len(plan.generations))
        if body.kv_transfer_params is not None and body.kv_transfer_params.model_dump(exclude_none=True):
            message = "kv_transfer_params needs a server with the method extract_hidden_states; leave it out"
            raise ApiError(message, "kv_transfer_params")
        return None

    async def _take(self, job: Job, writer: Writer, order: Order | None) -> list[Update]:
        """The last updates wait for the file, so that a client hears of a failure to write it."""
        updates = await job.take()
        if order is not None and not job.num_open:
            assert self._states is not None
            await self._states.save(order, job.generations[0])
            writer.name_states(order.path)
        return updates

    async def _stream(
        self, send: Send, job: Job, writer: Writer, order: Order | None, updates: list[Update], headers: dict[str, str]
    ) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in (_STREAM_HEADERS | headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        try:
            # The first events may score a whole prompt, and the last may align a prediction.
            data = await self._write(writer.events, updates)
            while job.num_open:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                updates = await self._take(job, writer, order)
                data = writer.events(updates) if job.num_open else await self._write(writer.events, updates)
        except Exception as error:
            data = event(as_api_error(error).body()) + DONE
        await send({"type": "http.response.body", "body": data})


def _driver_for(runner: Runner, meters: Meters) -> Driver:
    if runner.options.data_parallel_size == 1:
        return Driver(runner, meters)
    from outrider.llm.replicas.front import Front
    from outrider.server.replicas import ReplicaDriver

    assert isinstance(runner, Front)
    return ReplicaDriver(runner, meters)
