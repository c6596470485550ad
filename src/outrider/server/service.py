"""The handlers of the POST routes. Each reads a body, prepares it on a thread, runs it, and writes the response."""

import asyncio
import logging
import re
import traceback
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from time import perf_counter
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Send

from outrider.config import checks
from outrider.errors import InputError, ModelError, PromptTooLongError
from outrider.llm.async_llm import AsyncClient, DeltaStream
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import OutputDelta
from outrider.server.api_errors import PROMPT_TOO_LONG, ApiError, as_api_error, to_json
from outrider.server.apis.messages_reply import MessageWriter
from outrider.server.apis.messages_request import CountTokensRequest, MessagesRequest, MessagesTranslation
from outrider.server.apis.response_store import ResponseStore
from outrider.server.apis.responses_reply import OutputWriter
from outrider.server.apis.responses_request import ResponsesRequest, ResponsesTranslation
from outrider.server.bodies import IgnoredFields, parse_body, read_body
from outrider.server.capacity import Capacity
from outrider.server.constraints import may_compile_grammar
from outrider.server.exchange import Exchange
from outrider.server.hidden_states import HiddenStateWriter
from outrider.server.logprobs import TokenSpeller
from outrider.server.media import ImageFetcher, SafeMessages
from outrider.server.metrics import ServerMetrics
from outrider.server.options import ServerOptions
from outrider.server.preparation import PreparedRequest, RequestPreparer, prompts_of
from outrider.server.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    Message,
    ModelRequest,
    Object,
    TokenizeRequest,
)
from outrider.server.responses import ResponseWriter, Writer

HEARTBEAT_SECONDS = 3.0  # The longest that a stream is silent once the engine has its request.

_log = logging.getLogger("outrider")

_MANY = 16  # More prompts or deltas than this take long enough to hold up other requests.

M = TypeVar("M", bound=ModelRequest)
NewWriter = Callable[[PreparedRequest, str, str], Writer]  # The strings are the model's name and the request's id.


