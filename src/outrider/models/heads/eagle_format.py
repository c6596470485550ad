"""Reading EAGLE and EAGLE-3 checkpoints."""

from collections.abc import Collection
from dataclasses import replace

from outrider.models.checkpoint import Checkpoint
from outrider.models.heads import settings
from outrider.models.heads.design import Eagle3Design, EagleDesign, Shapes
from outrider.models.heads.settings import Config, switch
from outrider.models.heads.taps import eagle3_default_taps, recorded_taps
from outrider.models.spec import DecoderSpec, ModelSpec

# ModelOpt's structural switches, at the only values that give the usual EAGLE-3 network.
_FIXED_SWITCHES = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "eh_proj_before_attn": False,
}
_OLD_TAP_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")


def read_eagle(checkpoint: Checkpoint, target: ModelSpec) -> EagleDesign:
    config = settings.flatten(checkpoint.config)
    decoder, prefixes = _read_layers(config, checkpoint.tensors, target)
    shapes = settings.layer_shapes(decoder, prefixes)
    del shapes[f"{prefixes[0]}.input_layernorm.weight"]
    shapes["fc.weight"] = (decoder.hidden_size, decoder.hidden_size + target.hidden_size)
    if switch("bias", config, default=True):
        shapes["fc.bias"] = (decoder.hidden_size,)
    _require_target_width(decoder, target)
    return EagleDesign(
        layout="original",
        decoder=decoder,
        taps=(target.num_layers,),
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=settings.logit_scale(config),
    )


def read_eagle3(checkpoint: Checkpoint, target: ModelSpec) -> Eagle3Design:
    return eagle3_design(checkpoint.config, checkpoint.tensors, target)


def eagle3_design(config: Config, tensors: Collection[str], target: ModelSpec) -> Eagle3Design:
    config = settings.flatten(config)
    nested = settings.section(config, "eagle_config")
    decoder, prefixes = _read_layers(config, tensors, target)
    layout = _layout(config, prefixes[0])
    fuses = switch("use_aux_hidden_state", nested, config, default=True)
    if not fuses:
        _require_target_width(decoder, target)
    recorded = recorded_taps(config, target.num_layers) if fuses else (target.num_layers,)
    taps = recorded or eagle3_default_taps(target.num_layers)
    tap_norms = _tap_norms(config, tensors, len(taps)) if fuses else ()
    norm_before_fc = fuses and switch("norm_before_fc", config, nested)
    # SpecForge's norm_output decides whether the LM head sees the norm; everyone else's, whether the next step does.
    norm_before_head = layout != "SpecForge" or switch("norm_output", config, default=True)
    norm_feedback = switch("return_hidden_post_norm", nested) or (
        layout != "SpecForge" and switch("norm_output", config)
    )
    input_norms = tuple(
        "hidden_norm" if f"{prefix}.hidden_norm.weight" in tensors else "input_layernorm" for prefix in prefixes[1:]
    )

    width, joined = decoder.hidden_size, len(taps) * target.hidden_size
    shapes = _eagle3_layer_shapes(decoder, prefixes, input_norms)
    shapes |= {f"{name}.weight": (target.hidden_size,) for name in tap_norms}
    for name, shape, present in (
        ("fc.weight", (width, joined), fuses),
        ("fc.bias", (width,), fuses and switch("bias", config)),
        ("input_norm.weight", (joined,), norm_before_fc),
        ("norm.weight", (width,), norm_before_head or "norm.weight" in tensors),
    ):
        if present:
            shapes[name] = shape
    return Eagle3Design(
        layout=layout,
        decoder=decoder,
        taps=taps,
        guessed_taps=recorded is None and layout in ("speculators", "ModelOpt"),
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=settings.logit_scale(config),
        input_norms=input_norms,
        fuses_taps=fuses,
        norm_before_fc=norm_before_fc,
        tap_norms=tap_norms,
        norm_before_residual=switch("norm_before_residual", config, default=layout == "speculators"),
        norm_before_head=norm_before_head,
        norm_feedback=norm_feedback,
    )


def _read_layers(config: Config, tensors: Collection[str], target: ModelSpec) -> tuple[DecoderSpec, tuple[str, ...]]:
    for key, value in settings.section(config, "eagle_config").items():
        if value is not None and value != _FIXED_SWITCHES.get(key, value):
            raise ValueError(
                f"eagle_config.{key}={value!r} is not supported; use a head trained with {_FIXED_SWITCHES[key]!r}"
            )
    decoder = settings.read_decoder(config, target)
    stem = "midlayer" if any(name.startswith("midlayer.0.") for name in tensors) else "layers"
    prefixes = [f"{stem}.{index}" for index in range(decoder.num_layers)]
    if any(name.startswith("midlayer.self_attn.") for name in tensors):
        prefixes[0] = "midlayer"
    if config.get("model_type") == "qwen2" and "qkv_bias" not in config:
        # Trainers copy the target's model_type while building Llama layers, so it does not imply the biases.
        decoder = replace(decoder, qkv_bias=f"{prefixes[0]}.self_attn.q_proj.bias" in tensors)
    sliding = settings.sliding_layers(config, decoder.num_layers)
    return settings.with_windows(decoder, sliding, config.get("sliding_window")), tuple(prefixes)


def _layout(config: Config, first_prefix: str) -> str:
    if settings.is_speculators(config):
        return "speculators"
    if _FIXED_SWITCHES.keys() & settings.section(config, "eagle_config").keys():
        return "ModelOpt"
    if not any("eagle3" in name.lower() for name in settings.architectures(config)):
        return "original"
    return "SpecForge" if first_prefix == "midlayer" else "vLLM"


def _tap_norms(config: Config, tensors: Collection[str], count: int) -> tuple[str, ...]:
    if not (switch("fc_norm", config) or switch("use_aux_norm", config)):
        return ()
    if count == len(_OLD_TAP_NORMS) and f"{_OLD_TAP_NORMS[0]}.weight" in tensors:
        return _OLD_TAP_NORMS
    return tuple(f"fc_norm.{index}" for index in range(count))


def _eagle3_layer_shapes(decoder: DecoderSpec, prefixes: tuple[str, ...], input_norms: tuple[str, ...]) -> Shapes:
    shapes = settings.layer_shapes(decoder, prefixes)
    shapes[f"{prefixes[0]}.hidden_norm.weight"] = (decoder.hidden_size,)
    for part in "qkv":
        name = f"{prefixes[0]}.self_attn.{part}_proj.weight"
        shapes[name] = (shapes[name][0], 2 * decoder.hidden_size)
    for prefix, norm in zip(prefixes[1:], input_norms, strict=True):
        shapes[f"{prefix}.{norm}.weight"] = shapes.pop(f"{prefix}.input_layernorm.weight")
    return shapes


def _require_target_width(decoder: DecoderSpec, target: ModelSpec) -> None:
    if decoder.hidden_size != target.hidden_size:
        raise ValueError(
            f"it reads the target's last state at its own hidden size {decoder.hidden_size}, "
            f"but the target's is {target.hidden_size}; {settings.OTHER_TARGET}"
        )
