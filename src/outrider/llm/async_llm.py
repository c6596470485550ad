"""The engine loop's clients for asyncio: the public `AsyncLLM`, and the `AsyncClient` that the server uses too."""

import asyncio
import os
import threading
import uuid
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import replace
from time import perf_counter
from typing import Any, Self

from outrider.config import RequestOutputKind, SamplingParams
from outrider.errors import InputError
from outrider.llm.base import BaseLLM, snapshot
from outrider.llm.engine_loop import CLOSED
from outrider.llm.input_processor import Messages, Prompt
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.outputs import OutputDelta, RequestOutput


class DeltaStream:
    """Carries the deltas of some generations from the engine's thread to one task, which applies them."""

    def __init__(self, generations: Iterable[Generation] = (), *, wakes_each_step: bool = True) -> None:
        self.generations = {generation.id: generation for generation in generations}
        self.wakes_each_step = wakes_each_step  # Otherwise only the end of an answer wakes the task.
        self.event_loop = asyncio.get_running_loop()
        self.queue = deque[OutputDelta]()
        self.failure: Exception | None = None
        self.ready = asyncio.Event()

    @property
    def finished(self) -> bool:
        return all(generation.finished for generation in self.generations.values())

    async def take(self) -> list[OutputDelta]:
        """Wait for new deltas. It raises the error of a failed answer, or of the engine."""
        await self.ready.wait()
        self.ready.clear()
        deltas = []
        while self.queue:
            delta = self.queue.popleft()
            if new := self.generations[delta.generation_id].apply(delta):
                deltas.append(new)
        error = next((delta.error for delta in deltas if delta.error), None if self.finished else self.failure)
        if error is not None:
            raise copy(error)  # Several tasks may raise it, and each adds its own traceback.
        return deltas


class AsyncClient:
    """Sends the engine loop's deltas to streams. One thread must run `serve`; tasks call the other methods."""

    def __init__(self, llm: LLMEngine, on_delta: Callable[[Generation, OutputDelta], None] | None = None) -> None:
        """`on_delta` is called on the engine's thread, for every delta."""
        self.llm, self._on_delta = llm, on_delta
        self._streams: dict[int, DeltaStream] = {}  # By generation id.
        self._failure: Exception | None = None

    def serve(self) -> None:
        self.llm.loop.serve()

    def check(self) -> None:
        if self._failure is not None:
            raise copy(self._failure)

    def submit(self, stream: DeltaStream, arrival: float) -> None:
        """Follow it with `release`, however the task ends."""
        self._streams.update(dict.fromkeys(stream.generations, stream))
        self.check()
        for generation in stream.generations.values():
            generation.client = id(stream)
            self.llm.submit(generation, self._deliver, streams=True, arrival=arrival)

    def release(self, stream: DeltaStream) -> None:
        """Forget a stream, and abort what is left of it."""
        for generation in stream.generations.values():
            self._streams.pop(generation.id, None)
            self.llm.abort(generation)

    def fail_all(self, error: Exception) -> None:
        """End every stream with this error, and refuse later ones. Any thread may call it."""
        self._failure = self._failure or error
        streams = list(self._streams.copy().values())
        for stream in streams:
            stream.failure = self._failure
        wake(streams)

    def _deliver(self, deltas: list[OutputDelta]) -> None:
        due = []
        for delta in deltas:
            if (stream := self._streams.get(delta.generation_id)) is not None:
                if self._on_delta is not None:
                    self._on_delta(stream.generations[delta.generation_id], delta)
                stream.queue.append(delta)
                if stream.wakes_each_step or delta.finish_reason:
                    due.append(stream)
        wake(due)


