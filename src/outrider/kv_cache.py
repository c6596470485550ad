"""The paged KV cache, and the pool that its pages are taken from.

Draft rows are written after a request's committed tokens, and `commit` keeps the accepted ones.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, slot_of
from outrider.ops import KvHeads, Ops
from outrider.ops.devices import lazy_zeros
from outrider.ops.interface import RecurrentSize, Tapes, as_pages, slot_size
from outrider.recurrent_cache import RecurrentCache

Path = tuple[Sequence[int], int, Sequence[int]]  # a sequence's pages, committed length and accepted rows

_LOGGED_ROWS = 16  # the drafts for each request that the memory plan allows for in a recurrent layer's log


@dataclass(frozen=True)
class CacheShape:
    """What a model needs to cache: keys and values for each layer, and any state that is not paged."""

    layers: tuple[tuple[int, int], ...]  # each one's KV heads and their width
    dtype: torch.dtype
    windows: tuple[int, ...] = ()  # each layer's sliding window, or 0; empty if none has one
    recurrent: tuple[RecurrentSize, ...] = ()  # the recurrent layers that run on our ops
    # The size for one request of state that the model's own code keeps. It can neither branch nor be shared.
    opaque_bytes: int | None = None
    slot_bytes: int = 0  # memory for each token beyond the keys and values of `layers`
    state_elsewhere: bool = False  # another pipeline stage has recurrent layers

    @property
    def branches(self) -> bool:
        """Whether a pass can verify a tree, and not only a chain."""
        return self.opaque_bytes is None

    @property
    def shares(self) -> bool:
        """Whether one request can continue from the cached prefix of another."""
        return self.opaque_bytes is None

    @property
    def has_state(self) -> bool:
        """Whether a request holds anything but pages."""
        return bool(self.recurrent) or self.opaque_bytes is not None or self.state_elsewhere

    @property
    def state_bytes(self) -> int:
        return 4 * sum(layer.state for layer in self.recurrent)

    @property
    def request_bytes(self) -> int:
        return (
            self.state_bytes + 4 * _LOGGED_ROWS * sum(layer.log for layer in self.recurrent) + (self.opaque_bytes or 0)
        )

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * max(self._bytes_of(self.layers) + self.slot_bytes, 1)

    @property
    def window_page_bytes(self) -> int:
        """The part of `page_bytes` that belongs to layers with a sliding window."""
        return PAGE_SIZE * self._bytes_of(compress(self.layers, self.windows))

    def _bytes_of(self, layers: Iterable[tuple[int, int]]) -> int:
        return sum(2 * count * slot_size(width, self.dtype) for count, width in layers) * self.dtype.itemsize


def kv_type(dtype: str) -> torch.dtype:
    return torch.float32 if dtype == "float32" else torch.float16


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

    def emptied(self) -> "PagePool":
        return PagePool(self.num_pages, self.num_warm)

    def has(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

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


class OpaqueState(Protocol):
    """One request's state in one recurrent module that runs on the model's own code."""

    def settle(self, length: int) -> None:
        """Keep the rows that ran in the slots before `length`, and forget the others."""


class KvCache:
    def __init__(
        self, ops: Ops, shape: CacheShape, num_pages: int, num_window_pages: int = 0, num_states: int = 0
    ) -> None:
        """With `num_window_pages`, the layers that have a sliding window use each segment's `window_pages`."""
        self.shape, self.num_pages, self.device = shape, num_pages, ops.device
        self.tapes: Tapes = {}  # recorded passes point into this cache, so they live and die with it
        self.recurrent = RecurrentCache(shape.recurrent, ops.device, num_states) if shape.recurrent else None
        self.states: dict[int, dict[Hashable, OpaqueState]] = {}  # by request, then by module
        self.has_window_pages = num_window_pages > 0
        self.in_window_pages = [self.has_window_pages and shape.windows[i] > 0 for i in range(len(shape.layers))]
        self._ops = ops
        self._all_heads: list[KvHeads] = []  # one for each width
        self._window_heads: list[KvHeads] = []
        kinds = [(width, apart) for (_, width), apart in zip(shape.layers, self.in_window_pages, strict=True)]
        layers: dict[int, KvHeads] = {}
        for head_dim, apart in sorted(set(kinds)):
            counts = {index: shape.layers[index][0] for index, kind in enumerate(kinds) if kind == (head_dim, apart)}
            # Each head's pages are contiguous, which attention reads fastest. That rules out huge pages: the first
            # token would touch two megabytes for every head of every layer.
            size, own_pages = PAGE_SIZE * slot_size(head_dim, shape.dtype), num_window_pages if apart else num_pages
            num_bytes = sum(counts.values()) * own_pages * 2 * size * shape.dtype.itemsize
            data = lazy_zeros(num_bytes, huge_pages=False, device=ops.device)
            data = as_pages(ops, data.view(shape.dtype), own_pages, size)
            (self._window_heads if apart else self._all_heads).append(KvHeads(data, head_dim))
            for index, heads in zip(counts, data.split_with_sizes(list(counts.values())), strict=True):
                layers[index] = KvHeads(heads, head_dim)
        self.layers = [layers[index] for index in range(len(layers))]

    def page(self, number: int) -> list[Tensor]:
        """Views of all that a page holds."""
        return [heads.data[:, number] for heads in self._all_heads]

    def window_page(self, number: int) -> list[Tensor]:
        return [heads.data[:, number] for heads in self._window_heads]

    def saved_state(self, number: int) -> list[Tensor]:
        return [self.recurrent.saved_state(number)] if self.recurrent else []

    def window_batch(self, batch: Batch) -> Batch:
        """The batch as the layers that are `in_window_pages` see it."""
        if not self.has_window_pages:
            return batch
        return Batch.build([segment._replace(pages=segment.window_pages) for segment in batch.segments], self.device)

    def commit(self, paths: Iterable[Path]) -> None:
        """Given each sequence's pages, committed length and accepted rows, move those rows to their positions."""
        self._move_rows(paths, self._all_heads)

    def commit_windows(self, paths: Iterable[Path]) -> None:
        """Like `commit`, given each sequence's `window_pages`."""
        self._move_rows(paths, self._window_heads)

    def _move_rows(self, paths: Iterable[Path], all_heads: list[KvHeads]) -> None:
        moves = [
            (slot_of(pages, start + row), slot_of(pages, start + depth))
            for pages, start, rows in paths
            for depth, row in enumerate(rows)
            if row != depth
        ]
        for heads in all_heads:
            self._ops.move_slots(moves, heads)

    def move(self, moves: Tensor) -> None:
        """Like `commit`, for moves that are already a tensor on the device, in the form of `Ops.move_paths`."""
        for heads in self._all_heads:
            self._ops.move_paths(moves, heads)

    def settle(self, owner: int, length: int, accepted: Sequence[int]) -> None:
        """Tell a request's recurrent state its committed length, and which drafts of its last pass are part of that."""
        if self.recurrent is not None:
            self.recurrent.accept(owner, accepted)
        for state in self.states.get(owner, {}).values():
            state.settle(length)

    def release(self, owner: int) -> None:
        if self.recurrent is not None:
            self.recurrent.release(owner)
        self.states.pop(owner, None)
