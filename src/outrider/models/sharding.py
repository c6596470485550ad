"""Which shard of a model one rank holds, and the ops that join the shards' results."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Protocol, cast

from torch import Tensor

from outrider.errors import InputError
from outrider.models.checkpoint import Checkpoint, StoredBits
from outrider.ops import Norm, Ops, PackedLinear
from outrider.ops.devices import lazy_zeros
from outrider.ops.interface import GROUP, Tapes


class ShardingError(InputError):
    """A model cannot be divided as asked. `cause` is the message without its remedy, for callers that have another."""

    def __init__(self, cause: str, remedy: str = "", field: str = "tensor_parallel_size") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause, field)
        self.cause = cause


@dataclass(frozen=True)
class ShardSpec:
    """One rank's place in tensor and pipeline parallelism. The default is the whole model."""

    rank: int = 0  # in the tensor-parallel group
    size: int = 1
    stage: int = 0
    num_stages: int = 1
    feeds_drafter: bool = False  # the last stage holds the embedding too
    whole_tables: bool = False  # the embedding and the LM head are not divided

    @property
    def is_last(self) -> bool:
        return self.stage == self.num_stages - 1

    @property
    def embeds(self) -> bool:
        return self.stage == 0 or (self.is_last and self.feeds_drafter)

    def layers(self, num_layers: int) -> range:
        """This stage's layers. Earlier stages take any remainder, since the last has the LM head and drafter too."""
        return _spans(num_layers, self.num_stages, 1)[self.stage]

    def spans(self, count: int, unit: int = 1) -> list[range]:
        """Each rank's share, in whole units if there are enough of them."""
        return _spans(count, self.size, unit if count >= unit * self.size else 1)

    def inner(self, width: int) -> range:
        """This rank's share of an MLP's inner width. It is split between quantisation groups, never inside one."""
        return self.spans(width, GROUP)[self.rank]

    def heads(self, num_heads: int, head_dim: int = 1) -> range:
        """This rank's attention heads, scaled by `head_dim`. With fewer heads than ranks, neighbours share one."""
        first = self.rank * num_heads // self.size
        return range(first * head_dim, (first + max(num_heads // self.size, 1)) * head_dim)

    def check_layers(self, num_layers: int) -> None:
        if num_layers < self.num_stages:
            cause = f"pipeline_parallel_size {self.num_stages} is more than the model's {num_layers} layers"
            raise ShardingError(cause, "lower it", "pipeline_parallel_size")

    def check_heads(self, num_heads: int, num_kv_heads: int) -> None:
        fitting = [n for n in range(1, num_heads + 1) if not num_heads % n and _nests(num_kv_heads, n)]
        if self.size not in fitting:
            raise ShardingError(
                f"tensor_parallel_size {self.size} does not divide {num_heads} attention heads with {num_kv_heads} KV "
                "heads",
                f"use one of {', '.join(map(str, fitting))}, or pipeline_parallel_size",
            )


WHOLE = ShardSpec()


@dataclass(frozen=True)
class ShardedCheckpoint:
    """Tells a `WeightReader` to take only one rank's slices."""

    whole: Checkpoint
    shard: ShardSpec

    @property
    def tensors(self) -> Collection[str]:
        return self.whole.tensors

    def load(self, name: str) -> Tensor:
        return self.whole.load(name)

    @property
    def bits(self) -> StoredBits:
        return self.whole.bits

    @property
    def is_quantized(self) -> bool:
        return self.whole.is_quantized


def take(tensor: Tensor, span: range, axis: int = 0) -> Tensor:
    """A slice along an axis. It is a view, so the rest of a mapped file is never read."""
    return tensor.narrow(axis, span.start, len(span))


def _nests(one: int, other: int) -> bool:
    return not one % other or not other % one


def _spans(count: int, parts: int, unit: int) -> list[range]:
    each, extra = divmod(-(-count // unit), parts)
    edges = [min((part * each + min(part, extra)) * unit, count) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


class TensorParallelGroup(Protocol):
    """The ranks that share each layer."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...


class DummyGroup:
    """A tensor-parallel group that communicates with no one, and gives results of the right shape only."""

    rank, size = 0, 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x.repeat(1, len(widths) + 1)[:, : sum(widths)].contiguous()

    gather = all_gather


@dataclass(frozen=True)
class ShardedLinear(PackedLinear):
    """One rank's slice of a linear layer, and the collective that combines all ranks' results.

    The inherited sizes are those that the caller sees, and `own` is the slice.
    """

    own: PackedLinear
    collective: Literal["all_reduce", "all_gather", "gather"]
    widths: tuple[int, ...] = ()  # each rank's number of outputs, for a gather
    inputs: range | None = None  # this rank's columns, if the caller passes the unsplit input
    key: int = 0


class ShardedTable:
    """A vocabulary-parallel embedding. It holds one rank's rows, and gives [..., hidden] for any tokens."""

    def __init__(self, ops: "ShardedOps", look_up: Callable[[Tensor], Tensor], span: range, key: int) -> None:
        self.look_up, self.span, self._ops, self._key = look_up, span, ops, key

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._ops.run_on_all_ranks("look_up", self._key, tokens.flatten()).unflatten(0, tokens.shape)


class ShardedOps:
    """A back end's ops, with collectives added for sharded layers.

    Attributes:
        dispatch: Set on the leader while the workers are not running the same code as it. It makes every rank call
            `run_local`, since sampling and unsharded drafters also need the sharded embedding and LM head.
    """

    def __init__(self, ops: Ops, tp_group: TensorParallelGroup) -> None:
        self.dispatch: Callable[[str, int, Tensor], Tensor] | None = None
        self._ops, self._tp_group, self._owner = ops, tp_group, 0
        self._tables = weakref.WeakValueDictionary[int, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    @contextmanager
    def loading(self, owner: int) -> Iterator[Ops]:
        """Switch collectives off while a model loads, since ranks load, and try it out, at their own pace.

        `owner` is a number for the model, by which all ranks find its embedding and LM head.
        """
        before = self._tp_group, self.dispatch
        self._tp_group, self.dispatch, self._owner = DummyGroup(), None, owner
        try:
            yield cast(Ops, self)
        finally:
            self._tp_group, self.dispatch = before

    def row_parallel(self, own: PackedLinear, inputs: range | None = None) -> ShardedLinear:
        """Wrap a layer that is split by its inputs, whose results are summed. Only rank 0's may have a bias."""
        return ShardedLinear(*_fields(own, own.num_outputs), own, "all_reduce", inputs=inputs)

    def column_parallel(self, own: PackedLinear, spans: Sequence[range]) -> ShardedLinear:
        """Wrap a layer that is split by its outputs, all of which every rank needs."""
        return ShardedLinear(*_fields(own, spans[-1].stop), own, "all_gather", tuple(map(len, spans)))

    def head(self, own: PackedLinear, spans: Sequence[range]) -> ShardedLinear:
        """Wrap an LM head that is split by its outputs, which only rank 0 needs."""
        key = 2 * self._owner
        layer = self._tables[key] = ShardedLinear(
            *_fields(own, spans[-1].stop), own, "gather", tuple(map(len, spans)), key=key
        )
        return layer

    def table(self, look_up: Callable[[Tensor], Tensor], span: range) -> ShardedTable:
        key = 2 * self._owner + 1
        table = self._tables[key] = ShardedTable(self, look_up, span, key)
        return table

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        if self._ops.name != "dummy":
            parts = [part if part.is_contiguous() else _copied(part) for part in parts]
        return self._ops.pack(parts, weight_type, biases, gated)

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        if not isinstance(weights, ShardedLinear):
            return self._ops.linear(x, weights, norm, add_to)
        if weights.collective == "all_reduce":
            if (span := weights.inputs) is not None:
                x = x[:, span.start : span.stop].contiguous()
            return self.all_reduce(self._ops.linear(x, weights.own, norm, None if self._tp_group.rank else add_to))
        assert add_to is None
        if weights.collective == "all_gather":
            return self._tp_group.all_gather(self._ops.linear(x, weights.own, norm), weights.widths)
        if not len(x):
            return x.new_empty(0, weights.num_outputs)
        return self.run_on_all_ranks("project", weights.key, x if norm is None else self._ops.norm(x, norm))

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._tp_group.all_reduce(x)

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self._tp_group.size > 1 and self.dispatch is None:
            return run()  # a recording would miss the collectives
        return self._ops.replay(tapes, key, run, inputs)

    def run_on_all_ranks(self, name: str, key: int, x: Tensor) -> Tensor:
        return (self.dispatch or self.run_local)(name, key, x)

    def run_local(self, name: str, key: int, x: Tensor) -> Tensor:
        """This rank's share of an LM head ("project") or an embedding ("look_up"), with its collective."""
        found = self._tables[key]
        if name == "project":
            return self._tp_group.gather(self._ops.linear(x, found.own), found.widths)
        own = (x - found.span.start).clamp_(0, len(found.span) - 1)
        return self.all_reduce(found.look_up(own).masked_fill_((own + found.span.start != x)[:, None], 0))


def _copied(columns: Tensor) -> Tensor:
    """A contiguous copy in a memory map of its own. The heap would keep about one freed copy for each layer."""
    return lazy_zeros(columns.nbytes, huge_pages=False).view(columns.dtype).view(columns.shape).copy_(columns)


def _fields(own: PackedLinear, num_outputs: int) -> tuple[Tensor, None, str, int, int, bool]:
    return own.data, None, own.weight_type, own.num_inputs, num_outputs, own.gated
