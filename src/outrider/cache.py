"""The paged KV cache. Draft rows are written after a request's committed tokens; `commit` keeps the accepted ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from outrider.batch import PAGE_SIZE, slot_of
from outrider.ops import KvHeads, Ops
from outrider.ops.interface import Tapes
from outrider.ops.memory import lazy_zeros


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return self.head_dim + -self.head_dim % 16

    @property
    def page_bytes(self) -> int:
        return self.num_layers * self.num_kv_heads * 2 * PAGE_SIZE * self.width * self.dtype.itemsize


class Cache:
    def __init__(self, ops: Ops, shape: CacheShape, num_pages: int) -> None:
        self.num_pages = num_pages
        self.tapes: Tapes = {}  # recorded passes point into this cache, so they live and die with it
        self._ops = ops
        # A head's pages lie side by side, which attention reads best. On huge pages the first token would then
        # touch two megabytes for every head of every layer.
        data = lazy_zeros(num_pages * shape.page_bytes, huge_pages=False).view(shape.dtype)
        data = data.view(shape.num_layers, shape.num_kv_heads, num_pages, 2, PAGE_SIZE * shape.width)
        self.layers = [KvHeads(layer, shape.head_dim) for layer in data]
        self._all_heads = KvHeads(data.flatten(0, 1), shape.head_dim)

    def commit(self, paths: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        """Given each sequence's pages, committed length and accepted rows, move those rows to their positions."""
        moves = [
            (slot_of(pages, start + row), slot_of(pages, start + depth))
            for pages, start, rows in paths
            for depth, row in enumerate(rows)
            if row != depth
        ]
        self._ops.move_slots(moves, self._all_heads)
