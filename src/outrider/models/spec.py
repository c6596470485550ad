"""What is known of a model before its weights are read, and reading it from a Llama-family config.json."""

import math
from dataclasses import dataclass
from typing import Any, Self

from outrider.config import checks
from outrider.models.rope import MAX_POSITIONS, RopeSpec

MAX_HEAD_DIM = 256

_MAX_LAYERS = 4096  # tables with a row for each layer are made before any tensor is checked

# What Transformers' config classes assume for a key that config.json leaves out.
_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _COMMON
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
FAMILIES = tuple(_DEFAULTS)


@dataclass(frozen=True)
class TransformersSpec:
    """The sizes of a model that runs on the Transformers back end. A `DecoderSpec` has all these attributes too."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    max_positions: int
    windows: tuple[int, ...]
    dtype: str | None
    num_parameters: int
    rope_base: float | None
    has_taps: bool  # one residual stream passes from layer to layer, so a draft head can read it


@dataclass(frozen=True)
class DecoderSpec:
    """Everything about a Llama, Mistral, Qwen2 or Qwen3 model but its weights."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int  # the usable context, RoPE scaling included
    tied: bool  # the output head is the embedding table
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int, ...]  # per layer; 0 is full attention, and with w a position sees itself and w - 1 before it
    rope: RopeSpec
    dtype: str | None  # the weights' type, if the config states it
    activation: str = "silu"  # only a head may have "gelu" or "gelu_tanh"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Read the contents of a config.json, refusing by name whatever the native decoder cannot run."""
        try:
            family = _family(config)
            return cls._read(family, _DEFAULTS[family] | config)
        except ValueError as error:
            raise ValueError(f"config.json: {error}") from None

    @classmethod
    def _read(cls, family: str, config: dict[str, Any]) -> Self:
        if config["hidden_act"] not in ("silu", "swish"):
            raise ValueError(f"hidden_act {config['hidden_act']!r} is not supported; use a model with SiLU")
        num_heads, num_kv_heads, head_dim = _heads(config)
        num_layers = _count(config, "num_hidden_layers", _MAX_LAYERS)
        rope = RopeSpec.from_config(config, head_dim)
        biased = family in ("llama", "qwen3") and checks.flag("attention_bias", config["attention_bias"])
        return cls(
            vocab_size=_count(config, "vocab_size"),
            hidden_size=_count(config, "hidden_size"),
            intermediate_size=_count(config, "intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=checks.number("rms_norm_eps", config["rms_norm_eps"], 0),
            max_positions=rope.usable_positions(_count(config, "max_position_embeddings", MAX_POSITIONS)),
            tied=checks.flag("tie_word_embeddings", config["tie_word_embeddings"]),
            qkv_bias=biased or family == "qwen2",
            out_bias=biased,
            mlp_bias=family == "llama" and checks.flag("mlp_bias", config["mlp_bias"]),
            qk_norm=family == "qwen3",
            windows=_windows(family, config, num_layers),
            rope=rope,
            dtype=checks.optional_text("dtype", config.get("dtype") or config.get("torch_dtype")),
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a checkpoint must hold, by their Hugging Face names."""
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (self.vocab_size, self.hidden_size)}
        layer = self.layer_shapes()
        for index in range(self.num_layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes["model.norm.weight"] = (self.hidden_size,)
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab_size, self.hidden_size)
        return shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def require_plain(self) -> None:
        """Training and export know only SiLU and RoPE over a whole head."""
        if self.activation != "silu" or self.rope.head_dim != self.head_dim:
            raise ValueError(
                "a head with GELU or partial RoPE can draft, but cannot be trained or exported; use it as it is"
            )

    @property
    def rope_base(self) -> float:
        return self.rope.theta

    @property
    def has_taps(self) -> bool:
        return True

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """One layer's tensors, without its prefix."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, outputs, inputs, has_bias in (
            ("self_attn.q_proj", queries, hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.out_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ):
            shapes[f"{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes


ModelSpec = DecoderSpec | TransformersSpec


def _family(config: dict[str, Any]) -> str:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        cause = "model_type is missing" if family is None else f"the architecture {family!r} has no native decoder"
        raise ValueError(f"{cause}; use a model whose model_type is one of {', '.join(_DEFAULTS)}")
    classes = checks.items("architectures", config.get("architectures") or (), "a list of class names")
    # A model may have been saved without its tied head, or as the subclass that FSDP makes.
    causal = {f"{name}{kind}" for name in _DEFAULTS for kind in ("forcausallm", "model")}
    if classes and not any(str(name).lower().removeprefix("fsdp") in causal for name in classes):
        raise ValueError(
            f"the architecture {classes[0]} is not a plain causal language model; "
            f"use a {family.capitalize()}ForCausalLM checkpoint"
        )
    return family


def _count(config: dict[str, Any], key: str, most: int | None = None) -> int:
    return checks.integer(key, config[key], 1, most)


def _heads(config: dict[str, Any]) -> tuple[int, int, int]:
    num_heads = _count(config, "num_attention_heads")
    num_kv_heads = checks.optional_integer("num_key_value_heads", config.get("num_key_value_heads"), 1) or num_heads
    head_dim = checks.optional_integer("head_dim", config.get("head_dim"), 1)
    head_dim = head_dim or _count(config, "hidden_size") // num_heads
    if num_heads % num_kv_heads:
        raise checks.invalid("num_attention_heads", f"a multiple of num_key_value_heads ({num_kv_heads})", num_heads)
    if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"head_dim {head_dim} is not supported; use a model with an even one up to {MAX_HEAD_DIM}")
    return num_heads, num_kv_heads, head_dim


def _windows(family: str, config: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    if family == "llama":
        return (0,) * num_layers
    enabled = family == "mistral" or checks.flag("use_sliding_window", config["use_sliding_window"])
    window = (checks.optional_integer("sliding_window", config["sliding_window"], 1) or 0) if enabled else 0
    if config.get("layer_types") is None:
        slides_late = window and family != "mistral"
        first = checks.integer("max_window_layers", config["max_window_layers"], 0) if slides_late else 0
        return tuple(window if index >= first else 0 for index in range(num_layers))
    kinds = checks.items("layer_types", config["layer_types"], "a list")
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {num_layers} layers; give one for each layer")
    for kind in kinds:
        checks.choice("each of layer_types", kind, ("full_attention", "sliding_attention"))
    if "sliding_attention" in kinds and not window:
        raise ValueError("layer_types has sliding layers, but no window; set sliding_window and use_sliding_window")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
