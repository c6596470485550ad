"""Multi-head latent attention (MLA) on a cache that holds only each token's latent and rotary key.

The model expands the latent to a key and a value for every head, by one matrix. Since attention is linear in both, the
key's half of that matrix can be applied to the queries instead, and the value's half to the result. All heads then
attend to the same short vector.
"""

from typing import Any

import torch
from torch import Tensor, nn

from outrider.models.transformers_backend.context import Context
from outrider.models.transformers_backend.lazy_weights import loaded
from outrider.models.transformers_backend.match_modules import cheap_layer, detached, gives, sample
from outrider.ops.interface import MAX_LATENT_WIDTH, Choices, PackedExperts

ATTRIBUTE = "_outrider_latent"  # under which an attention module holds its `LatentAttention`


def latent_width(module: Any) -> int:
    """The width of the module's latent with its rotary key, or 0 unless trying `expand_kv` shows it to be MLA's."""
    layer = getattr(module, "kv_b_proj", None)
    sizes = [getattr(module, name, None) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")]
    if (
        not hasattr(type(module), "expand_kv")
        or type(layer) is not nn.Linear
        or layer.bias is not None
        or None in sizes
    ):
        return 0
    (num_outputs, rank), (key_width, rope_width, value_width) = layer.weight.shape, map(int, sizes)
    trial, latent, rotary = detached(module), sample(rank)[None], sample(rope_width, 1)[None]
    expand = trial.__dict__["kv_b_proj"] = cheap_layer(num_outputs, 0)
    keys, values = (
        expand(latent[0]).view(1, 4, -1, key_width + value_width).transpose(1, 2).tensor_split([key_width], 3)
    )
    expected = torch.cat([keys, rotary.expand(*keys.shape[:3], -1), values], 3)
    matches = gives(lambda: torch.cat(type(module).expand_kv(trial, latent, rotary), 3), expected)
    return rank + rope_width if matches and rank + rope_width <= MAX_LATENT_WIDTH else 0


class LatentAttention:
    """Each head's share of the matrix is packed as an expert, which every row chooses."""

    def __init__(self, module: Any, context: Context, weight_type: str) -> None:
        self._context, self._key_width = context, module.qk_nope_head_dim
        matrix, ops = loaded(module.kv_b_proj.weight), context.ops
        heads = matrix.unflatten(0, (-1, self._key_width + module.v_head_dim))
        self._rank, self._heads = matrix.shape[1], torch.arange(len(heads), device=ops.device)
        self._keys = ops.pack_experts([heads[:, : self._key_width].transpose(1, 2)], weight_type, one_input=False)
        self._values = ops.pack_experts([heads[:, self._key_width :]], weight_type, one_input=False)
        self.num_bytes = self._keys.num_bytes + self._values.num_bytes

    def expand_kv(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """The module's replacement: the one [1, 1, rows, width] vector is both the key and the value."""
        joined = torch.cat([latent, rotary], 3)
        return joined, joined

    def queries(self, queries: Tensor) -> Tensor:
        """From the model's [1, heads, rows, width] queries to those for the latent."""
        plain, rotary = queries.transpose(1, 2).tensor_split([self._key_width], 3)
        return torch.cat([self._by_head(plain, self._keys), rotary], 3).transpose(1, 2)

    def outputs(self, attended: Tensor) -> Tensor:
        """From the [1, rows, heads, width] mixture of latents to that of values."""
        return self._by_head(attended[..., : self._rank], self._values)

    def _by_head(self, x: Tensor, weights: PackedExperts) -> Tensor:
        choices = Choices(self._heads.expand(x.shape[1], -1))
        return self._context.ops.experts(x.contiguous().flatten(0, 2), weights, choices).view(*x.shape[:3], -1)
