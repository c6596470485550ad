"""Records what a pass computes, as a program for any number of rows that needs none of the modules' Python.

Streaming the weights empties the processor's caches, so each module's Python runs cold. For a few rows that takes about
0.6 ms a layer, as long as a small model's matmuls.

A pass is recorded at three sizes, and whatever differs between them must be an integer that is linear in the number of
rows. Our kernels are logged but not run, so recording reads no weights and writes no page.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from outrider.models.transformers_backend.context import Context, PassInputs
from outrider.models.transformers_backend.lowering import Lowering
from outrider.ops.cpu import CpuOps

_ROWS, _SEQUENCES = (5, 7, 11), (2, 3, 2)  # the sizes of the three recordings

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)

Pass = Callable[[PassInputs | None, Sequence[Tensor]], list[Tensor]]  # the tensors' first axis is their rows


class IrregularError(Exception):
    """The pass cannot be recorded, because what it does depends on more than its number of rows."""


class View(NamedTuple):
    """A tensor in a recording, as a strided view of a storage."""

    storage: Hashable  # a number for one that the pass makes, and else a key of `constants`
    dtype: torch.dtype
    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any


@dataclass(frozen=True, slots=True)
class AffineInRows:
    """An integer that is `base + slope * rows`."""

    base: int
    slope: int


@dataclass(frozen=True, slots=True)
class PassArgument:
    """A kernel argument that each pass supplies: an index into `PassInputs.words`."""

    index: int


class RecordedOp(NamedTuple):
    kind: str  # "kernel", "op", or "guard": a value that Python read, and that must come out the same
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    results: Any = ()


class Program(NamedTuple):
    inputs: tuple[View, ...]
    steps: tuple[RecordedOp, ...]
    outputs: tuple[View, ...]
    sizes: tuple[Any, ...]  # of each storage, in bytes
    constants: Any = None  # the model's own tensors, by the `storage` of their views


class _NoReading(TorchFunctionMode):
    """Refuses calls that read a tensor's memory without an op, since a recording would miss them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise IrregularError(func.__name__)
        return func(*args, **(kwargs or {}))


class _OpRecorder(TorchDispatchMode):
    def __init__(self, given: PassInputs | None, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.constants: dict[Hashable, Tensor] = {}
        self._given = {id(tensor): PassArgument(index) for index, tensor in enumerate(given.tensors if given else ())}
        self._states, self._has_advanced = given and given.plan and given.plan.states, False
        self._made: dict[int, int] = {}  # from a storage's address to its number
        self._kept: list[Tensor] = []  # so that no address is used twice
        self._steps: list[RecordedOp] = []
        self._inputs = tuple(map(self._new, inputs))

    def program(self, outputs: Sequence[Tensor]) -> Program:
        sizes = tuple(tensor.untyped_storage().nbytes() for tensor in self._kept)
        return Program(self._inputs, tuple(self._steps), self._views(outputs), sizes)

    def kernel(self, kernel: Any, *args: Any) -> None:
        self._has_advanced |= self._states is not None and any(arg is self._states for arg in args)
        words = (self._given.get(id(arg)) or self._views(arg) for arg in args)
        self._steps.append(RecordedOp("kernel", kernel, tuple(words)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.lift_fresh.default:  # made from Python's numbers, anew in each pass
            self.constants[key := (args[0].dtype, args[0].shape, *args[0].flatten().tolist())] = args[0]
            copy = args[0].clone()
            self._steps.append(RecordedOp("op", _aten.clone.default, (_view(key, args[0]),), (), (self._new(copy),)))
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
            self._steps.append(RecordedOp("op", *call))
        elif not are_tensors:
            if self._has_advanced:
                raise IrregularError("a branch after a recurrent layer, whose state a failed guard could not take back")
            self._steps.append(RecordedOp("guard", *call, result))
        elif any(_address(output) in self._made or ("at", _address(output)) in self.constants for output in outputs):
            pass  # it gave its input back, as dropout does in eval mode
        else:
            self._steps.append(RecordedOp("op", *call, tuple(map(self._new, outputs))))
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


def _generalise(first: Any, second: Any, third: Any, sequences: PassArgument | None) -> Any:
    """Merge the three recordings into one program for any number of rows."""
    if first == second == third:
        return first
    if (
        isinstance(first, tuple)
        and type(first) is type(second) is type(third)
        and len(first) == len(second) == len(third)
    ):
        items = [_generalise(*versions, sequences) for versions in zip(first, second, third, strict=True)]
        if isinstance(first, View) and items[0] != first.storage:
            raise IrregularError("other tensors for other numbers of rows")
        return tuple(items) if type(first) is tuple else type(first)(*items)
    if type(first) is type(second) is type(third) is int:
        if (first, second, third) == _SEQUENCES and sequences:
            return sequences
        slope = (second - first) // (_ROWS[1] - _ROWS[0])
        base = first - slope * _ROWS[0]
        if (second, third) == (base + slope * _ROWS[1], base + slope * _ROWS[2]):
            return AffineInRows(base, slope)
    raise IrregularError(f"{first!r:.80} for one number of rows, and {second!r:.80} for another")


def record(context: Context, run: Pass, like: PassInputs | None, inputs: Sequence[Tensor]) -> Program:
    """The program for a pass of the same model and cache as `like`, with tensors like these but for their rows."""
    assert isinstance(context.ops, CpuOps)
    programs, constants = [], dict[Hashable, Tensor]()
    for rows, sequences in zip(_ROWS, _SEQUENCES, strict=True):
        given = like and like.made_up([1] * (sequences - 1) + [rows - sequences + 1])
        examples = [torch.full((rows, *tensor.shape[1:]), 9, dtype=tensor.dtype) for tensor in inputs]
        recorder = _OpRecorder(given, examples)
        with context.ops.intercepting(recorder.kernel), _NoReading(), recorder, Lowering(context, every_op=True):
            outputs = run(given, examples)
        programs.append(recorder.program(outputs))
        constants |= recorder.constants
    first, second, third = programs
    sequence_count = PassArgument(len(like.tensors)) if like else None
    return _generalise(first, second, third, sequence_count)._replace(constants=constants)
