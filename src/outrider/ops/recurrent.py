"""The recurrent ops in plain torch: the kernels' twins, which also serve a GPU.

They follow the same plan as csrc/recurrent.h, but take consecutive steps of a prompt together, in matrix form.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.ops.interface import STATE_COLUMNS, RecurrentPlan, RecurrentStep, ScanInputs, convolution_size, scan_size

_CHUNK_ROWS = 64

# From a state, and either a chain of rows or one log entry, to the next state. It writes the rows' outputs and the log.
_Advance = Callable[[Tensor, slice | None, Tensor | None], Tensor]


def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, plan: RecurrentPlan) -> Tensor:
    out, (width, num_channels) = torch.empty_like(x, memory_format=torch.contiguous_format), weights.shape

    def advance(state: Tensor, rows: slice | None, log: Tensor | None) -> Tensor:
        assert rows is not None or log is not None
        inputs = torch.cat([state.view(width - 1, num_channels), log[None] if rows is None else x[rows]])  # type: ignore[index]
        if rows is not None:
            out[rows] = (inputs.unfold(0, width, 1) * weights.T).sum(2) + (0 if bias is None else bias)
            if log is not None:
                log.copy_(x[rows.start])
        return inputs[len(inputs) - width + 1 :].flatten()

    _follow(plan, *convolution_size(num_channels, width), advance)
    return out


def scan(inputs: ScanInputs, plan: RecurrentPlan) -> Tensor:
    (_, num_heads, value_width), (_, num_key_heads, key_width) = inputs.values.shape, inputs.keys.shape
    out, padding = inputs.values.new_empty(inputs.values.shape), -value_width % STATE_COLUMNS
    logged_shapes = [tensor.shape[1:] for tensor in (inputs.keys, inputs.values, inputs.decays)]

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(num_heads // num_key_heads, -2)

    def advance(tiles: Tensor, rows: slice | None, log: Tensor | None) -> Tensor:
        state = tiles.view(num_heads, -1, key_width, STATE_COLUMNS).transpose(1, 2).flatten(2)[..., :value_width]
        if rows is None:
            assert log is not None
            parts = log.split([shape.numel() for shape in logged_shapes])
            key, update, decay = (part.view(shape) for part, shape in zip(parts, logged_shapes, strict=True))
            state = state * decay[..., None] + by_head(key)[..., None] * update[:, None]
        else:
            queries, keys, values, decays, rates = (tensor[rows] for tensor in inputs[:5])
            chain = ScanInputs(by_head(queries), by_head(keys), values, decays, rates, inputs.delta_rule)
            out[rows], updates, state = _scan_chain(chain, state)
            if log is not None:
                log.copy_(torch.cat([keys.flatten(), updates.flatten(), decays.flatten()]))
        return pad(state, (0, padding)).unflatten(2, (-1, STATE_COLUMNS)).transpose(1, 2).flatten()

    _follow(plan, *scan_size(inputs), advance)
    return out


def _scan_chain(inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs and updates of a chain of rows, and the [heads, key_width, value_width] state after them."""
    queries, keys, values, decays, rates, delta_rule = inputs
    logs = decays.double().clamp_min(1e-300).log().cumsum(0)
    since_start, between = logs.exp().float(), (logs[:, None] - logs).clamp_max(0).exp().float()

    def overlaps(vectors: Tensor) -> Tensor:
        """[heads, i, j]: row i's vector times what is left, by then, of row j's key."""
        if decays.shape[2] == 1:
            return (torch.einsum("ihk,jhk->hij", vectors, keys) * between[..., 0].permute(2, 0, 1)).tril()
        return (vectors[:, None] * keys * between).sum(3).permute(2, 0, 1).tril()

    updates, rates = values.transpose(0, 1), rates.T[..., None]
    if delta_rule:
        residuals = rates * (updates - (keys * since_start).transpose(0, 1) @ state)
        updates = torch.linalg.solve_triangular(rates * overlaps(keys), residuals, upper=False, unitriangular=True)
    else:
        updates = rates * updates
    outputs = (queries * since_start).transpose(0, 1) @ state + overlaps(queries) @ updates
    state = state * since_start[-1, ..., None] + (keys * between[-1]).permute(1, 2, 0) @ updates
    return outputs.transpose(0, 1), updates.transpose(0, 1), state


def _follow(plan: RecurrentPlan, state_size: int, log_size: int, advance: _Advance) -> None:
    states, log = plan.states.narrow(1, plan.state_offset, state_size), plan.log.narrow(1, plan.log_offset, log_size)
    steps = list(map(RecurrentStep._make, plan.steps.tolist()))
    for slot, first, end, _ in plan.sequences.tolist():
        buffers = {0: states[slot]}
        for step, count in _chains(steps[first:end]):
            rows = None if step.row < 0 else slice(step.row + 1 - count, step.row + 1)
            state = advance(buffers[step.source], rows, None if step.log_row < 0 else log[step.log_row])
            buffers[step.target] = buffers[0].copy_(state) if step.target == 0 else state
            if step.saved_slot >= 0:
                states[step.saved_slot] = state


def _chains(steps: list[RecurrentStep]) -> Iterator[tuple[RecurrentStep, int]]:
    """The last step and the length of each run of steps that can be taken together."""
    count = 0
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        count += 1
        goes_on = step.log_row < 0 and step.saved_slot < 0 and following is not None and following.log_row < 0
        if not goes_on or count == _CHUNK_ROWS:
            yield step, count
            count = 0
