"""The forward context that a Transformers model's modules share, and access to their nested arguments."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_iter

from outrider.batch import Batch, Segment, Tree
from outrider.kv_cache import KvCache
from outrider.ops import Ops, PackedLinear
from outrider.ops.interface import RecurrentPlan, RecurrentSize
from outrider.recurrent_cache import RecurrentCache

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
    window_batch: Batch
    windows: frozenset[int]


class PassInputs(NamedTuple):
    """What our ops read in one pass, beside the model's own tensors."""

    cache: KvCache
    batch: Batch
    window_batch: Batch
    plan: RecurrentPlan | None

    @classmethod
    def of(cls, batch: Batch, cache: KvCache) -> "PassInputs":
        """The pass must follow, since the recurrent cache counts it as done."""
        return cls(
            cache, batch, cache.window_batch(batch), cache.recurrent.plan(batch.segments) if cache.recurrent else None
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        windows = self.window_batch.tensors if self.cache.has_window_pages else ()
        return *self.batch.tensors, *windows, *(self.plan[:4] if self.plan else ())

    def words(self) -> list[int]:
        """The arguments of a tape that change from pass to pass."""
        return [*(tensor.data_ptr() for tensor in self.tensors), len(self.batch.segments)]

    def trial(self, num_rows: int) -> "PassInputs":
        """A pass of this one's first rows. It writes only slots that this one writes again, and no request's state."""
        first = self.batch.segments[0]
        tree = Tree.chain(first.tree.tokens[:num_rows])
        return self._apart([first._replace(tree=tree, images=None, num_known=0, restores=-1, saves=())])

    def made_up(self, lengths: Sequence[int]) -> "PassInputs":
        """A pass of sequences of these lengths, for kernels that are logged and not run."""
        chains = (Tree.chain([0] * length) for length in lengths)
        return self._apart(
            [Segment(chain, 0, [0], owner=owner, window_pages=[0]) for owner, chain in enumerate(chains)]
        )

    def _apart(self, segments: list[Segment]) -> "PassInputs":
        batch, cache = Batch.build(segments), self.cache
        plan = RecurrentCache(cache.shape.recurrent, cache.device).plan(segments) if cache.recurrent else None
        return PassInputs(cache, batch, cache.window_batch(batch), plan)


@dataclass
class Context:
    """What our code inside the modules needs, and their signatures cannot carry."""

    ops: Ops
    lowers: bool = False  # whether the modules' own ops run on our kernels too
    inexact_ops: set[str] = field(default_factory=set)  # torch's ops that ran all the same, and may round by the batch
    weights: dict[int, Tensor] = field(default_factory=dict)  # those that are not packed, by their storage's address
    packed_weights: dict[Hashable, PackedLinear] = field(default_factory=dict)  # views of those that a matmul has met

    # The current pass:
    given: PassInputs | None = None
    calls: Iterator[Any] | None = None  # the batch, KV heads and `AttentionCall` of each attention call still to come
    recurrent_plans: Iterator[RecurrentPlan] | None = None
    blocks: Sequence[ImageBlock] = ()
    memo: MatmulMemo | None = None

    # What a survey has seen:
    seen_calls: list[Any] = field(default_factory=list)
    seen_recurrent: list[RecurrentSize] = field(default_factory=list)

    def add_weight(self, weight: Tensor) -> Tensor:
        if self.ops.name != "dummy":  # whose matmul would not give the weight's product
            self.weights[weight.untyped_storage().data_ptr()] = weight
        return weight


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
