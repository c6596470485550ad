"""Gemma 4's assistant: a few layers that have queries of their own, and attend to the target's keys and values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads.head_source import own_type
from outrider.models.loader import ModelLoader
from outrider.models.sharding import ShardingError, ShardSpec
from outrider.ops import Norm, Ops, PackedLinear
from outrider.ops.cpu import packed_bytes
from outrider.ops.quantize import head_type
from outrider.ops.stored import dense

_EMBEDDING, _LM_HEAD, _ORDERING = "model.embed_tokens.weight", "lm_head.weight", "masked_embedding.token_ordering"
_REMEDY = "use the assistant that was published for this model"


def is_assistant(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


class AssistantSource:
    """An assistant's checkpoint, checked against its target and ready to load.

    Attributes:
        target_layers: For each layer, the layer of the target's cache that it reads.
    """

    def __init__(self, checkpoint: Checkpoint, target: ModelLoader) -> None:
        import transformers  # It takes seconds to import, and the native decoder does without it.

        self.name, self.checkpoint, self.taps = checkpoint.name, checkpoint, (target.spec.num_layers,)
        if not str(target.checkpoint.config.get("model_type")).startswith("gemma4"):
            raise ValueError("it is a Gemma 4 assistant, but the target is no Gemma 4 model; use drafter 'auto'")
        try:
            self.config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
            with torch.device("meta"):
                module = transformers.AutoModelForCausalLM.from_config(self.config)
            self.rotary = type(module.model.rotary_emb)(self.config.text_config)
        except Exception as error:  # each config class has checks of its own
            raise ValueError(f"config.json was refused by Transformers ({error}); correct it") from None
        self.activation = module.model.layers[0].mlp.act_fn
        own, theirs = (
            (self.config.backbone_hidden_size, module.vocab_size),
            (target.spec.hidden_size, target.spec.vocab_size),
        )
        if own != theirs:
            raise ValueError(f"it needs a target whose width and vocabulary are {own}, not {theirs}; {_REMEDY}")
        shape = target.cache_shape("float32")
        self.target_layers = [_target_layer(layer.self_attn, shape) for layer in module.model.layers]

        self.lm_head_name = _EMBEDDING if self.config.tie_word_embeddings else _LM_HEAD
        self._shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items() if name != _ORDERING}
        del self._shapes[_LM_HEAD if self.config.tie_word_embeddings else _EMBEDDING]
        checkpoint.require(self._shapes, ignore=[_ORDERING, _EMBEDDING, _LM_HEAD])
        self.num_parameters = sum(torch.Size(shape).numel() for shape in self._shapes.values())
        self.clusters = self._read_clusters(module.vocab_size) if self.config.use_ordered_embeddings else None

    def _read_clusters(self, vocab_size: int) -> Tensor:
        """[centroids, tokens of each]"""
        if _ORDERING not in self.checkpoint.tensors:
            raise self.checkpoint.missing([_ORDERING])
        order, count = self.checkpoint.load(_ORDERING).long(), self.config.num_centroids
        if not 0 < self.config.centroid_intermediate_top_k <= count or vocab_size % count:
            raise ValueError(f"its num_centroids or centroid_intermediate_top_k does not fit its tokens; {_REMEDY}")
        if not torch.equal(order.sort().values, torch.arange(vocab_size)):
            raise ValueError(f"its {_ORDERING} does not list each token once; {_REMEDY}")
        return order.view(count, -1)

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape:
        return CacheShape((), kv_dtype)

    def weight_bytes(self, weight_type: str) -> int:
        matrices, bits = (shape for shape in self._shapes.values() if len(shape) == 2), self.checkpoint.bits.matrices
        table_bytes = 0 if self.clusters is None else self.checkpoint.tensors[self.lm_head_name].num_bytes
        return table_bytes + sum(
            packed_bytes(*shape, own_type(self.checkpoint, weight_type), bits) for shape in matrices
        )

    def load(self, ops: Ops, target: Model, weight_type: str) -> "Assistant":
        return Assistant(self, ops, target, own_type(self.checkpoint, weight_type))

    def for_shard(self, shard: ShardSpec) -> "AssistantSource":
        raise ShardingError("an assistant is not divided")


def _target_layer(attention: Any, shape: CacheShape) -> int:
    """The last layer of the target's cache that has a sliding window if this one does, or else has none."""
    windows = shape.windows or (0,) * len(shape.layers)
    index = max((i for i, window in enumerate(windows) if bool(window) == attention.is_sliding), default=None)
    num_kv_heads = attention.config.num_attention_heads // attention.num_key_value_groups
    if index is None or shape.layers[index] != (num_kv_heads, attention.head_dim):
        raise ValueError(
            f"the target has no {attention.layer_type} layer with {num_kv_heads} KV heads of width "
            f"{attention.head_dim} for it to read; {_REMEDY}"
        )
    return index


class _AssistantLayer(NamedTuple):
    kind: str  # Transformers' layer type, which decides the RoPE settings
    target_layer: int
    norms: Sequence[Norm]  # before and after attention, and before and after the MLP
    query: PackedLinear
    query_norm: Norm
    out: PackedLinear
    gate_up: PackedLinear
    down: PackedLinear
    scale: float


