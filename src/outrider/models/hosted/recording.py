"""Writes down what a pass computes, without the Python around it, for any number of rows.

A pass is recorded at three sizes. Whatever differs between them must be an integer that is linear in the number of
rows. Our kernels are noted but not run, so a recording reads no weights and writes no page.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

ROWS, SEQUENCES = (5, 7, 11), (2, 3, 2)  # of the three recordings

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)


class IrregularError(Exception):
    """What the pass does depends on more than its number of rows."""


class View(NamedTuple):
    storage: Hashable  # a number for one that the pass makes, and else a key of `constants`
    dtype: torch.dtype
    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any


@dataclass(frozen=True, slots=True)
class Linear:
    base: int
    slope: int


@dataclass(frozen=True, slots=True)
class Given:
    """A kernel's argument that comes with each pass: a tensor of the batch, or after those its number of sequences."""

    index: int


class Step(NamedTuple):
    kind: str  # "kernel", "op", or "guard": a value that Python read, and that must come out the same
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    results: Any = ()


class Program(NamedTuple):
    inputs: tuple[View, ...]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    sizes: tuple[Any, ...]  # of each storage, in bytes


class NoReading(TorchFunctionMode):
    """These calls read a tensor's memory without an op, so a recording would miss them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise IrregularError(func.__name__)
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    def __init__(self, given: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.constants: dict[Hashable, Tensor] = {}
        self._given = {id(tensor): Given(index) for index, tensor in enumerate(given)}
        self._made: dict[int, int] = {}  # from an address
        self._kept: list[Tensor] = []  # so that no address is used twice
        self._steps: list[Step] = []
        self._inputs = tuple(map(self._new, inputs))

    def program(self, outputs: Sequence[Tensor]) -> Program:
        sizes = tuple(tensor.untyped_storage().nbytes() for tensor in self._kept)
        return Program(self._inputs, tuple(self._steps), self._views(outputs), sizes)

    def kernel(self, kernel: Any, *args: Any) -> None:
        words = (self._given.get(id(arg)) or self._views(arg) for arg in args)
        self._steps.append(Step("kernel", kernel, tuple(words)))

    def opaque(self, function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """A call that runs as it is in every pass, and gives float32 rows like `x`."""
        with _disable_current_modes():
            result = torch.zeros(x.shape, dtype=torch.float32)
        self._steps.append(Step("op", function, self._views((x, *others)), (), (self._new(result),)))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.lift_fresh.default:  # made from Python's numbers, anew in each pass
            self.constants[key := (args[0].dtype, args[0].shape, *args[0].flatten().tolist())] = args[0]
            copy = args[0].clone()
            self._steps.append(Step("op", _aten.clone.default, (_view(key, args[0]),), (), (self._new(copy),)))
            return copy
        if _has_shape_from_values(func, args):
            raise IrregularError(str(func))
        result = func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATIONS:
            self._new(result.zero_())
            return result
        outputs = result if isinstance(result, list | tuple) else [result]
        are_tensors, changes = all(isinstance(output, Tensor) for output in outputs), func._schema.is_mutable
        if are_tensors and not changes and func.is_view and all(_address(one) == _address(args[0]) for one in outputs):
            return result
        call = func, self._views(args), self._views(tuple(kwargs.items()))
        if changes:
            self._steps.append(Step("op", *call))
        elif not are_tensors:
            self._steps.append(Step("guard", *call, result))
        elif any(_address(output) in self._made or ("at", _address(output)) in self.constants for output in outputs):
            pass  # it gave its input back, as dropout does at rest
        else:
            self._steps.append(Step("op", *call, tuple(map(self._new, outputs))))
        return result

    def _new(self, tensor: Tensor) -> View:
        if not tensor.numel() or _address(tensor) in self._made:
            raise IrregularError("a result that is empty, or shares another's memory")
        self._made[_address(tensor)] = len(self._kept)
        self._kept.append(tensor)
        return _view(len(self._kept) - 1, tensor)

    def _views(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._views, value))
        if not isinstance(value, Tensor):
            return value
        address = _address(value)
        if address in self._made:
            return _view(self._made[address], value)
        self.constants.setdefault(("at", address), value)
        return _view(("at", address), value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(storage: Hashable, tensor: Tensor) -> View:
    return View(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _has_shape_from_values(func: Any, args: Any) -> bool:
    if func is _aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags or func.overloadpacket in (_aten.resize_, _aten.set_)


def generalise(first: Any, second: Any, third: Any, sequences: Given) -> Any:
    """One program for any number of rows, from the three."""
    if first == second == third:
        return first
    if (
        isinstance(first, tuple)
        and type(first) is type(second) is type(third)
        and len(first) == len(second) == len(third)
    ):
        items = [generalise(*versions, sequences) for versions in zip(first, second, third, strict=True)]
        if isinstance(first, View) and items[0] != first.storage:
            raise IrregularError("other tensors for other numbers of rows")
        return tuple(items) if type(first) is tuple else type(first)(*items)
    if type(first) is type(second) is type(third) is int:
        if (first, second, third) == SEQUENCES:
            return sequences
        slope = (second - first) // (ROWS[1] - ROWS[0])
        base = first - slope * ROWS[0]
        if (second, third) == (base + slope * ROWS[1], base + slope * ROWS[2]):
            return Linear(base, slope)
    raise IrregularError(f"{first!r:.80} for one number of rows, and {second!r:.80} for another")
