"""The driver for replicas. They step by themselves, so its thread only applies and counts their news."""

from functools import partial
from time import perf_counter

from outrider.distributed.dp_client import DPClient
from outrider.distributed.dp_messages import Fault
from outrider.distributed.dp_router import Delivery, RemoteRequest
from outrider.engine.request import Request
from outrider.llm.output_processor import EngineStats, Generation
from outrider.server.driver import Driver, Job
from outrider.server.metrics import ServerMetrics


class ReplicaDriver(Driver):
    def __init__(self, front: DPClient, meters: ServerMetrics) -> None:
        super().__init__(front, meters)
        self._front, dispatcher = front, front.dispatcher
        self._tickets: dict[Generation, RemoteRequest] = {}
        dispatcher.on_failure = partial(self._inbox.put, front.check_open)
        meters.add_replicas(
            len(dispatcher.lanes),
            running=lambda index: dispatcher.statuses[index].num_running,
            routed=lambda index: dispatcher.lanes[index].num_routed,
        )

    def status(self) -> EngineStats:
        return self._front.dispatcher.status()

    def _is_busy(self) -> bool:
        return False

    def _submit(self, generation: Generation, job: Job) -> None:
        ticket = self._front.ticket(generation, self._deliver, job.arrival, is_followed=True)
        self._tickets[generation] = ticket
        self._front.dispatcher.submit(ticket)

    def _abort_request(self, generation: Generation, request: Request) -> None:
        if ticket := self._tickets.pop(generation, None):
            self._front.abort(ticket)

    def _deliver(self, delivery: Delivery) -> None:
        self._inbox.put(partial(self._apply, delivery))

    def _apply(self, delivery: Delivery) -> None:
        now = perf_counter()
        for ticket, content in delivery.news:
            if ticket.generation not in self._tickets:
                continue
            if isinstance(content, Fault):
                self._refuse(self._watches[ticket.generation.requests[0]].job, content.error())
                continue
            request = ticket.apply(content)
            self._report(request, self._watches[request], now - delivery.step_seconds, now)
            if ticket.generation.finished:
                del self._tickets[ticket.generation]
        self._send()  # now, since other replicas may never let the inbox run dry
