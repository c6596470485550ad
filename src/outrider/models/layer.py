"""One pre-norm transformer layer, as the decoder and the draft heads run it."""

from dataclasses import dataclass

from torch import Tensor

from outrider.batch import Batch
from outrider.ops import KvHeads, Norm, Ops, Weights


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm | None
    qkv: Weights
    qk_norms: tuple[Norm, Norm] | None
    window: int
    both_ways: bool
    out: Weights
    mlp_norm: Norm
    gate_up: Weights
    down: Weights

    def forward(
        self, ops: Ops, x: Tensor, angles: Tensor, batch: Batch, kv: KvHeads, inputs: Tensor | None = None
    ) -> Tensor:
        """May overwrite the stream `x`. Attention reads `inputs` in its place, if they are given."""
        qkv = ops.linear(x if inputs is None else inputs, self.qkv, self.attention_norm)
        queries = ops.rope_and_store(qkv, angles, self.qk_norms, batch, kv)
        attended = ops.attend(queries, batch, kv, kv.head_dim**-0.5, self.window, self.both_ways)
        x = ops.linear(attended, self.out, add_to=x)
        return ops.linear(ops.linear(x, self.gate_up, self.mlp_norm), self.down, add_to=x)
