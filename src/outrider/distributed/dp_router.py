"""Routes each prompt to the replica where the work ahead of it, and its own after a prefix hit, is least."""

import logging
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Protocol

from outrider.batch import PAGE_SIZE
from outrider.config import SamplingParams
from outrider.distributed.dp_messages import (
    HEARTBEAT_SECONDS,
    AbortRequest,
    AddRequest,
    Connection,
    Fault,
    Peer,
    Ready,
    ReplicaOutput,
    Warned,
    pack_images,
    pack_params,
    unpack_delta,
)
from outrider.distributed.process_group import LostRankError
from outrider.outputs import Deliver, EngineStats, OutputDelta
from outrider.text.image_processor import ImageInputs

_log = logging.getLogger("outrider")

_MAX_EXPECTED_TOKENS = 256  # Of an answer, since `max_tokens` is often far above what is written.
_HIT_WEIGHT = 2  # Computing a cached token again delays this answer, and takes as much time from the others.


class Submitted(Protocol):
    """What the router reads of a `Generation`."""

    id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    images: ImageInputs | None
    seed: int
    max_length: int
    arrival: float
    streams: bool
    client: int

    @property
    def start(self) -> tuple[Any, ...]: ...

    @property
    def num_known_states(self) -> int: ...


def page_keys(tokens: Sequence[int], scope: object) -> list[int]:
    """One for each full page, covering the scope and all up to that page's end. A collision only costs a miss."""
    keys, key = [], hash(scope)
    for start in range(0, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        keys.append(key := hash((key, *tokens[start : start + PAGE_SIZE])))
    return keys


def answer_work(max_tokens: int) -> int:
    return min(max_tokens, _MAX_EXPECTED_TOKENS)


@dataclass(eq=False)
class ReplicaLoad:
    """The router's estimate of one replica's load. The replica is never asked, so a slow one delays no choice."""

    index: int
    capacity: int  # answers in one batch
    num_kept_pages: int  # about what its prefix cache keeps; 0 if it has none
    num_answers: int = 0
    num_routed: int = 0
    work: int = 0  # tokens that it has yet to read or write
    last_turn: int = 0
    _pages: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently used first

    @property
    def has_room(self) -> bool:
        return self.num_answers < self.capacity

    def num_cached(self, keys: Sequence[int]) -> int:
        return PAGE_SIZE * next((index for index, key in enumerate(keys) if key not in self._pages), len(keys))

    def remember(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives what follows it
            self._pages[key] = None
            self._pages.move_to_end(key)
        while len(self._pages) > self.num_kept_pages:
            self._pages.popitem(last=False)


def choose(replicas: Sequence[ReplicaLoad], keys: Sequence[int]) -> ReplicaLoad:
    """Among those with room, if any has. Ties are broken in rotation."""
    with_room = [replica for replica in replicas if replica.has_room] or replicas
    best = min(
        with_room, key=lambda replica: (replica.work - _HIT_WEIGHT * replica.num_cached(keys), replica.last_turn)
    )
    best.last_turn = max(replica.last_turn for replica in replicas) + 1
    return best


@dataclass(slots=True)
class RemoteRequest:
    """A generation that a replica is answering, with its share of that replica's load."""

    generation: Submitted
    deliver: Deliver
    replica: ReplicaLoad
    prompt_work: int
    answer_work: int  # For each answer.
    answers: dict[int, list[int]]  # The tokens of those that are still open, by index.


class Router:
    """Its methods only queue work for its own thread, so any thread may call them, even from the garbage collector.

    Attributes:
        startup: What the replicas say while they start, as (index, message), and the failure that ends them.
        failure: Why all replicas were stopped.
        stopped: Set on a failure.
    """

    def __init__(self, peers: Sequence[Peer], stop_replicas: Callable[[], None]) -> None:
        self.startup: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self.failure: Fault | None = None
        self.stopped = threading.Event()
        self.loads = [ReplicaLoad(index, 0, 0) for index in range(len(peers))]
        self.replica_stats = [EngineStats() for _ in peers]
        self._stop_replicas = stop_replicas
        # A replica gets no more than its batch holds. The rest wait here, for whichever has room first.
        self._backlog: OrderedDict[int, tuple[Submitted, Deliver]] = OrderedDict()
        self._placed: dict[int, RemoteRequest] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._is_closed = False
        self._heard_at: dict[int, float] = {}  # From each replica that has loaded.
        self._packed: tuple[SamplingParams | None, str] = None, ""  # The latest, which a request's prompts share.
        self.connections = [Connection(peer, partial(self._queue, self._receive, i)) for i, peer in enumerate(peers)]
        threading.Thread(target=self._run, name="outrider-router", daemon=True).start()

    def submit(self, generation: Submitted, deliver: Deliver) -> None:
        self._queue(self._submit, generation, deliver)

    def abort(self, generation_id: int) -> None:
        self._queue(self._abort, generation_id)

    def close(self) -> None:
        self._is_closed = True
        self._inbox.put(lambda: None)
        for connection in self.connections:
            connection.close()

    def stats(self) -> EngineStats:
        total = EngineStats.sum(self.replica_stats)
        num_open = sum(replica.num_answers for replica in self.loads)
        num_open += sum(generation.params.n for generation, _ in list(self._backlog.values()))
        return total._replace(num_waiting=max(num_open - total.num_running, 0))

    def stalled_seconds(self) -> float:
        now = perf_counter()
        return max(now - min(self._heard_at.copy().values(), default=now) - 2 * HEARTBEAT_SECONDS, 0.0)

    def _submit(self, generation: Submitted, deliver: Deliver) -> None:
        """A new client does not wait behind one that holds several places. The replica's scheduler makes it room."""
        places = Counter[int]()
        for request in self._placed.values():
            places[request.generation.client] += len(request.answers)
        is_fair = all(first.client in places for first, _ in islice(self._backlog.values(), 1))
        if is_fair and generation.client not in places and max(places.values(), default=0) > 1:
            self._place(generation, deliver)
        else:
            self._backlog[generation.id] = generation, deliver

    def _queue(self, action: Callable[..., None], *arguments: Any) -> None:
        self._inbox.put(partial(action, *arguments))

    def _run(self) -> None:
        try:
            while not self._is_closed:
                self._inbox.get()()
                while self._backlog and any(replica.has_room for replica in self.loads):
                    self._place(*self._backlog.popitem(last=False)[1])
        except Exception as error:
            _log.exception("routing has failed")
            self._fail(Fault.of(error))
        self._backlog.clear()
        self._placed.clear()

    def _receive(self, index: int, message: Any) -> None:
        if isinstance(message, ReplicaOutput | Ready):
            self._heard_at[index] = perf_counter()
        if isinstance(message, ReplicaOutput):
            self._deliver(index, message)
        elif isinstance(message, Warned):
            _log.warning("%s", message.text)
        elif isinstance(message, Fault):
            self._fail(self._explained(index, message))
        elif message is not None:
            if isinstance(message, Ready):
                self.loads[index] = ReplicaLoad(index, message.capacity, message.num_kept_pages)
                self.replica_stats[index] = message.stats
            self.startup.put((index, message))

    def _explained(self, index: int, fault: Fault) -> Fault:
        """A replica that refuses to start raises what one process would."""
        if not self.loads[index].capacity and fault.kind in (ValueError, MemoryError, OSError):
            return fault
        cause = fault.text or fault.kind.__name__
        return Fault(LostRankError, f"replica {index} has stopped, and the others with it: {cause}")

    def _fail(self, fault: Fault) -> None:
        if not self._is_closed:
            self.close()
            self._stop_replicas()  # First, so that whoever hears of the failure finds no process left.
            self.failure = fault
            self.startup.put((0, fault))
            self.stopped.set()

    def _place(self, generation: Submitted, deliver: Deliver) -> None:
        params, tokens = generation.params, generation.prompt_token_ids
        try:
            images = generation.images and pack_images(generation.images)
        except ValueError as error:  # An image's file has gone.
            deliver(OutputDelta.failures(generation.id, params.n, error))
            return
        pages, max_tokens = _pages_of(generation, []), generation.max_length - len(tokens)
        usable = pages[: _num_skippable(generation) // PAGE_SIZE]
        replica = choose(self.loads, usable)
        work = len(tokens) - replica.num_cached(usable), answer_work(max_tokens)
        self._placed[generation.id] = RemoteRequest(
            generation, deliver, replica, *work, {i: [] for i in range(params.n)}
        )
        replica.num_answers += params.n
        replica.num_routed += params.n
        replica.work += work[0] + work[1] * params.n
        replica.remember(pages)
        if self._packed[0] is not params:
            self._packed = params, pack_params(params)
        self.connections[replica.index].send(
            AddRequest(
                generation.id,
                tokens,
                self._packed[1],
                generation.seed,
                tuple(generation.start),
                generation.client,
                generation.max_length,
                images,
                generation.num_known_states,
                generation.streams,
                perf_counter() - generation.arrival,
            )
        )

    def _abort(self, generation_id: int) -> None:
        self._backlog.pop(generation_id, None)
        if request := self._placed.get(generation_id):
            self._release(request, list(request.answers))
            self.connections[request.replica.index].send(AbortRequest(generation_id))

    def _deliver(self, index: int, output: ReplicaOutput) -> None:
        self.replica_stats[index] = output.stats
        by_client: dict[Deliver, list[OutputDelta]] = defaultdict(list)
        for delta in output.deltas:
            if (request := self._placed.get(delta.generation_id)) is not None:
                by_client[request.deliver].append(unpack_delta(delta))
                request.answers[delta.index] += delta.token_ids
                self._release(request, [delta.index] if delta.finish_reason else [])
        for deliver, deltas in by_client.items():
            deliver(deltas)

    def _release(self, request: RemoteRequest, ended: list[int]) -> None:
        """Take the prompt, and these answers, off the replica's load."""
        replica = request.replica
        replica.work -= request.prompt_work + request.answer_work * len(ended)
        replica.num_answers -= len(ended)
        request.prompt_work = 0
        for index in ended:
            if answer := request.answers.pop(index)[:-1]:  # A conversation's next turn starts with it.
                replica.remember(_pages_of(request.generation, answer))
        if not request.answers:
            del self._placed[request.generation.id]


def _pages_of(generation: Submitted, answer: list[int]) -> list[int]:
    """The keys of the pages that the prompt, and then this answer, fill."""
    scope = generation.params.cache_salt, generation.images and generation.images.digest
    return page_keys(generation.prompt_token_ids + answer, scope)


def _num_skippable(generation: Submitted) -> int:
    """The most tokens that a prefix hit may cover: see `Request.num_skippable`."""
    params = generation.params
    if params.prompt_logprobs is not None:
        return 0
    return len(generation.prompt_token_ids) - 1 if params.hidden_state_layers is None else generation.num_known_states
