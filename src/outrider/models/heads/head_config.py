"""A draft head's config in one form for all checkpoint layouts, and readers for the keys that the layouts share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from outrider.config import checks
from outrider.models.spec import FAMILIES, DecoderSpec, ModelSpec

Shapes = dict[str, tuple[int, ...]]

Config = dict[str, Any]
OTHER_TARGET = "use a head that was trained for this model"

# Where config.json may hold the tapped layer ids, in order of precedence: the section, the key, and a shift. A tap
# names a layer's input, so ids that name outputs are shifted by 1.
_TAP_KEYS = (
    ("", "eagle_aux_hidden_state_layer_ids", 0),
    ("", "aux_hidden_state_layer_ids", 0),
    ("dflash_config", "target_layer_ids", 1),
    ("", "dspark_target_layer_ids", 1),
    ("", "target_layer_ids", 1),
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),
    ("dflash_config", "layer_ids", 0),
    ("eagle_config", "layer_ids", 0),
)
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The structure of a head. `prefixes`, `shapes` and the norms' names refer to modules in its checkpoint."""

    layout: str
    decoder: DecoderSpec
    taps: tuple[int, ...]
    guessed_taps: bool = False  # the layout normally records them, and this checkpoint does not
    prefixes: tuple[str, ...]  # one for each layer
    shapes: Shapes  # every tensor but the embedding, the LM head and the vocabulary map
    logit_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(HeadConfig):
    input_norms: tuple[str, ...]  # of the layers after the first
    fuses_taps: bool  # otherwise the feature is the target's last state, after its final norm
    norm_before_fc: bool
    tap_norms: tuple[str, ...]
    norm_before_residual: bool
    norm_before_head: bool
    norm_feedback: bool


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    block_size: int
    mask_token: int
    mask_embedding: Tensor | None
    sample_from_anchor: bool
    bidirectional: tuple[bool, ...]  # for each layer
    embedding_scale: float | None = 1.0  # None for the target's own
    logit_cap: float = 0.0
    extras: Any = None  # DSpark's or DFlash2's `BlockExtras`


