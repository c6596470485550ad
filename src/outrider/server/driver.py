"""The one thread that steps the engine, and its traffic with the event loop."""

import asyncio
import logging
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import SimpleQueue
from time import perf_counter

from outrider.engine.request import Request
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import EngineStats, Follower, Generation, Update
from outrider.server.api_errors import ApiError, internal_error
from outrider.server.metrics import ServerMetrics

_log = logging.getLogger("outrider")
_DEAD = "the engine has stopped; restart the server"


class Job:
    """The answers to one HTTP request. Its methods belong to the event loop."""

    def __init__(self, generations: list[Generation], *, streams: bool, traces: bool, arrival: float) -> None:
        self.generations, self.streams, self.traces, self.arrival = generations, streams, traces, arrival
        self.num_open = sum(generation.params.n for generation in generations)  # answers whose end is yet to be taken
        self.runs: Counter[int] = Counter()  # steps that checked drafts, by the number accepted
        self.queue_seconds: float | None = None
        self._updates: list[Update] = []
        self._error: ApiError | None = None
        self._ready = asyncio.Event()

    async def take(self) -> list[Update]:
        await self._ready.wait()
        if self._error is not None:
            raise self._error
        self._ready.clear()
        updates, self._updates = self._updates, []
        self.num_open -= sum(update.finish_reason is not None for update in updates)
        return updates

    def put(self, news: Update | ApiError) -> None:
        if isinstance(news, Update):
            self._updates.append(news)
        else:
            self._error = self._error or news
        self._ready.set()


@dataclass(slots=True)
class _Watch:
    """An answer in the engine, and its counts at the last step."""

    job: Job
    follower: Follower
    num_tokens: int = 0
    num_drafted: int = 0
    seen: float | None = None


