"""Runs a part of a model from its recording where it can, and else through its modules. The bits are the same."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outrider.models.transformers_backend.context import Context, PassInputs
from outrider.models.transformers_backend.lowering import Lowering
from outrider.models.transformers_backend.recording import (
    AffineInRows,
    Pass,
    PassArgument,
    Program,
    RecordedOp,
    View,
    record,
)
from outrider.ops.cpu import MAX_ROWS, CpuOps
from outrider.ops.native import core

_log = logging.getLogger("outrider")

_TRIED_ROWS = 3


def lowered(context: Context) -> AbstractContextManager[object]:
    """The context in which a model's modules run."""
    return Lowering(context) if context.lowers else nullcontext()


class Replayer:
    """One part of a model, as a function of a pass and of some tensors whose first axis is its rows."""

    def __init__(self, context: Context, run: Pass, max_rows: int | None = None) -> None:
        """A pass of more than `max_rows` runs the modules, so that no buffers of its size are kept."""
        self._context, self._run, self._max_rows = context, run, max_rows
        self._is_tried = not (context.lowers and isinstance(context.ops, CpuOps))
        self._player: _Player | None = None

    def __call__(self, given: PassInputs | None, inputs: Sequence[Tensor], *, regular: bool = True) -> list[Tensor]:
        """A pass that is not `regular` does something that the recording may lack."""
        if regular and len(inputs[0]) <= (self._max_rows or len(inputs[0])):
            if not self._is_tried and not (given and given.batch.segments[0].num_earlier):
                self._player, self._is_tried = self._checked_player(given, inputs), True
            if self._player is not None and (outputs := self._player.play(given, inputs)) is not None:
                return outputs
        return self._run_modules(given, inputs)

    def _run_modules(self, given: PassInputs | None, inputs: Sequence[Tensor]) -> list[Tensor]:
        with lowered(self._context):
            return self._run(given, inputs)

    def _checked_player(self, given: PassInputs | None, inputs: Sequence[Tensor]) -> "_Player | None":
        """Record the pass, or return None if the recording does not give the modules' bits on a few of these rows."""
        count = min(_TRIED_ROWS, len(given.batch.segments[0].tree) if given else len(inputs[0]))
        inputs = [tensor[:count] for tensor in inputs]
        # The modules go first, since a weight that they pack or rebuild at its first use needs kernels that run.
        expected = self._run_modules(given and given.trial(count), inputs)
        try:
            player = _Player(record(self._context, self._run, given, inputs))
            found = player.play(given and given.trial(count), inputs)
        except Exception as error:  # the modules themselves still run
            _log.debug("passes cannot be recorded: %r", error)
            return None
        return player if found is not None and all(map(torch.equal, found, expected)) else None


class _GuardError(Exception):
    """A value that the model's Python branched on differs from the recorded one."""