def section(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise checks.invalid(key, "a JSON object", value)
    return value


def is_speculators(config: Config) -> bool:
    return "speculators_model_type" in config


def flatten(config: Config) -> Config:
    """The config without nulls, and with the decoder settings that speculators nests brought to the top."""
    sources = (config, section(config, "transformer_layer_config"))
    flat = {key: value for source in sources for key, value in source.items() if value is not None}
    # SpecForge builds Llama layers under the target's model_type.
    is_llama = "LlamaForCausalLMEagle3" in architectures(flat) and flat.get("model_type") not in (None, *FAMILIES)
    return flat | {"model_type": "llama"} if is_llama else flat


def first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def switch(key: str, *sources: Config, default: bool = False) -> bool:
    """A boolean setting, from the first of the configs that has it."""
    return checks.flag(key, first(*(source.get(key) for source in sources), default))


def architectures(config: Config) -> list[str]:
    return [str(name) for name in checks.items("architectures", config.get("architectures") or (), "a list of names")]


def trained_for(config: Config) -> str | None:
    verifier = section(section(config, "speculators_config"), "verifier")
    names = (verifier.get("name_or_path"), config.get("base_model_name_or_path"))
    return next((name for name in names if isinstance(name, str) and name), None)


def read_decoder(config: Config, target: ModelSpec) -> DecoderSpec:
    """The spec of the head's own layers, all with full attention. A head that does not fit the target is refused."""
    defaults = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": target.vocab_size}
    plain = {"architectures": None, "layer_types": None, "sliding_window": None, "use_sliding_window": False}
    activation = _ACTIVATIONS[checks.choice("hidden_act", config.get("hidden_act", "silu"), _ACTIVATIONS)]
    config, share = _with_whole_rope(config)
    decoder = DecoderSpec.from_config(defaults | config | plain | {"hidden_act": "silu"})
    decoder = replace(decoder, activation=activation, rope=decoder.rope.over(share))
    width = checks.integer("target_hidden_size", config.get("target_hidden_size", decoder.hidden_size), 1)
    for what, own, wanted in (
        ("hidden size", width, target.hidden_size),
        ("vocabulary size", decoder.vocab_size, target.vocab_size),
        ("layer count", config.get("num_target_layers", target.num_layers), target.num_layers),
    ):
        if own != wanted:
            origin = trained_for(config) or "a model"
            raise ValueError(
                f"it was made for {origin} with {what} {own}, but the target's is {wanted}; {OTHER_TARGET}"
            )
    return replace(decoder, qkv_bias=switch("qkv_bias", config, default=decoder.qkv_bias))


def _with_whole_rope(config: Config) -> tuple[Config, object]:
    """The config with plain RoPE in place of partial or multi-axis RoPE, and the share of a head that is rotated.

    Multi-axis RoPE equals the plain one on text. A head then gives an image's tokens other positions than in training.
    """
    config = dict(config)
    share = config.pop("partial_rotary_factor", 1)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(config.get(key), dict):
            own = config[key] = dict(config[key])
            share = own.pop("partial_rotary_factor", share)
            own.update({name: "default" for name in ("type", "rope_type") if own.get(name) == "mrope"})
    return config, share


def sliding_layers(config: Config, num_layers: int) -> tuple[bool, ...]:
    kinds = checks.items("layer_types", config.get("layer_types", ()), "a list")
    for kind in kinds:
        checks.choice("each of layer_types", kind, ("full_attention", "sliding_attention"))
    if "sliding_attention" not in kinds:  # Some trainers leave the target's whole list here.
        return (False,) * num_layers
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {num_layers} layers; give one for each layer")
    return tuple(kind == "sliding_attention" for kind in kinds)


def with_windows(decoder: DecoderSpec, sliding: Sequence[bool], window: object) -> DecoderSpec:
    size = checks.integer("with sliding layers, sliding_window", window, 1) if any(sliding) else 0
    return replace(decoder, windows=tuple(size if slides else 0 for slides in sliding))


def layer_shapes(decoder: DecoderSpec, prefixes: Sequence[str]) -> Shapes:
    return {f"{prefix}.{name}": shape for prefix in prefixes for name, shape in decoder.layer_shapes().items()}


def logit_scale(config: Config) -> float:
    return checks.positive("logit_scale", config.get("logit_scale", 1.0))


def recorded_taps(config: Config, num_layers: int) -> tuple[int, ...] | None:
    for parent, key, shift in _TAP_KEYS:
        value = (section(config, parent) if parent else config).get(key)
        if value is None or value == []:
            continue
        name = f"{parent}.{key}" if parent else key
        ids = [checks.integer(f"each of {name}", item) for item in checks.items(name, value, "a list of layer ids")]
        if len(set(ids)) < len(ids):
            raise ValueError(f"{name} {ids} names a layer twice; correct config.json")
        if parent == "eagle_config" and (min(ids) == 2 or max(ids) == num_layers):
            shift = 0  # Some publishers put the ids of layers' inputs here, and SGLang tells them by these marks.
        if min(ids) < 0 or max(ids) + shift > num_layers:
            raise ValueError(
                f"{name} is {ids}, but for a target of {num_layers} layers these ids run from 0 to "
                f"{num_layers - shift}; {OTHER_TARGET}"
            )
        return tuple(sorted(layer + shift for layer in ids))
    return None


def eagle3_default_taps(num_layers: int) -> tuple[int, ...]:
    return _usable((2, num_layers // 2, num_layers - 3), num_layers)


def dflash_default_taps(num_layers: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return _usable([num_layers // 2 + 1], num_layers)
    return _usable([round(1 + index * (num_layers - 4) / (count - 1)) + 1 for index in range(count)], num_layers)


def _usable(taps: Sequence[int], num_layers: int) -> tuple[int, ...]:
    if list(taps) != sorted(set(taps)) or taps[-1] > num_layers:
        raise ValueError(
            f"it records no layer ids, and a target of {num_layers} layers is too shallow for the default ones; "
            f"{OTHER_TARGET}, or add the ids to its config.json"
        )
    return tuple(taps)
