"""Quantisation to int8 and int4 in torch, and which layers need more bits. csrc/quantize.h explains the rounding."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.ops.interface import GROUP
from outrider.ops.stored import dense

_NARROW_LENGTH = 178
_INT4_REACHES = (7.0, 7.4, 7.8, 8.15, 8.5, 8.9, 9.4, 10.0)
_SAMPLED = 256  # the rows from which `balance_of` estimates the columns' sizes
_MASSIVE = 10  # an outlier neuron, in medians; SmolLM2's layers with one reach 11 to 58, and the others at most 8
_MOST_BALANCE = 8


def int8_grid(x: Tensor, is_activation: bool, narrow_sums: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate each group and round it to its int8 grid: [rows, groups, GROUP] integers, and each group's step."""
    groups = _rotated(x)
    sizes = groups.abs()
    if narrow_sums and is_activation:
        sizes = sizes.unflatten(2, (-1, 2)).sum(3)
    step = sizes.amax(2, keepdim=True) / 127
    if narrow_sums:
        lengths = groups.unflatten(2, (-1, 2, 2)).square().sum((2, 4)).sqrt()
        step = step.maximum(lengths.amax(2, keepdim=True) / _NARROW_LENGTH)
    step = step.clamp_min(1e-15)
    if not is_activation:  # stored as a bfloat16, rounded up
        step = ((step.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return (groups * step.reciprocal()).round(), step


def block_grid(x: Tensor) -> Tensor:
    """Activations as the kernels for block types round them: to 8 bits, with a step for each 32."""
    blocks = x.unflatten(1, (-1, 32))
    step = (blocks.abs().amax(2, keepdim=True) * (1 / 127)).clamp_min(1e-15)
    return ((blocks * step.reciprocal()).round() * step).flatten(1)


def int4_grid(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `int8_grid`, for integers from -8 to 7. Of a few step sizes, it takes that with the least squared error."""
    groups = _rotated(weights)
    above, below = groups.amax(2, keepdim=True), -groups.amin(2, keepdim=True).clamp_max(-1e-15)
    unit = torch.where(above > below, -above, below).reciprocal()
    groups = groups * unit
    best_reach, best_fit, best_step = torch.full_like(unit, _INT4_REACHES[0]), unit * 0, unit * 0
    for reach in _INT4_REACHES:
        levels = (groups * reach).clamp(-8, 7).round()
        product = (levels * groups).sum(2, keepdim=True)
        step = product / levels.square().sum(2, keepdim=True).clamp_min(1)
        better = product * step > best_fit
        best_reach, best_step = best_reach.masked_fill(better, reach), torch.where(better, step, best_step)
        best_fit = torch.where(better, product * step, best_fit)
    step = best_step / unit + groups[..., :1] * 0
    return (groups * best_reach).clamp(-8, 7).round(), step.bfloat16().float()


def balance_of(matrix: Tensor) -> Tensor:
    """[inputs] factors that enlarge small columns before rounding. The inputs are divided by them.

    Rounding adds the same noise to every weight of a group, so it hurts most where the input is large. No data is at
    hand to say where that is, but training leaves a trace: the value and up projections have small columns there.
    Given the last part of a fused layer, this halves the error of attention's inputs, and costs no bits.
    """
    sample = dense(matrix.detach()[:: max(len(matrix) // _SAMPLED, 1)]).cpu().double()
    sizes = sample.square().sum(0).sqrt()
    return (sizes.median() / sizes).nan_to_num(1.0, posinf=1.0).clamp(1, _MOST_BALANCE).bfloat16().float()


def shared_balance(stack: Tensor) -> Tensor:
    """One `balance_of` for all of [experts, outputs, inputs], so that a row is quantised once for all its experts."""
    return balance_of(stack[:, :: max(len(stack) * stack.shape[1] // _SAMPLED, 1)].flatten(0, 1))


def head_type(weight_type: str) -> str:
    """The weight type of an LM head: at least int8, since no later layer averages its error out."""
    return "int8" if weight_type == "int4" else weight_type


def down_type(weight_type: str, gate_and_up: Iterable[Tensor]) -> str:
    """The weight type of an MLP's down projection: int8 in place of int4 if the MLP has an outlier neuron.

    In a few layers, one neuron gives the first token a value a thousand times the usual, and int4's noise times that
    value would spoil the token that every other attends to. Such a neuron has long rows in both matrices.
    Stacks of experts get one type, so one such expert decides for its layer.
    """
    if weight_type != "int4":
        return weight_type
    stacks = (matrix.detach() if matrix.ndim == 3 else matrix.detach()[None] for matrix in gate_and_up)
    gate, up = (torch.stack([dense(part).norm(dim=-1).float() for part in stack]) for stack in stacks)
    strengths = gate * up
    return "int8" if (strengths.amax(-1) > _MASSIVE * strengths.median(-1).values).any() else "int4"


def _rotated(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP)) @ _hadamard().to(x.device)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
    return torch.tensor(signs, dtype=torch.float32)
