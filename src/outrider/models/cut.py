"""Which part of a model one rank holds."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from outrider.models.checkpoint import Checkpoint
from outrider.ops.interface import GROUP


@dataclass(frozen=True)
class Cut:
    """The default is the whole model."""

    rank: int = 0  # among those that share each layer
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
        """Earlier stages take the remainder, since the last also has the LM head and the drafter."""
        return _spans(num_layers, self.num_stages, 1)[self.stage]

    def spans(self, count: int, unit: int = 1) -> list[range]:
        """Each rank's share, in whole units if there are enough of them."""
        return _spans(count, self.size, unit if count >= unit * self.size else 1)

    def inner(self, width: int) -> range:
        """Of an MLP. It is cut between the groups of inputs that share a scale."""
        return self.spans(width, GROUP)[self.rank]

    def heads(self, num_heads: int, head_dim: int = 1) -> range:
        """With fewer heads than ranks, neighbours hold the same one."""
        first = self.rank * num_heads // self.size
        return range(first * head_dim, (first + max(num_heads // self.size, 1)) * head_dim)

    def check_layers(self, num_layers: int) -> None:
        if num_layers < self.num_stages:
            raise ValueError(
                f"pipeline_parallel_size {self.num_stages} is more than the model's {num_layers} layers; lower it"
            )

    def check_heads(self, num_heads: int, num_kv_heads: int) -> None:
        fitting = [n for n in range(1, num_heads + 1) if not num_heads % n and _nests(num_kv_heads, n)]
        if self.size not in fitting:
            raise ValueError(
                f"tensor_parallel_size {self.size} does not divide {num_heads} attention heads with {num_kv_heads} KV "
                f"heads; use one of {', '.join(map(str, fitting))}, or pipeline_parallel_size"
            )


WHOLE = Cut()


@dataclass(frozen=True)
class CutCheckpoint:
    """Tells a `WeightReader` to take only one rank's slices."""

    whole: Checkpoint
    cut: Cut

    @property
    def tensors(self) -> Collection[str]:
        return self.whole.tensors

    def load(self, name: str) -> Tensor:
        return self.whole.load(name)


def take(tensor: Tensor, span: range, axis: int = 0) -> Tensor:
    """A view, so the rest of a mapped file is never read."""
    return tensor.narrow(axis, span.start, len(span))


def _nests(one: int, other: int) -> bool:
    return not one % other or not other % one


def _spans(count: int, parts: int, unit: int) -> list[range]:
    each, extra = divmod(-(-count // unit), parts)
    edges = [min((part * each + min(part, extra)) * unit, count) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
