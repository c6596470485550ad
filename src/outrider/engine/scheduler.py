"""Which requests run in a step, and which pages of the KV cache they hold.

Requests are served in order of arrival, with chunked prefill, prefix hits and preemption.
"""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from hashlib import sha256

from outrider.batch import PAGE_SIZE
from outrider.engine.request import Request
from outrider.interfaces import Drafter


class PagePool:
    """A page is held by requests, or idle (released, but still findable by its hash), or free.

    Untouched pages cost no memory. So once `num_warm` pages have been touched, idle pages are evicted before any
    more are: the prefix cache then keeps what running requests have made room for, and does not grow by itself.
    """

    def __init__(self, num_pages: int, num_warm: int) -> None:
        self.num_pages = num_pages
        self.num_warm = min(num_warm, num_pages)
        self.num_touched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._holders)

    def take(self) -> int:
        assert self.num_available > 0
        if self._free:
            page = self._free.pop()
        elif self._idle and self.num_touched >= self.num_warm:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        else:
            page = self.num_touched
            self.num_touched += 1
        self._holders[page] = 1
        return page

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The pages of the longest run of these hashes, from the first, that is cached."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offer a full page to prefix hits. It replaces an older copy, which may lack a drafter's layers."""
        if (older := self._page_of.get(page_hash)) is not None:
            del self._hash_of[older]
            if older in self._idle:
                del self._idle[older]
                self._free.append(older)
        self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def _chunk_size(request: Request, most: int) -> int:
    """How many prompt tokens to run. A chunk never ends inside an image whose tokens attend bidirectionally."""
    end = request.num_committed + min(most, request.num_pending)
    for block in request.images.blocks if request.images else ():
        if block.start < end < block.stop:
            end = max(block.start, request.num_committed)
    return end - request.num_committed


class Scheduler:
    def __init__(self, pool: PagePool, max_num_seqs: int, max_rows: int, prefix_caching: bool) -> None:
        self.pool = pool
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
        return work

    def must_preempt(self) -> bool:
        """Whether `schedule` would take a request's pages away, which must not happen to one in flight."""
        return sum(r.num_committed >= len(r.pages) * PAGE_SIZE for r in self.running) > self.pool.num_available

    def reserve(self, request: Request, num_rows: int) -> int:
        """Find slots for as many of these rows as can be had without preempting anyone, and return that number."""
        wanted = pages_for(request.num_committed + num_rows) - len(request.pages)
        request.pages += [self.pool.take() for _ in range(min(wanted, self.pool.num_available))]
        return min(num_rows, len(request.pages) * PAGE_SIZE - request.num_committed)

    def commit(self, request: Request, num_rows: int) -> None:
        """Count these rows as computed, share the pages that they fill, and give back those of rejected drafts."""
        self.in_flight.discard(request)
        first = request.num_committed // PAGE_SIZE
        request.num_committed += num_rows
        full = request.num_committed // PAGE_SIZE
        if self.prefix_caching and full > first:
            hashes = self._hashes(request)
            for index in range(first, full):
                self.pool.publish(request.pages[index], hashes[index])
        self._keep_pages(request, pages_for(len(request.tokens)))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._keep_pages(request, 0)

    def reset(self) -> None:
        """Forget all that is cached. Running requests start again from their tokens."""
        for request in reversed(self.running):
            request.pages, request.num_committed = [], 0
            if request not in self.waiting:
                self.waiting.appendleft(request)
        self.running, self.in_flight = [], set()
        self.pool = PagePool(self.pool.num_pages, self.pool.num_warm)

    def _make_room(self) -> bool:
        """Give each running request a slot for its next token, preempting the newest if need be.

        The oldest always runs, because the pool holds any one request whole.
        """
        before, index = self.num_preemptions, 0
        while index < len(self.running):
            if self.reserve(self.running[index], 1):
                index += 1
                continue
            victim = self.running[-1]
            self._keep_pages(victim, 0)
            victim.num_committed = 0
            self.waiting.appendleft(victim)
            self.running.pop()  # last, so that an interrupt finds it in one queue at least
            self.num_preemptions += 1
        return self.num_preemptions > before

    def _admit(self, drafter: Drafter | None) -> Request | None:
        if not self.waiting or len(self.running) >= self.max_running:
            return None
        request = self.waiting[0]
        shared: list[int] = []
        if self.prefix_caching:
            hashes = self._hashes(request)[: request.num_skippable // PAGE_SIZE]
            shared = self.pool.find(hashes)
            if len(shared) < len(hashes) and self._is_being_computed(len(shared), hashes[len(shared)]):
                return None
            if drafter is not None and request.params.speculate:
                del shared[drafter.usable_prefix(shared, hashes) :]
        if pages_for(len(request.tokens)) - len(shared) > self.pool.num_available - self.pool.count_idle(shared):
            return None
        self.running.append(request)
        self.waiting.popleft()
        self.pool.share(shared)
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
