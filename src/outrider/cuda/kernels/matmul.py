"""Linear layers with floating-point weights, stored as [outputs, inputs], and the RMS norm that feeds them."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.cuda.kernels.jit import dot, launch, narrow
from outrider.ops.interface import Norm, PackedLinear

_TILE = 4096  # values in one program


def normalize(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    """Contiguous [rows, width] values, after `norm` if there is one, as `dtype`."""
    if norm is None and dtype is torch.float32:
        return x
    (num_rows, width), out = x.shape, torch.empty_like(x, dtype=dtype)
    columns = min(triton.next_power_of_2(width), _TILE)
    rows = min(_TILE // columns, 16)
    grid = triton.cdiv(num_rows, rows), triton.cdiv(width, columns)
    launch(_normalize, grid, x, *norm_arguments(norm), out, num_rows, width, rows, columns, num_warps=8)
    return out


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.gain.contiguous(), float(norm.eps))


@triton.jit
def inverse_rms(starts: tensor, eps: tensor, WIDTH: constexpr, COLUMNS: constexpr) -> tensor:
    """[rows, 1] factors, from [rows, 1] pointers."""
    squares = tl.full((starts.shape[0], COLUMNS), 0, tl.float32)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(starts + columns, columns < WIDTH, 0.0)
        squares += x * x
    return tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps)[:, None]


@triton.jit(do_not_specialize=["num_rows"])
def _normalize(
    x: tensor, gain: tensor, eps: tensor, out: tensor, num_rows: tensor,
    WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts = x + tl.minimum(rows, num_rows - 1) * WIDTH
    values = tl.load(starts + columns, columns < WIDTH, 0.0)
    if gain is not None:
        values = values * inverse_rms(starts, eps, WIDTH, COLUMNS) * tl.load(gain + columns, columns < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + columns, narrow(values, out.dtype.element_ty), (rows < num_rows) & (columns < WIDTH))


def fixed_tiles(x: Tensor, weights: PackedLinear, add_to: Tensor | None) -> Tensor:
    """Row-invariant: the tiles depend on the weights alone, and no sum is divided between programs."""
    out = x.new_empty(len(x), weights.num_outputs, dtype=torch.float32)
    rows, depth, stages = (16, 32, 3) if x.dtype is torch.float32 else (64, 128, 3)
    # A narrow layer needs narrow tiles to give every multiprocessor one.
    columns = 32 if weights.gated or weights.num_outputs < 8192 else 64
    launch(
        _multiply, (triton.cdiv(len(x), rows), triton.cdiv(weights.num_outputs, columns)),
        x, weights.data, weights.bias, add_to, out, len(x),
        weights.num_inputs, weights.num_outputs, weights.gated, rows, columns, depth, num_stages=stages,
    )  # fmt: skip
    return out


def library(x: Tensor, weights: PackedLinear, add_to: Tensor | None) -> Tensor:
    """Through cuBLAS, which picks its order of summing by the number of rows."""
    matrix, plain = weights.data.T, weights.bias is None and not weights.gated
    if plain and add_to is not None and adds_in_place(x.device, x.dtype):
        return torch.addmm(add_to, x, matrix, out_dtype=torch.float32, out=add_to)
    sums = torch.mm(x, matrix, out_dtype=torch.float32) if x.is_cuda else x.float() @ matrix.float()
    if plain and add_to is None:
        return sums
    out = sums.new_empty(len(x), weights.num_outputs)
    columns = min(triton.next_power_of_2(weights.num_outputs), 1024)
    rows = 1024 // columns
    grid = triton.cdiv(len(x), rows), triton.cdiv(weights.num_outputs, columns)
    launch(_finish, grid, sums, weights.bias, add_to, out, len(x), weights.num_outputs, weights.gated, rows, columns)
    return out


@cache
def adds_in_place(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch adds a narrow product to float32 values in one call, which not every version does."""
    ones = torch.ones(17, 16, dtype=dtype, device=device)
    sums = torch.full((17, 16), 2**-12, dtype=torch.float32, device=device)
    try:
        for rows in slice(0, 16), slice(16, 17):  # one row may take another route
            own = sums[rows]  # so may a result that is the very same tensor
            torch.addmm(own, ones[rows], ones[:16].T, out_dtype=torch.float32, out=own)
        return bool((sums == 16 + 2**-12).all())
    except (RuntimeError, TypeError):
        return False


@triton.jit
def finish(
    sums: tensor, ups: tensor, bias: tensor, add_to: tensor, out: tensor, rows: tensor, columns: tensor,
    num_rows: tensor, OUTPUTS: constexpr, GATED: constexpr,
) -> None:  # fmt: skip
    """Bias, SwiGLU and the residual sum, for [rows, 1] int64 rows and [1, columns] columns."""
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0.0)
        if GATED:
            ups += tl.load(bias + OUTPUTS + columns, columns < OUTPUTS, 0.0)
    if GATED:
        sums = sums / (1 + tl.exp(-sums)) * ups
    where, inside = rows * OUTPUTS + columns, (rows < num_rows) & (columns < OUTPUTS)
    if add_to is not None:
        sums += tl.load(add_to + where, inside, 0.0)
    tl.store(out + where, sums, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    products: tensor, bias: tensor, add_to: tensor, out: tensor, num_rows: tensor,
    OUTPUTS: constexpr, GATED: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < OUTPUTS)
    where = products + rows * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    sums = tl.load(where, inside, 0.0)
    ups = tl.load(where + OUTPUTS, inside, 0.0) if GATED else sums
    finish(sums, ups, bias, add_to, out, rows, columns, num_rows, OUTPUTS, GATED)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tensor, matrix: tensor, bias: tensor, add_to: tensor, out: tensor, num_rows: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, GATED: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    ups = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        values = tl.load(x + rows * INPUTS + inputs[None, :], (rows < num_rows) & (inputs[None, :] < INPUTS), 0.0)
        inside = (columns < OUTPUTS) & (inputs[:, None] < INPUTS)
        sums = dot(values, tl.load(matrix + columns * INPUTS + inputs[:, None], inside, 0.0), sums)
        if GATED:
            ups = dot(values, tl.load(matrix + (OUTPUTS + columns) * INPUTS + inputs[:, None], inside, 0.0), ups)
    finish(sums, ups, bias, add_to, out, rows, columns, num_rows, OUTPUTS, GATED)