class Assistant:
    """It stores no keys, so a draft knows the drafts before it only through the state that it is given."""

    def __init__(self, source: AssistantSource, ops: Ops, target: Model, weight_type: str) -> None:
        self.taps, self.streamed_bytes = source.taps, 0
        self._source, self._ops, self._target, self._weight_type = source, ops, target, weight_type
        self._rotary, self._norm = source.rotary.to(ops.device), self._read_norm("model.norm")
        self._pre, self._post = self._pack("pre_projection"), self._pack("post_projection")
        self._layers = [self._read_layer(index) for index in range(len(source.target_layers))]
        if source.clusters is None:
            self._head = self._pack(source.lm_head_name.removesuffix(".weight"), weight_type=head_type(weight_type))
        else:
            self._head = self._pack("masked_embedding.centroids", weight_type=head_type(weight_type))
            self._clusters = source.clusters.to(ops.device)
            self._table = dense(source.checkpoint.load(source.lm_head_name))[source.clusters].to(ops.device)

    def features(self, states: Tensor) -> Tensor:
        """The input state of a root, from the [rows, hidden] states that leave the target's last layer."""
        return self._target.final_norm(states)

    def forward(self, batch: Batch, states: Tensor, cache: KvCache) -> tuple[Tensor, Tensor]:
        """Return the input of `logits`, and the states for the next drafts.

        Each segment is one row in the slot of the target's last cached token, and is rotated as the token after it.
        """
        ops, embedded = self._ops, self._target.embed(batch.tokens.long()).float() * self._target.embedding_scale
        x, window_batch = ops.linear(torch.cat([embedded, states], 1), self._pre), cache.window_batch(batch)
        angles = {kind: self._rotary(x, batch.positions[:, None] + 1, kind) for kind in self._rotary.layer_types}
        for layer in self._layers:
            kv, (cos, sin) = cache.layers[layer.target_layer], angles[layer.kind]
            queries = ops.norm(
                ops.linear(x, layer.query, layer.norms[0]).view(len(x), -1, kv.head_dim), layer.query_norm
            )
            first, second = queries.chunk(2, -1)
            queries = (queries * cos + torch.cat([-second, first], -1) * sin).flatten(1)
            own = window_batch if cache.in_window_pages[layer.target_layer] else batch
            # The root is part of the window, but has no keys yet.
            window = cache.shape.windows[layer.target_layer]
            attended = ops.attend(queries, own, kv, 1.0, window and max(window - 1, 1))
            x = x + ops.norm(ops.linear(attended, layer.out), layer.norms[1])
            gate, up = ops.linear(x, layer.gate_up, layer.norms[2]).chunk(2, 1)
            x = (x + ops.norm(ops.linear(self._source.activation(gate) * up, layer.down), layer.norms[3])) * layer.scale
        hidden = ops.norm(x, self._norm)
        return hidden, ops.linear(hidden, self._post)

    def logits(self, hidden: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """Each row's [1, columns] logits. With centroids, they cover the best clusters, whose tokens are given too."""
        scores = self._ops.linear(hidden, self._head)
        if self._source.clusters is None:
            return [(row, None) for row in scores.split(1)]
        chosen = scores.topk(self._source.config.centroid_intermediate_top_k).indices
        return [
            (state[None] @ self._table[best].flatten(0, 1).float().T, self._clusters[best].flatten())
            for state, best in zip(hidden, chosen, strict=True)
        ]

    def _read_layer(self, index: int) -> _AssistantLayer:
        prefix, places = f"model.layers.{index}", ("input", "post_attention", "pre_feedforward", "post_feedforward")
        return _AssistantLayer(
            kind=self._source.config.text_config.layer_types[index],
            target_layer=self._source.target_layers[index],
            norms=[self._read_norm(f"{prefix}.{place}_layernorm") for place in places],
            query=self._pack(f"{prefix}.self_attn.q_proj"),
            query_norm=self._read_norm(f"{prefix}.self_attn.q_norm"),
            out=self._pack(f"{prefix}.self_attn.o_proj"),
            gate_up=self._pack(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
            down=self._pack(f"{prefix}.mlp.down_proj"),
            scale=float(self._source.checkpoint.load(f"{prefix}.layer_scalar")),
        )

    def _read_norm(self, name: str) -> Norm:
        gain = self._source.checkpoint.load(f"{name}.weight").to(self._ops.device, torch.float32, copy=True)
        return Norm(gain, self._source.config.text_config.rms_norm_eps)

    def _pack(self, *names: str, weight_type: str | None = None) -> PackedLinear:
        checkpoint = self._source.checkpoint
        biases = [checkpoint.load(f"{name}.bias") for name in names if f"{name}.bias" in checkpoint.tensors]
        parts = [checkpoint.load(f"{name}.weight") for name in names]
        weights = self._ops.pack(parts, weight_type or self._weight_type, biases)
        self.streamed_bytes += weights.data.nbytes
        return weights
