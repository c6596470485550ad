"""Telling what kind of drafter a checkpoint holds, and reading the EAGLE, EAGLE-3 and DFlash layouts."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from outrider.config import checks
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads import head_config
from outrider.models.heads.block_extras import BlockExtras
from outrider.models.heads.head_config import (
    Config,
    DFlashConfig,
    Eagle3Config,
    EagleConfig,
    Shapes,
    dflash_default_taps,
    eagle3_default_taps,
    first,
    recorded_taps,
    switch,
)
from outrider.models.spec import FAMILIES, DecoderSpec, ModelSpec

_REMEDY = "use an EAGLE, EAGLE-3 or DFlash head, or a smaller model with the same tokenizer"
# Drafter kinds that are refused: the name, a piece of its class or type name, and config keys that only it has.
_UNSUPPORTED = (
    ("DSpine", "dspine", ("transfer_dim",)),
    ("LiLiCorr", "lilicorr", ()),
    ("XPress", "xpress", ("xpress_topc",)),
    ("DFly", "dfly", ()),
    ("Domino", "domino", ()),
    ("P-EAGLE", "peagle", ()),
    ("Medusa", "medusa", ("medusa_num_heads",)),
    ("MLP speculator", "mlp_speculator", ()),
    ("MLA (DeepSeek attention)", "eagle3deepseek", ("kv_lora_rank",)),
)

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

_MAX_BLOCK_SIZE = 256


def refuse_unsupported(config: Config) -> None:
    """Refuse what config.json alone gives away, so that no weights are downloaded for nothing."""
    config = head_config.flatten(config)
    nested = head_config.section(config, "dflash_config")
    algorithm, family = config.get("speculators_model_type"), config.get("model_type")
    projector = nested.get("projector_type")
    labels = f"{head_config.architectures(config)} {algorithm} {family} {projector}".lower()
    for name, label, _ in _UNSUPPORTED:
        if label in labels:
            raise _unsupported(f"{name} drafters")
    if (
        family not in (None, *FAMILIES)
        and not any(word in labels for word in ("eagle", "dflash", "dspark"))
        and not algorithm
    ):
        return  # a whole model, unless its tensors say otherwise
    for name, _, keys in _UNSUPPORTED:
        if any(config.get(key) or nested.get(key) for key in keys):
            raise _unsupported(f"{name} drafters")
    if algorithm not in (None, "eagle3", "dflash", "dflash2", "dspark"):
        raise _unsupported(f"speculators checkpoints of type {algorithm!r}")
    if projector not in (None, "dspark"):
        raise _unsupported(f"DFlash heads with projector_type {projector!r}")
    refuse_family(config)


def refuse_family(config: Config) -> None:
    """Refuse a head whose layers the native decoder cannot run."""
    if (family := head_config.flatten(config).get("model_type")) not in (None, *FAMILIES):
        raise ValueError(f"a head of model_type {family!r} is not supported; use one of type {', '.join(FAMILIES)}")


def detect_kind(checkpoint: Checkpoint) -> str:
    """One of "dflash", "eagle3", "eagle" and "draft_model".

    The weights must have been fetched, because EAGLE's config looks like a whole model's.
    """
    config, tensors = checkpoint.config, checkpoint.tensors
    if "mask_hidden" in tensors:
        raise _unsupported("P-EAGLE drafters")
    labels = f"{head_config.architectures(config)} {config.get('speculators_model_type')}".lower()
    if "dflash" in labels or "dspark" in labels or "dflash_config" in config or "hidden_norm.weight" in tensors:
        return "dflash"
    if "eagle3" in labels or any(name.endswith(".hidden_norm.weight") for name in tensors):
        return "eagle3"
    if any(name.startswith("model.") for name in tensors):
        return "draft_model"
    if any(name.startswith("midlayer.") for name in tensors) or {"d2t", "norm.weight"} <= tensors.keys():
        return "eagle3"
    # A model saved without its "model." prefix has a final norm, which EAGLE lacks.
    is_eagle = "fc.weight" in tensors or ("norm.weight" not in tensors and "layers.0.mlp.up_proj.weight" in tensors)
    return "eagle" if is_eagle else "draft_model"


def _unsupported(what: str) -> ValueError:
    return ValueError(f"{what} are not supported; {_REMEDY}")


def read_eagle(checkpoint: Checkpoint, target: ModelSpec) -> EagleConfig:
    config = head_config.flatten(checkpoint.config)
    decoder, prefixes = _read_layers(config, checkpoint.tensors, target)
    shapes = head_config.layer_shapes(decoder, prefixes)
    del shapes[f"{prefixes[0]}.input_layernorm.weight"]
    shapes["fc.weight"] = (decoder.hidden_size, decoder.hidden_size + target.hidden_size)
    if switch("bias", config, default=True):
        shapes["fc.bias"] = (decoder.hidden_size,)
    _require_target_width(decoder, target)
    return EagleConfig(
        layout="original",
        decoder=decoder,
        taps=(target.num_layers,),
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=head_config.logit_scale(config),
    )


def read_eagle3(checkpoint: Checkpoint, target: ModelSpec) -> Eagle3Config:
    return eagle3_config(checkpoint.config, checkpoint.tensors, target)


def eagle3_config(config: Config, tensors: Collection[str], target: ModelSpec) -> Eagle3Config:
    config = head_config.flatten(config)
    nested = head_config.section(config, "eagle_config")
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
    return Eagle3Config(
        layout=layout,
        decoder=decoder,
        taps=taps,
        guessed_taps=recorded is None and layout in ("speculators", "ModelOpt"),
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=head_config.logit_scale(config),
        input_norms=input_norms,
        fuses_taps=fuses,
        norm_before_fc=norm_before_fc,
        tap_norms=tap_norms,
        norm_before_residual=switch("norm_before_residual", config, default=layout == "speculators"),
        norm_before_head=norm_before_head,
        norm_feedback=norm_feedback,
    )


def _read_layers(config: Config, tensors: Collection[str], target: ModelSpec) -> tuple[DecoderSpec, tuple[str, ...]]:
    for key, value in head_config.section(config, "eagle_config").items():
        if value is not None and value != _FIXED_SWITCHES.get(key, value):
            raise ValueError(
                f"eagle_config.{key}={value!r} is not supported; use a head trained with {_FIXED_SWITCHES[key]!r}"
            )
    decoder = head_config.read_decoder(config, target)
    stem = "midlayer" if any(name.startswith("midlayer.0.") for name in tensors) else "layers"
    prefixes = [f"{stem}.{index}" for index in range(decoder.num_layers)]
    if any(name.startswith("midlayer.self_attn.") for name in tensors):
        prefixes[0] = "midlayer"
    if config.get("model_type") == "qwen2" and "qkv_bias" not in config:
        # Trainers copy the target's model_type while building Llama layers, so it does not imply the biases.
        decoder = replace(decoder, qkv_bias=f"{prefixes[0]}.self_attn.q_proj.bias" in tensors)
    sliding = head_config.sliding_layers(config, decoder.num_layers)
    return head_config.with_windows(decoder, sliding, config.get("sliding_window")), tuple(prefixes)


def _layout(config: Config, first_prefix: str) -> str:
    if head_config.is_speculators(config):
        return "speculators"
    if _FIXED_SWITCHES.keys() & head_config.section(config, "eagle_config").keys():
        return "ModelOpt"
    if not any("eagle3" in name.lower() for name in head_config.architectures(config)):
        return "original"
    return "SpecForge" if first_prefix == "midlayer" else "vLLM"


def _tap_norms(config: Config, tensors: Collection[str], count: int) -> tuple[str, ...]:
    if not (switch("fc_norm", config) or switch("use_aux_norm", config)):
        return ()
    if count == len(_OLD_TAP_NORMS) and f"{_OLD_TAP_NORMS[0]}.weight" in tensors:
        return _OLD_TAP_NORMS
    return tuple(f"fc_norm.{index}" for index in range(count))


def _eagle3_layer_shapes(decoder: DecoderSpec, prefixes: tuple[str, ...], input_norms: tuple[str, ...]) -> Shapes:
    shapes = head_config.layer_shapes(decoder, prefixes)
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
            f"but the target's is {target.hidden_size}; {head_config.OTHER_TARGET}"
        )


def read_dflash(checkpoint: Checkpoint, target: ModelSpec) -> DFlashConfig:
    config = head_config.flatten(checkpoint.config)
    nested, speculators = head_config.section(config, "dflash_config"), head_config.is_speculators(config)
    decoder = head_config.read_decoder(config, target)
    sliding = head_config.sliding_layers(config, decoder.num_layers)
    windowed = (True,) * decoder.num_layers if switch("use_swa", nested) else sliding
    decoder = head_config.with_windows(decoder, windowed, nested.get("swa_window_size") or config.get("sliding_window"))
    taps = recorded = recorded_taps(config, target.num_layers)
    if taps is None:
        depth = target.num_layers
        taps = eagle3_default_taps(depth) if speculators else dflash_default_taps(depth, decoder.num_layers)
    draft_size = checks.optional_integer("draft_vocab_size", config.get("draft_vocab_size"), 1) or decoder.vocab_size
    extras = BlockExtras.read(config, list(checkpoint.tensors), decoder, draft_size)
    is_dspark = extras is not None and extras.name == "DSpark"
    if speculators and extras is not None and not is_dspark:
        config = {"sliding_window_non_causal": True} | config
    from_anchor = switch("sample_from_anchor", nested, config, default=is_dspark)
    if from_anchor != switch("sample_from_anchor", config, nested, default=is_dspark):
        raise ValueError("sample_from_anchor differs between dflash_config and the top level; keep the right one")
    block_size = first(config.get("block_size"), nested.get("block_size"), 8 if speculators else None)
    mask = first(nested.get("mask_token_id"), config.get("mask_token_id"))
    mask_token, mask_embedding = _read_mask(checkpoint.folder / "mask_embedding.pt", mask, decoder)

    width, prefixes = decoder.hidden_size, tuple(f"layers.{index}" for index in range(decoder.num_layers))
    shapes = head_config.layer_shapes(decoder, prefixes)
    shapes |= {"fc.weight": (width, len(taps) * target.hidden_size)}
    shapes |= {"hidden_norm.weight": (width,), "norm.weight": (width,)} | (extras.shapes if extras else {})
    own = {key: value for key, value in (config | nested).items() if value is not None}
    # z-lab's heads read the embedding as the target scales it. speculators trains on the plain table.
    scale = own.get("input_embedding_scale", 1.0 if speculators else None)
    return DFlashConfig(
        layout=("speculators" if speculators else "native") + (f" {extras.name}" if extras else ""),
        extras=extras,
        embedding_scale=None if scale is None else checks.positive("input_embedding_scale", scale),
        logit_cap=checks.number("final_logit_softcapping", own.get("final_logit_softcapping", 0), 0),
        decoder=decoder,
        taps=taps,
        guessed_taps=recorded is None,
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=head_config.logit_scale(config)
        * checks.positive("output_multiplier", own.get("output_multiplier", 1)),
        block_size=checks.integer("block_size", block_size, 1 if from_anchor else 2, _MAX_BLOCK_SIZE),
        mask_token=mask_token,
        mask_embedding=mask_embedding,
        sample_from_anchor=from_anchor,
        bidirectional=_bidirectional(config, nested, sliding),
    )


def _bidirectional(config: Config, nested: Config, sliding: tuple[bool, ...]) -> tuple[bool, ...]:
    causal = first(config.get("is_causal"), nested.get("causal"))
    if causal is not None:
        return (not checks.flag("is_causal or dflash_config.causal", causal),) * len(sliding)
    return tuple(not slides or switch("sliding_window_non_causal", config) for slides in sliding)


def _read_mask(path: Path, token: object, decoder: DecoderSpec) -> tuple[int, Tensor | None]:
    """The mask token, and the embedding that replaces its own, if there is one."""
    embedding = None
    if path.exists():
        try:
            embedding = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path} is damaged or holds more than tensors; download it again") from error
        if isinstance(embedding, dict):
            saved = embedding.get("mask_token_id")
            if saved is not None and token is not None and saved != token:
                raise ValueError(f"{path} is for mask token {saved}, but config.json says {token}; correct config.json")
            token, embedding = first(token, saved), embedding.get("embedding")
        if not isinstance(embedding, Tensor) or embedding.numel() != decoder.hidden_size:
            raise ValueError(f"{path} does not hold an embedding of width {decoder.hidden_size}; download it again")
        embedding = embedding.detach().float().flatten()
    return checks.integer("mask_token_id", token, 0, decoder.vocab_size - 1), embedding
