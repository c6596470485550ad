"""Runs a module that has no op of ours one sequence at a time, and rolls its state back after rejected drafts."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer

from outrider.batch import Segment
from outrider.models.transformers_backend.context import Context, Flattened, MatmulMemo, RowAxes

Rows = list[Tensor]  # each with its rows on the first axis
Step = Callable[[Any, Rows], tuple[Rows, Any]]  # (state or None, inputs) to (outputs, a new state)

_MOST_MEMO_ROWS = 64  # a longer chain is part of a prompt, which is never rolled back

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# A module's call: from its arguments and a state that it may change (None at the start), to its result and its state.
Forward = Callable[[Arguments, Any], tuple[Any, Any]]


class RecurrentHistory:
    """One request's state in one recurrent module, which can be rolled back when drafts are rejected.

    Such a state cannot be split by token. So it is kept as of the committed length, with a log of the module's inputs
    since then, and the accepted ones are replayed.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._length, self._state = 0, None
        self._log: Rows = []  # the inputs in each slot from `_length` on
        self._step: Step | None = None
        self._ahead: tuple[Any, MatmulMemo | None] | None = None  # the state after the whole log, if known

    def settle(self, length: int) -> None:
        count = length - self._length
        if not length:
            self._state, self._log, self._ahead = None, [], None
        elif count:
            assert self._step is not None and 0 < count <= len(self._log[0])
            self._state = self._state_after(self._step, count)
            self._log, self._ahead = [rows[count:].clone() for rows in self._log], None
        self._length = length

    def run(self, segment: Segment, inputs: Rows, step: Step) -> Rows:
        self.settle(segment.num_committed)
        earlier, parents = segment.num_earlier, segment.tree.parents
        kept = self._log if earlier else [rows[:0] for rows in inputs]
        self._log = [torch.cat([old[:earlier], new]) for old, new in zip(kept, inputs, strict=True)]
        self._step, self._ahead = step, None
        if earlier or parents != list(range(-1, len(parents) - 1)):
            return self._run_paths(step, parents, earlier)
        memo = MatmulMemo() if 1 < len(parents) <= _MOST_MEMO_ROWS else None
        outputs, state = self._with_memo(memo, step, inputs)
        self._ahead = state, memo
        return outputs

    def _state_after(self, step: Step, count: int) -> Any:
        memo = None
        if self._ahead is not None:
            (state, memo), excess = self._ahead, len(self._log[0]) - count
            if (state := _rewind(state, excess)) is not None:
                return state
        if memo is not None:
            memo.replaying = True
        return self._with_memo(memo, step, [rows[:count] for rows in self._log])[1]

    def _with_memo(self, memo: MatmulMemo | None, step: Step, inputs: Rows) -> tuple[Rows, Any]:
        self._context.memo = memo
        try:
            return step(self._state, inputs)
        finally:
            self._context.memo = None

    def _run_paths(self, step: Step, parents: list[int], earlier: int) -> Rows:
        """Run a draft model's tree, one path from the root at a time."""
        found: dict[int, Rows] = {}
        for node in reversed(range(earlier, len(parents))):
            if node not in found:
                path = [node]
                while parents[path[0]] >= 0:
                    path.insert(0, parents[path[0]])
                outputs, _ = step(self._state, [rows[path] for rows in self._log])
                found |= {seen: [rows[depth] for rows in outputs] for depth, seen in enumerate(path)}
        by_node = [found[node] for node in range(earlier, len(parents))]
        return [torch.stack(rows) for rows in zip(*by_node, strict=True)]


@dataclass(frozen=True)
class Mixer:
    """A recurrent or convolution module inside a layer."""

    cache_argument: Any  # the position or keyword at which it takes the cache
    layers: tuple[int, ...]  # the layers of the cache that it writes
    inputs: RowAxes
    outputs: RowAxes


