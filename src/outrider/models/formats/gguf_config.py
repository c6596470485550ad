"""From a GGUF file's settings to the config.json of the model that it was converted from."""

import math
from collections.abc import Callable
from typing import Any

import torch

from outrider.models.formats.gguf_file import GgufFile

Config = dict[str, Any]

_REQUIRED = object()
_MAX_LAYERS = 4096
_LLAMA3_POSITIONS = 8192
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Settings:
    """A file's settings, by their names without the architecture's prefix."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.tensors = file, file.tensors
        self.architecture = str(file.settings.get("general.architecture"))

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.file.settings.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"{self.file.path} lacks the setting {self.architecture}.{key}; convert the model again")
        return value

    @property
    def num_layers(self) -> int:
        """Not counting MTP layers."""
        if not 0 < (count := self("block_count") - self("nextn_predict_layers", 0)) <= _MAX_LAYERS:
            raise ValueError(f"{self.file.path} claims {count:,} layers; convert the model again")
        return count

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers

    def has(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def layer_types(self, period: int, usual: str) -> list[str]:
        """Every `period`-th layer has full attention, unless the file has a pattern of its own."""
        pattern = (
            self("attention.sliding_window_pattern", period)
            if usual == _SLIDING
            else self("attention.recurrent_layers", period)
        )
        flags = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(self.num_layers)]
        return [usual if flag else _FULL for flag in flags[: self.num_layers]]


def read_config(settings: Settings) -> Config:
    if (reader := _READERS.get(settings.architecture)) is None:
        raise ValueError(
            f"{settings.file.path} holds the architecture {settings.architecture[:100]!r}, which is not read "
            f"from GGUF; use the original model, or a file of {', '.join(_READERS)}"
        )
    return _common(settings) | reader(settings)


def _common(s: Settings) -> Config:
    num_heads, width = max(s.by_layer("attention.head_count")), s("embedding_length")
    head_dim, table = s("attention.key_length", width // num_heads), s.tensors.get("token_embd.weight")
    config = {
        "hidden_size": width,
        "intermediate_size": s.by_layer("feed_forward_length", 0)[0],
        "num_hidden_layers": s.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(s.by_layer("attention.head_count_kv", num_heads)),
        "head_dim": head_dim,
        "max_position_embeddings": s("context_length"),
        "rms_norm_eps": float(f"{s('attention.layer_norm_rms_epsilon', 1e-5):.6g}"),
        "tie_word_embeddings": "output.weight" not in s.tensors,
        "attention_bias": s.has("attn_q.bias"),
        "rope_parameters": _rope(s, head_dim),
        "num_nextn_predict_layers": s("nextn_predict_layers", 0) if s.has("nextn.eh_proj.weight") else 0,
        "pad_token_id": None,
        "dtype": "float32",
    }
    return config | ({"vocab_size": table.shape[0]} if table else {})


def _rope(s: Settings, head_dim: int) -> Config:
    factor = s("rope.scaling.factor", s("rope.scale_linear", 0))  # The oldest files give only this.
    rope = {
        "rope_type": s("rope.scaling.type", "none" if factor in (0, 1) else "linear").replace("none", "default"),
        "rope_theta": s("rope.freq_base", 1e4),
    }
    if (rotated := s("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    if "rope_factors_long.weight" in s.tensors:
        rope |= {
            f"{kind}_factor": s.tensors[f"rope_factors_{kind}.weight"].values().tolist() for kind in ("long", "short")
        }
        original = s("rope.scaling.original_context_length")
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
    if "rope_freqs.weight" in s.tensors and s.architecture != "gemma4":
        return rope | _llama3_rope(s, rope["rope_theta"])
    names = dict[str, str]()
    rope |= {"factor": factor} if factor and rope["rope_type"] != "default" else {}
    if rope["rope_type"] == "yarn":
        names |= {"original_max_position_embeddings": "original_context_length", "attention_factor": "yarn_attn_factor"}
        names |= {name: f"yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")}
    return rope | {name: value for name, key in names.items() if (value := s(f"rope.scaling.{key}", None)) is not None}


def _llama3_rope(s: Settings, base: float) -> Config:
    """The file has only each frequency's divisor. Those between 1 and the greatest give the other settings."""
    divisors = s.tensors["rope_freqs.weight"].values().double()
    turns = _LLAMA3_POSITIONS / (2 * math.pi * base ** (torch.arange(len(divisors)).double() / len(divisors)))
    if (factor := float(divisors.max())) == 1:
        return {}
    kept = (1 / divisors - 1 / factor) / (1 - 1 / factor)
    between, candidates = (kept > 0) & (kept < 1), [(1.0, 4.0)]
    if between.sum() > 1:
        xs, ys = turns[between], kept[between]
        span = float((xs[0] - xs[-1]) / (ys[0] - ys[-1]))
        candidates.append((low := float(xs[0] - ys[0] * span), low + span))
    for low, high in candidates:
        if torch.allclose(((turns - low) / (high - low)).clamp(0, 1), kept, atol=1e-4):
            found = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "original_max_position_embeddings": _LLAMA3_POSITIONS, **found}
    raise ValueError(f"{s.file.path} scales RoPE by rope_freqs that are not Llama 3's; use the original model")


