"""The native decoder: Llama, Mistral, Qwen2 and Qwen3, in six fused ops a layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache, CacheShape
from outrider.models.checkpoint import Checkpoint
from outrider.models.spec import DecoderSpec
from outrider.ops import KvHeads, Norm, Ops, Weights
from outrider.ops.cpu import packed_bytes
from outrider.ops.interface import WEIGHT_TYPES
from outrider.protocols import Taps

_EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm
    qkv: Weights
    qk_norms: tuple[Norm, Norm] | None
    window: int
    out: Weights
    mlp_norm: Norm
    gate_up: Weights
    down: Weights

    def forward(self, ops: Ops, x: Tensor, angles: Tensor, batch: Batch, kv: KvHeads) -> Tensor:
        qkv = ops.linear(x, self.qkv, self.attention_norm)
        queries = ops.rope_and_store(qkv, angles, self.qk_norms, batch, kv)
        x = ops.linear(ops.attend(queries, batch, kv, kv.head_dim**-0.5, self.window), self.out, add_to=x)
        return ops.linear(ops.linear(x, self.gate_up, self.mlp_norm), self.down, add_to=x)


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        ops: Ops,
        weight_type: str,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """Pack the weights a few tensors at a time, so that loading needs little memory beyond the result."""
        checkpoint.require(spec.tensor_shapes(), ignore=[r"rotary_emb\.inv_freq$", r"^lm_head\.weight$"])
        reader = _Reader(checkpoint, spec, ops, weight_type)
        self.vocab_size = spec.vocab_size
        self._ops = ops
        self._frequencies = spec.rope.inverse_frequencies()
        self._rope_factor = spec.rope.attention_factor
        self._layers = []
        for index in range(spec.num_layers):
            self._layers.append(reader.layer(index))
            progress(index + 1, spec.num_layers)
        self.norm = reader.norm("model.norm")
        # As in Transformers, a head that is stored is used even if the config calls it tied.
        self.head = reader.linear("lm_head" if "lm_head.weight" in checkpoint.tensors else _EMBEDDING)
        self._embedding = reader.embedding()
        self.streamed_bytes = reader.num_packed_bytes  # what one pass reads

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.index_select(0, tokens).float()

    def forward(self, batch: Batch, cache: Cache, taps: Taps | None = None) -> Tensor:
        x, start = self.embed(batch.tokens), 0
        angles = self._ops.rope_angles(batch.positions, self._frequencies, self._rope_factor)
        if taps is not None:
            for index, stop in enumerate(taps.layers):
                x, start = self._run_layers(start, stop, x, angles, batch, cache), stop
                taps.states[: len(x), index] = x
        return self._run_layers(start, len(self._layers), x, angles, batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self.head, self.norm)

    def _run_layers(self, start: int, stop: int, x: Tensor, angles: Tensor, batch: Batch, cache: Cache) -> Tensor:
        def run() -> Tensor:
            y = x
            for index in range(start, stop):
                y = self._layers[index].forward(self._ops, y, angles, batch, cache.layers[index])
            return y

        return self._ops.replay(cache.tapes, (start, stop, len(batch.floors)), run, (x, angles, *batch))


def cache_shape(spec: DecoderSpec, dtype: str) -> CacheShape:
    kv_dtype = torch.float32 if dtype == "float32" else torch.float16
    return CacheShape(spec.num_layers, spec.num_kv_heads, spec.head_dim, kv_dtype)


def weight_bytes(spec: DecoderSpec, weight_type: str) -> int:
    """About what the loaded model takes, known before any weights are read."""
    shapes = {"lm_head.weight": (spec.vocab_size, spec.hidden_size), **spec.tensor_shapes()}
    table = shapes.pop(f"{_EMBEDDING}.weight")
    packed = sum(packed_bytes(shape[0], shape[1], weight_type) for shape in shapes.values() if len(shape) == 2)
    return packed + table[0] * table[1] * (4 if spec.dtype == "float32" else 2)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, ops: Ops, weight_type: str) -> None:
        self._checkpoint, self._spec, self._ops, self._weight_type = checkpoint, spec, ops, weight_type
        self.num_packed_bytes = 0

    def layer(self, index: int) -> DecoderLayer:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qk_norms = (self.norm(f"{attention}.q_norm"), self.norm(f"{attention}.k_norm")) if self._spec.qk_norm else None
        return DecoderLayer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self.linear(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            qk_norms=qk_norms,
            window=self._spec.windows[index],
            out=self.linear(f"{attention}.o_proj"),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True),
            down=self.linear(f"{mlp}.down_proj"),
        )

    def norm(self, name: str) -> Norm:
        gain = self._checkpoint.load(f"{name}.weight").to(torch.float32, copy=True)
        return Norm(gain, float(self._spec.norm_eps))

    def linear(self, *names: str, gated: bool = False) -> Weights:
        load = self._checkpoint.load
        biases = [load(f"{name}.bias") for name in names if f"{name}.bias" in self._checkpoint.tensors]
        weights = self._ops.pack([load(f"{name}.weight") for name in names], self._weight_type, biases, gated)
        self.num_packed_bytes += weights.data.nbytes
        return weights

    def embedding(self) -> Tensor:
        # A copy, because a mapped file that is overwritten later would change the model or crash the process.
        table = self._checkpoint.load(f"{_EMBEDDING}.weight")
        narrows = self._weight_type in ("bfloat16", "float16")
        return table.to(WEIGHT_TYPES[self._weight_type] if narrows else table.dtype, copy=True)
