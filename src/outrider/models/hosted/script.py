"""Runs a recorded pass on buffers that never move: our kernels from tapes, and torch's ops one after the other.

Streaming the weights empties the processor's caches, so each module's Python runs cold. For a few rows that takes about
0.6 ms a layer, as long as a small model's matmuls.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.models.hosted.context import Context
from outrider.models.hosted.recording import (
    ROWS,
    SEQUENCES,
    Given,
    IrregularError,
    Linear,
    NoReading,
    Program,
    Recorder,
    Step,
    View,
    generalise,
)
from outrider.ops.cpu import CpuOps
from outrider.ops.native import core
from outrider.ops.tape import MAX_ROWS

Pass = Callable[[Batch, Sequence[Tensor]], list[Tensor]]  # from a batch, and the tensors that the model is given
Action = Callable[..., object]

_aten = torch.ops.aten
_COPIES = (_aten.clone, _aten.contiguous, _aten._to_copy, _aten.to, _aten.type_as)


class _GuardError(Exception):
    pass


class Script:
    def __init__(self, context: Context, run: Pass, like: Sequence[Tensor]) -> None:
        """The inputs are shaped `like` these, whose last axis runs over the rows."""
        self._constants: dict[Hashable, Tensor] = {}
        first, second, third = (self._record(context, run, like, *size) for size in zip(ROWS, SEQUENCES, strict=True))
        self._program: Program = generalise(first, second, third, Given(len(Batch._fields) - 1))
        self._memory = _allocate(self._program)
        self._plans: dict[int, _Plan | None] = {}

    def _record(self, context: Context, run: Pass, like: Sequence[Tensor], rows: int, sequences: int) -> Program:
        assert isinstance(context.ops, CpuOps)
        lengths = [1] * (sequences - 1) + [rows - sequences + 1]
        batch = Batch.build([Segment(Tree.chain([0] * length), 0, [0]) for length in lengths])
        inputs = [torch.full((*tensor.shape[:-1], rows), 9, dtype=tensor.dtype) for tensor in like]
        recorder = context.recorder = Recorder(batch.tensors, inputs)
        try:
            with context.ops.noting(recorder.kernel), NoReading(), recorder:
                outputs = run(batch, inputs)
        finally:
            context.recorder = None
        self._constants |= recorder.constants
        return recorder.program(outputs)

    def run(self, batch: Batch, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """None if the model's Python would take another turn than it did."""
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
    """Each storage's bytes. They are lent again after its last use, so every layer works in the same few buffers."""
    uses = [list(_storages(part)) for part in (program.inputs, *program.steps, program.outputs)]
    last = {storage: time for time, storages in enumerate(uses) for storage in storages}
    memory: dict[Hashable, Tensor] = {}
    spare: defaultdict[int, list[Tensor]] = defaultdict(list)
    for time, storages in enumerate(uses):
        for storage in storages:
            if storage not in memory:
                size = program.sizes[storage]
                size = (
                    max(size.base + size.slope, size.base + size.slope * MAX_ROWS) if isinstance(size, Linear) else size
                )
                size += -size % 64
                memory[storage] = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
        for storage in dict.fromkeys(storages):
            if last[storage] == time:
                spare[len(memory[storage])].append(memory[storage])
    return memory


class _Plan:
    """A program for one number of rows."""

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
            words = tuple(0 if isinstance(word, Given) else self._fill(word) for word in step.args)
            tape.append(step.function, words, [word.index if isinstance(word, Given) else -1 for word in step.args])

    def _fill(self, value: Any) -> Any:
        if isinstance(value, Linear):
            return value.base + value.slope * self._rows
        if isinstance(value, View):
            base = self._memory[value.storage]
            if (key := (id(base), *value[1:])) not in self._views:
                typed = base if base.dtype == value.dtype else base.view(value.dtype)
                self._views[key] = typed.as_strided(*self._fill(tuple(value[2:])))
            return self._views[key]
        if isinstance(value, Given):
            raise IrregularError("the model depends on the number of sequences")
        return tuple(map(self._fill, value)) if isinstance(value, tuple) else value

    def _action(self, step: Step) -> Action:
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
    """Only for ops that are known to write an output with any strides as they would a new one."""
    if not hasattr(function, "tags") or not (torch.Tag.pointwise in function.tags or function is _aten.cat.default):
        return None
    wanted = [*((argument.name, str(argument.type)) for argument in function._schema.arguments), ("out", "Tensor")]
    for name in function.overloadpacket.overloads():
        other = getattr(function.overloadpacket, name)
        if [(argument.name, str(argument.type)) for argument in other._schema.arguments] == wanted:
            return other
    return None
