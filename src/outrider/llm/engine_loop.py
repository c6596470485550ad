"""Lets several callers, on any threads, take turns at stepping one engine."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from time import perf_counter, sleep
from typing import Protocol

from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.llm.output_processor import Generation

_HANDOVER_SECONDS = 2e-4  # for a waiting thread to wake and take the lock


class Owner(Protocol):
    @property
    def engine(self) -> Engine: ...
    @property
    def open_engine(self) -> Engine | None: ...

    def submit(self, generation: Generation, ended: Callable[[], None], arrival: float) -> None: ...


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocked: set[int] = set()  # threads that wait for the lock
        self._abandoned: deque[Request] = deque()

    def run(
        self, owner: Owner, generations: Iterable[Generation], concurrency: int, arrival: float | None
    ) -> Generator[list[Generation], None, None]:
        queue, active = deque(generations), set[Generation]()
        # Weak, since a cycle through its answers would keep a generation's hidden states until the next collection.
        ended: list[weakref.ref[Generation]] = []
        try:
            while queue or active:
                if self._blocked:  # locks are not fair: without a pause, this thread may keep it for many steps
                    sleep(_HANDOVER_SECONDS)
                self._blocked.add(threading.get_ident())
                with self._lock:
                    self._blocked.discard(threading.get_ident())
                    self._abort_abandoned(owner)
                    while queue and len(active) < concurrency:
                        active.add(generation := queue.popleft())
                        on_end = partial(ended.append, weakref.ref(generation))
                        owner.submit(generation, on_end, arrival or perf_counter())
                    if not ended:  # another run's steps may have done the work
                        owner.engine.step()
                    finished = [g for g in dict.fromkeys(ref() for ref in ended) if g and g.finished and g in active]
                    ended.clear()
                    active.difference_update(finished)
                yield finished
        finally:
            # The garbage collector can close a generator in the middle of a step, even on the stepping thread.
            # So never wait for the lock here: if it is taken, the next step does the aborting.
            self._blocked.discard(threading.get_ident())
            self._abandoned.extend([request for generation in active for request in generation.requests])
            if self._lock.acquire(blocking=False):
                try:
                    self._abort_abandoned(owner)
                finally:
                    self._lock.release()

    def _abort_abandoned(self, owner: Owner) -> None:
        while self._abandoned and (engine := owner.open_engine):
            engine.abort(self._abandoned[0])
            self._abandoned.popleft()
