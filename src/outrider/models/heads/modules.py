"""The draft heads' networks: EAGLE and EAGLE-3 draft one level a pass, and DFlash a whole block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.batch import Batch
from outrider.kv_cache import KvCache
from outrider.models.decoder import DecoderLayer, WeightReader
from outrider.models.heads.block_extras import BlockConvolution, Rescorer
from outrider.models.heads.head_config import DFlashConfig, Eagle3Config, EagleConfig
from outrider.models.rope import RopeSpec
from outrider.ops import Norm, Ops, PackedLinear


@dataclass(frozen=True)
class TargetBinding:
    """What ties a head to its target: the layers that it reads, and the embedding and LM head that it may share."""

    ops: Ops
    taps: tuple[int, ...]
    rope: RopeSpec
    token_ids: Tensor | None
    embed: Callable[[Tensor], Tensor]
    lm_head: PackedLinear
    logit_scale: float
    target_norm: Callable[[Tensor], Tensor]
    head_dim: int
    embedding_scale: float = 1.0  # the target's


class Head:
    """A stack of layers between an embedding and an LM head.

    Attributes:
        taps: The ids of the target's layers whose inputs it reads, ascending.
        token_ids: The target's id for each draft id; None if they are the same.
        streamed_bytes: The weights that one drafting pass reads, the LM head included.
    """

    def __init__(self, binding: TargetBinding, layers: Sequence[DecoderLayer]) -> None:
        self.taps, self.token_ids = binding.taps, binding.token_ids
        matrices = [matrix for layer in layers for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        self.streamed_bytes = sum(matrix.data.nbytes for matrix in (*matrices, binding.lm_head))
        self._binding, self._ops, self._layers = binding, binding.ops, layers
        frequencies = binding.rope.inverse_frequencies()  # Partial RoPE turns the rest of a head by nothing.
        self._frequencies = pad(frequencies, (0, binding.head_dim // 2 - len(frequencies))).to(binding.ops.device)

    def _embed(self, batch: Batch) -> Tensor:
        return batch.embed_images(self._binding.embed(batch.tokens))

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._ops.norm(x.contiguous(), norm)

    def _angles(self, batch: Batch) -> Tensor:
        return self._ops.rope_angles(batch.positions, self._frequencies, self._binding.rope.attention_factor)

    def _run_layers(self, x: Tensor, batch: Batch, cache: KvCache, first_inputs: Tensor | None = None) -> Tensor:
        """May overwrite `x`. The first layer's attention reads `first_inputs`, if they are given."""
        angles = self._angles(batch)

        def run() -> Tensor:
            y = x
            for index, layer in enumerate(self._layers):
                y = layer.forward(self._ops, y, angles, batch, cache.layers[index], None if index else first_inputs)
            return y

        inputs = (x, angles, *batch.tensors, *([] if first_inputs is None else [first_inputs]))
        return self._ops.replay(cache.tapes, (self, len(batch.floors)), run, inputs)

    def _logits(self, y: Tensor, norm: Norm | None, lm_head: PackedLinear | None) -> Tensor:
        logits = self._ops.linear(y, lm_head or self._binding.lm_head, norm)
        return logits if self._binding.logit_scale == 1 else logits.mul_(self._binding.logit_scale)


class StepHead(ABC):
    """A head that drafts one level of the tree in each pass, as EAGLE and MTP do.

    The row at slot i pairs token i with the target's state at i - 1, so slot 0 stays empty (`Segment.floor`).
    """

    taps: tuple[int, ...]
    token_ids: Tensor | None
    streamed_bytes: int

    @abstractmethod
    def features(self, aux_states: Tensor) -> Tensor:
        """From the target's [rows, taps, hidden] states to [rows, width] features."""

    @abstractmethod
    def forward(self, batch: Batch, features: Tensor, cache: KvCache) -> Tensor:
        """Run rows of target token ids with their features, which stay as they are, and cache keys and values."""

    @abstractmethod
    def feedback(self, y: Tensor) -> Tensor:
        """The features for the children of these rows. It may be `y` itself."""

    def at_depths(self, y: Tensor, depths: Sequence[int] | Tensor) -> Tensor:
        """The input of `logits`, from the outputs of rows at these depths of the tree."""
        return y

    @abstractmethod
    def logits(self, y: Tensor, lm_head: PackedLinear | None = None) -> Tensor:
        """[rows, draft vocabulary]. `lm_head` may hold some rows of the usual one, and then replaces it."""


