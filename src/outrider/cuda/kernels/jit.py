"""Starting a kernel, and the few things that Triton's interpreter does differently from a GPU.

Importing this module fixes the choice between the two, by TRITON_INTERPRET. Kernels are specialised on a model's sizes
but not on a batch's, and never on the alignment of a batch's tensors, which lie end to end in one buffer.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
INFINITY = constexpr(float("inf"))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument's device runs it. The compiler may not fuse a multiply and an add on its own."""
    if 0 not in grid:
        with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(args[0].get_device()):
            kernel[grid](*args, **constants, enable_fp_fusion=False)


def _interpreted_range(*bounds: Any, num_stages: int | None = None) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tensor) else bound for bound in bounds))


# A loop whose bounds are known only at run time. The interpreter's own fails on NumPy 2.4.
span: Any = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def narrow(x: tensor, dtype: constexpr) -> tensor:
    """Round float32 to the nearest value of `dtype`; float16 saturates."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    if INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a: tensor, b: tensor, sums: tensor) -> tensor:
    """Add a product to float32 sums, never through TF32."""
    if INTERPRETED:  # its own takes bfloat16's bits for integers, and sums in an order that differs between rows
        sums += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums
