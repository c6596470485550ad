"""Turning a checkpoint's tensors into a back end's layers."""

from collections.abc import Collection
from typing import Protocol, cast

import torch
from torch import Tensor

from outrider.models.cut import WHOLE, CutCheckpoint, take
from outrider.models.layer import DecoderLayer
from outrider.models.spec import DecoderSpec
from outrider.models.split_ops import SplitOps
from outrider.ops import Norm, Ops, Weights
from outrider.ops.grids import down_type, head_type
from outrider.ops.interface import table_copy

_BY_INPUTS = ("o_proj", "down_proj")
_HEADS = ("lm_head", "embed_tokens")


class NamedTensors(Protocol):
    """A checkpoint, or weights that are being trained."""

    @property
    def tensors(self) -> Collection[str]: ...

    def load(self, name: str) -> Tensor: ...


class WeightReader:
    """Names are those of modules, without ".weight" or ".bias". A `CutCheckpoint` needs `SplitOps`."""

    def __init__(self, checkpoint: NamedTensors, spec: DecoderSpec, ops: Ops, weight_type: str) -> None:
        self._checkpoint, self._spec, self._ops, self._weight_type = checkpoint, spec, ops, weight_type
        self._cut = checkpoint.cut if isinstance(checkpoint, CutCheckpoint) else WHOLE
        self.num_packed_bytes = 0

    def layer(
        self, prefix: str, window: int, input_norm: str | None = "input_layernorm", both_ways: bool = False
    ) -> DecoderLayer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qk_norms = (self.norm(f"{attention}.q_norm"), self.norm(f"{attention}.k_norm")) if self._spec.qk_norm else None
        return DecoderLayer(
            attention_norm=self.norm(f"{prefix}.{input_norm}") if input_norm else None,
            qkv=self.linear(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            qk_norms=qk_norms,
            window=window,
            both_ways=both_ways,
            out=self.linear(f"{attention}.o_proj"),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True),
            down=self.linear(f"{mlp}.down_proj", weight_type=self._down_type(mlp)),
        )

    def norm(self, name: str) -> Norm:
        gain = self._checkpoint.load(f"{name}.weight").to(self._ops.device, torch.float32, copy=True)
        return Norm(gain, float(self._spec.norm_eps))

    def linear(self, *names: str, gated: bool = False, weight_type: str | None = None) -> Weights:
        biases = [self._load_own(f"{name}.bias") for name in names if f"{name}.bias" in self._checkpoint.tensors]
        weight_type = weight_type or (head_type(self._weight_type) if names[0].endswith(_HEADS) else self._weight_type)
        weights = self._ops.pack([self._load_own(f"{name}.weight") for name in names], weight_type, biases, gated)
        self.num_packed_bytes += weights.data.nbytes
        return weights if self._cut.size == 1 else self._as_part(names[0], weights)

    def embedding(self, name: str, rows: range | None = None) -> Tensor:
        table = self._checkpoint.load(f"{name}.weight")
        return table_copy(table if rows is None else take(table, rows), self._weight_type, self._ops.device)

    def _down_type(self, mlp: str) -> str:
        return down_type(self._weight_type, (self._load_own(f"{mlp}.{name}_proj.weight") for name in ("gate", "up")))

    def _load_own(self, name: str) -> Tensor:
        tensor, cut, head_dim = self._checkpoint.load(name), self._cut, self._spec.head_dim
        if cut.size == 1:
            return tensor
        module = name.split(".")[-2]
        axis = int(module in _BY_INPUTS)
        if axis == tensor.ndim:  # a bias, which must enter the sum once
            return torch.zeros_like(tensor) if cut.rank else tensor
        if module in ("q_proj", "k_proj", "v_proj", "o_proj"):
            return take(tensor, cut.heads(tensor.shape[axis] // head_dim, head_dim), axis)
        if module in ("gate_proj", "up_proj", "down_proj"):
            return take(tensor, cut.inner(tensor.shape[axis]), axis)
        return take(tensor, cut.spans(len(tensor))[cut.rank]) if self._is_split_head(module) else tensor

    def _as_part(self, name: str, own: Weights) -> Weights:
        ops, module = cast(SplitOps, self._ops), name.rpartition(".")[2]
        if self._is_split_head(module):
            return ops.head(own, self._cut.spans(len(self._checkpoint.load(f"{name}.weight"))))
        return ops.summed(own) if module in _BY_INPUTS else own

    def _is_split_head(self, module: str) -> bool:
        return module in _HEADS and not self._cut.whole_tables
