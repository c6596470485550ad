"""Writing on a thread of its own, so that the engine waits for the disk only when the queue is full."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

MAX_QUEUED_BYTES = 128 << 20


class Writer:
    """A write's error is raised by a later `put`, or on leaving the block. Leaving waits for all that is queued."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "outrider-writer")
        self._queue: deque[tuple[Future[None], int]] = deque()
        self._num_bytes = 0

    def put(self, write: Callable[[], None], num_bytes: int) -> None:
        self._queue.append((self._thread.submit(write), num_bytes))
        self._num_bytes += num_bytes
        # The newest never waits, so that a shard above the limit is still written while the next is computed.
        while self._queue and (
            self._queue[0][0].done() or (self._num_bytes > MAX_QUEUED_BYTES and len(self._queue) > 1)
        ):
            self._wait_for_oldest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._thread.shutdown()
        while self._queue and kind is None:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        future, num_bytes = self._queue.popleft()
        self._num_bytes -= num_bytes
        future.result()
