"""The handlers of the POST routes. Each reads a body, prepares it on a thread, runs it, and writes the response."""

import asyncio
import logging
import re
import traceback
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from time import perf_counter
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send

from outrider.config import checks
from outrider.errors import InputError, ModelError
from outrider.llm.async_llm import AsyncClient, DeltaStream
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import OutputDelta
from outrider.server.api_errors import ApiError, as_api_error, json_response
from outrider.server.hidden_states import HiddenStateWriter
from outrider.server.logprobs import TokenSpeller
from outrider.server.media import ImageFetcher, SafeMessages
from outrider.server.metrics import ServerMetrics
from outrider.server.options import ServerOptions
from outrider.server.preparation import PreparedRequest, RequestPreparer, may_compile_grammar, prompts_of
from outrider.server.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    IgnoredFields,
    Message,
    ModelRequest,
    Object,
    TokenizeRequest,
    parse_body,
    read_body,
)
from outrider.server.responses import DONE, ResponseWriter, sse_event

_log = logging.getLogger("outrider")

T = TypeVar("T")
M = TypeVar("M", bound=ModelRequest)

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Service:
    """The state of one server. `run_engine` has a thread to itself, and the handlers run on the event loop."""

    def __init__(self, llm: LLMEngine, options: ServerOptions) -> None:
        self.llm, self.options, self._name = llm, options, options.names[0]
        self.metrics = ServerMetrics(options.names[0], llm)
        self.client = AsyncClient(llm, self.metrics.count_delta)
        self._failure: str | None = None
        self._preparer, self._speller = RequestPreparer(llm, options), TokenSpeller(llm.tokenizer)
        self._ignored = IgnoredFields()
        self._states = None if options.extraction is None else HiddenStateWriter(llm, options.extraction)
        self._workers = ThreadPoolExecutor(4, "outrider-prepare")
        # Separate pools, so that a slow image host or a slow grammar delays only requests of its own kind.
        self._compilers = ThreadPoolExecutor(2, "outrider-compile")
        self._fetchers = ThreadPoolExecutor(8, "outrider-fetch")
        self._writers = ThreadPoolExecutor(2, "outrider-write")
        self._num_pending = 0
        self.metrics.gauge("outrider:num_pending", "Answers that count against the limit.", lambda: self._num_pending)

    @property
    def is_dead(self) -> bool:
        return self._failure is not None or self.llm.failure() is not None

    def run_engine(self) -> None:
        """Run the engine loop on this thread, until it is stopped or fails."""
        try:
            self.client.serve()
        except ChildProcessError as error:
            self._fail(f"{error}; restart the server", str(error))
        except Exception:
            self._fail("the engine has stopped; restart the server", traceback.format_exc().rstrip())

    def check_alive(self) -> None:
        if self._failure is None and (why := self.llm.failure()):  # A worker has died while the engine was idle.
            self._fail(f"{why}; restart the server", why)
        if self._failure is not None:
            raise ApiError(self._failure, status=503)

    def _fail(self, message: str, detail: str) -> None:
        if self._failure is None:
            self._failure = message
            _log.error("the engine has stopped: %s", detail)
        self.client.fail_all(ApiError(message, status=503))

    def check_model(self, name: str | None) -> None:
        if name and name not in self.options.names:
            raise ApiError(f"model {name[:200]!r} is not served here; use {self._name!r}", "model", 404)

    async def chat(self, request: Request, send: Send) -> None:
        arrival, body = perf_counter(), await self._body(request, ChatRequest)
        async with _while_connected(request.receive):
            with self._pending(body.n, "n"):
                with _api_errors(body):
                    messages = await self._messages(body.messages)
                    prepared = await _run(self._pool_for(body), self._preparer.chat, body, messages)
                await self._answer(request, send, body, prepared, arrival)

    async def completion(self, request: Request, send: Send) -> None:
        arrival, body = perf_counter(), await self._body(request, CompletionRequest)
        async with _while_connected(request.receive):
            with self._pending(body.n * len(prompts_of(body)), "prompt"):
                with _api_errors(body):
                    prepared = await _run(self._pool_for(body), self._preparer.completion, body)
                await self._answer(request, send, body, prepared, arrival)

    async def render(self, request: Request, send: Send) -> None:
        body = await self._body(request, ChatRequest)
        with self._pending(1, "messages"), _api_errors(body):
            messages = await self._messages(body.messages)
            tokens, _, _ = await _run(self._workers, self._preparer.chat_prompt, body, messages)
            fields = {"model": body.model or self._name, "token_ids": tokens}
            response = await _run(self._workers, json_response, fields, 200, self._ignored.headers(body))
        await response(request.scope, request.receive, send)

    async def tokenize(self, request: Request, send: Send) -> None:
        body = await self._body(request, TokenizeRequest)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("give either prompt or messages", "prompt")
        with self._pending(1, "prompt"), _api_errors(body):
            if body.messages is None:
                tokens = await _run(
                    self._workers, self._preparer.encode, body.prompt, body.add_special_tokens is not False
                )
            else:
                arguments = body, await self._messages(body.messages), bool(body.add_special_tokens)
                tokens, _, _ = await _run(self._workers, self._preparer.encode_chat, *arguments)
            response = await _run(self._workers, self._tokenized, body, tokens)
        await response(request.scope, request.receive, send)

    async def detokenize(self, request: Request, send: Send) -> None:
        body = await self._body(request, DetokenizeRequest)
        with self._pending(1, "tokens"):
            text = await _run(self._workers, self._decode, body.tokens)
        await json_response({"prompt": text}, headers=self._ignored.headers(body))(request.scope, request.receive, send)

    def _tokenized(self, body: TokenizeRequest, tokens: list[int]) -> Response:
        names = [self._speller.name(token, as_id=False) for token in tokens] if body.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": self.llm.max_model_len, "tokens": tokens}
        return json_response(fields | {"token_strs": names}, headers=self._ignored.headers(body))

    def _decode(self, tokens: list[int]) -> str:
        size = max(self.llm.spec.vocab_size, self.llm.tokenizer.vocab_size)
        if max(tokens, default=0) >= size:
            raise ApiError(f"tokens holds id {max(tokens)}, which is out of range; use 0 to {size - 1}", "tokens")
        return self.llm.tokenizer.decode(tokens, skip_special_tokens=False)

    async def _body(self, request: Request, kind: type[M]) -> M:
        with self._pending(1, "n"):
            body = await _run(self._workers, parse_body, await read_body(request, self.options.max_body_bytes), kind)
        self.check_model(body.model)
        return body

    async def _messages(self, messages: list[Message]) -> list[Object]:
        """The messages for `encode_chat`, with their images as bytes."""
        safe = await _run(self._workers, SafeMessages, messages)
        if safe.num_images and not self.llm.loader.takes_images:
            raise ApiError("messages hold an image, but this model takes only text; leave it out", "messages")
        if safe.remote_images:
            fetcher = ImageFetcher(self.options.allowed_media_domains, self.options.max_body_bytes)
            await _run(self._fetchers, safe.fetch_images, fetcher)
        return safe.messages

    def _pool_for(self, body: GenerationRequest) -> ThreadPoolExecutor:
        return self._compilers if may_compile_grammar(body) else self._workers

    @contextmanager
    def _pending(self, count: int, name: str) -> Iterator[None]:
        """Count this many answers against --max-pending during the block. `name` is the field to blame."""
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
        self,
        request: Request,
        send: Send,
        body: ChatRequest | CompletionRequest,
        prepared: PreparedRequest,
        arrival: float,
    ) -> None:
        """Run the prepared generations, and send their answers whole or as a stream."""
        given = request.headers.get("x-request-id", "")
        name = body.request_id or (given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex)
        to_save = self._states and self._states.check(body, len(prepared.generations))
        if not to_save and body.kv_transfer_params and body.kv_transfer_params.model_dump(exclude_none=True):
            message = "kv_transfer_params needs a server with the method extract_hidden_states; leave it out"
            raise ApiError(message, "kv_transfer_params")
        ignored = prepared.ignored + (to_save.ignored if to_save else [])
        headers = {"X-Request-Id": name} | self._ignored.headers(body, ignored)
        stream, model = DeltaStream(prepared.generations, wakes_each_step=body.stream), body.model or self._name
        writer = await _run(self._workers, ResponseWriter, body, prepared, self._speller, model, name)

        async def take() -> list[OutputDelta]:
            with _api_errors(body):
                deltas = await stream.take()
            if self._states and to_save and stream.finished:  # Before the last deltas, so that a failure is reported.
                await self._states.save(to_save, *prepared.generations)
                writer.set_hidden_states_path(to_save.path)
            return deltas

        self.check_alive()
        try:
            with _api_errors(body):
                self.client.submit(stream, arrival)
            deltas = await take()  # The status waits for the first token, since the engine may yet refuse the request.
            if not body.stream:
                while not stream.finished:
                    await take()
                response = Response(await _run(self._writers, writer.whole), 200, headers, "application/json")
                return await response(request.scope, request.receive, send)
            raw = [(key.lower().encode(), value.encode()) for key, value in (_STREAM_HEADERS | headers).items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            return await self._send_events(send, stream, writer, deltas, take)
        finally:
            self.metrics.count_aborts(prepared.generations)
            self.client.release(stream)

    async def _send_events(
        self,
        send: Send,
        stream: DeltaStream,
        writer: ResponseWriter,
        deltas: list[OutputDelta],
        take: Callable[[], Awaitable[list[OutputDelta]]],
    ) -> None:
        try:
            # The first and last events can be slow to write (a prompt's logprobs, a prediction's usage), so they go to
            # a thread.
            data = await _run(self._writers, writer.events, deltas)
            while not stream.finished:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                deltas = await take()
                data = await _run(self._writers, writer.events, deltas) if stream.finished else writer.events(deltas)
        except Exception as error:
            data = sse_event(as_api_error(error).body()) + DONE
        await send({"type": "http.response.body", "body": data})


async def _run(pool: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


@contextmanager
def _api_errors(body: ModelRequest) -> Iterator[None]:
    """Turn the library's errors into the API's. One that names no field of this body is about the prompt."""
    prompt_field = "prompt" if vars(body).get("messages") is None else "messages"
    try:
        yield
    except ModelError as error:
        raise ApiError(str(error), status=500) from None
    except ValueError as error:
        field = error.field if isinstance(error, InputError) else None
        is_in_body = checks.top_level(field) in type(body).model_fields
        raise ApiError(str(error), field if is_in_body else prompt_field) from None
    except RecursionError:
        raise ApiError(f"{prompt_field} hold JSON text that is nested too deeply; flatten it", prompt_field) from None


@asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block when the client leaves, and with it any work that still waits for a thread."""

    async def watch(scope: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch(scope))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ApiError("the client has left") from None
