"""The pages of the layers that attend to a sliding window. A request gives them back as its window moves on."""

from collections.abc import Sequence

from outrider.batch import PAGE_SIZE, pages_for
from outrider.engine.request import Request
from outrider.kv_cache import PagePool


class WindowPages:
    """Keeps each request's `window_pages`. The entries before the window stay in the list, and are never read.

    A page that is given back stays findable by its hash until it is evicted. So a prefix hit may end wherever the
    pages of one window before it are still there.
    """

    def __init__(self, pool: PagePool, window: int) -> None:
        self.pool, self._window = pool, window
        self._first_held: dict[Request, int] = {}

    def covers(self, hashes: Sequence[bytes]) -> bool:
        """Whether a prefix hit of these pages is possible."""
        return all(map(self.pool.has, hashes[self.first_seen(len(hashes) * PAGE_SIZE) :]))

    def admit(self, request: Request, hashes: Sequence[bytes], num_rows: int) -> bool:
        """Share a prefix hit's pages, unless they would leave no room for `num_rows` more."""
        first = self.first_seen(len(hashes) * PAGE_SIZE)
        shared = self.pool.find(hashes[first:])
        if pages_for(num_rows) > self.pool.num_available - self.pool.count_idle(shared):
            return False
        self.pool.share(shared)
        request.window_pages, self._first_held[request] = [0] * first + shared, first
        return True

    def commit(self, request: Request, filled: Sequence[tuple[int, bytes]]) -> None:
        """Share the `filled` pages, given by index and hash, and free those behind the window or of rejected drafts."""
        pages, first = request.window_pages, self.first_seen(request.num_committed)
        for index, page_hash in filled:
            self.pool.publish(pages[index], page_hash)
        self.pool.release(pages[self._first_held[request] : first][::-1])  # The earliest is evicted first.
        self._first_held[request], end = first, pages_for(len(request.tokens))
        self.pool.release(pages[end:])
        del pages[end:]

    def release(self, request: Request) -> None:
        self.pool.release(request.window_pages[self._first_held.pop(request, 0) :])
        request.window_pages = []

    def emptied(self) -> "WindowPages":
        return WindowPages(self.pool.emptied(), self._window)

    def first_seen(self, position: int) -> int:
        """The first page that a row at this position attends to."""
        return max(position + 1 - self._window, 0) // PAGE_SIZE