class Driver:
    """`run` is the engine's thread. The other public methods belong to the event loop."""

    def __init__(self, llm: LLMEngine, meters: ServerMetrics) -> None:
        self._death: str | None = None
        self._llm, self._meters = llm, meters
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: set[Job] = set()  # the event loop's
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watches: dict[Request, _Watch] = {}
        self._keys = count()
        self._generations: dict[int, Generation] = {}
        self._ended: list[int] = []  # keys, since a callback that held its generation would make a reference cycle
        self._outbox: list[tuple[Job, Update | ApiError]] = []

    @property
    def is_dead(self) -> bool:
        return self._death is not None or self._llm.failure() is not None

    def check_alive(self) -> None:
        if self._death is None and (why := self._llm.failure()):  # a worker has died while the engine was idle
            self._die(f"{why}; restart the server", why)
        if self._death is not None:
            raise ApiError(self._death, status=503)

    def status(self) -> EngineStats:
        return EngineStats.of(self._llm.engine)

    def submit(self, job: Job) -> None:
        self.check_alive()
        self._loop = asyncio.get_running_loop()
        self._jobs.add(job)
        self._inbox.put(partial(self._admit, job))

    def release(self, job: Job) -> None:
        """Forget a job, and abort what is left of it."""
        self._jobs.discard(job)
        if job.num_open:
            self._inbox.put(partial(self._abort, job))

    def fail_all(self, message: str) -> None:
        for job in self._jobs:
            job.put(ApiError(message, status=503))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Step the engine while it has work, until `stop` is called or it fails."""
        try:
            while self._read_inbox():
                if self._is_busy():
                    self._advance(self._llm.engine.step)
                self._send()
        except ChildProcessError as error:
            self._die(f"{error}; restart the server", str(error))
        except Exception:
            self._die(_DEAD, traceback.format_exc().rstrip())

    def _die(self, message: str, detail: str) -> None:
        if self._death is None:
            self._death = message
            _log.error("the engine has stopped: %s", detail)
        self._call_soon(partial(self.fail_all, message))

    def _is_busy(self) -> bool:
        return bool(self._watches)

    def _read_inbox(self) -> bool:
        while not self._inbox.empty() or not (self._is_busy() or self._outbox):
            if (order := self._inbox.get()) is None:
                return False
            order()
            del order  # it holds a job, which must not outlive its request while this thread sleeps
        return True

    def _admit(self, job: Job) -> None:
        indexes = count()
        for generation in job.generations:
            try:
                self._submit(generation, job)
            except ChildProcessError:
                raise
            except Exception as error:
                self._refuse(job, error)
                return
            for request, answer in zip(generation.requests, generation.answers, strict=True):
                self._watches[request] = _Watch(job, Follower(next(indexes), request, answer))

    def _submit(self, generation: Generation, job: Job) -> None:
        key = next(self._keys)
        self._llm.submit(generation, partial(self._ended.append, key), job.arrival)
        self._generations[key] = generation

    def _refuse(self, job: Job, error: Exception) -> None:
        is_mistake = isinstance(error, ValueError)
        self._outbox.append((job, ApiError(str(error), "messages") if is_mistake else internal_error(error)))
        self._abort(job)

    def _abort_request(self, generation: Generation, request: Request) -> None:
        """A pipeline first ends the passes that are under way, in which other answers can gain and end."""
        self._advance(partial(self._llm.engine.abort, request))

    def _abort(self, job: Job) -> None:
        for generation in job.generations:
            for request in generation.requests:
                if self._watches.pop(request, None):
                    self._abort_request(generation, request)
                    self._meters.count_end(request)

    def _take_ended(self) -> list[Request]:
        """The requests of each generation in which an answer has just ended."""
        requests = []
        for key in dict.fromkeys(self._ended):
            if generation := self._generations.get(key):
                requests += generation.requests
                if generation.finished:
                    del self._generations[key]
        self._ended.clear()
        return requests

    def _advance(self, action: Callable[[], None]) -> None:
        started = perf_counter()
        action()
        scheduler, now = self._llm.engine.scheduler, perf_counter()
        ended = [request for request in self._take_ended() if request.finish_reason] if self._ended else []
        for request in (*scheduler.running, *ended):
            if watch := self._watches.get(request):
                self._report(request, watch, started, now)

    def _report(self, request: Request, watch: _Watch, started: float, now: float) -> None:
        job, meters, metrics = watch.job, self._meters, request.metrics
        if watch.seen is None:
            watch.seen = started
            meters.queue_time.observe(started - job.arrival)
            job.queue_seconds = job.queue_seconds or started - job.arrival
        if num_new := request.num_generated - watch.num_tokens:
            if watch.num_tokens:
                meters.token_gap.observe(now - watch.seen)
            else:
                meters.count_first_token(request)
            meters.generation_tokens.inc(num_new)
            watch.num_tokens, watch.seen = request.num_generated, now
        if metrics.num_draft_tokens > watch.num_drafted:
            meters.count_drafts(request.steps[-1])
            job.runs[len(request.steps[-1].accepted)] += 1
            watch.num_drafted = metrics.num_draft_tokens
        if not job.traces:
            request.steps.clear()
        if request.finish_reason:
            del self._watches[request]
            meters.count_end(request)
        if request.finish_reason == "error":
            self._outbox.append((job, _no_token(request)))
        elif request.finish_reason or (num_new and job.streams):
            self._outbox.append((job, watch.follower.take()))

    def _send(self) -> None:
        if self._outbox:
            news, self._outbox = self._outbox, []
            self._call_soon(partial(_deliver, news))

    def _call_soon(self, callback: Callable[[], None]) -> None:
        try:
            if self._loop is not None:
                self._loop.call_soon_threadsafe(callback)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            pass


def _deliver(news: list[tuple[Job, Update | ApiError]]) -> None:
    for job, item in news:
        job.put(item)


def _no_token(request: Request) -> ApiError:
    """The request is at fault if the engine names one of its fields, or if its penalty can overflow the logits."""
    message = str(request.error)
    if hasattr(request.params, name := message.partition(" ")[0]):
        return ApiError(message, name)
    if request.params.repetition_penalty != 1:
        return ApiError("repetition_penalty leaves no finite logit; bring it nearer to 1", "repetition_penalty")
    return ApiError(message, status=500)
