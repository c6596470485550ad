"""Who holds which page of the cache, and which full pages can be shared as a prefix."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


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
        """The newest copy wins: it may have been computed again because the older one lacked a drafter's layers."""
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
