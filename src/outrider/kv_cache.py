"""The paged KV cache. Draft rows are written after a request's committed tokens; `commit` keeps the accepted ones."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, slot_of
from outrider.ops import KvHeads, Ops
from outrider.ops.devices import lazy_zeros
from outrider.ops.interface import Tapes, as_pages


@dataclass(frozen=True)
class CacheShape:
    """What a model needs to cache: keys and values for each layer, and any state that is not paged."""

    layers: tuple[tuple[int, int], ...]  # each one's KV heads and their width
    dtype: torch.dtype
    stateful: bool = False  # it has recurrent state too, which allows neither trees nor prefix sharing
    request_bytes: int = 0  # the size of that state for one request
    slot_bytes: int = 0  # memory for each token beyond the keys and values of `layers`

    @property
    def page_bytes(self) -> int:
        paged = sum(2 * num_heads * _padded(head_dim) for num_heads, head_dim in self.layers) * self.dtype.itemsize
        return PAGE_SIZE * max(paged + self.slot_bytes, 1)


def kv_type(dtype: str) -> torch.dtype:
    return torch.float32 if dtype == "float32" else torch.float16


class RecurrentState(Protocol):
    """One request's state in one recurrent module, which is kept outside the pages."""

    def settle(self, length: int) -> None:
        """Keep the rows that ran in the slots before `length`, and forget the others."""


class KvCache:
    def __init__(self, ops: Ops, shape: CacheShape, num_pages: int) -> None:
        self.shape, self.num_pages, self.device = shape, num_pages, ops.device
        self.tapes: Tapes = {}  # recorded passes point into this cache, so they live and die with it
        self.states: dict[int, dict[Hashable, RecurrentState]] = {}  # by request, then by module
        self._ops = ops
        self._all_heads: list[KvHeads] = []  # one for each width
        layers: dict[int, KvHeads] = {}
        for head_dim in {head_dim for _, head_dim in shape.layers}:
            counts = {index: count for index, (count, width) in enumerate(shape.layers) if width == head_dim}
            # Each head's pages are contiguous, which attention reads fastest. That rules out huge pages: the first
            # token would touch two megabytes for every head of every layer.
            size = PAGE_SIZE * _padded(head_dim)
            num_bytes = sum(counts.values()) * num_pages * 2 * size * shape.dtype.itemsize
            data = lazy_zeros(num_bytes, huge_pages=False, device=ops.device)
            data = as_pages(ops, data.view(shape.dtype), num_pages, size)
            self._all_heads.append(KvHeads(data, head_dim))
            for index, heads in zip(counts, data.split_with_sizes(list(counts.values())), strict=True):
                layers[index] = KvHeads(heads, head_dim)
        self.layers = [layers[index] for index in range(len(layers))]

    def commit(self, paths: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        """Given each sequence's pages, committed length and accepted rows, move those rows to their positions."""
        moves = [
            (slot_of(pages, start + row), slot_of(pages, start + depth))
            for pages, start, rows in paths
            for depth, row in enumerate(rows)
            if row != depth
        ]
        for heads in self._all_heads:
            self._ops.move_slots(moves, heads)

    def move(self, moves: Tensor) -> None:
        """Like `commit`, for moves that are already a tensor on the device, in the form of `Ops.move_paths`."""
        for heads in self._all_heads:
            self._ops.move_paths(moves, heads)

    def settle(self, owner: int, length: int) -> None:
        """Bring a request's recurrent state to its committed length."""
        for state in self.states.get(owner, {}).values():
            state.settle(length)

    def release(self, owner: int) -> None:
        self.states.pop(owner, None)


def _padded(head_dim: int) -> int:
    return head_dim + -head_dim % 16