class EagleHead(Head, StepHead):
    def __init__(self, config: EagleConfig, reader: WeightReader, binding: TargetBinding) -> None:
        norms = [None, *["input_layernorm"] * (len(config.prefixes) - 1)]
        super().__init__(binding, list(map(reader.layer, config.prefixes, config.decoder.windows, norms)))
        self._fc = reader.linear("fc")
        self.streamed_bytes += self._fc.data.nbytes

    def features(self, aux_states: Tensor) -> Tensor:
        return self._binding.target_norm(aux_states[:, 0])

    def forward(self, batch: Batch, features: Tensor, cache: KvCache) -> Tensor:
        joined = torch.cat([self._embed(batch), features], dim=1)
        return self._run_layers(self._ops.linear(joined, self._fc), batch, cache)

    def feedback(self, y: Tensor) -> Tensor:
        return y

    def logits(self, y: Tensor, lm_head: PackedLinear | None = None) -> Tensor:
        return self._logits(y, None, lm_head)


class Eagle3Head(Head, StepHead):
    def __init__(self, config: Eagle3Config, reader: WeightReader, binding: TargetBinding) -> None:
        norms = [None, *config.input_norms]
        super().__init__(binding, list(map(reader.layer, config.prefixes, config.decoder.windows, norms)))
        self._fc = reader.linear("fc") if config.fuses_taps else None
        self._joint_norm = reader.norm("input_norm") if config.norm_before_fc else None
        self._tap_norms = [reader.norm(name) for name in config.tap_norms]
        self._token_norm = reader.norm(f"{config.prefixes[0]}.input_layernorm")
        self._feature_norm = reader.norm(f"{config.prefixes[0]}.hidden_norm")
        self._norm_before_residual = config.norm_before_residual
        self._head_norm = reader.norm("norm") if config.norm_before_head else None
        self._feedback_norm = self._head_norm if config.norm_feedback else None

    def features(self, aux_states: Tensor) -> Tensor:
        if self._fc is None:
            return self._binding.target_norm(aux_states[:, 0])
        joined = aux_states.flatten(1).contiguous()
        if not self._tap_norms:
            return self._ops.linear(joined, self._fc, self._joint_norm)
        if self._joint_norm is not None:
            joined = self._norm(joined, self._joint_norm)
        parts = map(self._norm, joined.chunk(len(self._tap_norms), dim=1), self._tap_norms)
        return self._ops.linear(torch.cat(list(parts), dim=1), self._fc)

    def forward(self, batch: Batch, features: Tensor, cache: KvCache) -> Tensor:
        normed = self._norm(features, self._feature_norm)
        joined = torch.cat([self._norm(self._embed(batch), self._token_norm), normed], dim=1)
        stream = normed if self._norm_before_residual else features.clone(memory_format=torch.contiguous_format)
        return self._run_layers(stream, batch, cache, joined)

    def feedback(self, y: Tensor) -> Tensor:
        return y if self._feedback_norm is None else self._norm(y, self._feedback_norm)

    def logits(self, y: Tensor, lm_head: PackedLinear | None = None) -> Tensor:
        return self._logits(y, self._head_norm, lm_head)


