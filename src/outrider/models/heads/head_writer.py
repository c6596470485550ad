"""Writing an EAGLE-3 head in the layout of speculators, SGLang or the original code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from outrider.files import atomic_path
from outrider.models.heads.head_config import Config, Eagle3Config
from outrider.models.heads.head_source import LM_HEAD
from outrider.models.rope import RopeSpec
from outrider.models.spec import DecoderSpec

_SPECULATORS_VERSION = "0.9.0"
_CHAIN = 3  # vLLM's draft length, unless it is told another


@dataclass(frozen=True)
class HeadFiles:
    """A head, with its tensors under the names in `config`, and the target that it is for."""

    config: Eagle3Config
    tensors: Mapping[str, Tensor]
    token_ids: Tensor | None
    target_name: str
    target_architectures: list[str]
    target_width: int

    def write(self, folder: Path, layout: str) -> None:
        config, tensors = self._config_json(layout), self._renamed(layout)
        if self.config.logit_scale != 1:  # few loaders read the key
            tensors[LM_HEAD] = tensors[LM_HEAD] * self.config.logit_scale
        vocab_size = self.config.decoder.vocab_size
        if self.token_ids is not None or layout != "speculators":
            ids = torch.arange(vocab_size) if self.token_ids is None else self.token_ids
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
        save_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        with atomic_path(folder / "config.json") as temporary:
            temporary.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def _renamed(self, layout: str) -> dict[str, Tensor]:
        head, starts = self.config, {}
        for index, prefix in enumerate(head.prefixes):
            new = "midlayer" if layout != "speculators" and index == 0 else f"layers.{index}"
            if index:
                starts[f"{prefix}.hidden_norm."] = f"{new}.input_layernorm."
            starts[f"{prefix}."] = f"{new}."
        starts |= {f"{name}.": f"fc_norm.{index}." for index, name in enumerate(head.tap_norms)}

        def rename(name: str) -> str:
            return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)

        return {rename(name): tensor for name, tensor in self.tensors.items()}

    def _config_json(self, layout: str) -> Config:
        head, decoder = self.config, _decoder_config(self.config.decoder)
        config: Config = {
            "draft_vocab_size": len(self.tensors[LM_HEAD]),
            "dtype": str(self.tensors[LM_HEAD].dtype).removeprefix("torch."),
            "tie_word_embeddings": False,
        }
        switches = {
            "norm_before_residual": head.norm_before_residual,
            "norm_before_fc": head.norm_before_fc,
            "fc_norm": bool(head.tap_norms),
            "norm_output": head.norm_feedback,
        }
        if self.target_width != head.decoder.hidden_size:
            config["target_hidden_size"] = self.target_width
        if "fc.bias" in self.tensors:
            config["bias"] = True
        nested: Config = {} if head.fuses_taps else {"use_aux_hidden_state": False}
        if head.fuses_taps:
            config["eagle_aux_hidden_state_layer_ids"] = list(head.taps)
        if layout == "speculators":
            config |= switches | self._speculators_keys() | {"transformer_layer_config": decoder}
        else:
            config |= decoder | {key: True for key, on in switches.items() if on}
            config |= {"architectures": ["LlamaForCausalLM"], "base_model_name_or_path": self.target_name}
        if layout == "sglang":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            config |= {} if head.norm_before_head else {"norm_output": False}  # SpecForge's sense of the key
            nested |= {"return_hidden_post_norm": True} if head.norm_feedback else {}
            if head.fuses_taps:
                outputs = [tap - 1 for tap in head.taps]
                nested |= {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": outputs}
        return config | ({"eagle_config": nested} if nested else {})

    def _speculators_keys(self) -> Config:
        method = {"proposal_type": "greedy", "speculative_tokens": _CHAIN}
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_version": _SPECULATORS_VERSION,
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [method | {"verifier_accept_k": 1, "accept_tolerance": 0.0}],
                "verifier": {"name_or_path": self.target_name, "architectures": self.target_architectures},
            },
        }


def _decoder_config(decoder: DecoderSpec) -> Config:
    stretch = decoder.rope.factor if decoder.rope.kind == "linear" else 1
    config: Config = {
        "model_type": "qwen3" if decoder.qk_norm else "llama",
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.intermediate_size,
        "num_hidden_layers": decoder.num_layers,
        "num_attention_heads": decoder.num_heads,
        "num_key_value_heads": decoder.num_kv_heads,
        "head_dim": decoder.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": decoder.norm_eps,
        "max_position_embeddings": round(decoder.max_positions / stretch),
        "attention_bias": decoder.out_bias,
        "mlp_bias": decoder.mlp_bias,
        "tie_word_embeddings": False,
        **_rope_config(decoder.rope),
    }
    if decoder.qkv_bias != decoder.out_bias:
        config["qkv_bias"] = decoder.qkv_bias
    if any(decoder.windows):
        config["layer_types"] = ["sliding_attention" if window else "full_attention" for window in decoder.windows]
        config |= {"sliding_window": max(decoder.windows), "use_sliding_window": True}
    return config


def _rope_config(rope: RopeSpec) -> Config:
    """The RoPE keys as Transformers 4 spells them, which version 5 reads too."""
    if rope.kind == "default":
        return {"rope_theta": rope.theta}
    scaling: Config = {"rope_type": rope.kind, "factor": rope.factor}
    if rope.kind != "linear":
        scaling["original_max_position_embeddings"] = rope.original_positions
    if rope.kind == "llama3":
        scaling |= {"low_freq_factor": rope.slow_turns, "high_freq_factor": rope.fast_turns}
    if rope.kind == "yarn":
        scaling |= {"beta_slow": rope.slow_turns, "beta_fast": rope.fast_turns, "truncate": rope.truncate}
        scaling["attention_factor"] = rope.attention_factor
    return {"rope_theta": rope.theta, "rope_scaling": scaling}


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with atomic_path(path) as temporary:
            temporary.touch()
            mode = temporary.stat().st_mode  # safetensors makes its files private, whatever the umask
            save_file(plain, temporary, metadata)
            temporary.chmod(mode)
    except (SafetensorError, OSError) as error:
        raise OSError(f"{path} could not be written ({error}); free some space and run the command again") from None