def wake(streams: Sequence[DeltaStream]) -> None:
    """From any thread, with one call into each event loop, since each call takes time from the engine."""
    for event_loop in {stream.event_loop for stream in streams}:
        with suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
            event_loop.call_soon_threadsafe(_set_all, [s.ready for s in streams if s.event_loop is event_loop])


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class AsyncLLM(BaseLLM):
    """`LLM` for asyncio programs. The engine runs on a thread of its own, and all requests share its batches.

    Args:
        model: A Hub id or a folder.
        **options: Those of `LLM`.

    The constructor returns when the weights are loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._client = AsyncClient(self._llm_engine)
        self._streams: dict[str, DeltaStream] = {}  # By request id.
        self._aborted = weakref.WeakSet[DeltaStream]()
        loaded, closing = Future[None](), threading.Event()
        arguments = self._client, loaded, closing
        thread = threading.Thread(target=_run_engine, args=arguments, name="outrider-engine", daemon=True)
        self._close = weakref.finalize(self, _stop_engine, self._client, thread, closing)  # Also called at exit.
        thread.start()
        try:
            loaded.result()
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompt: Prompt | Messages, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the answers so far to a prompt or a conversation, whenever they have grown. The last is `finished`.

        `sampling_params.output_kind` can ask for only what is new, or only the last output. The parameters are
        copied at once, and the request starts when its first output is awaited.

        Cancelling the task, or closing the generator, aborts the request. `request_id` names it for `abort`, and must
        differ from those of other running requests.
        """
        params = SamplingParams() if sampling_params is None else sampling_params
        return self._generate(prompt, snapshot(params) if isinstance(params, SamplingParams) else params, request_id)

    async def _generate(
        self, prompt: Prompt | Messages, params: SamplingParams, request_id: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        arrival, llm = perf_counter(), self._llm_engine
        if not isinstance(params, SamplingParams):
            raise InputError(
                f"sampling_params must be a SamplingParams, not {type(params).__name__}", "sampling_params"
            )
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(request_id, str):
            raise InputError(f"request_id must be a string, not {type(request_id).__name__}", "request_id")
        if request_id in self._streams:
            raise InputError(f"request_id {request_id!r} belongs to a running request; choose another", "request_id")
        self._client.check()
        shown, is_streamed = None, params.output_kind != RequestOutputKind.FINAL_ONLY
        stream = self._streams[request_id] = DeltaStream(wakes_each_step=is_streamed)
        try:
            # Tokenising a long text or compiling a grammar would hold up the event loop.
            prepare = llm.prepare if isinstance(prompt, str | Mapping) else llm.prepare_chat
            generation = await asyncio.to_thread(prepare, prompt, params)  # type: ignore[arg-type]
            stream.generations[generation.id] = generation
            self._client.submit(stream, arrival)
            while not generation.finished:
                if await stream.take() or stream in self._aborted:
                    if stream in self._aborted:
                        llm.abort(generation)
                    if generation.finished:  # A caller may read the metrics without closing the generator.
                        self._release(stream)
                    if generation.finished or is_streamed:
                        before, shown = shown, generation.result(request_id)
                        yield _news(shown, before) if params.output_kind == RequestOutputKind.DELTA else shown
        finally:
            del self._streams[request_id]
            self._release(stream)

    def abort(self, request_id: str | Iterable[str]) -> Awaitable[None]:
        """End one or several requests. Each yields a last output with the `finish_reason` "abort".

        An id that is not running is ignored. It acts at once; the result can be awaited, as vLLM's must be.
        """
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if (stream := self._streams.get(name)) is not None:
                self._aborted.add(stream)
                for generation in list(stream.generations.values()):  # Its task may not ask for outputs for a while.
                    with suppress(ValueError):  # It has been closed.
                        self._llm_engine.loop.abort(generation)
                wake([stream])
        return _Done()

    def close(self) -> None:
        """Stop the engine after its current step, and free the weights. Running and later requests raise an error."""
        self._close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _release(self, stream: DeltaStream) -> None:
        """Abort what is left of a request, and count it. A second call does nothing."""
        self._client.release(stream)
        self._totals.add(stream.generations.values())
        stream.generations = {}


def _news(now: RequestOutput, before: RequestOutput | None) -> RequestOutput:
    """The answers that have changed since `before`, each with only what it has gained."""
    answers = []
    for answer in now.outputs:
        old = (
            before.outputs[answer.index]
            if before
            else replace(answer, text="", token_ids=[], steps=[], finish_reason=None)
        )
        start = len(old.token_ids)
        if len(answer.token_ids) > start or answer.finish_reason != old.finish_reason:
            gained: dict[str, Any] = {
                "text": answer.text[len(old.text) :],
                "token_ids": answer.token_ids[start:],
                "logprobs": answer.logprobs and answer.logprobs[start:],
                "steps": answer.steps and answer.steps[len(old.steps or ()) :],
            }
            answers.append(replace(answer, **gained))
    return replace(
        now, outputs=answers, prompt_logprobs=None if before and before.prompt_logprobs else now.prompt_logprobs
    )


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


def _run_engine(client: AsyncClient, loaded: Future[None], closing: threading.Event) -> None:
    """The weights load on this thread too, so that it is the only one with a pool of OpenMP workers."""

    def progress(done: int, total: int) -> None:
        if closing.is_set():  # Ctrl-C has ended the constructor.
            raise ValueError(CLOSED)

    try:
        client.llm.load(progress)
        loaded.set_result(None)
        if not closing.is_set():
            client.serve()
    except Exception as error:
        if not loaded.done():
            loaded.set_exception(error)
        client.fail_all(error)
    finally:
        client.llm.close()


def _stop_engine(client: AsyncClient, thread: threading.Thread, closing: threading.Event) -> None:
    closing.set()
    client.fail_all(ValueError(CLOSED))
    with suppress(ValueError):  # It is still loading, or has already failed.
        client.llm.loop.stop()
    if thread is not threading.current_thread():  # The garbage collector can run on any thread.
        thread.join()
