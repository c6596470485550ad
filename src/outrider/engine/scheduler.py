"""Which requests run in a step, and which pages of the KV cache they hold.

Requests are served in order of arrival, with chunked prefill, prefix hits and preemption. So that no client starves
another, the oldest prompt is sure of only half a step's rows, and other clients' shorter prompts may have the rest.
"""

from array import array
from collections import Counter, deque
from hashlib import sha256
from itertools import islice
from operator import attrgetter

from outrider.batch import PAGE_SIZE, pages_for
from outrider.engine.disk_cache import DiskCache, Pools
from outrider.engine.request import Request
from outrider.engine.saved_states import SavedStates
from outrider.engine.window_pages import WindowPages
from outrider.errors import InputError
from outrider.interfaces import Drafter
from outrider.kv_cache import PagePool

_SLOW_GRAMMAR_SECONDS, _STEP_GRAMMAR_SECONDS = 0.002, 0.1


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


def _longest_block(request: Request) -> int:
    return max(map(len, request.images.blocks), default=0) if request.images else 0


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_num_seqs: int,
        max_rows: int,
        prefix_caching: bool,
        windows: WindowPages | None = None,
        saved_states: SavedStates | None = None,
        shared_rows: int | None = None,
    ) -> None:
        """`shared_rows` is the longest chunk of a prompt while another client waits for the step's token."""
        self.disk: DiskCache | None = None
        self._shared_rows = shared_rows or max_rows
        self.pool, self.windows, self.saved_states = pool, windows, saved_states
        self.max_rows = max_rows
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.num_preemptions = self._num_steps = 0
        self.in_flight: set[Request] = set()  # Scheduled, and not yet committed.
        self.max_running = min(max_num_seqs, max_rows)
        self.prefix_caching = prefix_caching

    def add(self, request: Request) -> None:
        if (longest := _longest_block(request)) > self.max_rows:
            raise InputError(f"an image's {longest} tokens must run in one pass; raise max_num_batched_tokens to that")
        self.waiting.append(request)

    def schedule(self, draft_rows: int, drafter: Drafter | None, num_stages: int = 1) -> list[tuple[Request, int]]:
        """Each request to run, and how many of its known tokens. Decoding requests come first.

        Prompts leave `draft_rows` rows free for each request that speculates. The requests are spread evenly over
        `num_stages` steps, so that a pipeline has work for every stage.
        """
        may_admit = not self._make_room()
        if self.disk is not None:
            self.disk.begin_step(self._pools)
        if may_admit and len(self.running) >= self.max_running:
            self._make_place()
        free = (
            [request for request in self.running if request not in self.in_flight] if self.in_flight else self.running
        )
        most = -(-min(len(self.running) + len(self.waiting), self.max_running) // num_stages)
        work = dict.fromkeys(self._taking_turns([request for request in free if request.is_decoding])[:most], 1)
        rows = self.max_rows - sum(1 + draft_rows * request.params.speculate for request in work)
        if (prefilling := [request for request in free if not request.is_decoding]) or (self.waiting and may_admit):
            self._add_prompts(work, prefilling, rows, most, drafter, may_admit)
        self.in_flight.update(work)
        if self.saved_states is not None:
            for request, count in work.items():
                self.saved_states.schedule(request, count)
        return list(work.items())

    def _taking_turns(self, decoding: list[Request]) -> list[Request]:
        """Answers whose grammars are slow share a budget of time in each step, so that the others keep their pace."""
        self._num_steps += 1
        if not (slow := [request for request in decoding if request.grammar_seconds > _SLOW_GRAMMAR_SECONDS]):
            return decoding
        left, resting = _STEP_GRAMMAR_SECONDS, set[Request]()
        for request in sorted(slow, key=attrgetter("last_turn")):
            if left > 0:
                request.last_turn, left = self._num_steps, left - request.grammar_seconds
            else:
                resting.add(request)
        return [request for request in decoding if request not in resting]

    def _add_prompts(
        self,
        work: dict[Request, int],
        prefilling: list[Request],
        rows: int,
        most: int,
        drafter: Drafter | None,
        may_admit: bool,
    ) -> None:
        """Fill `rows` with chunks: up to half from prompts that overtake the oldest, and the rest in order."""
        oldest = min([*prefilling, *islice(self.waiting, may_admit)], key=attrgetter("id"))
        if oldest not in prefilling and all(other.client != oldest.client for other in self.running):
            # It has the first claim on memory, since later requests could take that as fast as it comes free.
            if may_admit := rows > 0 and len(work) < most and self._admit(oldest, drafter):
                prefilling.append(oldest)
            may_admit |= self._has_room(oldest, [])
        room = min(rows // 2, rows - _longest_block(oldest))
        for request in self._overtaking(oldest, [*prefilling, *(self.waiting if may_admit else ())]):
            if not room > 0 or len(work) + 1 >= most + (oldest not in prefilling):
                break
            if (request in prefilling or self._admit(request, drafter)) and (count := _chunk_size(request, room)):
                work[request], room, rows = count, room - count, rows - count
        if any(other.client != oldest.client and count == other.num_pending for other, count in work.items()):
            rows = min(rows, max(self._shared_rows, sum(work.values()), _longest_block(oldest)))
        in_order = deque(sorted((request for request in prefilling if request not in work), key=attrgetter("id")))
        while rows > 0 and len(work) < most:
            if not in_order and may_admit and self.waiting and self._admit(self.waiting[0], drafter):
                in_order.append(self.running[-1])
            # With no room for an image, nothing more is admitted, so the rows come free as answers end.
            if not in_order or not (count := _chunk_size(in_order[0], rows)):
                break
            work[in_order.popleft()], rows = count, rows - count

    def _overtaking(self, oldest: Request, prompts: list[Request]) -> list[Request]:
        """Each other client's first prompt, if it has less to do than the oldest's client. The shortest come first."""
        first = {request.client: request for request in reversed(prompts) if request.client != oldest.client}
        if not first:
            return []
        has_more = any(other.client == oldest.client and other is not oldest for other in self.waiting)
        limit, places = self._num_to_run(oldest), Counter(request.client for request in self.running)
        found = [
            other for other in first.values() if has_more or other.has_preempted or self._num_to_run(other) < limit
        ]
        return sorted(found, key=lambda request: (places[request.client] > 1, self._num_to_run(request)))

    def _num_to_run(self, request: Request) -> int:
        if request.pages:
            return request.num_pending
        if request.num_uncached is None:
            request.num_uncached = len(request.tokens) - PAGE_SIZE * len(self.pool.find(self._skippable(request)))
        return request.num_uncached

    def _make_place(self) -> None:
        """If one client has several places in a full batch and another waits with none, preempt one for it."""
        places = Counter(request.client for request in self.running)
        [(client, count)] = places.most_common(1)
        newcomers = (other for other in self.waiting if other.client not in places and not other.has_preempted)
        if count > 1 and (newcomer := next(newcomers, None)):
            victim = next(request for request in reversed(self.running) if request.client == client)
            if victim not in self.in_flight:
                newcomer.has_preempted = True
                self._preempt(victim)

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
        if self.disk is not None and filled:
            self.disk.save(self._pools, request.page_hashes[:full], first)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._release(request)
        if self.disk is not None and request.num_committed:
            self.disk.save(self._pools, request.page_hashes, 0, is_last=True)
            if not (self.running or self.waiting):  # The process may end as soon as the answer is delivered.
                self.disk.store.flush()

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
            self._preempt(self.running[-1])
        return self.num_preemptions > before

    def _preempt(self, victim: Request) -> None:
        self._release(victim)
        victim.num_committed = 0
        self.waiting.appendleft(victim)
        self.running.remove(victim)  # last, so that an interrupt finds it in one queue at least
        self.num_preemptions += 1

    def _has_room(self, request: Request, shared: list[int]) -> bool:
        available = self.pool.num_available - self.pool.count_idle(shared)
        return len(self.running) < self.max_running and pages_for(len(request.tokens)) - len(shared) <= available

    def _admit(self, request: Request, drafter: Drafter | None) -> bool:
        """Move a waiting request into the batch with the longest prefix hit that it can have, unless it must wait."""
        if len(self.running) >= self.max_running:
            return False
        hashes, num_on_disk = self._skippable(request), 0
        if self.disk is not None and self._has_room(request, self.pool.find(hashes)):
            if (known := self.disk.restore(self._pools, hashes)) is None:
                return False
            num_on_disk = known
        shared = self.pool.find(hashes)
        if len(shared) < len(hashes) and self._is_being_computed(len(shared), hashes[len(shared)]):
            return False
        num_cached = max(len(shared), num_on_disk)
        if num_cached and self.saved_states is not None and self.saved_states.is_coming(hashes[:num_cached]):
            return False
        if shared and drafter is not None and request.params.speculate:
            del shared[drafter.usable_prefix(shared, hashes) :]
        del hashes[len(shared) :]
        while hashes and not all(part.covers(hashes) for part in (self.saved_states, self.windows) if part):
            del hashes[-1], shared[-1]
        if not self._has_room(request, shared):
            return False
        self.running.append(request)
        first_chunk = min(len(request.tokens) - len(shared) * PAGE_SIZE, self.max_rows)
        if self.windows is not None and not self.windows.admit(request, hashes, first_chunk):
            self.running.pop()
            return False
        self.waiting.remove(request)
        self.pool.share(shared)
        if self.saved_states is not None:
            self.saved_states.admit(request, hashes, num_cached)
        request.num_admissions += 1
        request.pages, request.num_committed = shared, len(shared) * PAGE_SIZE
        self.reserve(request, request.num_pending)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_committed
        return True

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

    @property
    def _pools(self) -> Pools:
        return Pools(self.pool, self.windows, self.saved_states)

    def _skippable(self, request: Request) -> list[bytes]:
        """The hashes of the pages that a prefix hit may cover."""
        return self._hashes(request)[: request.num_skippable // PAGE_SIZE] if self.prefix_caching else []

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
