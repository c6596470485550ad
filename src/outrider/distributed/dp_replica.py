"""One data-parallel replica: a client of its own engine loop, which passes requests in and deltas out."""

import gc
import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from outrider.config import EngineOptions, SamplingParams
from outrider.distributed.dp_messages import (
    HEARTBEAT_SECONDS,
    AbortRequest,
    AddRequest,
    Connection,
    Fault,
    Loading,
    LoadWeights,
    Opened,
    Peer,
    RankPeer,
    Ready,
    ReplicaOutput,
    Warned,
    pack_delta,
    unpack_images,
    unpack_params,
)
from outrider.distributed.process_group import LostRankError
from outrider.distributed.worker_group import WorkerGroup
from outrider.outputs import EngineStats, OutputDelta

_log = logging.getLogger("outrider")


class ReplicaOptions(NamedTuple):
    options: EngineOptions  # Of the whole layout.
    first_gpu: int | None
    first_member: int  # The rank of replica 0: 1 if the client is a process apart, or 0 under torchrun.
    open_engine: Callable[..., Any]  # `LLMEngine`. It is passed in because `llm` imports this package.

    def open(self, member: int) -> Any:
        options, size = self.options, self.options.num_ranks
        if self.first_member:
            num_sharing, offset = options.data_parallel_size, (member - 1) * size
        else:
            num_sharing = -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // size)
            offset = int(os.environ.get("LOCAL_RANK", 0))
        if self.first_gpu is None:  # The client has already warned that gpu_memory_utilization does nothing.
            options = replace(options, device="cpu", gpu_memory_utilization=None)
        else:
            options = replace(options, device=f"cuda:{self.first_gpu + offset}")
        threads = options.threads and max(options.threads // options.data_parallel_size, 1)
        return self.open_engine(replace(options, data_parallel_size=1, threads=threads), num_sharing)


def run_replica(worker_group: WorkerGroup, options: ReplicaOptions) -> None:
    """The entry point of a replica in a process other than the client's."""
    replica = Replica(RankPeer(worker_group.world, 0))
    handler = _WarningForwarder(replica.connection)
    _log.addHandler(handler)
    gc.freeze()  # What the imports made all stays, and collecting among it would stall a step.
    try:
        replica.serve(partial(options.open, worker_group.rank))
    finally:
        _log.removeHandler(handler)


class _WarningForwarder(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(Warned(record.getMessage()))


class Replica:
    """`serve` runs the engine loop. Requests are checked and submitted on the connection's own thread."""

    def __init__(self, client: Peer) -> None:
        self._llm: Any = None  # Set once it is loaded.
        self._may_load, self._is_dismissed = threading.Event(), False
        self._compiler = ThreadPoolExecutor(1, "outrider-compile")
        self._lock = threading.Lock()  # Keeps an abort from passing the submission that it is for.
        self._generations: dict[int, Any] = {}  # By the client's id. None while its grammar compiles.
        self._outbox: list[OutputDelta] = []
        self._sent_stats, self._sent_at = EngineStats(), 0.0
        self.connection = Connection(client, self._receive)

    def serve(self, open_engine: Callable[[], Any]) -> None:
        """Returns once the client has closed the connection."""
        try:
            with closing(open_engine()) as llm:
                self.connection.send(Opened(llm.max_model_len))
                self._may_load.wait()
                if not self._is_dismissed:
                    self._load(llm)
                if not self._is_dismissed:
                    llm.loop.serve(self._report, HEARTBEAT_SECONDS)
        except Exception as error:
            if (fault := Fault.of(error)).kind is RuntimeError:
                _log.error("a replica has failed:\n%s", traceback.format_exc().rstrip())
            self.connection.send(fault)
        self._llm = None
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self.connection.close()
        for thread in self.connection.threads:
            thread.join()

    def _load(self, llm: Any) -> None:
        llm.load(lambda done, total: self.connection.send(Loading(done, total)))
        self._llm, self._loop, scheduler = llm, llm.loop, llm.engine.scheduler
        num_kept_pages = scheduler.pool.num_warm * scheduler.prefix_caching
        self._sent_stats = llm.loop.stats()
        self.connection.send(Ready(llm.max_model_len, scheduler.max_running, num_kept_pages, self._sent_stats))

    def _receive(self, message: Any) -> None:
        if isinstance(message, LoadWeights):
            self._may_load.set()
        elif isinstance(message, AddRequest):
            params, arrival = unpack_params(message.params), perf_counter() - message.waited
            self._generations[message.generation_id] = None
            if params.structured_outputs is None:
                self._add(message, params, arrival)
            elif self._llm is not None:  # A grammar may be slow to compile, and other requests should not wait.
                self._compiler.submit(self._add, message, params, arrival)
        elif isinstance(message, AbortRequest):
            with self._lock:
                if (generation := self._generations.pop(message.generation_id, None)) is not None:
                    self._loop.abort(generation)
        else:
            self._is_dismissed = True
            self._may_load.set()
            if self._llm is not None:
                self._loop.stop()

    def _add(self, message: AddRequest, params: SamplingParams, arrival: float) -> None:
        if (llm := self._llm) is None:  # The engine has failed, and the client has been told.
            return
        try:
            generation = llm.prepare({"prompt_token_ids": message.tokens}, params, *message.start)
            generation.seed, generation.max_length, generation.client = message.seed, message.max_length, message.client
            generation.id, generation.images = message.generation_id, message.images and unpack_images(message.images)
            if message.num_known_states:  # Only their number matters to the engine.
                generation.known_states = torch.empty(message.num_known_states, 0)
            with self._lock:
                if generation.id in self._generations:
                    self._generations[generation.id] = generation
                    llm.submit(generation, self._outbox.extend, streams=message.streams, arrival=arrival)
        except Exception as error:
            self._generations.pop(message.generation_id, None)
            deltas = OutputDelta.failures(message.generation_id, params.n, error)
            self.connection.send(ReplicaOutput(list(map(pack_delta, deltas)), self._sent_stats))

    def _report(self) -> None:
        """Send the step's deltas, if there are any, if requests have started or ended, or as a heartbeat."""
        stats, deltas = self._loop.stats(), self._outbox.copy()
        self._outbox.clear()
        if not stats.num_running and (why := self._llm.failure()):
            raise LostRankError(why)
        for delta in deltas:
            if delta.finish_reason and (generation := self._generations.get(delta.generation_id)) is not None:
                generation.apply(delta)  # Only to count the answers that have ended.
                if generation.finished:
                    self._generations.pop(generation.id, None)
        if deltas or stats[:2] != self._sent_stats[:2] or perf_counter() - self._sent_at >= HEARTBEAT_SECONDS:
            self._sent_stats, self._sent_at = stats, perf_counter()
            self.connection.send(ReplicaOutput(list(map(pack_delta, deltas)), stats))
