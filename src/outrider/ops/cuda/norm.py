"""The RMS norm, fused with the rounding that a matmul's inputs need."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.ops.cuda.launch import launch, narrow
from outrider.ops.interface import Norm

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