def _experts(s: Settings, count_key: str) -> Config:
    return {
        count_key: s("expert_count"),
        "num_experts_per_tok": s("expert_used_count"),
        "moe_intermediate_size": s("expert_feed_forward_length", None),
    }


def _llama(s: Settings) -> Config:
    if s("expert_count", 0):
        return {"model_type": "mixtral", **_experts(s, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": s.has("ffn_up.bias")}


def _mistral3(s: Settings) -> Config:
    if (beta := s("attention.temperature_scale", None)) is None:
        return _llama(s)
    own = dict.fromkeys(("mscale", "mscale_all_dim"), s("rope.scaling.yarn_log_multiplier", 1.0))
    rope = _common(s)["rope_parameters"] | own | {"llama_4_scaling_beta": round(beta, 6)}
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _qwen_moe(s: Settings) -> Config:
    dense = [index for index in range(s.num_layers) if f"blk.{index}.ffn_up.weight" in s.tensors]
    shared = {"shared_expert_intermediate_size": s("expert_shared_feed_forward_length", 0)}
    return (
        _experts(s, "num_experts") | shared | {"norm_topk_prob": s.architecture != "qwen2moe", "mlp_only_layers": dense}
    )


def _qwen_hybrid(s: Settings) -> Config:
    num_heads, rope = s("ssm.time_step_rank"), _common(s)["rope_parameters"]
    if sections := s("rope.dimension_sections", None):
        rope["mrope_section"] = sections[:3]
    return {
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope,
        "layer_types": s.layer_types(s("full_attention_interval", 4), _LINEAR),
        "linear_conv_kernel_dim": s("ssm.conv_kernel"),
        "linear_key_head_dim": s("ssm.state_size"),
        "linear_num_key_heads": s("ssm.group_count"),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": s("ssm.inner_size") // num_heads,
        "mtp_num_hidden_layers": _common(s)["num_nextn_predict_layers"],
        **(_qwen_moe(s) if s("expert_count", 0) else {}),
    }


def _gemma3(s: Settings) -> Config:
    common, window = _common(s), s("attention.sliding_window", 0)
    is_27b = s.num_layers == 62  # the one size whose scale is not that of its heads' width, which the file does not say
    local = {"rope_type": "default", "rope_theta": s("rope.freq_base_swa", 1e4)}
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or None,
        "layer_types": s.layer_types(6 if window else 1, _SLIDING),
        "rope_parameters": {_FULL: common["rope_parameters"], _SLIDING: local},
        "query_pre_attn_scalar": common["hidden_size"] // common["num_attention_heads"]
        if is_27b
        else common["head_dim"],
        "final_logit_softcapping": s("final_logit_softcapping", None),
    }


def _gemma4(s: Settings) -> Config:
    config, divisors = _gemma3(s), s.tensors["rope_freqs.weight"].values()
    del config["query_pre_attn_scalar"]
    kinds, table = config["layer_types"], s.tensors.get("per_layer_token_embd.weight")
    kv_heads = dict(zip(kinds, s.by_layer("attention.head_count_kv"), strict=True))
    rotated = {"rope_type": "proportional", "partial_rotary_factor": float((divisors == 1).double().mean())}
    config["rope_parameters"][_FULL] |= rotated
    if s("expert_count", 0):
        config |= _experts(s, "num_experts") | {"enable_moe_block": True, "top_k_experts": s("expert_used_count")}
    return config | {
        "model_type": "gemma4_text",
        "head_dim": s("attention.key_length_swa"),
        "global_head_dim": s("attention.key_length"),
        "num_key_value_heads": kv_heads.get(_SLIDING, kv_heads[_FULL]),
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": f"blk.{kinds.index(_FULL)}.attn_v.weight" not in s.tensors,
        "num_kv_shared_layers": s("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(s.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": s("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
    }


def _gpt_oss(s: Settings) -> Config:
    return _experts(s, "num_local_experts") | {
        "model_type": "gpt_oss",
        "sliding_window": s("attention.sliding_window"),
        "layer_types": s.layer_types(2, _SLIDING),
        "rope_parameters": {"truncate": False} | _common(s)["rope_parameters"],  # which older files do not say
    }


def _grouped_experts(s: Settings) -> Config:
    return _experts(s, "n_routed_experts") | {
        "n_shared_experts": s("expert_shared_count"),
        "first_k_dense_replace": s("leading_dense_block_count", 0),
        "routed_scaling_factor": s("expert_weights_scale", 1.0),
        "norm_topk_prob": s("expert_weights_norm", False),
        "n_group": s("expert_group_count", 1),
        "topk_group": s("expert_group_used_count", 1),
    }


def _deepseek(s: Settings) -> Config:
    rope, rotated = _common(s)["rope_parameters"], s("rope.dimension_count")
    rope.pop("partial_rotary_factor", None)
    if multiplier := s("rope.scaling.yarn_log_multiplier", None):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    return _grouped_experts(s) | {
        "model_type": "deepseek_v3" if s.has("exp_probs_b.bias") else "deepseek_v2",
        "num_key_value_heads": s("attention.head_count"),
        "head_dim": rotated,
        "rope_parameters": rope,
        "q_lora_rank": s("attention.q_lora_rank", None) or None,
        "kv_lora_rank": s("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": s("attention.key_length_mla", s("attention.key_length")) - rotated,
        "v_head_dim": s("attention.value_length_mla", s("attention.value_length")),
    }


def _granite(s: Settings) -> Config:
    names = {"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale"}
    names |= {"residual_multiplier": "residual_scale", "logits_scaling": "logit_scale"}
    config: Config = {name: s(key, 1.0) for name, key in names.items()}
    if not s("expert_count", 0):
        return config | {"model_type": "granite"}
    config |= _experts(s, "num_local_experts") | {"shared_intermediate_size": s("expert_shared_feed_forward_length", 0)}
    return config | {"model_type": "granitemoeshared" if config["shared_intermediate_size"] else "granitemoe"}


def _granite_hybrid(s: Settings) -> Config:
    inner, num_heads = s("ssm.inner_size"), s("ssm.time_step_rank")
    dense = {"num_local_experts": 0, "shared_intermediate_size": s("expert_shared_feed_forward_length", 0)}
    return (
        dense
        | _granite(s)
        | {
            "model_type": "granitemoehybrid",
            "layer_types": [_FULL if count else _LINEAR for count in s.by_layer("attention.head_count_kv")],
            "position_embedding_type": "rope" if s("rope.scaling.finetuned", True) else "nope",
            "mamba_expand": inner // s("embedding_length"),
            "mamba_n_heads": num_heads,
            "mamba_d_head": inner // num_heads,
            "mamba_n_groups": s("ssm.group_count"),
            "mamba_d_state": s("ssm.state_size"),
            "mamba_d_conv": s("ssm.conv_kernel"),
            "mamba_conv_bias": s.has("ssm_conv1d.bias"),
        }
    )


def _lfm2(s: Settings) -> Config:
    config = {
        "model_type": "lfm2",
        "layer_types": [_FULL if count else "conv" for count in s.by_layer("attention.head_count_kv")],
        "norm_eps": _common(s)["rms_norm_eps"],
        "conv_L_cache": s("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }
    if s("expert_count", 0):
        config |= _experts(s, "num_experts") | {
            "model_type": "lfm2_moe",
            "num_dense_layers": s("leading_dense_block_count"),
        }
    return config


def _phi3(s: Settings) -> Config:
    original = s("rope.scaling.original_context_length", s("context_length"))
    return {
        "model_type": "phi3",
        "sliding_window": s("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": original,
    }


def _smollm3(s: Settings) -> Config:
    pattern = s("attention.rope_pattern", [(index + 1) % 4 for index in range(s.num_layers)])
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(flag)) for flag in pattern]}


def _eagle3(s: Settings) -> Config:
    config = {
        "model_type": "llama",
        "architectures": ["Eagle3LlamaForCausalLM"],
        "eagle_aux_hidden_state_layer_ids": s("target_layers"),
        "target_hidden_size": s("target_hidden_size", s("embedding_length")),
    }
    return config | {name: s(name, False) for name in ("norm_before_residual", "norm_before_fc")}


def _dflash(s: Settings) -> Config:
    for mark, name in (("markov_w1", "DSpark"), ("selector_hidden", "DFlash2")):
        if any(mark in tensor for tensor in s.tensors):
            raise ValueError(f"{s.file.path} holds a {name} drafter, which is not supported; use EAGLE-3 or DFlash")
    own = {"target_layer_ids": [layer - 1 for layer in s("target_layers")], "causal": s("attention.causal", None)}
    window = s("attention.sliding_window", 0)
    return {
        "model_type": "qwen3",
        "architectures": ["DFlashDraftModel"],
        "block_size": s("block_size"),
        "dflash_config": own | {"mask_token_id": s.file.settings.get("tokenizer.ggml.mask_token_id")},
        **({"sliding_window": window, "layer_types": s.layer_types(1, _SLIDING)} if window else {}),
    }


_READERS: dict[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda s: {"model_type": "qwen2"},
    "qwen3": lambda s: {"model_type": "qwen3"},
    "qwen2moe": lambda s: {"model_type": "qwen2_moe", **_qwen_moe(s)},
    "qwen3moe": lambda s: {"model_type": "qwen3_moe", **_qwen_moe(s)},
    "qwen3next": lambda s: {"model_type": "qwen3_next", **_qwen_hybrid(s)},
    "qwen35": lambda s: {"model_type": "qwen3_5_text", **_qwen_hybrid(s)},
    "qwen35moe": lambda s: {"model_type": "qwen3_5_moe_text", **_qwen_hybrid(s)},
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "glm4moe": lambda s: {"model_type": "glm4_moe", "use_qk_norm": s.has("attn_q_norm.weight"), **_grouped_experts(s)},
    "deepseek2": _deepseek,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite_hybrid,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "eagle3": _eagle3,
    "dflash": _dflash,
}