class Service:
    """The state of one server. `run_engine` has a thread to itself, and the handlers run on the event loop."""

    def __init__(self, llm: LLMEngine, options: ServerOptions) -> None:
        self.llm, self.options, self._name = llm, options, options.names[0]
        self.metrics = ServerMetrics(options.names[0], llm)
        self.client = AsyncClient(llm, self.metrics.count_delta)
        self.stored = ResponseStore(options.max_stored_bytes)
        self._failure: str | None = None
        self._preparer, self._speller = RequestPreparer(llm, options), TokenSpeller(llm.tokenizer)
        self._ignored = IgnoredFields()
        self._states = None if options.extraction is None else HiddenStateWriter(llm, options.extraction)
        self._capacity = capacity = Capacity(options.max_pending)
        self._exchanges: set[Exchange] = set()
        gauge = self.metrics.gauge
        gauge("outrider:num_pending", "Answers that count against the limit.", lambda: capacity.num_pending)
        gauge("outrider:request_bytes", "Memory that requests count against the limit.", lambda: capacity.num_bytes)
        gauge("outrider:stored_response_bytes", "Memory in stored responses.", lambda: self.stored.num_bytes)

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

    def check_health(self) -> None:
        """A stall fails no request, since the step may only be slow. Health returns when the step ends."""
        self.check_alive()
        if (seconds := self.llm.stalled_seconds()) > self.options.stall_timeout:
            raise ApiError(
                f"the engine has finished no step for {seconds:.0f} seconds; restart the server, "
                "or raise --stall-timeout if a step can take that long",
                status=503,
            )

    def give_up(self) -> None:
        """Fail every request, running or still being prepared."""
        stopping = partial(ApiError, "the server is stopping", status=503)
        self.client.fail_all(stopping())
        for exchange in self._exchanges:
            if not exchange.is_submitted:
                exchange.interrupt(stopping())

    def close(self) -> None:
        """Wait for the threads and the engine's processes to end, so that none is left to hold up the exit."""
        self._capacity.close()
        if self._states is not None:
            self._states.close()
        self.llm.close()

    def _fail(self, message: str, detail: str) -> None:
        if self._failure is None:
            self._failure = message
            _log.error("the engine has stopped: %s", detail)
        self.client.fail_all(ApiError(message, status=503))

    def check_model(self, name: str | None) -> None:
        if name and name not in self.options.names:
            message = f"model {name[:200]!r} is not served here; use {self._name!r}"
            raise ApiError(message, "model", 404, "model_not_found")

    async def chat(self, request: Request, send: Send) -> None:
        async with self._open(request, send, ChatRequest) as (exchange, body):
            await self._chat(exchange, body, body, partial(ResponseWriter, body, self._speller))

    async def responses(self, request: Request, send: Send) -> None:
        async with self._open(request, send, ResponsesRequest) as (exchange, body):
            with self._capacity.pending(1, "input"):
                translation = await exchange.run(ResponsesTranslation, body, self.stored, self.options.max_body_bytes)
            exchange.hold(translation.num_loaded_bytes)
            new_writer = partial(OutputWriter, translation, self.stored, self._speller)
            await self._chat(exchange, body, translation.chat, new_writer, translation.ignored)

    async def messages(self, request: Request, send: Send) -> None:
        async with self._open(request, send, MessagesRequest) as (exchange, body):
            with self._capacity.pending(1, "messages"):
                translation = await exchange.run(self._translate_messages, body)
            await self._chat(exchange, body, translation.chat, partial(MessageWriter, translation), translation.ignored)

    async def completion(self, request: Request, send: Send) -> None:
        async with self._open(request, send, CompletionRequest) as (exchange, body):
            num_prompts = len(prompts_of(body))
            with self._capacity.pending(body.n * num_prompts, "prompt"):
                with _api_errors(body):
                    pool = self._pool_for(body) or (self._capacity.large if num_prompts > _MANY else None)
                    prepared = await exchange.run(self._preparer.completion, body, exchange.check_wanted, pool=pool)
                await self._answer(exchange, body, body, prepared, partial(ResponseWriter, body, self._speller))

    async def count_tokens(self, request: Request, send: Send) -> None:
        async with self._open(request, send, CountTokensRequest) as (exchange, body):
            with self._capacity.pending(1, "messages"), _api_errors(body):
                translation = await exchange.run(self._translate_messages, body)
                messages = await self._messages(exchange, translation.chat.messages)
                tokens = await exchange.run(self._preparer.tokenize_chat, translation.chat, messages, False)
                await self._send(exchange, body, lambda: {"input_tokens": len(tokens)}, translation.ignored)

    async def render(self, request: Request, send: Send) -> None:
        async with self._open(request, send, ChatRequest) as (exchange, body):
            with self._capacity.pending(1, "messages"), _api_errors(body):
                tokens = await exchange.run(self._preparer.render, body, await self._messages(exchange, body.messages))
                await self._send(exchange, body, lambda: {"model": body.model or self._name, "token_ids": tokens})

    async def tokenize(self, request: Request, send: Send) -> None:
        async with self._open(request, send, TokenizeRequest) as (exchange, body):
            if (body.prompt is None) == (body.messages is None):
                raise ApiError("give either prompt or messages", "prompt")
            with self._capacity.pending(1, "prompt"), _api_errors(body):
                if body.messages is None:
                    tokens = await exchange.run(
                        self._preparer.tokenize, body.prompt, body.add_special_tokens is not False
                    )
                else:
                    arguments = body, await self._messages(exchange, body.messages), bool(body.add_special_tokens)
                    tokens = await exchange.run(self._preparer.tokenize_chat, *arguments)
                await self._send(exchange, body, partial(self._tokenized, body, tokens))

    async def detokenize(self, request: Request, send: Send) -> None:
        async with self._open(request, send, DetokenizeRequest) as (exchange, body):
            with self._capacity.pending(1, "tokens"):
                await self._send(exchange, body, lambda: {"prompt": self._preparer.detokenize(body.tokens)})

    @asynccontextmanager
    async def _open(self, request: Request, send: Send, kind: type[M]) -> AsyncIterator[tuple[Exchange, M]]:
        """Read a request, for a block that lasts while its client is there."""
        with closing(Exchange(request, send, self._capacity, self.options.send_timeout)) as exchange:
            with self._capacity.pending(1, "body"):
                data = await read_body(request, self.options.max_body_bytes, exchange.hold)
            self._exchanges.add(exchange)
            try:
                async with exchange.while_connected():
                    with self._capacity.pending(1, "body"):
                        body = await exchange.run(parse_body, data, kind)
                    del data
                    if not body.takes_any_model:
                        self.check_model(body.model)
                    yield exchange, body
            finally:
                self._exchanges.remove(exchange)

    async def _send(
        self, exchange: Exchange, body: Body, fields: Callable[[], Object], ignored: Sequence[str] = ()
    ) -> None:
        data = await exchange.run(lambda: to_json(fields()).encode())
        exchange.hold(len(data))
        await exchange.send_json(data, self._ignored.headers(body, ignored))

    def _tokenized(self, body: TokenizeRequest, tokens: list[int]) -> Object:
        names = [self._speller.name(token, as_id=False) for token in tokens] if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self.llm.max_model_len, "tokens": tokens, "token_strs": names}

    def _translate_messages(self, body: CountTokensRequest) -> MessagesTranslation:
        thinks = any(map(self.options.default_chat_template_kwargs.get, ("enable_thinking", "thinking")))
        translation = MessagesTranslation(body, thinks_by_default=thinks)
        if body.model and body.model not in self.options.names:
            translation.ignored.append("model")
        return translation

    async def _messages(self, exchange: Exchange, messages: list[Message]) -> list[Object]:
        """The messages for `encode_chat`, with their images as bytes."""
        safe = await exchange.run(SafeMessages, messages)
        if safe.num_images and not self.llm.loader.takes_images:
            raise ApiError("messages hold an image, but this model takes only text; leave it out", "messages")
        if safe.remote_images:
            fetcher = ImageFetcher(self.options.allowed_media_domains, self.options.max_body_bytes)
            await exchange.run(safe.fetch_images, fetcher, pool=self._capacity.fetchers)
            exchange.hold(sum(len(part["image"]) for part, _, _ in safe.remote_images))
        return safe.messages

    def _pool_for(self, body: GenerationRequest) -> ThreadPoolExecutor | None:
        return self._capacity.compilers if may_compile_grammar(body) else None

    async def _chat(
        self,
        exchange: Exchange,
        sent: ModelRequest,
        body: ChatRequest,
        new_writer: NewWriter,
        ignored: Sequence[str] = (),
    ) -> None:
        """The one path of a conversation. `sent` is the body in its own API's form, and `body` its translation."""
        with self._capacity.pending(body.n, "n"):
            with _api_errors(sent):
                arguments = body, await self._messages(exchange, body.messages), exchange.check_wanted
                prepared = await exchange.run(self._preparer.chat, *arguments, pool=self._pool_for(body))
            prepared.ignored[:0] = ignored
            await self._answer(exchange, sent, body, prepared, new_writer)

    async def _answer(
        self,
        exchange: Exchange,
        sent: ModelRequest,
        body: GenerationRequest,
        prepared: PreparedRequest,
        new_writer: NewWriter,
    ) -> None:
        """Run the prepared generations, and send their answers whole or as a stream."""
        exchange.hold(prepared.num_bytes)
        given = exchange.request.headers.get("x-request-id", "")
        name = body.request_id or (given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex)
        if self._states and sent is not body:
            raise ApiError(
                "this server saves hidden states, and this API cannot name the file; use /v1/chat/completions"
            )
        to_save = self._states and self._states.check(body, len(prepared.generations))
        if to_save:
            prepared.hidden_states_path, prepared.ignored = to_save.path, prepared.ignored + to_save.ignored
        elif body.kv_transfer_params and body.kv_transfer_params.model_dump(exclude_none=True):
            message = "kv_transfer_params needs a server with the method extract_hidden_states; leave it out"
            raise ApiError(message, "kv_transfer_params")
        ignored = [sent.renamed.get(field, field) for field in prepared.ignored]
        headers = {"X-Request-Id": name} | self._ignored.headers(sent, ignored)
        headers |= {"Request-Id": name} if isinstance(sent, MessagesRequest) else {}
        model = sent.model if sent.model in self.options.names else self._name
        writer = await exchange.run(new_writer, prepared, model, name)
        stream = DeltaStream(prepared.generations, wakes_each_step=body.stream)

        async def take() -> list[OutputDelta]:
            with _api_errors(sent):
                deltas = await stream.take()
            if self._states and to_save and stream.finished:  # Before the last deltas, so that a failure is reported.
                await self._states.save(to_save, *prepared.generations)
            return deltas

        self.check_alive()
        try:
            with _api_errors(sent):
                self.client.submit(stream, exchange.arrival)
            exchange.is_submitted = True
            if body.stream:
                return await self._send_events(exchange, stream, writer, take, headers)
            while not stream.finished:
                await take()
            is_brief = exchange.is_small and prepared.generations[0].params.logprobs is None
            data = await exchange.run(writer.whole, pool=None if is_brief else self._capacity.writers)
            return await exchange.send_json(data, headers)
        finally:
            self.metrics.count_aborts(prepared.generations)
            self.client.release(stream)

    async def _send_events(
        self,
        exchange: Exchange,
        stream: DeltaStream,
        writer: Writer,
        take: Callable[[], Awaitable[list[OutputDelta]]],
        headers: dict[str, str],
    ) -> None:
        """The status waits a little for the first token, since the engine may yet refuse the request."""
        is_last = False
        while not is_last:
            try:
                if await _is_set_within(stream.ready, exchange.last_sent + HEARTBEAT_SECONDS - perf_counter()):
                    deltas = await take()
                    is_last = stream.finished
                    # An answer's first and last events can be slow to write (a prompt's logprobs, a prediction's
                    # usage), and so can a backlog. They go to a thread.
                    if is_last or len(deltas) > _MANY or not all(delta.start for delta in deltas):
                        pool = None if exchange.is_small else self._capacity.writers
                        data = await exchange.run(writer.events, deltas, pool=pool)
                    else:
                        data = writer.events(deltas)
                else:
                    data = writer.heartbeat()
            except Exception as error:
                if not exchange.has_started:
                    raise
                data, is_last = writer.failure(as_api_error(error)), True
            await exchange.send_events(data, headers, is_last=is_last)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False


@contextmanager
def _api_errors(body: ModelRequest) -> Iterator[None]:
    """Turn the library's errors into the API's. One that names no field of this body is about the prompt."""
    prompt_field = body.renamed.get("messages") or ("prompt" if vars(body).get("messages") is None else "messages")
    try:
        yield
    except ApiError as error:
        error.param = body.renamed.get(checks.top_level(error.param), error.param)
        raise
    except ModelError as error:
        raise ApiError(str(error), status=500) from None
    except ValueError as error:
        field = error.field if isinstance(error, InputError) else None
        name = checks.top_level(field)
        field = body.renamed.get(name, field if name in type(body).model_fields else prompt_field)
        code = PROMPT_TOO_LONG if isinstance(error, PromptTooLongError) else None
        raise ApiError(str(error), field, code=code) from None
    except RecursionError:
        raise ApiError(f"{prompt_field} hold JSON text that is nested too deeply; flatten it", prompt_field) from None
