"""Ops for weights that are divided among ranks: each divided layer ends in the collective that joins its parts."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

from torch import Tensor

from outrider.ops import Norm, Ops, Weights
from outrider.ops.interface import Tapes
from outrider.ops.memory import lazy_zeros


class Team(Protocol):
    """The ranks that share each layer."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

    def sum(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...

    def join(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...


class Rehearsal:
    """Stands for a team where only the shapes matter."""

    rank, size = 0, 1

    def sum(self, x: Tensor) -> Tensor:
        return x

    def join(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x.repeat(1, len(widths) + 1)[:, : sum(widths)].contiguous()

    gather = join


@dataclass(frozen=True)
class Part(Weights):
    """One rank's part of a linear layer. The sizes are those that its caller sees."""

    own: Weights
    way: Literal["sum", "join", "gather"]
    widths: tuple[int, ...] = ()  # of each rank's outputs, unless they are summed
    inputs: range | None = None  # if it is given all inputs, those that are its own
    key: int = 0


class Table:
    """The rows of an embedding that one rank holds. Called with any tokens, it gives [..., hidden]."""

    def __init__(self, ops: "SplitOps", look_up: Callable[[Tensor], Tensor], span: range, key: int) -> None:
        self.look_up, self.span, self._ops, self._key = look_up, span, ops, key

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._ops.together("look_up", self._key, tokens.flatten()).unflatten(0, tokens.shape)


class SplitOps:
    """All other ops are those of the back end.

    Attributes:
        summon: Set on the rank that decides, while the others are not running the same code. It has the whole team
            run `alone`, since logits and whole drafters need the divided tables too.
    """

    def __init__(self, ops: Ops, team: Team) -> None:
        self.summon: Callable[[str, int, Tensor], Tensor] | None = None
        self._ops, self._team, self._owner = ops, team, 0
        self._tables = weakref.WeakValueDictionary[int, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    @contextmanager
    def loading(self, owner: int) -> Iterator[Ops]:
        """Ranks load at their own pace, so a model that is tried meanwhile meets nobody. `owner` names its tables."""
        before = self._team, self.summon
        self._team, self.summon, self._owner = Rehearsal(), None, owner
        try:
            yield cast(Ops, self)
        finally:
            self._team, self.summon = before

    def summed(self, own: Weights, inputs: range | None = None) -> Part:
        """For a layer that is divided by its inputs. Only rank 0's may have a bias."""
        return Part(*_fields(own, own.num_outputs), own, "sum", inputs=inputs)

    def joined(self, own: Weights, spans: Sequence[range]) -> Part:
        """For a layer that is divided by its outputs, all of which every rank needs."""
        return Part(*_fields(own, spans[-1].stop), own, "join", tuple(map(len, spans)))

    def head(self, own: Weights, spans: Sequence[range]) -> Part:
        """For an LM head, whose logits only rank 0 needs."""
        key = 2 * self._owner
        part = self._tables[key] = Part(*_fields(own, spans[-1].stop), own, "gather", tuple(map(len, spans)), key=key)
        return part

    def table(self, look_up: Callable[[Tensor], Tensor], span: range) -> Table:
        key = 2 * self._owner + 1
        table = self._tables[key] = Table(self, look_up, span, key)
        return table

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> Weights:
        if self._ops.name != "sketch":
            parts = [part if part.is_contiguous() else _copied(part) for part in parts]
        return self._ops.pack(parts, weight_type, biases, gated)

    def linear(self, x: Tensor, weights: Weights, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if not isinstance(weights, Part):
            return self._ops.linear(x, weights, norm, add_to)
        if weights.way == "sum":
            if (span := weights.inputs) is not None:
                x = x[:, span.start : span.stop].contiguous()
            return self.sum(self._ops.linear(x, weights.own, norm, None if self._team.rank else add_to))
        assert add_to is None
        if weights.way == "join":
            return self._team.join(self._ops.linear(x, weights.own, norm), weights.widths)
        if not len(x):
            return x.new_empty(0, weights.num_outputs)
        return self.together("project", weights.key, x if norm is None else self._ops.norm(x, norm))

    def sum(self, x: Tensor) -> Tensor:
        return self._team.sum(x)

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self._team.size > 1 and self.summon is None:
            return run()  # a recording would miss the collectives
        return self._ops.replay(tapes, key, run, inputs)

    def together(self, name: str, key: int, x: Tensor) -> Tensor:
        return (self.summon or self.alone)(name, key, x)

    def alone(self, name: str, key: int, x: Tensor) -> Tensor:
        """This rank's share of `together`."""
        found = self._tables[key]
        if name == "project":
            return self._team.gather(self._ops.linear(x, found.own), found.widths)
        own = (x - found.span.start).clamp_(0, len(found.span) - 1)
        return self.sum(found.look_up(own).masked_fill_((own + found.span.start != x)[:, None], 0))


def _copied(columns: Tensor) -> Tensor:
    """Outside the heap, which would keep about one such copy for each layer."""
    return lazy_zeros(columns.nbytes, huge_pages=False).view(columns.dtype).view(columns.shape).copy_(columns)


def _fields(own: Weights, num_outputs: int) -> tuple[Tensor, None, str, int, int, bool]:
    return own.data, None, own.weight_type, own.num_inputs, num_outputs, own.gated
