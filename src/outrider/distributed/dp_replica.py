"""One replica: a runner of its own, which steps whenever it has work and sleeps otherwise."""

import gc
import logging
import os
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

import torch

from outrider.config import EngineOptions
from outrider.distributed import LostRankError, WorkerGroup, dp_messages
from outrider.distributed.dp_messages import (
    Abort,
    Add,
    Connection,
    Fault,
    Gain,
    LoadWeights,
    News,
    Peer,
    RankPeer,
    ReplicaOutput,
    TensorBytes,
)
from outrider.engine.request import Request
from outrider.llm import llm_engine
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import EngineStats, Follower, Generation

_log = logging.getLogger("outrider")

_IDLE_SECONDS = 1.0  # between looks at the health of its own workers


class ReplicaOptions(NamedTuple):
    options: EngineOptions  # of the whole layout
    first_gpu: int | None
    first_member: int  # the crew's rank of replica 0: 1 if the front is a process apart, or 0 under torchrun

    def open(self, member: int) -> LLMEngine:
        options, size = self.options, self.options.num_ranks
        if self.first_member:
            sharers, offset = options.data_parallel_size, (member - 1) * size
        else:
            sharers = -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // size)
            offset = int(os.environ.get("LOCAL_RANK", 0))
        if self.first_gpu is None:  # the front has already said that gpu_memory_utilization does nothing
            options = replace(options, device="cpu", gpu_memory_utilization=None)
        else:
            options = replace(options, device=f"cuda:{self.first_gpu + offset}")
        return llm_engine.open_engine(replace(options, data_parallel_size=1), sharers)


def work(worker_group: WorkerGroup, assignment: ReplicaOptions) -> None:
    """The life of a replica in a process other than the front's."""
    replica = Replica(RankPeer(worker_group.world, 0))
    handler = _Forwarder(replica.link)
    _log.addHandler(handler)
    gc.freeze()  # what the imports made all stays, and collecting among it would stall a step
    try:
        replica.serve(partial(assignment.open, worker_group.rank))
    finally:
        _log.removeHandler(handler)


class _Forwarder(logging.Handler):
    def __init__(self, link: Connection) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(dp_messages.Warned(record.getMessage()))


@dataclass(slots=True)
class _Watch:
    """An answer in the engine."""

    order: Add
    follower: Follower
    num_tokens: int | None = None  # as of the last report