class BlockHead(Head):
    """The DFlash head, which drafts a whole block in one pass.

    A block is the newest token (the anchor) followed by masks. It attends to itself and to the target's states.

    Attributes:
        block_size: The rows of a block, the anchor included.
        num_drafts: The positions after the anchor that one block predicts.
    """

    def __init__(self, config: DFlashConfig, reader: WeightReader, binding: TargetBinding) -> None:
        settings = zip(config.prefixes, config.decoder.windows, config.bidirectional, strict=True)
        super().__init__(binding, [reader.layer(name, window, bidirectional=both) for name, window, both in settings])
        self.block_size = config.block_size
        self.num_drafts = config.block_size - (not config.sample_from_anchor)
        self._mask_token, self._mask_embedding = config.mask_token, config.mask_embedding
        self._fc = reader.linear("fc")
        self._context_norm, self._head_norm = reader.norm("hidden_norm"), reader.norm("norm")
        self._embedding_scale, self._logit_cap = config.embedding_scale or binding.embedding_scale, config.logit_cap
        self.rescorer: Rescorer | None = config.extras and config.extras.rescorer(reader, binding.token_ids)
        self._convolutions = [
            [
                BlockConvolution(self._ops, reader, f"{prefix}.{part}_conv", self.block_size)
                for part in ("attention", "mlp")
            ]
            for prefix in (config.prefixes if config.extras and config.extras.kernel_size else ())
        ]
        # Context rows are never queries, so a second copy without the query matrix saves most of their cost.
        self._context_kv = [
            reader.linear(f"{prefix}.self_attn.k_proj", f"{prefix}.self_attn.v_proj") for prefix in config.prefixes
        ]

    def store_context(self, aux_states: Tensor, batch: Batch, cache: KvCache) -> None:
        """Cache keys and values made from the target's [rows, taps, hidden] states, at these rows' own slots."""
        context, angles = self._ops.linear(aux_states.flatten(1).contiguous(), self._fc), self._angles(batch)
        for index, layer in enumerate(self._layers):
            keys_and_values = self._ops.linear(context, self._context_kv[index], self._context_norm)
            self._ops.rope_and_store(keys_and_values, angles, layer.qk_norms, batch, cache.layers[index])

    def block(self, anchor: int) -> list[int]:
        return [anchor, *[self._mask_token] * (self.block_size - 1)]

    def draft(self, batch: Batch, cache: KvCache) -> Tensor:
        return self.logits(self.forward(batch, cache))

    def forward(self, batch: Batch, cache: KvCache) -> Tensor:
        """Run one whole block for each sequence."""
        x = self._binding.embed(batch.tokens) * self._embedding_scale
        if self._mask_embedding is not None:
            x.unflatten(0, (-1, self.block_size))[:, 1:] = self._mask_embedding
        return self._run_convolved(x, batch, cache) if self._convolutions else self._run_layers(x, batch, cache)

    def _run_convolved(self, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        ops, angles = self._ops, self._angles(batch)
        for layer, kv, (attention, mlp) in zip(self._layers, cache.layers, self._convolutions, strict=True):
            assert layer.attention_norm is not None
            before, after = attention.kernels(normed := ops.norm(x, layer.attention_norm))
            qkv = ops.linear(attention(normed, before), layer.qkv)
            queries = ops.rope_and_store(qkv, angles, layer.qk_norms, batch, kv)
            attended = ops.attend(queries, batch, kv, kv.head_dim**-0.5, layer.window, layer.bidirectional)
            x = x + attention(ops.linear(attended, layer.out), after)
            before, after = mlp.kernels(normed := ops.norm(x, layer.mlp_norm))
            x = x + mlp(ops.linear(layer.inner(ops, mlp(normed, before), None), layer.down), after)
        return x

    def hidden(self, y: Tensor) -> Tensor:
        """[sequences, num_drafts, hidden]: what the LM head reads."""
        return self._norm(y, self._head_norm).unflatten(0, (-1, self.block_size))[:, -self.num_drafts :]

    def logits(self, y: Tensor, lm_head: PackedLinear | None = None) -> Tensor:
        """[sequences, num_drafts, draft vocabulary]"""
        y = y.unflatten(0, (-1, self.block_size))[:, -self.num_drafts :]
        logits = self._logits(y.flatten(0, 1).contiguous(), self._head_norm, lm_head).unflatten(0, y.shape[:2])
        return (logits / self._logit_cap).tanh() * self._logit_cap if self._logit_cap else logits
