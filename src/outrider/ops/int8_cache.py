"""The int8 KV cache in torch, for the twins of the kernels. csrc/kv_cache.h describes its layout."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.batch import PAGE_SIZE
from outrider.ops.interface import GROUP, KvHeads
from outrider.ops.quantize import int8_grid

Slots = tuple[Tensor, Tensor]  # pages, and offsets within them


class Int8Pages(NamedTuple):
    """Views of shape [pages, PAGE_SIZE, heads, ...]."""

    keys: Tensor  # [..., width / 4, 4] uint8
    key_scales: Tensor  # [..., groups]
    values: Tensor  # [..., width]
    value_scales: Tensor  # [..., 1]

    @classmethod
    def of(cls, kv: KvHeads) -> "Int8Pages":
        size = PAGE_SIZE * -(-kv.head_dim // GROUP) * GROUP
        scales = kv.data[..., size:].view(torch.float32).unflatten(3, (-1, PAGE_SIZE)).permute(2, 1, 4, 0, 3)
        keys = kv.data[:, :, 0, :size].view(torch.uint8).unflatten(2, (-1, PAGE_SIZE, 4)).permute(1, 3, 0, 2, 4)
        values = kv.data[:, :, 1, :size].unflatten(2, (PAGE_SIZE, -1)).permute(1, 2, 0, 3)
        return cls(keys, scales[0], values, scales[1, ..., :1])

    def store(self, where: Slots, keys: Tensor, values: Tensor, narrow_sums: bool) -> None:
        """`keys` and `values` are [rows, heads, head_dim]."""
        levels, steps = int8_grid(keys.flatten(0, 1), False, narrow_sums)
        self.keys[where] = (levels + 128).to(torch.uint8).view(*keys.shape[:2], -1, 4)
        self.key_scales[where] = steps.view(*keys.shape[:2], -1)
        steps = (values.abs().amax(2, keepdim=True) * (1 / 127)).clamp_min(1e-15)
        self.values[where] = pad(values * steps.reciprocal(), (0, -values.shape[2] % GROUP)).round().to(torch.int8)
        self.value_scales[where] = steps

    def read(self, where: Slots, head_dim: int) -> tuple[Tensor, Tensor]:
        """Keys, which stay rotated, and values."""
        keys = (self.keys[where].float() - 128).flatten(2).unflatten(2, (-1, GROUP)) * self.key_scales[where][..., None]
        return keys.flatten(2), self.values[where][..., :head_dim] * self.value_scales[where]


def rounded_queries(queries: Tensor, narrow_sums: bool) -> Tensor:
    """Queries for the keys that `read` gives: rotated as those are, and rounded to 8 bits."""
    levels, steps = int8_grid(queries.flatten(0, -2), True, narrow_sums)
    return (levels * steps / GROUP).view(*queries.shape[:-1], -1)