class _Player:
    """A program on fixed buffers. Our kernels run from tapes, for any number of rows, and torch's ops one by one."""

    def __init__(self, program: Program) -> None:
        self._program, self._capacity = program, 0

    def play(self, given: PassInputs | None, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """None if the recording does not apply, as when the model's Python would take another branch."""
        if (rows := len(inputs[0])) > self._capacity:
            self._lay_out(max(2 * rows, MAX_ROWS))
        if rows not in self._sized:
            try:
                self._sized[rows] = self._size(rows)
            except RuntimeError:  # a view past the end of one of the model's tables
                return None
        buffers, actions, outputs = self._sized[rows]
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(values)
        words = given.words() if given else ()
        try:
            for action in actions:
                if isinstance(action, core.Tape):
                    action.resize(rows)
                    action.play(*words)
                else:
                    action()
        except _GuardError:
            return None
        return [output.clone() for output in outputs]

    def _lay_out(self, capacity: int) -> None:
        """Make buffers for so many rows, and the tapes that point into them."""
        self._capacity, self._sized = 0, dict[int, tuple[Any, list[Any], Any]]()
        self._memory = _allocate(self._program, capacity) | self._program.constants
        self._steps: list[Any] = []  # tapes, and torch's ops between them
        self._growing: set[View] = set()  # views of the model's own tensors whose size depends on the rows
        for step in self._program.steps:
            if step.kind != "kernel":
                self._steps.append(step)
                continue
            if not self._steps or not isinstance(self._steps[-1], core.Tape):
                self._steps.append(core.Tape())
            words, slopes = zip(*map(self._word, step.args), strict=True)
            patched = [word.index if isinstance(word, PassArgument) else -1 for word in step.args]
            self._steps[-1].append(step.function, words, patched, slopes)
        self._capacity = capacity

    def _word(self, value: Any) -> tuple[Any, int]:
        """A kernel's argument for no rows, and what it gains with each."""
        if isinstance(value, AffineInRows):
            return value.base, value.slope
        if not isinstance(value, View):
            return 0 if isinstance(value, PassArgument) else value, 0
        if not isinstance(value.storage, int) and AffineInRows in map(type, (*value.size, value.offset)):
            self._growing.add(value)
        (offset, slope), size = self._word(value.offset), value.dtype.itemsize
        return self._memory[value.storage].untyped_storage().data_ptr() + offset * size, slope * size

    def _size(self, rows: int) -> tuple[Any, list[Any], Any]:
        self._fill(tuple(self._growing), rows)  # torch checks their bounds, which the kernels would not
        actions = [step if isinstance(step, core.Tape) else self._action(step, rows) for step in self._steps]
        return self._fill(self._program.inputs, rows), actions, self._fill(self._program.outputs, rows)

    def _fill(self, value: Any, rows: int) -> Any:
        if isinstance(value, AffineInRows):
            return value.base + value.slope * rows
        if isinstance(value, View):
            base = self._memory[value.storage]
            typed = (
                base if base.dtype == value.dtype else torch.empty(0, dtype=value.dtype).set_(base.untyped_storage())
            )
            return typed.as_strided(*self._fill(tuple(value[2:]), rows))
        return tuple(self._fill(item, rows) for item in value) if isinstance(value, tuple) else value

    def _action(self, step: RecordedOp, rows: int) -> Callable[[], object]:
        args, kwargs, results = self._fill((step.args, step.kwargs, step.results), rows)
        call = partial(step.function._op, *args, **dict(kwargs))
        if step.kind == "guard":
            return partial(_guard, call, results)
        return partial(_call_and_copy, call, results) if results else call


def _storages(value: Any) -> Iterator[int]:
    if isinstance(value, View):
        if isinstance(value.storage, int):
            yield value.storage
    elif isinstance(value, tuple):
        for item in value:
            yield from _storages(item)


def _allocate(program: Program, capacity: int) -> dict[Hashable, Tensor]:
    """A buffer for each storage. It is reused after its last use, so every layer works in the same few buffers."""
    uses = [list(_storages(part)) for part in (program.inputs, *program.steps, program.outputs)]
    last = {storage: time for time, storages in enumerate(uses) for storage in storages}
    memory: dict[Hashable, Tensor] = {}
    spare: defaultdict[int, list[Tensor]] = defaultdict(list)
    for time, storages in enumerate(uses):
        for storage in storages:
            if storage not in memory:
                size = program.sizes[storage]
                size = size.base + max(size.slope, size.slope * capacity) if isinstance(size, AffineInRows) else size
                size += -size % 64
                memory[storage] = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
        for storage in dict.fromkeys(storages):
            if last[storage] == time:
                spare[len(memory[storage])].append(memory[storage])
    return memory


def _guard(call: Callable[[], object], expected: object) -> None:
    if call() != expected:
        raise _GuardError


def _call_and_copy(call: Callable[[], Any], buffers: Sequence[Tensor]) -> None:
    results = call()
    for buffer, result in zip(buffers, [results] if isinstance(results, Tensor) else results, strict=True):
        buffer.copy_(result)
