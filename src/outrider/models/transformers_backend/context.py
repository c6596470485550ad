"""The forward context that a Transformers model's modules share, and access to their nested arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_iter

from outrider.batch import Batch
from outrider.kv_cache import KvCache
from outrider.ops import Ops

ATTRIBUTE = "_outrider_context"  # the attribute under which each module holds its `Context`

Path = tuple[Any, ...]  # a pytree key path
RowAxes = dict[Path, int]  # for each tensor that holds rows, their axis, counted from the end


@dataclass
class MatmulMemo:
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


class ImageBlock(NamedTuple):
    """An image's rows that attend to each other bidirectionally, in the layers with these sliding windows."""

    rows: slice
    batch: Batch
    windows: frozenset[int]


@dataclass
class Context:
    """The state of the current pass, for our code inside the modules, whose signatures cannot carry it."""

    ops: Ops
    batch: Batch | None = None
    cache: KvCache | None = None
    calls: Iterator[Any] | None = None  # the batch, KV heads and window of each attention call still to come
    blocks: Sequence[ImageBlock] = ()
    memo: MatmulMemo | None = None
    recorder: Any = None
    seen_calls: list[Any] = field(default_factory=list)  # the attention calls that `attention.survey` has seen


class Flattened:
    """A call's nested arguments or results, flattened once so that copies with other leaves are cheap to make."""

    def __init__(self, value: object) -> None:
        # A cache stays one leaf even if something has registered its class with pytree, as an export does.
        pairs, self._spec = tree_flatten_with_path(value, lambda node: not isinstance(node, dict | list | tuple))
        self.leaves: dict[Path, Any] = dict(pairs)

    def replacing(self, leaves: Mapping[Path, object]) -> Any:
        return self._spec.unflatten((self.leaves | dict(leaves)).values())


def tensors_in(value: object) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in Flattened(value).leaves.items() if isinstance(leaf, Tensor)}


def first_tensor(value: object) -> Tensor:
    return next(leaf for leaf in tree_iter(value) if isinstance(leaf, Tensor))


def row_axes(short: object, long: object, sizes: tuple[int, int]) -> RowAxes:
    """Find the tensors' row axes by comparing one call at two numbers of rows, `sizes`.

    A tensor that changes in any other way, as a mask does, is left out.
    """
    axes, others = {}, tensors_in(long)
    for path, tensor in tensors_in(short).items():
        if path in others and tensor.ndim == others[path].ndim:
            pairs = list(zip(tensor.shape, others[path].shape, strict=True))
            if [pair for pair in pairs if pair[0] != pair[1]] == [sizes]:
                axes[path] = pairs.index(sizes) - tensor.ndim
    return axes
