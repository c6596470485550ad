"""The draws of csrc/noise.h, in torch on any device. Unsigned arithmetic is done in int64, which wraps alike."""

import torch
from torch import Tensor

_LOW = 2**32 - 1


def signed(key: int) -> int:
    """The int64 with the bits of this unsigned key."""
    return (key + 2**63) % 2**64 - 2**63


def exponential(keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """A float64 Exp(1) draw for each of [rows, k] tokens."""
    state = keys + (positions.long() + 1) * signed(0x9E3779B97F4A7C15)
    state = _fold(state, 30) * signed(0xBF58476D1CE4E5B9)
    state = _fold(_fold(state, 27) * signed(0x94D049BB133111EB), 31)[:, None]
    bits = _mix(_mix(tokens.long() ^ state) + (state >> 32))
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _fold(x: Tensor, shift: int) -> Tensor:
    return x ^ (x >> shift & (1 << 64 - shift) - 1)


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW
    x = (x ^ x >> 16) * 0x85EBCA6B & _LOW
    x = (x ^ x >> 13) * 0xC2B2AE35 & _LOW
    return x ^ x >> 16
