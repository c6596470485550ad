"""The front's one thread that hands generations to replicas, and their news to whoever waits for it."""

import logging
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from outrider.batch import PAGE_SIZE
from outrider.llm.replicas.link import Link, Peer
from outrider.llm.replicas.messages import Abort, Fault, Gain, Ready, Report, Warned
from outrider.llm.replicas.routing import Lane, answer_work, choose
from outrider.llm.replicas.ticket import Delivery, Ticket
from outrider.llm.updates import Status
from outrider.parallel import LostRankError

_log = logging.getLogger("outrider")


@dataclass(slots=True)
class _Placed:
    """A ticket's share of a replica's load."""

    ticket: Ticket
    lane: Lane
    prompt_work: int
    answer_work: int  # for each answer
    answers: dict[int, list[int]]  # the tokens of those still open, by index


class Dispatcher:
    """Its methods only queue work for its thread, so any thread may call them, even from the garbage collector.

    Attributes:
        milestones: What the replicas say while they start, as (index, message), and the failure that ends them.
        failure: Why all replicas were stopped. `on_failure` is called then too.
    """

    def __init__(self, peers: Sequence[Peer], stop_replicas: Callable[[], None]) -> None:
        self.milestones: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self.failure: Fault | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.lanes = [Lane(index, 0, 0) for index in range(len(peers))]
        self.statuses = [Status() for _ in peers]
        self._stop_replicas = stop_replicas
        # A replica gets no more than its batch holds. The rest wait here, for whichever has room first.
        self._backlog: OrderedDict[int, Ticket] = OrderedDict()
        self._placed: dict[int, _Placed] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._is_closed = False
        self.links = [Link(peer, partial(self._queue, self._hear, index)) for index, peer in enumerate(peers)]
        threading.Thread(target=self._run, name="outrider-dispatch", daemon=True).start()

    def submit(self, ticket: Ticket) -> None:
        self._queue(self._backlog.__setitem__, ticket.key, ticket)

    def abort(self, ticket: Ticket) -> None:
        self._queue(self._abort, ticket.key)

    def close(self) -> None:
        self._is_closed = True
        self._inbox.put(lambda: None)
        for link in self.links:
            link.close()

    def status(self) -> Status:
        total = Status.sum(self.statuses)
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
        if isinstance(message, Report):
            self._pass_on(index, message)
        elif isinstance(message, Warned):
            _log.warning("%s", message.text)
        elif isinstance(message, Fault):
            self._fail(self._explained(index, message))
        elif message is not None:
            if isinstance(message, Ready):
                self.lanes[index] = Lane(index, message.capacity, message.num_kept_pages)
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

    def _place(self, ticket: Ticket) -> None:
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

    def _pass_on(self, index: int, report: Report) -> None:
        self.statuses[index] = report.status
        by_owner: dict[Callable[[Delivery], None], list[tuple[Ticket, Gain | Fault]]] = defaultdict(list)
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
