"""The runner of the caller's process: it checks prompts and collects answers, and holds no weights."""

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, perf_counter
from typing import Any, NoReturn

import torch

from outrider.config import EngineOptions
from outrider.distributed import first_gpu, launch, launcher
from outrider.distributed.dp_messages import Fault, Loading, LoadWeights, Opened, Peer, RankPeer, Ready, ThreadPeer
from outrider.distributed.dp_replica import Replica, ReplicaOptions, work
from outrider.distributed.dp_router import Delivery, RemoteRequest, Router
from outrider.llm.llm_engine import LLMEngine, Progress
from outrider.llm.memory import MemoryBudget
from outrider.llm.output_processor import Generation

_FAREWELL_SECONDS = 10

_log = logging.getLogger("outrider")

_QUIET_SECONDS = 0.25  # the longest that a run goes without yielding, so that its caller can stop it


class ReplicaManager:
    """Launches the replicas when it is made, and does not wait for them."""

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        count, size = options.data_parallel_size, options.num_ranks
        # torchrun has no rank to spare for the front, which then shares rank 0 with the first replica.
        self._is_apart = launcher.joined() is None
        gpu = first_gpu(options.device, device, count * size) if device.type == "cuda" else None
        self._assignment = ReplicaOptions(options, gpu, int(self._is_apart))
        threads = max(torch.get_num_threads() // count, 1)
        self.worker_group = launch(work, self._assignment, count + self._is_apart, stride=size, threads=threads)
        self._owner = os.getpid()
        self._dispatcher: Router | None = None
        self._threads: list[threading.Thread] = []

    def connect(self) -> Router:
        self.worker_group.connect()
        peers: list[Peer] = [RankPeer(self.worker_group.world, rank) for rank in range(1, self.worker_group.size)]
        if not self._is_apart:
            peers.insert(0, own := ThreadPeer())
            serve = partial(Replica(ThreadPeer(own)).serve, partial(self._assignment.open, 0))
            self._threads.append(thread := threading.Thread(target=serve, name="outrider-replica", daemon=True))
            thread.start()
        self._dispatcher = Router(peers, self.close)
        self._threads += [thread for link in self._dispatcher.links for thread in link.threads]
        return self._dispatcher

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork
            return
        if self._dispatcher is not None:
            self._dispatcher.close()
        if self._is_apart:
            self.worker_group.close()
        # A thread that comes back from torch while the interpreter ends would abort the process.
        deadline = monotonic() + _FAREWELL_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))
        self.worker_group.close()


class DPClient(LLMEngine):
    def __init__(self, options: EngineOptions) -> None:
        self._is_loaded = self._is_closed = False
        self._warnings: set[str] = set()
        self._end: Callable[[], object] = lambda: None
        with self._starting():
            super().__init__(options)

    def load(self, progress: Progress = lambda done, total: None) -> None:
        if self._is_closed:
            super().check_open()
        with self._starting():
            self.checkpoint.fetch_weights()  # once, and not by each replica
            for link in self.dispatcher.links:
                link.send(LoadWeights())
            length = min(ready.max_model_len for ready in self._gather(Ready, progress))
        self._adopt(replace(self._memory, max_model_len=length))
        self._is_loaded = True

    @property
    def engine(self) -> NoReturn:
        raise ValueError("this works on one engine, and data_parallel_size starts several; leave it out")

    def failure(self) -> str | None:
        return None if (fault := self.dispatcher.failure) is None else fault.text

    def check_open(self) -> None:
        if not self._is_loaded:
            super().check_open()
        if (fault := self.dispatcher.failure) is not None:
            raise fault.error()

    def close(self) -> None:
        self._is_loaded, self._is_closed = False, True
        self._end()

    def run(
        self, generations: Iterable[Generation], *, concurrency: int | None = None, arrival: float | None = None
    ) -> Generator[list[Generation], None, None]:
        """A lone generation may be streamed, so each of its steps is reported. Of several, only the ends are."""
        queue, active = deque(generations), set[RemoteRequest]()
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        is_followed = len(queue) == 1
        concurrency = concurrency or 2 * self.options.max_num_seqs * self.options.data_parallel_size
        try:
            while queue or active:
                if inbox.empty():  # answers that came before a failure are still handed over
                    self.check_open()
                while queue and len(active) < concurrency:
                    active.add(ticket := self.ticket(queue.popleft(), inbox.put, arrival, is_followed=is_followed))
                    self.dispatcher.submit(ticket)
                yield _take(inbox, active)
        finally:
            for ticket in active:
                self.abort(ticket)

    def ticket(
        self, generation: Generation, deliver: Callable[[Delivery], None], arrival: float | None, *, is_followed: bool
    ) -> RemoteRequest:
        """Seeds are drawn here, in the order of submission, so the text does not depend on the route."""
        arrival = arrival or perf_counter()
        self.input_processor.copies(generation, arrival)
        return RemoteRequest(
            generation, self.input_processor.seed(generation, self._seeds), arrival, deliver, is_followed
        )

    def abort(self, ticket: RemoteRequest) -> None:
        self.dispatcher.abort(ticket)
        ticket.mark_aborted()

    def _choose_device(self) -> torch.device:
        """The replicas start as soon as the device is known, while this process reads the model's settings."""
        device = super()._choose_device()
        self.fleet = ReplicaManager(self.options, device)
        self._end = weakref.finalize(self, self.fleet.close)
        return device

    def _plan_memory(self) -> MemoryBudget:
        self.dispatcher = self.fleet.connect()
        length = min(opened.max_model_len for opened in self._gather(Opened))
        return MemoryBudget(length, num_pages=0, num_warm_pages=0, max_num_seqs=self.options.max_num_seqs)

    def _gather(self, kind: type, progress: Progress = lambda done, total: None) -> list[Any]:
        """Wait until every replica has sent this kind of message."""
        count, found, layers = self.options.data_parallel_size, list[Any](), dict[int, int]()
        while len(found) < count:
            index, message = self.dispatcher.milestones.get()
            if isinstance(message, Fault):
                raise message.error()
            if isinstance(message, Loading):
                layers[index] = message.done
                progress(sum(layers.values()), count * message.total)
            elif isinstance(message, kind):
                found.append(message)
        return found

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Every replica gives the same warnings, which are shown once. A failed start leaves no process."""

        def is_new(record: logging.LogRecord) -> bool:
            seen = (text := record.getMessage()) in self._warnings
            self._warnings.add(text)
            return not seen

        _log.addFilter(is_new)
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            _log.removeFilter(is_new)


def _take(inbox: SimpleQueue[Delivery], active: set[RemoteRequest]) -> list[Generation]:
    try:
        news = inbox.get(timeout=_QUIET_SECONDS).news
    except Empty:
        return []
    for ticket, content in news:
        if isinstance(content, Fault):
            raise content.error()
        ticket.apply(content)
    finished = [ticket for ticket in dict.fromkeys(ticket for ticket, _ in news) if ticket.generation.finished]
    active.difference_update(finished)
    return [ticket.generation for ticket in finished]
