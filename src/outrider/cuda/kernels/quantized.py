"""Linear layers in int8 or int4, with the rotation and scales of csrc/quantize.h.

Packed weights are [groups, outputs, GROUP] values and then [groups, outputs] bfloat16 scales. In int4, a byte holds
input i in its low nibble and input i + GROUP / 2 in its high one. A group's sum is an exact integer and groups are
added in order, so no tile's shape can change a row's bits.
"""

from collections.abc import Sequence
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.cuda.kernels.jit import launch, span
from outrider.cuda.kernels.matmul import finish, inverse_rms, norm_arguments
from outrider.ops.interface import GROUP, Norm, PackedLinear
from outrider.ops.quantize import int4_grid, int8_grid

_GROUP = constexpr(GROUP)
_BUTTERFLIES = constexpr(GROUP.bit_length() - 1)
_ROUNDER = constexpr(1.5 * 2**23)  # adding this leaves a float32 no fraction
_GROUP_BYTES = {"int8": GROUP, "int4": GROUP // 2}  # without the step
_PACKED_AT_ONCE = 1 << 24  # weights
_QUANTIZED_AT_ONCE = 16  # groups


def pack(parts: Sequence[Tensor], weight_type: str, balance: Tensor) -> Tensor:
    """On the device of `balance`."""
    width, device = _GROUP_BYTES[weight_type], balance.device
    num_groups, num_columns = triton.cdiv(parts[0].shape[1], GROUP), sum(len(part) for part in parts)
    data = torch.empty(num_groups * num_columns * (width + 2), dtype=torch.int8, device=device)
    values, scales = _values_and_scales(data, num_groups, width)
    end = 0
    for part in parts:
        for piece in part.split(max(_PACKED_AT_ONCE // part.shape[1], 1)):
            own = slice(end, end := end + len(piece))
            balanced = piece.to(device).float() * balance
            if weight_type == "int8":
                integers, steps = int8_grid(balanced, is_activation=False)
            else:
                integers, steps = int4_grid(balanced)
                integers = integers[..., :width] + 8 + 16 * integers[..., width:]
            values[:, own], scales[:, own] = integers.transpose(0, 1), steps[..., 0].T
    return data


def linear(x: Tensor, weights: PackedLinear, norm: Norm | None, add_to: Tensor | None) -> Tensor:
    num_rows, num_groups = len(x), triton.cdiv(weights.num_inputs, GROUP)
    width = _GROUP_BYTES[weights.weight_type]
    integers, steps = x.new_empty(num_rows, num_groups, GROUP, dtype=torch.int8), x.new_empty(num_rows, num_groups)
    launch(
        _quantize, (num_rows, triton.cdiv(num_groups, _QUANTIZED_AT_ONCE)),
        x, *norm_arguments(norm), weights.input_scales, integers, steps,
        weights.num_inputs, num_groups, _QUANTIZED_AT_ONCE,
    )  # fmt: skip
    out = x.new_empty(num_rows, weights.num_outputs)
    rows, columns, unrolled = (16, 32, 4) if num_rows <= 16 else (64, 32 if num_rows <= 128 else 64, 2)
    launch(
        _multiply, (triton.cdiv(num_rows, rows), triton.cdiv(weights.num_outputs, columns)),
        integers, steps, *_values_and_scales(weights.data, num_groups, width), weights.bias, add_to, out, num_rows,
        num_groups, weights.num_outputs, weights.gated, rows, columns, gcd(num_groups, unrolled), width,
    )  # fmt: skip
    return out


def _values_and_scales(data: Tensor, num_groups: int, width: int) -> tuple[Tensor, Tensor]:
    size = len(data) // (width + 2) * width
    return data[:size].view(num_groups, -1, width), data[size:].view(torch.bfloat16).view(num_groups, -1)


@triton.jit
def _quantize(
    x: tensor, gain: tensor, eps: tensor, input_scales: tensor, integers: tensor, steps: tensor,
    INPUTS: constexpr, GROUPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _GROUP)
    groups = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inputs = groups * _GROUP + lanes[None, :]
    values = tl.load(x + row * INPUTS + inputs, inputs < INPUTS, 0.0)
    if gain is not None:
        factor = inverse_rms(x + row * INPUTS + tl.full((1, 1), 0, tl.int32), eps, INPUTS, BLOCK * _GROUP)
        values = values * factor * tl.load(gain + inputs, inputs < INPUTS, 0.0)
    values = values * tl.load(input_scales + inputs, inputs < INPUTS, 0.0)
    for _ in tl.static_range(_BUTTERFLIES):  # the Hadamard rotation
        even, odd = tl.split(tl.reshape(values, (BLOCK, _GROUP // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCK, _GROUP))
    # The sum of zeros carries a NaN on, which a GPU's maximum would drop.
    step = (tl.maximum(tl.max(tl.abs(values), 1) / 127, 1e-15) + tl.sum(values * 0, 1))[:, None]
    rounded = values * (1 / step) + _ROUNDER - _ROUNDER
    tl.store(integers + row * GROUPS * _GROUP + inputs, rounded.to(tl.int8), groups < GROUPS)
    tl.store(steps + row * GROUPS + groups, step / _GROUP, groups < GROUPS)


@triton.jit
def _add_group(
    sums: tensor, inputs: tensor, step: tensor, values: tensor, scales: tensor, where: tensor, inside: tensor,
    WIDTH: constexpr,
) -> tensor:  # fmt: skip
    lanes = tl.arange(0, _GROUP)[:, None]
    if WIDTH == _GROUP:
        matrix = tl.load(values + where * WIDTH + lanes, inside, 0)
    else:  # the high nibble is signed, and the low one has 8 added
        pairs = tl.load(values + where * WIDTH + lanes % WIDTH, inside, 0).to(tl.int32)
        matrix = tl.where(lanes < WIDTH, (pairs & 15) - 8, pairs >> 4).to(tl.int8)
    scale = tl.load(scales + where, inside, 0.0).to(tl.float32)
    return tl.fma(tl.dot(inputs, matrix, out_dtype=tl.int32).to(tl.float32), step * scale, sums)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    integers: tensor, steps: tensor, values: tensor, scales: tensor, bias: tensor, add_to: tensor, out: tensor,
    num_rows: tensor, GROUPS: constexpr, OUTPUTS: constexpr, GATED: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    UNROLLED: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    ups = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in span(0, GROUPS, UNROLLED, num_stages=4):
        for offset in tl.static_range(UNROLLED):
            group = rows * GROUPS + first + offset
            inputs = tl.load(integers + group * _GROUP + tl.arange(0, _GROUP)[None, :], rows < num_rows, 0)
            step = tl.load(steps + group, rows < num_rows, 0.0)
            where = (first + offset) * (2 * OUTPUTS if GATED else OUTPUTS) + columns
            sums = _add_group(sums, inputs, step, values, scales, where, columns < OUTPUTS, WIDTH)
            if GATED:
                ups = _add_group(ups, inputs, step, values, scales, where + OUTPUTS, columns < OUTPUTS, WIDTH)
    finish(sums, ups, bias, add_to, out, rows, columns, num_rows, OUTPUTS, GATED)