class Replica:
    def __init__(self, front: Peer) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._compiler = ThreadPoolExecutor(1, "outrider-compile")
        self._compiling: set[int] = set()
        self._generations: dict[int, Generation] = {}
        self._watches: dict[Request, _Watch] = {}
        self._ended: list[int] = []
        self._news: list[News] = []
        self._owes_status = self._is_dismissed = False
        self.link = Connection(front, lambda order: self._inbox.put(partial(self._obey, order, perf_counter())))

    def serve(self, open_llm_engine: Callable[[], LLMEngine]) -> None:
        """Returns once the front has closed the link."""
        try:
            runner = self._runner = open_llm_engine()
            try:
                self.link.send(dp_messages.Opened(runner.max_model_len))
                while not self._is_dismissed:
                    self._turn()
            finally:
                runner.close()
        except Exception as error:
            if (fault := Fault.of(error)).kind is RuntimeError:
                _log.error("a replica has failed:\n%s", traceback.format_exc().rstrip())
            self.link.send(fault)
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self.link.close()
        for thread in self.link.threads:
            thread.join()

    def _turn(self) -> None:
        if not self._watches:
            try:
                self._inbox.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if why := self._runner.failure():
                    raise LostRankError(why) from None
        while not self._inbox.empty():
            self._inbox.get()()
        started = perf_counter()
        if self._watches and not self._is_dismissed:
            self._runner.engine.step()
            self._collect()
        if self._news or self._owes_status:
            self.link.send(ReplicaOutput(self._news, EngineStats.of(self._runner.engine), perf_counter() - started))
            self._news, self._owes_status = [], False

    def _obey(self, order: Any, received: float) -> None:
        if isinstance(order, Add):
            self._add(order, received - order.waited)
        elif isinstance(order, Abort):
            self._abort(order.key)
        elif isinstance(order, LoadWeights):
            self._load()
        else:
            self._is_dismissed = True

    def _load(self) -> None:
        runner = self._runner
        runner.load(lambda done, total: self.link.send(dp_messages.Loading(done, total)))
        options, scheduler = runner.options, runner.engine.scheduler
        capacity = min(runner._memory.max_num_seqs, options.max_num_batched_tokens)
        shares_prefixes = options.enable_prefix_caching and not runner.cache_shape.stateful
        num_kept = scheduler.pool.num_warm * shares_prefixes
        self.link.send(dp_messages.Ready(runner.max_model_len, capacity, num_kept, EngineStats.of(runner.engine)))

    def _add(self, order: Add, arrival: float) -> None:
        params = dp_messages.unpack_params(order.params)
        prepare = partial(self._runner.prepare, {"prompt_token_ids": order.tokens}, params)
        if params.structured_outputs is None:
            self._admit(order, arrival, prepare)
            return

        def admit(compiled: Future[Generation]) -> None:
            if order.key in self._compiling:
                self._compiling.remove(order.key)
                self._admit(order, arrival, compiled.result)

        self._compiling.add(order.key)  # on another thread, so that the other answers go on meanwhile
        self._compiler.submit(prepare).add_done_callback(lambda compiled: self._inbox.put(partial(admit, compiled)))

    def _admit(self, order: Add, arrival: float, prepare: Callable[[], Generation]) -> None:
        try:
            generation = self._generations[order.key] = prepare()
            if order.pictures is not None:
                generation.pictures = dp_messages.unpack_pictures(order.pictures)
            if order.num_known_states:  # only their number matters to the engine
                shape = len(generation.params.hidden_state_layers or ()), self._runner.spec.hidden_size
                generation.known_states = torch.zeros(shape).expand(order.num_known_states, *shape)
            self._runner.submit(generation, partial(self._ended.append, order.key), arrival)
        except LostRankError:
            raise
        except Exception as error:
            self._abort(order.key)
            self._news.append(News(order.key, Fault.of(error)))
            return
        for index, (request, answer) in enumerate(zip(generation.requests, generation.answers, strict=True)):
            request.max_length = min(request.max_length, order.max_length)  # another replica may have less memory
            self._watches[request] = _Watch(order, Follower(index, request, answer))

    def _abort(self, key: int) -> None:
        self._compiling.discard(key)
        if generation := self._generations.pop(key, None):
            for request in generation.requests:
                self._watches.pop(request, None)
                self._runner.engine.abort(request)
            self._owes_status = True

    def _collect(self) -> None:
        requests = list(self._runner.engine.scheduler.running)
        for key in dict.fromkeys(self._ended):
            if generation := self._generations.get(key):
                requests += [request for request in generation.requests if request.finish_reason]
                if generation.finished:
                    del self._generations[key]
        self._ended.clear()
        for request in requests:
            if (watch := self._watches.get(request)) is None:
                continue
            if request.finish_reason or (watch.order.is_followed and watch.num_tokens != request.num_generated):
                self._news.append(News(watch.order.key, _gain(request, watch)))
            if request.finish_reason:
                del self._watches[request]


def _gain(request: Request, watch: _Watch) -> Gain:
    states = None
    if request.hidden_states is not None and request.finish_reason in ("stop", "length"):
        states = TensorBytes.of(request.hidden_states.joined(len(request.tokens) - 1)[watch.order.num_known_states :])
    scores = request.prompt_logprobs if request.num_generated and not watch.num_tokens else None
    watch.num_tokens = request.num_generated
    return Gain(watch.follower.take(), copy(request.metrics), request.num_cached_tokens, scores, request.error, states)
