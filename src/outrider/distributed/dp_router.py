"""The front's one thread that hands generations to replicas, and their news to whoever waits for it."""

import logging
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

import torch

from outrider.batch import PAGE_SIZE
from outrider.distributed import LostRankError
from outrider.distributed.dp_messages import (
    Abort,
    Add,
    Connection,
    Fault,
    Gain,
    Peer,
    Ready,
    ReplicaOutput,
    Warned,
    pack_params,
    pack_pictures,
)
from outrider.engine.request import HiddenStates, Request
from outrider.llm.output_processor import EngineStats, Generation

_LONGEST_GUESS = 256  # tokens of an answer: max_tokens is often far above what is written
_WASTE = 2  # a prompt token that another replica holds delays this answer, and takes its time from others too

_keys = count()

_log = logging.getLogger("outrider")


def page_keys(tokens: Sequence[int], scope: object) -> list[int]:
    """One for each full page, covering the scope and all up to that page's end. A collision only costs a miss."""
    keys, key = [], hash(scope)
    for start in range(0, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        keys.append(key := hash((key, *tokens[start : start + PAGE_SIZE])))
    return keys


def answer_work(max_tokens: int) -> int:
    return min(max_tokens, _LONGEST_GUESS)


@dataclass(eq=False)
class ReplicaLoad:
    """What the front believes of one replica. It is never asked, so a slow one delays no choice."""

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


def choose(lanes: Sequence[ReplicaLoad], keys: Sequence[int]) -> ReplicaLoad:
    """Some lane must have room. Equals take turns."""
    with_room = (lane for lane in lanes if lane.has_room)
    best = min(with_room, key=lambda lane: (lane.work - _WASTE * lane.num_cached(keys), lane.last_turn))
    best.last_turn = max(lane.last_turn for lane in lanes) + 1
    return best


class Delivery(NamedTuple):
    """One step's news, from one replica, for one owner."""

    news: list[tuple["RemoteRequest", Gain | Fault]]
    step_seconds: float


class RemoteRequest:
    """Only its owner's thread changes the generation, so nobody reads half a step."""

    def __init__(
        self, generation: Generation, seed: int, arrival: float, deliver: Callable[[Delivery], None], is_followed: bool
    ) -> None:
        self.key, self.generation, self.deliver = next(_keys), generation, deliver
        self._seed, self._arrival, self._is_followed = seed, arrival, is_followed
        self._num_known = 0 if generation.known_states is None else len(generation.known_states)

    def order(self) -> Add:
        generation = self.generation
        return Add(
            self.key,
            generation.prompt_token_ids,
            pack_params(generation.params, self._seed),
            generation.requests[0].max_length,
            generation.pictures and pack_pictures(generation.pictures),
            self._num_known,
            self._is_followed,
            perf_counter() - self._arrival,
        )

    def pages_of(self, answer: list[int]) -> list[int]:
        """The keys of the pages that the prompt, and then this answer, fill."""
        generation = self.generation
        scope = generation.params.cache_salt, generation.pictures and generation.pictures.digest
        return page_keys(generation.prompt_token_ids + answer, scope)

    @property
    def num_skippable(self) -> int:
        """The most tokens that a prefix hit may cover: see `Request.num_skippable`."""
        params = self.generation.params
        if params.prompt_logprobs is not None:
            return 0
        return len(self.generation.prompt_token_ids) - 1 if params.hidden_state_layers is None else self._num_known

    def apply(self, gain: Gain) -> Request:
        """Returns the request that gained."""
        update, generation = gain.update, self.generation
        request, answer = generation.requests[update.index], generation.answers[update.index]
        if answer.finished:  # aborted while this was on its way
            return request
        request.tokens += update.token_ids
        request.logprobs += update.logprobs
        request.steps += update.steps
        request.metrics, request.num_cached_tokens = gain.metrics, gain.num_cached_tokens
        request.prompt_logprobs = gain.prompt_logprobs or request.prompt_logprobs
        request.finish_reason, request.stop_reason, request.error = update.finish_reason, update.stop_reason, gain.error
        answer.pieces += update.pieces
        if gain.states is not None:
            states, known = gain.states.tensor(), generation.known_states
            whole = states if known is None else torch.cat([known, states])
            request.hidden_states = HiddenStates(request.params.hidden_state_layers or (), whole)
        if update.finish_reason:
            answer.end()
        return request

    def mark_aborted(self) -> None:
        for request, answer in zip(self.generation.requests, self.generation.answers, strict=True):
            if not answer.finished:
                request.finish_reason = "abort"
                answer.end()


@dataclass(slots=True)
class _Placed:
    """A ticket's share of a replica's load."""

    ticket: RemoteRequest
    lane: ReplicaLoad
    prompt_work: int
    answer_work: int  # for each answer
    answers: dict[int, list[int]]  # the tokens of those still open, by index


class Router:
    """Its methods only queue work for its thread, so any thread may call them, even from the garbage collector.

    Attributes:
        milestones: What the replicas say while they start, as (index, message), and the failure that ends them.
        failure: Why all replicas were stopped. `on_failure` is called then too.
    """

    def __init__(self, peers: Sequence[Peer], stop_replicas: Callable[[], None]) -> None:
        self.milestones: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self.failure: Fault | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.lanes = [ReplicaLoad(index, 0, 0) for index in range(len(peers))]
        self.statuses = [EngineStats() for _ in peers]
        self._stop_replicas = stop_replicas
        # A replica gets no more than its batch holds. The rest wait here, for whichever has room first.
        self._backlog: OrderedDict[int, RemoteRequest] = OrderedDict()
        self._placed: dict[int, _Placed] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._is_closed = False
        self.links = [Connection(peer, partial(self._queue, self._hear, index)) for index, peer in enumerate(peers)]
        threading.Thread(target=self._run, name="outrider-dispatch", daemon=True).start()

    def submit(self, ticket: RemoteRequest) -> None:
        self._queue(self._backlog.__setitem__, ticket.key, ticket)

    def abort(self, ticket: RemoteRequest) -> None:
        self._queue(self._abort, ticket.key)

    def close(self) -> None:
        self._is_closed = True
        self._inbox.put(lambda: None)
        for link in self.links:
            link.close()

    def status(self) -> EngineStats:
        total = EngineStats.sum(self.statuses)
        num_open = sum(lane.num_answers for lane in self.lanes)
        num_open += sum(ticket.generation.params.n for ticket in list(self._backlog.values()))
        return total._replace(num_waiting=max(num_open - total.num_running, 0))

    def _queue(self, action: Callable[..., None], *arguments: Any) -> None:
        self._inbox.put(partial(action, *arguments))

    def _run(self) -> None:
        try:
            while not self._is_closed:
                self._inbox.get()()
                self._place_backlog()
        except Exception as error:
            _log.exception("routing has failed")
            self._fail(Fault.of(error))
        self._backlog.clear()
        self._placed.clear()

    def _hear(self, index: int, message: Any) -> None:
        if isinstance(message, ReplicaOutput):
            self._pass_on(index, message)
        elif isinstance(message, Warned):
            _log.warning("%s", message.text)
        elif isinstance(message, Fault):
            self._fail(self._explained(index, message))
        elif message is not None:
            if isinstance(message, Ready):
                self.lanes[index] = ReplicaLoad(index, message.capacity, message.num_kept_pages)
                self.statuses[index] = message.status
            self.milestones.put((index, message))

    def _explained(self, index: int, fault: Fault) -> Fault:
        """A replica that refuses to start raises what one process would."""
        if not self.lanes[index].capacity and fault.kind in (ValueError, MemoryError, OSError):
            return fault
        cause = fault.text or fault.kind.__name__
        return Fault(LostRankError, f"replica {index} has stopped, and the others with it: {cause}")

    def _fail(self, fault: Fault) -> None:
        if not self._is_closed:
            self.close()
            self._stop_replicas()  # first, so that whoever hears of it finds no process left
            self.failure = fault
            self.milestones.put((0, fault))
            self.on_failure()

    def _place_backlog(self) -> None:
        while self._backlog and any(lane.has_room for lane in self.lanes):
            self._place(self._backlog.popitem(last=False)[1])

    def _place(self, ticket: RemoteRequest) -> None:
        try:
            order = ticket.order()
        except ValueError as error:  # an image's file has gone
            ticket.deliver(Delivery([(ticket, Fault.of(error))], 0.0))
            return
        pages = ticket.pages_of([])
        usable = pages[: ticket.num_skippable // PAGE_SIZE]
        lane = choose(self.lanes, usable)
        answers: dict[int, list[int]] = {index: [] for index in range(ticket.generation.params.n)}
        length = len(order.tokens)
        work = length - lane.num_cached(usable), answer_work(order.max_length - length)
        placed = self._placed[ticket.key] = _Placed(ticket, lane, *work, answers)
        lane.num_answers += len(answers)
        lane.num_routed += len(answers)
        lane.work += placed.prompt_work + placed.answer_work * len(answers)
        lane.remember(pages)
        self.links[lane.index].send(order)

    def _abort(self, key: int) -> None:
        self._backlog.pop(key, None)
        if placed := self._placed.get(key):
            self._release(placed, list(placed.answers))
            self.links[placed.lane.index].send(Abort(key))

    def _pass_on(self, index: int, report: ReplicaOutput) -> None:
        self.statuses[index] = report.status
        by_owner: dict[Callable[[Delivery], None], list[tuple[RemoteRequest, Gain | Fault]]] = defaultdict(list)
        for key, content in report.news:
            if (placed := self._placed.get(key)) is None:
                continue
            by_owner[placed.ticket.deliver].append((placed.ticket, content))
            if isinstance(content, Fault):
                self._release(placed, list(placed.answers))
            elif (update := content.update).token_ids or update.finish_reason:
                placed.answers[update.index] += update.token_ids
                self._release(placed, [update.index] if update.finish_reason else [])
        for deliver, news in by_owner.items():
            deliver(Delivery(news, report.step_seconds))

    def _release(self, placed: _Placed, ended: list[int]) -> None:
        """Take the prompt, and these answers, off the replica's load."""
        lane = placed.lane
        lane.work -= placed.prompt_work + placed.answer_work * len(ended)
        lane.num_answers -= len(ended)
        placed.prompt_work = 0
        for index in ended:
            if answer := placed.answers.pop(index)[:-1]:  # a conversation's next turn starts with it
                lane.remember(placed.ticket.pages_of(answer))
        if not placed.answers:
            del self._placed[placed.ticket.key]