class Recurrence:
    """Replaces a recurrent module's `forward`: splits the flat batch by request, and runs each on its own state."""

    def __init__(
        self, context: Context, forward: Forward, inputs: RowAxes, outputs: RowAxes | None, row_by_row: bool
    ) -> None:
        """Without `outputs`, the result is a list of [1, rows, width] tensors."""
        self._context, self._forward, self._inputs, self._outputs = context, forward, inputs, outputs
        self._row_by_row = row_by_row

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self._context.given is not None
        batch, pages = self._context.given.batch, self._context.given.cache
        arguments = Flattened((args, kwargs))
        axes = {path: axis for path, axis in self._inputs.items() if isinstance(arguments.leaves.get(path), Tensor)}
        sizes = [rows.stop - rows.start for _, rows in batch.spans()]
        split = [arguments.leaves[path].movedim(axis, 0).split_with_sizes(sizes) for path, axis in axes.items()]
        arguments.leaves |= dict.fromkeys(axes)  # A history keeps `step`, which must not keep the whole batch's rows.
        results: list[tuple[Flattened, RowAxes]] = []
        step, outputs = self._step(arguments, axes, results), []
        for segment, *inputs in zip(batch.segments, *split, strict=True):
            states = pages.states.setdefault(segment.owner, {})
            if not isinstance(history := states.get(self), RecurrentHistory):
                history = states[self] = RecurrentHistory(self._context)
            outputs.append(history.run(segment, inputs, step))
        result, axes = results[-1]
        joined = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*outputs, strict=True)]
        return result.replacing(_restore_axes(joined, axes))

    def _step(self, arguments: Flattened, input_axes: RowAxes, results: list[tuple[Flattened, RowAxes]]) -> Step:
        """The module's call for one sequence. It leaves its result's structure in `results`, for the caller to fill."""

        def step(state: Any, inputs: Rows) -> tuple[Rows, Any]:
            own = arguments.replacing(_restore_axes(inputs, input_axes))
            returned, state = self._forward(own, fork(state))
            result = Flattened(returned)
            axes = self._outputs or {path: -2 for path, leaf in result.leaves.items() if isinstance(leaf, Tensor)}
            outputs = [result.leaves[path].movedim(axis, 0) for path, axis in axes.items()]
            result.leaves |= dict.fromkeys(axes)
            results[:] = [(result, axes)]
            return outputs, state

        def row_by_row(state: Any, inputs: Rows) -> tuple[Rows, Any]:
            if state is None:
                return step(state, inputs)
            outputs = []
            for row in zip(*(rows.split(1) for rows in inputs), strict=True):
                output, state = step(state, list(row))
                outputs.append(output)
            return [torch.cat(parts) for parts in zip(*outputs, strict=True)], state

        return row_by_row if self._row_by_row else step


def _restore_axes(tensors: Rows, axes: RowAxes) -> dict[Any, Tensor]:
    """The tensors by path, with their rows moved back to the axes where the module has them."""
    return {path: rows.movedim(0, axis) for (path, axis), rows in zip(axes.items(), tensors, strict=True)}


def mixer_forward(forward: Callable[..., Any], mixer: Mixer, blank: Any) -> Forward:
    """Adapt a mixer to `Forward`. Its state is its own layers of a cache, whose other layers come from `blank`."""

    def run(arguments: Arguments, state: Any) -> tuple[Any, Any]:
        own = copy.copy(blank)
        own.layers = list(blank.layers)
        state = state or {index: fork(blank.layers[index]) for index in mixer.layers}
        for index, layer in state.items():
            own.layers[index] = layer
        (args, kwargs), place = arguments, mixer.cache_argument
        if isinstance(place, str):
            return forward(*args, **kwargs | {place: own}), state
        return forward(*args[:place], own, *args[place + 1 :], **kwargs), state

    return run


def fork(state: Any) -> Any:
    """Copy a state, so that a pass can change the copy in place without affecting the original."""
    if isinstance(state, Tensor):
        return state.clone()
    if isinstance(state, dict):
        return {key: fork(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(fork, state))
    if not _holds_state(state):
        return state
    twin = copy.copy(state)
    if type(state) is not DynamicLayer:  # which only ever replaces its tensors
        twin.__dict__ = fork(state.__dict__)
    return twin


def state_bytes(state: Any) -> int:
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, dict | list | tuple):
        return sum(map(state_bytes, state.values() if isinstance(state, dict) else state))
    return state_bytes(state.__dict__) if _holds_state(state) else 0


def _holds_state(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, PreTrainedConfig) and not callable(value)


def _rewind(state: Any, excess: int) -> Any:
    """The state without its last `excess` rows, or None if only a replay can give that."""
    if not excess:
        return state
    if type(state) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in state.layers):
        return None
    for layer in state.layers:
        layer.crop(-excess)
    return state
