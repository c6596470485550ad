"""The native decoder for Llama, Mistral, Qwen2 and Qwen3: its layers, loading its weights, and its sizes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import gelu

from outrider.batch import Batch
from outrider.interfaces import AuxHiddenStates, ExpertUse
from outrider.kv_cache import CacheShape, KvCache, kv_type
from outrider.models.checkpoint import Checkpoint, StoredBits
from outrider.models.sharding import WHOLE, ShardedCheckpoint, ShardedOps, ShardingError, ShardSpec, take
from outrider.models.spec import DecoderSpec
from outrider.ops import KvHeads, Norm, Ops, PackedLinear
from outrider.ops.cpu import packed_bytes
from outrider.ops.quantize import down_type, head_type
from outrider.ops.stored import StoredTable, dense, embedding_table
from outrider.ops.weight_choice import NormOutput, WeightChoice, choose

_ROW_PARALLEL = ("o_proj", "down_proj")
_HEADS = ("lm_head", "embed_tokens")

_EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm | None
    qkv: PackedLinear
    qk_norms: tuple[Norm, Norm] | None
    window: int
    bidirectional: bool
    out: PackedLinear
    mlp_norm: Norm
    gate_up: PackedLinear
    down: PackedLinear
    activation: str = "silu"  # `gate_up` applies SiLU itself, and no other

    def forward(
        self, ops: Ops, x: Tensor, angles: Tensor, batch: Batch, kv: KvHeads, inputs: Tensor | None = None
    ) -> Tensor:
        """Six fused ops, which may overwrite the residual stream `x`. Attention reads `inputs` instead, if given."""
        qkv = ops.linear(x if inputs is None else inputs, self.qkv, self.attention_norm)
        queries = ops.rope_and_store(qkv, angles, self.qk_norms, batch, kv)
        attended = ops.attend(queries, batch, kv, kv.head_dim**-0.5, self.window, self.bidirectional)
        x = ops.linear(attended, self.out, add_to=x)
        return ops.linear(self.inner(ops, x, self.mlp_norm), self.down, add_to=x)

    def inner(self, ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
        y = ops.linear(x, self.gate_up, norm)
        if self.gate_up.gated:
            return y
        gate, up = y.chunk(2, 1)
        if (apply := getattr(ops, "map", None)) is None:  # Only the CPU's kernels are replayed from a tape.
            return gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none") * up
        out = apply(self.activation, torch.empty(gate.shape, dtype=torch.float32), gate)
        return apply("times", out, out, up)


class NamedTensors(Protocol):
    """A checkpoint, or weights that are being trained."""

    @property
    def tensors(self) -> Collection[str]: ...

    def load(self, name: str) -> Tensor: ...


class WeightReader:
    """Reads and packs a checkpoint's layers, which are named as modules, without ".weight" or ".bias".

    Given a `ShardedCheckpoint`, it takes only that rank's slices, and `ops` must be `ShardedOps`.
    """

    def __init__(self, checkpoint: NamedTensors, spec: DecoderSpec, ops: Ops, weight_type: str) -> None:
        self._checkpoint, self._spec, self._ops, self._weight_type = checkpoint, spec, ops, weight_type
        self._shard = checkpoint.shard if isinstance(checkpoint, ShardedCheckpoint) else WHOLE
        self.num_packed_bytes = 0

    def layer(
        self, prefix: str, window: int, input_norm: str | None = "input_layernorm", bidirectional: bool = False
    ) -> DecoderLayer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qk_norms = (self.norm(f"{attention}.q_norm"), self.norm(f"{attention}.k_norm")) if self._spec.qk_norm else None
        attention_norm = self.norm(f"{prefix}.{input_norm}") if input_norm else None
        mlp_norm, gated = self.norm(f"{prefix}.post_attention_layernorm"), self._spec.activation == "silu"
        return DecoderLayer(
            attention_norm=attention_norm,
            qkv=self.linear(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj", after=attention_norm),
            qk_norms=qk_norms,
            window=window,
            bidirectional=bidirectional,
            out=self.linear(f"{attention}.o_proj"),
            mlp_norm=mlp_norm,
            gate_up=self.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=gated, after=mlp_norm),
            activation=self._spec.activation,
            down=self.linear(f"{mlp}.down_proj", weight_type=self._down_type(mlp)),
        )

    def norm(self, name: str) -> Norm:
        gain = self._load(f"{name}.weight").to(self._ops.device, torch.float32, copy=True)
        return Norm(gain, float(self._spec.norm_eps))

    def linear(
        self, *names: str, gated: bool = False, weight_type: str | None = None, after: Norm | None = None
    ) -> PackedLinear:
        """Without a `weight_type`, the layer's is chosen from its error on the outputs of the norm `after`."""
        biases = [self._load_slice(f"{name}.bias") for name in names if f"{name}.bias" in self._checkpoint.tensors]
        parts, norm = [self._load(f"{name}.weight") for name in names], NormOutput(after.gain) if after else None
        is_head = names[0].endswith(_HEADS)
        choice = WeightChoice(weight_type) if weight_type else choose(parts, self._weight_type, norm, is_head)
        parts = [self._slice(f"{name}.weight", part) for name, part in zip(names, parts, strict=True)]
        weights = choice.pack(self._ops, parts, biases, gated)
        self.num_packed_bytes += weights.data.nbytes
        return weights if self._shard.size == 1 else self._with_collective(names[0], weights)

    def tensor(self, name: str) -> Tensor:
        """A whole tensor by its full name, in the type that it has."""
        return dense(self._checkpoint.load(name)).to(self._ops.device, copy=True)

    def embedding(self, name: str, rows: range | None = None) -> Tensor | StoredTable:
        table = self._checkpoint.load(f"{name}.weight")
        return embedding_table(table if rows is None else take(table, rows), self._weight_type, self._ops.device)

    def _down_type(self, mlp: str) -> str:
        return down_type(self._weight_type, (self._load(f"{mlp}.{name}_proj.weight") for name in ("gate", "up")))

    def _load(self, name: str) -> Tensor:
        """The kernel pairs a head's two halves. For partial RoPE, queries and keys are reordered to start each half."""
        tensor, width, rotated = self._checkpoint.load(name), self._spec.head_dim, self._spec.rope.head_dim
        if rotated == width or name.split(".")[-2] not in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return tensor
        order = torch.cat([torch.arange(rotated).view(2, -1), torch.arange(rotated, width).view(2, -1)], 1).flatten()
        return tensor.index_select(0, (torch.arange(0, len(tensor), width)[:, None] + order).flatten())

    def _load_slice(self, name: str) -> Tensor:
        return self._slice(name, self._load(name))

    def _slice(self, name: str, tensor: Tensor) -> Tensor:
        shard, head_dim = self._shard, self._spec.head_dim
        if shard.size == 1:
            return tensor
        module = name.split(".")[-2]
        axis = int(module in _ROW_PARALLEL)
        if axis == tensor.ndim:  # a row-parallel layer's bias, which only rank 0 adds
            return torch.zeros_like(tensor) if shard.rank else tensor
        if module in ("q_proj", "k_proj", "v_proj", "o_proj"):
            return take(tensor, shard.heads(tensor.shape[axis] // head_dim, head_dim), axis)
        if module in ("gate_proj", "up_proj", "down_proj"):
            return take(tensor, shard.inner(tensor.shape[axis]), axis)
        return take(tensor, shard.spans(len(tensor))[shard.rank]) if self._is_split_head(module) else tensor

    def _with_collective(self, name: str, own: PackedLinear) -> PackedLinear:
        ops, module = cast(ShardedOps, self._ops), name.rpartition(".")[2]
        if self._is_split_head(module):
            return ops.head(own, self._shard.spans(len(self._checkpoint.load(f"{name}.weight"))))
        return ops.row_parallel(own) if module in _ROW_PARALLEL else own

    def _is_split_head(self, module: str) -> bool:
        return module in _HEADS and not self._shard.whole_tables


class Decoder:
    experts: ExpertUse | None = None
    embedding_scale = 1.0

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        ops: Ops,
        weight_type: str,
        progress: Callable[[int, int], None] = lambda done, total: None,
        shard: ShardSpec = WHOLE,
    ) -> None:
        """Pack the weights a few tensors at a time, so that loading needs little memory beyond the result."""
        check_tensors(checkpoint, spec)
        reader = WeightReader(ShardedCheckpoint(checkpoint, shard), spec, ops, weight_type)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self._ops = ops
        self._frequencies = spec.rope.inverse_frequencies().to(ops.device)
        self._rope_factor = spec.rope.attention_factor
        self._span, self._layers = shard.layers(spec.num_layers), []
        for index in self._span:
            self._layers.append(reader.layer(f"model.layers.{index}", spec.windows[index]))
            progress(len(self._layers), len(self._span))
        self.norm = reader.norm("model.norm")
        if shard.is_last and not (shard.whole_tables and shard.rank):
            # As in Transformers, a head that is stored is used even if the config calls it tied.
            self.head = reader.linear(
                "lm_head" if "lm_head.weight" in checkpoint.tensors else _EMBEDDING, after=self.norm
            )
        rows = _table_rows(spec, shard)
        table = self.embedding = reader.embedding(_EMBEDDING, rows)
        self._look_up: Callable[[Tensor], Tensor] = lambda tokens: table[tokens].float()
        if 0 < len(rows) < spec.vocab_size:
            self._look_up = cast(ShardedOps, ops).table(self._look_up, rows)
        self.streamed_bytes = reader.num_packed_bytes  # the weights that one pass reads

    def embed(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)

    def forward(
        self, batch: Batch, cache: KvCache, aux: AuxHiddenStates | None = None, stream: Tensor | None = None
    ) -> Tensor:
        """Run this stage's layers, and write the states of those that `aux` asks for, which must be among them.

        A later pipeline stage starts from the previous stage's residual `stream`, and may overwrite it.
        """
        x, start = self.embed(batch.tokens) if stream is None else stream, 0
        angles = self._ops.rope_angles(batch.positions, self._frequencies, self._rope_factor)
        if aux is not None:
            for index, layer in enumerate(aux.layers):
                stop = layer - self._span.start
                x, start = self._run_layers(start, stop, x, angles, batch, cache), stop
                aux.states[: len(x), index] = x
        return self._run_layers(start, len(self._layers), x, angles, batch, cache)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._ops.norm(states.contiguous(), self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self.head, self.norm)

    def _run_layers(self, start: int, stop: int, x: Tensor, angles: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        window_batch = cache.window_batch(batch)

        def run() -> Tensor:
            y = x
            for index in range(start, stop):
                own = window_batch if cache.in_window_pages[index] else batch
                y = self._layers[index].forward(self._ops, y, angles, own, cache.layers[index])
            return y

        inputs = x, angles, *batch.tensors, *(window_batch.tensors if cache.has_window_pages else ())
        return self._ops.replay(cache.tapes, (start, stop, len(batch.floors)), run, inputs)


def check_tensors(checkpoint: Checkpoint, spec: DecoderSpec) -> None:
    checkpoint.keep_only(spec.tensor_shapes())


def check_shard(spec: DecoderSpec, shard: ShardSpec) -> None:
    shard.check_layers(spec.num_layers)
    shard.check_heads(spec.num_heads, spec.num_kv_heads)
    if min(spec.intermediate_size, spec.vocab_size) < shard.size:
        raise ShardingError(
            f"tensor_parallel_size {shard.size} is more than the MLP's width or the vocabulary", "lower it"
        )


def cache_shape(spec: DecoderSpec, dtype: str, shard: ShardSpec = WHOLE) -> CacheShape:
    layer = len(shard.heads(spec.num_kv_heads)), spec.head_dim
    windows = tuple(spec.windows[index] for index in shard.layers(spec.num_layers))
    return CacheShape((layer,) * len(windows), kv_type(dtype), windows)


def weight_bytes(spec: DecoderSpec, weight_type: str, shard: ShardSpec, bits: StoredBits) -> int:
    """An estimate of the loaded model's memory, known before any weights are read."""
    own = replace(
        spec,
        num_heads=len(shard.heads(spec.num_heads)),
        num_kv_heads=len(shard.heads(spec.num_kv_heads)),
        intermediate_size=len(shard.inner(spec.intermediate_size)),
    )
    size = partial(packed_bytes, stored_bits=bits.matrices)
    layer = sum(size(shape[0], shape[1], weight_type) for shape in own.layer_shapes().values() if shape[1:])
    head = size(len(_own_tokens(spec, shard)), spec.hidden_size, head_type(weight_type)) if shard.is_last else 0
    table = len(_table_rows(spec, shard)) * spec.hidden_size * (bits.tables or (32 if spec.dtype == "float32" else 16))
    return layer * len(shard.layers(spec.num_layers)) + head + int(table / 8)


def _own_tokens(spec: DecoderSpec, shard: ShardSpec) -> range:
    return range(spec.vocab_size) if shard.whole_tables else shard.spans(spec.vocab_size)[shard.rank]


def _table_rows(spec: DecoderSpec, shard: ShardSpec) -> range:
    return _own_tokens(spec, shard) if shard.embeds else range(0)
