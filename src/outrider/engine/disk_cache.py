"""The prefix cache's second level, on disk. It copies entries between a `DiskStore` and the scheduler's pools.

A restored entry becomes an idle page of its pool, so the scheduler then finds an ordinary prefix hit.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import takewhile
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE
from outrider.engine.disk_store import KEPT_SHARE, OVERHEAD, DiskStore
from outrider.engine.saved_states import SavedStates
from outrider.engine.window_pages import WindowPages
from outrider.kv_cache import KvCache, PagePool

_RESTORE_SECONDS = 0.2  # In one step. A long prompt takes several, so that other answers go on meanwhile.


class Pools(NamedTuple):
    pages: PagePool
    windows: WindowPages | None
    saved_states: SavedStates | None


@dataclass(frozen=True)
class _EntryKind:
    """Pages, the pages of sliding windows, or recurrent states."""

    prefix: bytes  # Of its keys.
    pool: PagePool
    tensors: Callable[[int], list[Tensor]]  # Views of one entry in the cache, by its number in the pool.
    first_needed: Callable[[int], int]  # The first page whose entry is part of a prefix hit of so many pages.

    def key(self, page_hash: bytes) -> str:
        return sha256(self.prefix + page_hash).hexdigest()


class DiskCache:
    def __init__(self, store: DiskStore, identity: bytes, cache: KvCache) -> None:
        """`identity` covers all that decides an entry's bits, beside the tokens, images and salt in a page's hash."""
        self.store, self._identity, self._cache = store, identity, cache
        # One text is restored at a time. Its pages are idle between steps, where another restore could evict them.
        self._unfinished: list[bytes] | None = None
        self._deadline, self._has_read = 0.0, False
        shape = cache.shape
        # A text that is longer than the folder can hold keeps its start, instead of evicting that for its end.
        room = KEPT_SHARE * store.max_bytes - 3 * (shape.state_bytes + OVERHEAD) * bool(shape.recurrent)
        self.max_pages = int(room // (shape.page_bytes + 2 * OVERHEAD))

    def save(self, pools: Pools, hashes: Sequence[bytes], first: int, *, is_last: bool = False) -> None:
        """Write what the pools hold of a text's pages from `first` on. The last call for a text marks it as used."""
        kinds, keys = self._kinds(pools), []
        for page_hash in hashes[first : self.max_pages]:
            for kind in kinds:
                keys.append(key := kind.key(page_hash))
                if (found := kind.pool.find([page_hash])) and not self.store.has(key):
                    self.store.write(key, partial(_to_bytes, kind.tensors(found[0])))
        if is_last and keys:
            self.store.mark_used(keys)

    def begin_step(self, pools: Pools) -> None:
        """Go on with the restore that the last step left unfinished."""
        self._deadline, self._has_read = perf_counter() + _RESTORE_SECONDS, False
        if (hashes := self._unfinished) is not None:
            self._unfinished = None
            self.restore(pools, hashes)
            self._deadline = 0.0  # Its request gets this step to claim the pages in.

    def restore(self, pools: Pools, hashes: Sequence[bytes]) -> int | None:
        """Read what the longest possible prefix hit lacks. None if it should be called again in the next step.

        Otherwise it returns how many of the pages have keys and values, in memory or on disk.
        """
        kinds = self._kinds(pools)
        count = num_known = len(list(takewhile(partial(self._has, kinds[0]), hashes)))
        while count and not all(
            self._has(kind, hashes[index])
            for kind in kinds[1:]
            for index in reversed(range(kind.first_needed(count), count))
        ):
            count -= 1
        needed = [(kind, page_hash) for kind in kinds for page_hash in hashes[kind.first_needed(count) : count]]
        is_reading = False
        with ExitStack() as held:  # Or one of these entries could evict another.
            for kind, page_hash in reversed(needed):
                kind.pool.share(found := kind.pool.find([page_hash]))
                held.callback(kind.pool.release, found)
            for kind, page_hash in needed:
                if kind.pool.has(page_hash):
                    continue
                if not kind.pool.num_available:
                    break
                if self._has_read and perf_counter() > self._deadline:
                    self._unfinished = self._unfinished or (list(hashes) if is_reading else None)
                    return None
                held.callback(kind.pool.release, [number := kind.pool.take()])
                self._has_read = is_reading = True
                if not self._read(kind.key(page_hash), kind.tensors(number)):
                    return None
                kind.pool.publish(number, page_hash)
        return num_known

    def _has(self, kind: _EntryKind, page_hash: bytes) -> bool:
        return kind.pool.has(page_hash) or self.store.has(kind.key(page_hash))

    def _read(self, key: str, tensors: list[Tensor]) -> bool:
        data = _buffer_for(tensors)
        if is_whole := self.store.read(key, data.numpy()):
            for tensor, part in zip(tensors, _parts(data, tensors), strict=True):
                tensor.copy_(part)
        return is_whole

    def _kinds(self, pools: Pools) -> list[_EntryKind]:
        # The layers of sliding windows have entries of their own only if they have a pool of their own.
        cache, prefix = self._cache, self._identity + bytes([pools.windows is not None])
        kinds = [_EntryKind(prefix + b"page", pools.pages, cache.page, lambda count: 0)]
        if (windows := pools.windows) is not None:
            first = windows.first_seen
            kinds.append(
                _EntryKind(prefix + b"window", windows.pool, cache.window_page, lambda n: first(n * PAGE_SIZE))
            )
        if (saved := pools.saved_states) is not None:
            kinds.append(_EntryKind(prefix + b"state", saved.pool, cache.saved_state, lambda count: max(count - 1, 0)))
        return kinds


def _buffer_for(tensors: list[Tensor]) -> Tensor:
    return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8)


def _parts(data: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    parts = data.split_with_sizes([tensor.nbytes for tensor in tensors]) if tensors else []
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _to_bytes(tensors: list[Tensor]) -> np.ndarray:
    data = _buffer_for(tensors)
    for part, tensor in zip(_parts(data, tensors), tensors, strict=True):
        part.copy_(tensor)
    return data.numpy()
