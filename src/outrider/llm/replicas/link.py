"""Messages between the front and one replica. Sending never waits, so neither side can hold up the other."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from outrider.llm.replicas.messages import Fault
from outrider.parallel import Group, LostRankError


class Peer(Protocol):
    def put(self, message: Any, /) -> None: ...

    def get(self) -> Any: ...


class Rank:
    """A replica's or the front's process."""

    def __init__(self, group: Group, rank: int) -> None:
        self._group, self._rank = group, rank

    def put(self, message: Any) -> None:
        self._group.send_object(message, self._rank, idle=True)

    def get(self) -> Any:
        return self._group.receive_object(self._rank)


class Neighbour:
    """Another thread of this process."""

    def __init__(self, other: "Neighbour | None" = None) -> None:
        self._sent: SimpleQueue[Any] = SimpleQueue() if other is None else other._received
        self._received: SimpleQueue[Any] = SimpleQueue() if other is None else other._sent

    def put(self, message: Any) -> None:
        self._sent.put(message)

    def get(self) -> Any:
        return self._received.get()


class Link:
    """`deliver` is called on the link's own thread. Its last message is None, or a `Fault` if the peer is lost."""

    def __init__(self, peer: Peer, deliver: Callable[[Any], None]) -> None:
        self._peer, self._deliver = peer, deliver
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._repeat, args=(action,), name="outrider-link", daemon=True)
            for action in (self._send_one, self._receive_one)
        ]
        for thread in self.threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """The threads end once both sides have closed."""
        self._outbox.put(None)

    def _repeat(self, action: Callable[[], bool]) -> None:
        try:
            while action():  # a call for each message, so that none is kept while the thread sleeps
                pass
        except Exception as error:
            self._deliver(Fault.of(error))

    def _send_one(self) -> bool:
        message = self._outbox.get()
        with suppress(LostRankError):  # the other thread reports it
            self._peer.put(message)
        return message is not None

    def _receive_one(self) -> bool:
        self._deliver(message := self._peer.get())
        return message is not None
