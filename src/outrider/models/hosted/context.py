"""What a hosted model's modules can reach during a pass. Transformers' signatures have no room to pass it down."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.ops import Ops

ATTRIBUTE = "_outrider_context"  # of each module


@dataclass
class Memo:
    """The results of a pass's matmuls, so that replaying its first rows reads no weights."""

    results: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)
    replaying: bool = False

    def through(self, key: object, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """`x` and the result are [rows, width]."""
        if not self.replaying:
            y = compute()
            self.results[key] = x.clone(), y.clone()
            return y
        if key in self.results:
            seen, y = (rows[: len(x)] for rows in self.results[key])
            # A module may be handed other rows than before, as an expert is.
            if seen.shape == x.shape and torch.dist(seen, x) <= 1e-4 * x.norm():
                return y.clone()
        return compute()


class Block(NamedTuple):
    """Rows of an image that see each other both ways, in the layers with these windows."""

    rows: slice
    batch: Batch
    windows: frozenset[int]


@dataclass
class Context:
    ops: Ops
    batch: Batch | None = None
    cache: Cache | None = None
    calls: Iterator[Any] | None = None  # of attention, that the pass has yet to make
    blocks: Sequence[Block] = ()
    memo: Memo | None = None
    recorder: Any = None
    seen_calls: list[Any] = field(default_factory=list)  # while surveying
