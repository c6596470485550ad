"""Records what a pass computes, for any number of rows, and replays it without the modules' Python.

Streaming the weights empties the processor's caches, so each module's Python runs cold. For a few rows that takes about
0.6 ms a layer, as long as a small model's matmuls.

A pass is recorded at three sizes, and whatever differs between them must be an integer that is linear in the number of
rows. Our kernels are logged but not run, so recording reads no weights and writes no page. A replay works in fixed
buffers, running our kernels from tapes and torch's ops one by one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from outrider.batch import Batch, Segment, Tree
from outrider.models.transformers_backend.context import Context
from outrider.ops.cpu import MAX_ROWS, CpuOps
from outrider.ops.native import core

ROWS, SEQUENCES = (5, 7, 11), (2, 3, 2)  # the sizes of the three recordings

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)

Pass = Callable[[Batch, Sequence[Tensor]], list[Tensor]]  # from a batch, and the tensors that the model is given
Action = Callable[..., object]

_COPIES = (_aten.clone, _aten.contiguous, _aten._to_copy, _aten.to, _aten.type_as)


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
class BatchArgument:
    """A kernel argument that each pass supplies: an index into the batch's tensors, then its number of sequences."""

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


class NoReading(TorchFunctionMode):
    """Refuses calls that read a tensor's memory without an op, since a recording would miss them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise IrregularError(func.__name__)
        return func(*args, **(kwargs or {}))


class OpRecorder(TorchDispatchMode):
    def __init__(self, given: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.constants: dict[Hashable, Tensor] = {}
        self._given = {id(tensor): BatchArgument(index) for index, tensor in enumerate(given)}
        self._made: dict[int, int] = {}  # from a storage's address to its number
        self._kept: list[Tensor] = []  # so that no address is used twice
        self._steps: list[RecordedOp] = []
        self._inputs = tuple(map(self._new, inputs))

    def program(self, outputs: Sequence[Tensor]) -> Program:
        sizes = tuple(tensor.untyped_storage().nbytes() for tensor in self._kept)
        return Program(self._inputs, tuple(self._steps), self._views(outputs), sizes)

    def kernel(self, kernel: Any, *args: Any) -> None:
        words = (self._given.get(id(arg)) or self._views(arg) for arg in args)
        self._steps.append(RecordedOp("kernel", kernel, tuple(words)))

    def opaque(self, function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """Record a call as one step, without looking inside it. It must give float32 rows shaped like `x`."""
        with _disable_current_modes():
            result = torch.zeros(x.shape, dtype=torch.float32)
        self._steps.append(RecordedOp("op", function, self._views((x, *others)), (), (self._new(result),)))
        return result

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


def generalise(first: Any, second: Any, third: Any, sequences: BatchArgument) -> Any:
    """Merge the three recordings into one program for any number of rows."""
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
            return AffineInRows(base, slope)
    raise IrregularError(f"{first!r:.80} for one number of rows, and {second!r:.80} for another")


class _GuardError(Exception):
    """A value that the model's Python branched on differs from the recorded one."""


