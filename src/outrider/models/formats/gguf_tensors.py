"""From a GGUF file's tensors to those of the original model: their names, and undoing what the converter did."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outrider.models.formats.gguf_file import GgufFile, GgufTensor
from outrider.models.weights import TensorInfo
from outrider.ops.stored import StoredMatrix, StoredTensor

_Load = Callable[[], Tensor]


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


# GGUF's name of a module, and Transformers'. A name that starts with a dot is a tensor's, and not a module's.
_OUTER = _pairs("""token_embd=model.embed_tokens output_norm=model.norm output=lm_head
    token_embd_norm=model.embedding_norm
    per_layer_token_embd=model.embed_tokens_per_layer per_layer_model_proj=model.per_layer_model_projection
    per_layer_proj_norm=model.per_layer_projection_norm""")
_HEAD_OUTER = _pairs("token_embd=embed_tokens output_norm=norm output=lm_head fc=fc d2t=.d2t")
_IN_LAYER = _pairs("""attn_norm=input_layernorm ffn_norm=post_attention_layernorm
    post_attention_norm=post_attention_layernorm
    attn_q=self_attn.q_proj attn_k=self_attn.k_proj attn_v=self_attn.v_proj attn_output=self_attn.o_proj
    attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm attn_sinks=.self_attn.sinks attn_norm_2=hidden_norm
    attn_q_a=self_attn.q_a_proj attn_q_b=self_attn.q_b_proj attn_q_a_norm=self_attn.q_a_layernorm
    attn_kv_a_mqa=self_attn.kv_a_proj_with_mqa attn_kv_a_norm=self_attn.kv_a_layernorm attn_kv_b=self_attn.kv_b_proj
    ffn_gate=mlp.gate_proj ffn_up=mlp.up_proj ffn_down=mlp.down_proj
    ffn_gate_inp=mlp.gate exp_probs_b=.mlp.gate.e_score_correction_bias
    ffn_gate_up_exps=.mlp.experts.gate_up_proj ffn_down_exps=.mlp.experts.down_proj
    ffn_gate_shexp=mlp.shared_experts.gate_proj ffn_up_shexp=mlp.shared_experts.up_proj
    ffn_down_shexp=mlp.shared_experts.down_proj
    nextn.eh_proj=eh_proj nextn.enorm=enorm nextn.hnorm=hnorm nextn.shared_head_norm=shared_head.norm
    nextn.embed_tokens=embed_tokens nextn.shared_head_head=shared_head.head""")
_QWEN = _pairs("""ffn_gate_shexp=mlp.shared_expert.gate_proj ffn_up_shexp=mlp.shared_expert.up_proj
    ffn_down_shexp=mlp.shared_expert.down_proj ffn_gate_inp_shexp=mlp.shared_expert_gate
    attn_qkv=linear_attn.in_proj_qkv attn_gate=linear_attn.in_proj_z ssm_in=linear_attn.in_proj_qkvz
    ssm_beta=linear_attn.in_proj_b ssm_alpha=linear_attn.in_proj_a ssm_ba=linear_attn.in_proj_ba
    ssm_conv1d=linear_attn.conv1d ssm_a=.linear_attn.A_log ssm_dt=.linear_attn.dt_bias ssm_norm=linear_attn.norm
    ssm_out=linear_attn.out_proj""")
_GEMMA = _pairs("""ffn_norm=pre_feedforward_layernorm post_ffw_norm=post_feedforward_layernorm
    pre_ffw_norm_2=pre_feedforward_layernorm_2 post_ffw_norm_1=post_feedforward_layernorm_1
    post_ffw_norm_2=post_feedforward_layernorm_2 layer_output_scale=.layer_scalar inp_gate=per_layer_input_gate
    proj=per_layer_projection post_norm=post_per_layer_input_norm ffn_gate_inp=router.proj
    ffn_gate_inp.scale=.router.scale ffn_down_exps.scale=.router.per_expert_scale
    ffn_gate_up_exps=.experts.gate_up_proj ffn_down_exps=.experts.down_proj""")
_GPT_OSS = _pairs("""ffn_gate_inp=mlp.router ffn_gate_up_exps.bias=.mlp.experts.gate_up_proj_bias
    ffn_down_exps.bias=.mlp.experts.down_proj_bias""")
_GRANITE = _pairs("""ffn_gate_inp=block_sparse_moe.router ffn_gate_up_exps=.block_sparse_moe.experts.gate_up_proj
    ffn_down_exps=.block_sparse_moe.experts.down_proj ffn_gate_up_shexp=shared_mlp.input_linear
    ffn_down_shexp=shared_mlp.output_linear ffn_gate_up=shared_mlp.input_linear ffn_down=shared_mlp.output_linear
    ssm_in=mamba.in_proj ssm_conv1d=mamba.conv1d ssm_a=.mamba.A_log ssm_d=.mamba.D ssm_dt=.mamba.dt_bias
    ssm_norm=mamba.norm ssm_out=mamba.out_proj""")
_LFM2 = _pairs("""attn_norm=operator_norm ffn_norm=ffn_norm attn_output=self_attn.out_proj
    attn_q_norm=self_attn.q_layernorm attn_k_norm=self_attn.k_layernorm
    ffn_gate=feed_forward.w1 ffn_up=feed_forward.w3 ffn_down=feed_forward.w2 ffn_gate_inp=feed_forward.gate
    exp_probs_b=.feed_forward.expert_bias ffn_gate_up_exps=.feed_forward.experts.gate_up_proj
    ffn_down_exps=.feed_forward.experts.down_proj
    shortconv.conv=conv.conv shortconv.in_proj=conv.in_proj shortconv.out_proj=conv.out_proj""")
_BY_FAMILY = {
    "qwen": _QWEN,
    "gemma": _GEMMA,
    "gpt_oss": _GPT_OSS,
    "granitemoe": _GRANITE,
    "lfm2": _LFM2,
    "phi3": _pairs("attn_qkv=self_attn.qkv_proj ffn_up=mlp.gate_up_proj"),
}
_QWEN_MTP = _pairs("eh_proj=fc enorm=pre_fc_norm_embedding hnorm=pre_fc_norm_hidden shared_head.norm=norm")

_PAIRS_ROTATED = (
    "llama",
    "mistral3",
    "smollm3",
    "granite",
    "granitemoe",
    "granitehybrid",
    "eagle3",
)  # RoPE turns neighbours
_QWEN_HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_VECTORS = re.compile(r"norm|\.bias$|\.scale$|ssm_[ad]$|_scale\.|sinks|conv1d|shortconv\.conv|inp_shexp|^d2t$")


def map_tensors(file: GgufFile, config: dict[str, Any]) -> dict[str, TensorInfo]:
    return _Mapper(file, config).tensors()


class _Mapper:
    """Its steps replace the function that loads each tensor, under GGUF's name. Matrices stay in their types."""

    def __init__(self, file: GgufFile, config: dict[str, Any]) -> None:
        self._file, self._config, self._architecture = file, config, file.settings["general.architecture"]
        self._loads: dict[str, _Load] = {
            name: tensor.values if _VECTORS.search(name) or len(tensor.shape) < 2 else tensor.matrix
            for name, tensor in file.tensors.items()
            if name not in _IN_CONFIG
        }

    def tensors(self) -> dict[str, TensorInfo]:
        self._undo_common_changes()
        if self._architecture in _QWEN_HYBRIDS:
            self._undo_linear_attention()
        self._join_experts()
        self._join(r"attn_(k_b|v_b)\.weight", ("k_b", "v_b"), "kv_b", _latent_expansion)
        described = {}
        for name, load in self._loads.items():
            tensor = load()  # A matrix is only described by this, and the other tensors are small.
            described[self._renamed(name)] = TensorInfo(
                tuple(tensor.shape), tensor.dtype, self._file.path, compute=load
            )
        return described

    def _change(self, pattern: str, change: Callable[[Tensor], Tensor]) -> None:
        for name, load in self._loads.items():
            if re.search(pattern, name):
                self._loads[name] = partial(_call, change, load)

    def _join(self, pattern: str, parts: tuple[str, str], whole: str, join: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Replace each two tensors whose names differ in the pattern's group, which holds one of the `parts`."""
        for name in list(self._loads):
            if (found := re.search(pattern, name)) and found[1] == parts[0]:
                before, after = name[: found.start(1)], name[found.end(1) :]
                loads = [self._loads.pop(f"{before}{part}{after}") for part in parts]
                self._loads[f"{before}{whole}{after}"] = partial(_call, join, *loads)

    def _undo_common_changes(self) -> None:
        config = self._config
        if self._architecture in _PAIRS_ROTATED:
            self._change(r"attn_[qk]\.", lambda x: _regrouped(x, config["head_dim"] // 2, 2))
        if self._architecture in ("gemma3", *_QWEN_HYBRIDS):
            self._change(r"(?<!ssm_)norm\.weight", lambda x: x.float() - 1)
        self._change(r"ssm_a$", lambda x: x.float().neg().log())
        self._change(r"ssm_[ad]$|ssm_norm", torch.flatten)
        self._change(r"(ssm_conv1d|shortconv\.conv)\.weight", lambda x: x[:, None])
        self._change(r"ffn_gate_inp_shexp", lambda x: x.view(1, -1))
        self._change(r"^d2t$", lambda x: x - torch.arange(len(x)))  # from ids to offsets

    def _undo_linear_attention(self) -> None:
        config = self._config
        key_heads, value_width = config["linear_num_key_heads"], config["linear_value_head_dim"]
        group, num_keys = config["linear_num_value_heads"] // key_heads, key_heads * config["linear_key_head_dim"]
        sizes = [num_keys, num_keys, key_heads * group * value_width]
        if self._architecture == "qwen3next":  # Transformers has each key head's four parts together.
            self._join(
                r"\.(attn_qkv|attn_gate)\.",
                ("attn_qkv", "attn_gate"),
                "ssm_in",
                lambda qkv, z: torch.cat(
                    [part.unflatten(0, (key_heads, -1)) for part in (*qkv.split(sizes), z)], 1
                ).flatten(0, 1),
            )
            return
        for name in [name for name in self._loads if re.search(r"attn_qkv_gate|ssm_beta_alpha", name)]:
            load, is_qkv = self._loads.pop(name), "attn" in name
            for index, part in enumerate(("attn_qkv", "attn_gate") if is_qkv else ("ssm_beta", "ssm_alpha")):
                edge = sum(sizes) if is_qkv else key_heads * group
                self._loads[f"{name.rsplit('.', 2)[0]}.{part}.weight"] = partial(_part, load, edge, index)
        # The file has the first value head of every key head, then every second one, and so on.
        self._change(r"ssm_(a$|dt|alpha|beta)", lambda x: _regrouped(x, group, key_heads))
        by_key_head = partial(_regrouped, outer=group, inner=key_heads, unit=value_width)
        self._change(r"attn_gate\.", by_key_head)
        self._change(r"attn_qkv\.|ssm_conv1d", lambda x: torch.cat([x[: 2 * num_keys], by_key_head(x[2 * num_keys :])]))
        if group > 1:
            order = by_key_head(torch.arange(sizes[2])).argsort().int()
            outputs = {name: tensor for name, tensor in self._file.tensors.items() if "ssm_out" in name}
            self._loads |= {name: partial(GgufTensor.matrix, tensor, order) for name, tensor in outputs.items()}

    def _join_experts(self) -> None:
        family = self._config["model_type"]
        if family == "gpt_oss":  # It interleaves the two halves, and has the inputs before the outputs.
            self._join(
                r"ffn_(gate|up)_exps", ("gate", "up"), "gate_up", lambda *both: torch.stack(both, 2).flatten(1, 2)
            )
            self._change(r"_exps\.weight", lambda x: x.transpose(1, 2))
        else:
            pattern = (
                r"ffn_(gate|up)(_exps|_shexp)?\.weight"
                if family.startswith("granitemoe")
                else r"ffn_(gate|up)_exps\.weight"
            )
            self._join(pattern, ("gate", "up"), "gate_up", lambda *both: torch.cat(both, -2))

    def _renamed(self, name: str) -> str:
        is_head, depth = self._architecture in ("eagle3", "dflash"), self._config["num_hidden_layers"]
        names, prefix, index = _HEAD_OUTER if is_head else _OUTER, "", -1
        names = names | {"enc.output_norm": "input_norm" if self._architecture == "eagle3" else "hidden_norm"}
        rest = name
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            own = next((own for family, own in _BY_FAMILY.items() if self._config["model_type"].startswith(family)), {})
            index, rest, names = int(found[1]), found[2], _IN_LAYER | own
            prefix = f"{'' if is_head else 'model.'}layers.{index}."
        module, _, suffix = (rest, "", "") if rest in names else rest.rpartition(".")
        if module not in names or (names[module][0] == "." and suffix not in ("", "weight", "bias")):
            raise ValueError(
                f"{self._file.path} holds tensor {name}, which has no place in its model; use the original model"
            )
        if index >= depth and self._architecture in _QWEN_HYBRIDS:
            if names[module] in _QWEN_MTP:
                return f"mtp.{_QWEN_MTP[names[module]]}.{suffix}"
            prefix = f"mtp.layers.{index - depth}."
        return prefix + (names[module][1:] if names[module][0] == "." else f"{names[module]}.{suffix}")


def _call(function: Callable[..., Tensor], *loads: _Load) -> Tensor:
    return function(*(load() for load in loads))


def _part(load: _Load, edge: int, index: int) -> Tensor:
    return load().tensor_split([edge])[index]


def _regrouped(x: Tensor, outer: int, inner: int, unit: int = 1) -> Tensor:
    """Within each run of rows that lie as [outer, inner, unit], put them as [inner, outer, unit]."""
    return x.index_select(0, torch.arange(len(x)).view(-1, outer, inner, unit).transpose(1, 2).flatten())


def _latent_expansion(keys: Tensor, values: Tensor) -> Tensor:
    """MLA's one matrix. The file's half for the keys is transposed, so the two have no type in common but a float."""
    num_heads, rank, key_width = keys.shape
    kinds = {matrix.kind for half in (keys, values) for matrix in half.matrices}  # type: ignore[attr-defined]

    def read() -> Tensor:
        return torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)

    kind = "float32" if "float32" in kinds else "float16"
    return StoredTensor.of(StoredMatrix(kind, num_heads * (key_width + values.shape[1]), rank, read))
