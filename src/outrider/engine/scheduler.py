"""Which requests run in a step, and which pages of the KV cache they hold.

Requests are served in order of arrival, with chunked prefill, prefix hits and preemption.
"""

from array import array
from collections import deque
from hashlib import sha256

from outrider.batch import PAGE_SIZE, pages_for
from outrider.engine.request import Request
from outrider.engine.saved_states import SavedStates
from outrider.engine.window_pages import WindowPages
from outrider.interfaces import Drafter
from outrider.kv_cache import PagePool


def _reserve(pool: PagePool, pages: list[int], start: int, num_rows: int) -> int:
    """Extend a block table for up to `num_rows` slots from `start` on, and return how many of them it then has."""
    pages += [pool.take() for _ in range(min(pages_for(start + num_rows) - len(pages), pool.num_available))]
    return min(num_rows, len(pages) * PAGE_SIZE - start)


def _chunk_size(request: Request, most: int) -> int:
    """How many prompt tokens to run. A chunk never ends inside an image whose tokens attend bidirectionally."""
    end = request.num_committed + min(most, request.num_pending)
    for block in request.images.blocks if request.images else ():
        if block.start < end < block.stop:
            end = max(block.start, request.num_committed)
    return end - request.num_committed


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_num_seqs: int,
        max_rows: int,
        prefix_caching: bool,
        windows: WindowPages | None = None,
        saved_states: SavedStates | None = None,
    ) -> None:
        self.pool, self.windows, self.saved_states = pool, windows, saved_states
        self.max_rows = max_rows
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.num_preemptions = 0
        self.in_flight: set[Request] = set()  # Scheduled, and not yet committed.
        self.max_running = min(max_num_seqs, max_rows)
        self.prefix_caching = prefix_caching

    def schedule(self, draft_rows: int, drafter: Drafter | None, num_stages: int = 1) -> list[tuple[Request, int]]:
        """Each request to run, and how many of its known tokens. Decoding requests come first.

        Prompts leave `draft_rows` rows free for each request that speculates. The requests are spread evenly over
        `num_stages` steps, so that a pipeline has work for every stage.
        """
        preempted = self._make_room()
        free = (
            [request for request in self.running if request not in self.in_flight] if self.in_flight else self.running
        )
        most = -(-min(len(self.running) + len(self.waiting), self.max_running) // num_stages)
        work = [(request, 1) for request in free if request.is_decoding][:most]
        rows = self.max_rows - sum(1 + draft_rows * request.params.speculate for request, _ in work)
        prefilling = deque(request for request in free if not request.is_decoding)
        while rows > 0 and len(work) < most:
            request = prefilling.popleft() if prefilling else None if preempted else self._admit(drafter)
            # With no room for an image, nothing more is admitted, so the rows come free as answers end.
            if request is None or not (count := _chunk_size(request, rows)):
                break
            work.append((request, count))
            rows -= count
        self.in_flight.update(request for request, _ in work)
        if self.saved_states is not None:
            for request, count in work:
                self.saved_states.schedule(request, count)
        return work

    def must_preempt(self) -> bool:
        """Whether `schedule` would take a request's pages away, which must not happen to one in flight."""
        return sum(r.num_committed >= len(r.pages) * PAGE_SIZE for r in self.running) > self.pool.num_available

    def reserve(self, request: Request, num_rows: int) -> int:
        """Find slots for as many of these rows as can be had without preempting anyone, and return that number."""
        found = _reserve(self.pool, request.pages, request.num_committed, num_rows)
        if self.windows is not None:  # A prompt's window pages are taken one chunk at a time.
            found = _reserve(self.windows.pool, request.window_pages, request.num_committed, min(found, self.max_rows))
        return found

    def commit(self, request: Request, num_rows: int) -> None:
        """Count these rows as computed, share the pages that they fill, and give back those of rejected drafts."""
        self.in_flight.discard(request)
        first = request.num_committed // PAGE_SIZE
        request.num_committed += num_rows
        full, filled = request.num_committed // PAGE_SIZE, []
        if self.prefix_caching and full > first:
            filled = list(enumerate(self._hashes(request)[first:full], first))
        for index, page_hash in filled:
            self.pool.publish(request.pages[index], page_hash)
        self._keep_pages(request, pages_for(len(request.tokens)))
        if self.windows is not None:
            self.windows.commit(request, filled)
        if self.saved_states is not None:
            self.saved_states.commit(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._release(request)

    def reset(self) -> None:
        """Forget all that is cached. Running requests start again from their tokens."""
        for request in reversed(self.running):
            request.pages, request.window_pages, request.num_committed = [], [], 0
            request.restores, request.saves = -1, ()
            if request not in self.waiting:
                self.waiting.appendleft(request)
        self.running, self.in_flight, self.pool = [], set(), self.pool.emptied()
        self.windows = self.windows and self.windows.emptied()
        self.saved_states = self.saved_states and self.saved_states.emptied()

    def _make_room(self) -> bool:
        """Give each running request slots for its next token or chunk, preempting the newest if need be.

        The oldest always runs, because the pools hold any one request whole.
        """
        before, index = self.num_preemptions, 0
        while index < len(self.running):
            needed = min(self.running[index].num_pending, self.max_rows)
            if self.reserve(self.running[index], needed) == needed:
                index += 1
                continue
            victim = self.running[-1]
            self._release(victim)
            victim.num_committed = 0
            self.waiting.appendleft(victim)
            self.running.pop()  # last, so that an interrupt finds it in one queue at least
            self.num_preemptions += 1
        return self.num_preemptions > before

    def _admit(self, drafter: Drafter | None) -> Request | None:
        if not self.waiting or len(self.running) >= self.max_running:
            return None
        request = self.waiting[0]
        hashes = self._hashes(request)[: request.num_skippable // PAGE_SIZE] if self.prefix_caching else []
        shared = self.pool.find(hashes)
        if len(shared) < len(hashes) and self._is_being_computed(len(shared), hashes[len(shared)]):
            return None
        num_cached = len(shared)
        if num_cached and self.saved_states is not None and self.saved_states.is_coming(hashes[:num_cached]):
            return None
        if shared and drafter is not None and request.params.speculate:
            del shared[drafter.usable_prefix(shared, hashes) :]
        del hashes[len(shared) :]
        while hashes and not all(part.covers(hashes) for part in (self.saved_states, self.windows) if part):
            del hashes[-1], shared[-1]
        if pages_for(len(request.tokens)) - len(shared) > self.pool.num_available - self.pool.count_idle(shared):
            return None
        self.running.append(request)
        self.waiting.popleft()
        first_chunk = min(len(request.tokens) - len(shared) * PAGE_SIZE, self.max_rows)
        if self.windows is not None and not self.windows.admit(request, hashes, first_chunk):
            self.waiting.appendleft(request)
            self.running.pop()
            return None
        self.pool.share(shared)
        if self.saved_states is not None:
            self.saved_states.admit(request, hashes, num_cached)
        request.num_admissions += 1
        request.pages, request.num_committed = shared, len(shared) * PAGE_SIZE
        self.reserve(request, request.num_pending)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_committed
        return request

    def _is_being_computed(self, index: int, page_hash: bytes) -> bool:
        """Whether a running prompt is about to fill this very page, which is then worth waiting a step for."""
        return any(
            other.num_committed < (index + 1) * PAGE_SIZE and other.page_hashes[index : index + 1] == [page_hash]
            for other in self.running
        )

    def _release(self, request: Request) -> None:
        self._keep_pages(request, 0)
        for part in (self.windows, self.saved_states):
            if part is not None:
                part.release(request)

    def _keep_pages(self, request: Request, count: int) -> None:
        self.pool.release(request.pages[count:])
        del request.pages[count:]

    @staticmethod
    def _hashes(request: Request) -> list[bytes]:
        """A hash for each full page of known tokens. It covers the salt, the images and all tokens up to there."""
        hashes = request.page_hashes
        for start in range(len(hashes) * PAGE_SIZE, len(request.tokens) - PAGE_SIZE + 1, PAGE_SIZE):
            tokens = array("i", request.tokens[start : start + PAGE_SIZE])
            images = request.images
            shown = images.digest if images is not None and start + PAGE_SIZE > images.positions[0] else b""
            hashes.append(sha256((hashes[-1] if hashes else request.salt) + tokens.tobytes() + shown).digest())
        return hashes