class RecordedPass:
    def __init__(self, context: Context, run: Pass, like: Sequence[Tensor]) -> None:
        """The inputs are shaped `like` these, whose last axis runs over the rows."""
        self._constants: dict[Hashable, Tensor] = {}
        first, second, third = (self._record(context, run, like, *size) for size in zip(ROWS, SEQUENCES, strict=True))
        self._program: Program = generalise(first, second, third, BatchArgument(len(Batch._fields) - 1))
        self._memory = _allocate(self._program)
        self._plans: dict[int, _Plan | None] = {}

    def _record(self, context: Context, run: Pass, like: Sequence[Tensor], rows: int, sequences: int) -> Program:
        assert isinstance(context.ops, CpuOps)
        lengths = [1] * (sequences - 1) + [rows - sequences + 1]
        batch = Batch.build([Segment(Tree.chain([0] * length), 0, [0]) for length in lengths])
        inputs = [torch.full((*tensor.shape[:-1], rows), 9, dtype=tensor.dtype) for tensor in like]
        recorder = context.recorder = OpRecorder(batch.tensors, inputs)
        try:
            with context.ops.intercepting(recorder.kernel), NoReading(), recorder:
                outputs = run(batch, inputs)
        finally:
            context.recorder = None
        self._constants |= recorder.constants
        return recorder.program(outputs)

    def run(self, batch: Batch, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Replay the pass. None if it does not apply, as when the model's Python would take another branch."""
        rows = inputs[0].shape[-1]
        if rows not in self._plans:
            self._plans[rows] = None
            with suppress(RuntimeError):  # a view past the end of one of the model's tables
                self._plans[rows] = _Plan(self._program, self._memory | self._constants, rows)
        if (plan := self._plans[rows]) is None:
            return None
        for buffer, values in zip(plan.inputs, inputs, strict=True):
            buffer.copy_(values)
        given = [*(tensor.data_ptr() for tensor in batch.tensors), len(batch.segments)]
        try:
            for action, takes_given in plan.actions:
                action(*given) if takes_given else action()
        except _GuardError:
            return None
        return [output.clone() for output in plan.outputs]


def _storages(value: Any) -> Iterator[int]:
    if isinstance(value, View):
        if isinstance(value.storage, int):
            yield value.storage
    elif isinstance(value, tuple):
        for item in value:
            yield from _storages(item)


def _allocate(program: Program) -> dict[Hashable, Tensor]:
    """A buffer for each storage. It is reused after its last use, so every layer works in the same few buffers."""
    uses = [list(_storages(part)) for part in (program.inputs, *program.steps, program.outputs)]
    last = {storage: time for time, storages in enumerate(uses) for storage in storages}
    memory: dict[Hashable, Tensor] = {}
    spare: defaultdict[int, list[Tensor]] = defaultdict(list)
    for time, storages in enumerate(uses):
        for storage in storages:
            if storage not in memory:
                size = program.sizes[storage]
                size = (
                    max(size.base + size.slope, size.base + size.slope * MAX_ROWS)
                    if isinstance(size, AffineInRows)
                    else size
                )
                size += -size % 64
                memory[storage] = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
        for storage in dict.fromkeys(storages):
            if last[storage] == time:
                spare[len(memory[storage])].append(memory[storage])
    return memory


class _Plan:
    """A program made concrete for one number of rows, as a list of calls."""

    def __init__(self, program: Program, memory: dict[Hashable, Tensor], rows: int) -> None:
        self._memory, self._rows = memory, rows
        self._views: dict[Hashable, Tensor] = {}
        self.inputs, self.outputs = self._fill(program.inputs), self._fill(program.outputs)
        self.actions: list[tuple[Action, bool]] = []
        tape = None
        for step in program.steps:
            if step.kind != "kernel":
                self.actions.append((self._action(step), False))
                tape = None
                continue
            if tape is None:
                tape = core.Tape()
                self.actions.append((tape.play, True))
            words = tuple(0 if isinstance(word, BatchArgument) else self._fill(word) for word in step.args)
            tape.append(
                step.function, words, [word.index if isinstance(word, BatchArgument) else -1 for word in step.args]
            )

    def _fill(self, value: Any) -> Any:
        if isinstance(value, AffineInRows):
            return value.base + value.slope * self._rows
        if isinstance(value, View):
            base = self._memory[value.storage]
            if (key := (id(base), *value[1:])) not in self._views:
                typed = base if base.dtype == value.dtype else base.view(value.dtype)
                self._views[key] = typed.as_strided(*self._fill(tuple(value[2:])))
            return self._views[key]
        if isinstance(value, BatchArgument):
            raise IrregularError("the model depends on the number of sequences")
        return tuple(map(self._fill, value)) if isinstance(value, tuple) else value

    def _action(self, step: RecordedOp) -> Action:
        function, args, kwargs = step.function, self._fill(step.args), dict(self._fill(step.kwargs))
        call, results = partial(getattr(function, "_op", function), *args, **kwargs), self._fill(step.results)
        if step.kind == "guard":
            return partial(_guard, call, results)
        if len(results) == 1 and getattr(function, "overloadpacket", None) in _COPIES:
            return partial(results[0].copy_, args[0])
        if len(results) == 1 and (in_place := _out_variant(function)) is not None:
            return partial(in_place._op, *args, **kwargs, out=results[0])
        return partial(_call_and_copy, call, results) if results else call


def _guard(call: Action, expected: object) -> None:
    if call() != expected:
        raise _GuardError


def _call_and_copy(call: Action, buffers: Sequence[Tensor]) -> None:
    results: Any = call()
    for buffer, result in zip(buffers, [results] if isinstance(results, Tensor) else results, strict=True):
        buffer.copy_(result)


@cache
def _out_variant(function: Any) -> Any:
    """The op's `out=` overload, if it is known to fill an output with any strides as it would a new one."""
    if not hasattr(function, "tags") or not (torch.Tag.pointwise in function.tags or function is _aten.cat.default):
        return None
    wanted = [*((argument.name, str(argument.type)) for argument in function._schema.arguments), ("out", "Tensor")]
    for name in function.overloadpacket.overloads():
        other = getattr(function.overloadpacket, name)
        if [(argument.name, str(argument.type)) for argument in other._schema.arguments] == wanted:
            return other
    return None
