"""What all requests share: places in the queue, memory, and the threads that work beside the event loop."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from outrider.server.api_errors import ApiError

MAX_HELD_BYTES = 256 << 20
SMALL_BYTES = 128 << 10  # A request that holds less always finds memory, and never waits for a larger one's thread.


class Capacity:
    """Only the event loop's thread changes the counts."""

    def __init__(self, max_pending: int) -> None:
        self.num_pending = self.num_bytes = 0
        self._max_pending = max_pending
        # Separate pools, so that a large request, a slow grammar or a slow image host delays only its own kind.
        self.small = ThreadPoolExecutor(4, "outrider-small")
        self.large = ThreadPoolExecutor(2, "outrider-large")
        self.compilers = ThreadPoolExecutor(2, "outrider-compile")
        self.fetchers = ThreadPoolExecutor(8, "outrider-fetch")
        self.writers = ThreadPoolExecutor(2, "outrider-write")

    @contextmanager
    def pending(self, count: int, name: str) -> Iterator[None]:
        """Count this many answers against --max-pending during the block. `name` is the field to blame."""
        limit = self._max_pending
        if count > limit:
            raise ApiError(f"the request asks for {count} answers, and --max-pending is {limit}; split it", name)
        if self.num_pending + count > limit:
            raise _busy(f"the queue of {limit} answers is full")
        self.num_pending += count
        try:
            yield
        finally:
            self.num_pending -= count

    def check_memory(self, num_own_bytes: int) -> None:
        """Refuse a large request if the others leave no room for it. Alone, any request has room."""
        if num_own_bytes > SMALL_BYTES and self.num_bytes > max(MAX_HELD_BYTES, num_own_bytes):
            raise _busy(f"large requests already hold {MAX_HELD_BYTES >> 20} MiB")

    def close(self) -> None:
        for pool in (self.small, self.large, self.compilers, self.fetchers, self.writers):
            pool.shutdown(cancel_futures=True)


def _busy(cause: str) -> ApiError:
    return ApiError(f"{cause}; try again shortly", status=429, code="rate_limit_exceeded")
