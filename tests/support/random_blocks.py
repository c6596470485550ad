"""Random weights in any block type. The `gguf` package can only decode most, so their bytes are drawn directly."""

import gguf
import torch

from outrider.ops.stored import affine_blocks, decode

# Where a block's float16 scales lie. All other bytes may hold anything.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,)}


def random_blocks(kind, num_rows, num_inputs, byte=None):
    """[rows, bytes] whose values are of the size of trained ones. With `byte`, all the codes are that."""
    if kind.startswith("affine"):
        low, high = (-128, 128) if kind == "affine8" else (0, 16)
        codes, zeros = (torch.randint(low, high, (num_rows, num_inputs // unit)) for unit in (1, 32))
        codes = codes if byte is None else torch.full_like(codes, (byte - low) % (high - low) + low)
        scales = ((torch.rand(zeros.shape) + 0.5) * 2 / (high - low) / num_inputs**0.5).half()
        same = torch.arange(zeros.shape[1]) // 2 * 2 if kind == "affine4_wide" else slice(None)
        return affine_blocks(codes.char(), scales[:, same], zeros[:, same])
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (num_rows * num_inputs // inputs, size), dtype=torch.uint8)
    blocks = blocks if byte is None else blocks.fill_(byte)
    if kind == "MXFP4":
        blocks[:, 0] = torch.randint(120, 124, (len(blocks),))
        return blocks.view(num_rows, -1)
    scales = (torch.rand(len(blocks), 2) + 0.5) * torch.randn(len(blocks), 1).sign()
    for _ in range(2):  # The first round finds the size that scales near 1 give.
        for at, own in zip(_HALVES.get(kind, (0,)), scales.T, strict=False):
            blocks[:, at : at + 2] = own.half().reshape(-1, 1).contiguous().view(torch.uint8)
        scales = scales / (decode(kind, blocks).square().mean().sqrt().clamp_min(1) * num_inputs**0.5)
    return blocks.view(num_rows, -1)
