"""The course of one HTTP request, from its body to its last byte."""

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
from starlette.types import Receive, Scope, Send

from outrider.errors import InputError, ModelError
from outrider.llm.async_llm import AsyncClient, DeltaStream
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import OutputDelta
from outrider.server.api_errors import ApiError, internal_error, json_response, refusal
from outrider.server.conversation import Conversation
from outrider.server.hidden_states import SaveRequest, StateStore
from outrider.server.logprobs import Spelling
from outrider.server.media import Fetcher
from outrider.server.metrics import ServerMetrics
from outrider.server.options import ServerOptions
from outrider.server.preparation import PreparedRequest, Preparer, may_compile, prompts_of
from outrider.server.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    IgnoredFields,
    Message,
    ModelRequest,
    TokenizeRequest,
    parse_body,
    read_body,
)
from outrider.server.responses import DONE, ResponseWriter, event

_log = logging.getLogger("outrider")

T = TypeVar("T")
M = TypeVar("M", bound=ModelRequest)

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Service:
    def __init__(self, llm: LLMEngine, options: ServerOptions) -> None:
        self.llm, self.options = llm, options
        self.metrics = ServerMetrics(options.names[0], llm)
        self.client = AsyncClient(llm, self.metrics.count_delta)
        self._death: str | None = None
        self._preparer, self._spelling = Preparer(llm, options), Spelling(llm.tokenizer)
        self._ignored = IgnoredFields()
        self._states = None if options.extraction is None else StateStore(llm, options.extraction)
        self._workers = ThreadPoolExecutor(4, "outrider-prepare")
        # Apart, so that a slow host holds up only images, a slow grammar only grammars, and neither an answer.
        self._compilers = ThreadPoolExecutor(2, "outrider-compile")
        self._fetchers = ThreadPoolExecutor(8, "outrider-fetch")
        self._writers = ThreadPoolExecutor(2, "outrider-write")
        self._num_pending = 0
        self.metrics.gauge("outrider:num_pending", "Answers that count against the limit.", lambda: self._num_pending)

    @property
    def is_dead(self) -> bool:
        return self._death is not None or self.llm.failure() is not None

    def run_engine(self) -> None:
        """Run the engine loop on this thread, until it is stopped or fails."""
        try:
            self.client.serve()
        except ChildProcessError as error:
            self._die(f"{error}; restart the server", str(error))
        except Exception:
            self._die("the engine has stopped; restart the server", traceback.format_exc().rstrip())

    def check_alive(self) -> None:
        if self._death is None and (why := self.llm.failure()):  # A worker has died while the engine was idle.
            self._die(f"{why}; restart the server", why)
        if self._death is not None:
            raise ApiError(self._death, status=503)

    def _die(self, message: str, detail: str) -> None:
        if self._death is None:
            self._death = message
            _log.error("the engine has stopped: %s", detail)
        self.client.fail_all(ApiError(message, status=503))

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
        fields = {"count": len(tokens), "max_model_len": self.llm.max_model_len, "tokens": tokens}
        return json_response(fields | {"token_strs": names}, headers=self._ignored.headers(body))

    def _decode(self, tokens: list[int]) -> str:
        size = max(self.llm.spec.vocab_size, self.llm.tokenizer.vocab_size)
        if max(tokens, default=0) >= size:
            raise ApiError(f"tokens holds id {max(tokens)}, which is out of range; use 0 to {size - 1}", "tokens")
        return self.llm.tokenizer.decode(tokens, skip_special_tokens=False)

    async def _work(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    async def _plan(
        self, prepare: Callable[..., PreparedRequest], body: GenerationRequest, *arguments: Any
    ) -> PreparedRequest:
        pool = self._compilers if may_compile(body) else self._workers
        return await asyncio.get_running_loop().run_in_executor(pool, prepare, body, *arguments)

    async def _write(self, write: Callable[..., bytes], *arguments: Any) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._writers, write, *arguments)

    async def _body(self, request: Request, kind: type[M]) -> M:
        with self._places(1, "n"):
            body = await self._work(parse_body, await read_body(request, self.options.max_body_bytes), kind)
        self.check_model(body.model)
        return body

    async def _conversation(self, messages: list[Message]) -> Conversation:
        conversation = await self._work(Conversation.of, messages)
        if conversation.num_images and not self.llm.loader.takes_images:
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
        self, request: Request, send: Send, body: ChatRequest | CompletionRequest, plan: PreparedRequest, arrival: float
    ) -> None:
        given = request.headers.get("x-request-id", "")
        name = body.request_id or (given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex)
        order = self._order(body, plan)
        headers = {"X-Request-Id": name} | self._ignored.headers(body, plan.ignored + (order.ignored if order else []))
        stream = DeltaStream(plan.generations, wakes_each_step=body.stream)
        writer = await self._work(ResponseWriter, body, plan, self._spelling, body.model or self.options.names[0], name)
        self.check_alive()
        try:
            with _blaming_the_prompt(body):
                self.client.submit(stream, arrival)
            # The status waits for the first token, since the engine may yet refuse the request.
            deltas = await self._take(stream, body, writer, order)
            if body.stream:
                return await self._stream(send, stream, body, writer, order, deltas, headers)
            while not stream.finished:
                await self._take(stream, body, writer, order)
            response = Response(await self._write(writer.whole), 200, headers, "application/json")
            return await response(request.scope, request.receive, send)
        finally:
            self.metrics.count_aborts(plan.generations)
            self.client.release(stream)

    def _order(self, body: GenerationRequest, plan: PreparedRequest) -> SaveRequest | None:
        if self._states is not None:
            return self._states.order(body, len(plan.generations))
        if body.kv_transfer_params is not None and body.kv_transfer_params.model_dump(exclude_none=True):
            message = "kv_transfer_params needs a server with the method extract_hidden_states; leave it out"
            raise ApiError(message, "kv_transfer_params")
        return None

    async def _take(
        self, stream: DeltaStream, body: GenerationRequest, writer: ResponseWriter, order: SaveRequest | None
    ) -> list[OutputDelta]:
        """The last deltas wait for the file of hidden states, so that a client hears of a failure to write it."""
        with _blaming_the_prompt(body):
            deltas = await stream.take()
        if order is not None and stream.finished:
            assert self._states is not None
            await self._states.save(order, *stream.generations.values())
            writer.name_states(order.path)
        return deltas

    async def _stream(
        self,
        send: Send,
        stream: DeltaStream,
        body: GenerationRequest,
        writer: ResponseWriter,
        order: SaveRequest | None,
        deltas: list[OutputDelta],
        headers: dict[str, str],
    ) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in (_STREAM_HEADERS | headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        try:
            # The first events may score a whole prompt, and the last may align a prediction.
            data = await self._write(writer.events, deltas)
            while not stream.finished:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                deltas = await self._take(stream, body, writer, order)
                data = await self._write(writer.events, deltas) if stream.finished else writer.events(deltas)
        except Exception as error:
            data = event(as_api_error(error).body()) + DONE
        await send({"type": "http.response.body", "body": data})


@contextmanager
def _blaming_the_prompt(body: GenerationRequest) -> Iterator[None]:
    """Turn the engine's error for one request into the API's. One that names no field is about the prompt."""
    try:
        yield
    except ModelError as error:
        raise ApiError(str(error), status=500) from None
    except ValueError as error:
        field = error.field if isinstance(error, InputError) else None
        raise ApiError(str(error), field or ("messages" if isinstance(body, ChatRequest) else "prompt")) from None


class Exchange(Response):
    """Hands the connection to a function that answers in its own time."""

    def __init__(self, answer: Callable[[Request, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(Request(scope, receive), send)
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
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


@contextmanager
def naming_fields(body: ModelRequest, prompt_field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise refusal(error, type(body).model_fields, prompt_field) from None
    except RecursionError:
        raise ApiError(f"{prompt_field} hold JSON text that is nested too deeply; flatten it", prompt_field) from None


def as_api_error(error: Exception) -> ApiError:
    """Its traceback would keep the request's memory in a reference cycle."""
    return error.with_traceback(None) if isinstance(error, ApiError) else internal_error(error)
