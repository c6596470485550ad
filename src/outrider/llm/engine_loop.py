"""The one loop that steps an engine. Clients send it work from any thread, and each gets the deltas of its own.

The loop has no thread of its own. OpenMP gives every thread that runs kernels its own pool of workers, and two pools
slow each other down. So it runs on the thread that calls `serve`, or else on whichever client is waiting for deltas.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from outrider.batch import ImageEmbeddings
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.llm.input_processor import InputProcessor
from outrider.llm.output_processor import Generation
from outrider.ops.threads import EngineThreads, using_threads
from outrider.outputs import Deliver, EngineStats, OutputDelta

CLOSED = "this LLM is closed; create a new one"

_HANDOVER_SECONDS = 2e-4  # Long enough for a waiting thread to wake and take the lock.


class _StopEncoding(BaseException):
    """Passes through an image encoder's error handling. Its cause, if it has one, is the failure of a step."""


class EngineLoop:
    def __init__(self, engine: Engine, input_processor: InputProcessor, threads: EngineThreads) -> None:
        self._engine: Engine | None = engine
        self._input_processor, self._threads = input_processor, threads
        self._inbox = SimpleQueue[Callable[[], None]]()
        self._action: Callable[[], None] | None = None  # Kept until it is done, so that Ctrl-C cannot lose it.
        self._open: dict[tuple[int, int], tuple[Request, Deliver]] = {}  # By generation id and choice.
        self._lock = threading.Lock()  # Held by the thread whose turn it is.
        self._waiting_threads: set[int] = set()
        self._is_stopped = False
        self._to_encode: dict[int, tuple[Generation, Deliver]] = {}  # Those with images, in order of arrival.
        self._after_step: Callable[[], None] = lambda: None
        self._step_started: float | None = None

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ValueError(CLOSED)
        return engine

    def submit(self, generation: Generation, deliver: Deliver) -> None:
        self._inbox.put(partial(self._receive, generation, deliver))

    def finish_early(self, generation: Generation) -> None:
        """End a generation's answers at their next token, as `max_tokens` would."""
        self._inbox.put(partial(self._shorten, generation.id, generation.params.n))

    def abort(self, generation: Generation) -> None:
        """Free a generation's pages: at once if no thread is stepping, and otherwise before the next step.

        The garbage collector can close a client in the middle of a step, even on the stepping thread. So this never
        waits for the lock.
        """
        if (engine := self._engine) is None:
            return
        self._inbox.put(partial(self._withdraw, generation.id, generation.params.n))
        if self._lock.acquire(blocking=False):
            try:
                with suppress(ChildProcessError):  # A worker has died, which the next caller will hear of.
                    self._step(only_inbox=True)
                    while engine.is_aborting:
                        self._step(encodes=False)
            finally:
                self._lock.release()

    def poll(self, mailbox: SimpleQueue[list[OutputDelta]]) -> list[OutputDelta]:
        """A client's next deltas. It runs a step for them, unless another client's step has filled the mailbox."""
        if self._waiting_threads:  # Locks are not fair. Without a pause, this thread could keep it for many steps.
            sleep(_HANDOVER_SECONDS)
        self._waiting_threads.add(thread := threading.get_ident())
        try:
            with self._lock, using_threads(self._threads.share):
                self._waiting_threads.discard(thread)
                self._step(only_inbox=not mailbox.empty())
        finally:
            self._waiting_threads.discard(thread)
        return [delta for _ in range(mailbox.qsize()) for delta in mailbox.get()]

    def serve(self, after_step: Callable[[], None] = lambda: None, idle_seconds: float | None = None) -> None:
        """Step while there is work and sleep while there is none, until `stop` is called or a step fails.

        `after_step` is also called after every `idle_seconds` of sleep.
        """
        with self._lock, using_threads(self._threads.share):
            self._after_step = after_step
            while not self._is_stopped:
                if not (self._open or self._to_encode or self.engine.is_aborting):
                    with suppress(Empty):
                        self._action = self._inbox.get(timeout=idle_seconds)
                self._step()
                after_step()

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(lambda: None)

    def stats(self) -> EngineStats:
        return self.engine.stats()

    def stalled_seconds(self) -> float:
        started = self._step_started
        return 0.0 if started is None else monotonic() - started

    def close(self) -> None:
        """A step on another thread keeps the engine alive until that step ends."""
        self._engine, self._open, self._to_encode = None, {}, {}

    def _step(self, only_inbox: bool = False, encodes: bool = True) -> None:
        """Carry out what clients have asked, run one step, and deliver its deltas. The caller holds the lock."""
        engine, self._step_started = self.engine, monotonic()
        try:
            while self._action or not self._inbox.empty():
                self._action = self._action or self._inbox.get()
                self._action()
                self._action = None
            if not only_inbox:
                for generation_id in list(self._to_encode) if encodes else ():
                    self._encode(generation_id)
                self._deliver(engine.step())
        except BaseException:
            engine.recover([request for request, _ in self._open.values()])
            raise
        finally:
            self._step_started = None

    def _encode(self, generation_id: int) -> None:
        """Encode a generation's images and add it. That can take seconds, of which other clients' steps get half."""
        if (entry := self._to_encode.get(generation_id)) is None:
            return
        (generation, deliver), engine, resumed = entry, self.engine, monotonic()

        def pause() -> None:
            nonlocal resumed
            try:
                self._serve_others(generation.client, until=2 * monotonic() - resumed)
            except Exception as error:
                raise _StopEncoding from error
            self._step_started = resumed = monotonic()
            if generation_id not in self._to_encode or self._is_stopped:
                raise _StopEncoding from None

        read = partial(self._input_processor.read_images, generation, engine.model, engine.ops.device, pause)
        try:
            self._add(generation, deliver, read)
        except _StopEncoding as stop:
            if stop.__cause__ is not None:
                raise stop.__cause__ from None
        self._to_encode.pop(generation_id, None)

    def _serve_others(self, client: int, until: float) -> None:
        self._step(only_inbox=True)
        while any(request.client != client for request, _ in self._open.values()):
            self._step(encodes=False)
            self._after_step()
            if monotonic() > until:
                break
        self._after_step()

    def _deliver(self, deltas: list[OutputDelta]) -> None:
        by_client: dict[Deliver, list[OutputDelta]] = {}
        for delta in deltas:
            if entry := self._open.get((delta.generation_id, delta.index)):
                by_client.setdefault(entry[1], []).append(delta)
        for deliver, own in by_client.items():
            deliver(own)
        for delta in deltas:
            if delta.finish_reason:
                self._open.pop((delta.generation_id, delta.index), None)

    def _receive(self, generation: Generation, deliver: Deliver) -> None:
        if generation.images is None:
            self._add(generation, deliver, lambda: None)
        else:
            self._to_encode[generation.id] = generation, deliver

    def _add(self, generation: Generation, deliver: Deliver, read_images: Callable[[], ImageEmbeddings | None]) -> None:
        engine, count = self.engine, generation.params.n
        self._remove(generation.id, count)  # What an interrupted attempt may have left.
        if generation.finished:  # It was aborted while it waited.
            return
        try:
            for request in self._input_processor.make_requests(generation, read_images()):
                self._open[generation.id, request.index] = request, deliver
                engine.add(request)
        except ChildProcessError:
            raise
        except Exception as error:
            self._remove(generation.id, count)
            deliver(OutputDelta.failures(generation.id, count, error))

    def _withdraw(self, generation_id: int, count: int) -> None:
        self._to_encode.pop(generation_id, None)
        self._remove(generation_id, count)

    def _remove(self, generation_id: int, count: int) -> None:
        for key in [(generation_id, index) for index in range(count)]:
            if entry := self._open.get(key):
                self.engine.abort(entry[0])
                self._open.pop(key, None)

    def _shorten(self, generation_id: int, count: int) -> None:
        for index in range(count):
            if entry := self._open.get((generation_id, index)):
                entry[0].max_length = len(entry[0].tokens) + 1
