"""Reading the settings that all head layouts have."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from outrider.config import checks
from outrider.models.heads.design import Shapes
from outrider.models.spec import DecoderSpec, ModelSpec

Config = dict[str, Any]
OTHER_TARGET = "use a head that was trained for this model"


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
    return {key: value for source in sources for key, value in source.items() if value is not None}


def first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def switch(key: str, *sources: Config, default: bool = False) -> bool:
    return checks.flag(key, first(*(source.get(key) for source in sources), default))


def architectures(config: Config) -> list[str]:
    return [str(name) for name in checks.items("architectures", config.get("architectures") or (), "a list of names")]


def trained_for(config: Config) -> str | None:
    verifier = section(section(config, "speculators_config"), "verifier")
    names = (verifier.get("name_or_path"), config.get("base_model_name_or_path"))
    return next((name for name in names if isinstance(name, str) and name), None)


def read_decoder(config: Config, target: ModelSpec) -> DecoderSpec:
    """The head's own layers, with full attention, once the head is known to fit the target's sizes."""
    defaults = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": target.vocab_size}
    plain = {"architectures": None, "layer_types": None, "sliding_window": None, "use_sliding_window": False}
    decoder = DecoderSpec.from_config(defaults | config | plain)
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
