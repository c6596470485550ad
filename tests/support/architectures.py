"""A tiny seeded random checkpoint of every causal language model type in Transformers."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from support.architecture_settings import EXCEPTIONS, LIMITS, ODD_SIZES, SIZES, STAND_INS, TOWER_SIZES
from support.tiny import _write_json, _write_tokenizer

MODEL_TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LOGIT_SPREAD = 2.0

_LAYER_LISTS = ("layer_types", "mlp_layer_types", "indexer_types")
_TOWERS = ("vision", "audio", "vq", "depth")
_RANGED = ("time_decay", "time_mix", "recurrent_param")
_SHARP = ("q_proj", "k_proj", "o_proj", "down_proj")


def make_architecture(
    folder: Path,
    model_type: str,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    odd: bool = False,
    **config_overrides: Any,
) -> Path:
    """Write a checkpoint into `folder` and return it.

    The overrides are arguments of the config class; for a part of a composite config pass `text_config={...}`.
    With `odd`, widths are no multiple of a vector's. Some types cannot be built so, and raise.
    """
    model_type = STAND_INS.get(model_type, model_type)
    config = _tiny_config(CONFIG_MAPPING[model_type], config_overrides, odd=odd)
    if "decoder" in config.sub_configs:
        # MusicGen's causal class is handed the whole config, but reads the decoder's attributes from it.
        config.update({name: getattr(config.decoder, name) for name in _defaults(type(config.decoder))})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = _build(config)
        _randomize(model)
        if model_type == "youtu":  # loading clears this row
            model.get_input_embeddings().weight[config.pad_token_id] = 0
        if not hasattr(config, "backbone_hidden_size"):  # an assistant cannot run without its target
            _scale_logits(model)
    model.to(dtype).save_pretrained(folder)
    if model.config.model_type != config.model_type:
        # The causal class of some composite types keeps only its own part of the config.
        config.architectures, config.dtype = model.config.architectures, dtype
        config.save_pretrained(folder)
    _write_model_type(folder, model_type)
    _write_tokenizer(folder, config.get_text_config(decoder=True).vocab_size)
    return folder


def is_decoder_only(model_type: str) -> bool:
    """Whether the type is made to continue text by itself: no encoder, no target model, no audio codebooks."""
    fields = _defaults(CONFIG_MAPPING[model_type])
    # Types that can also attend in both directions are encoders, whatever `is_decoder` says.
    is_encoder = (
        model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type].endswith("Decoder")
        or fields.get("attn_type") == "bi"
    )
    needs_partner = {"decoder_layers", "num_decoder_layers", "backbone_hidden_size"} & fields.keys()
    has_codebooks = {"num_codebooks", "audio_encoder"} & fields.keys()
    return not (is_encoder or needs_partner or has_codebooks)


def _defaults(config_class: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _tiny_config(
    config_class: type, overrides: dict[str, Any], tower: bool = False, odd: bool = False
) -> PreTrainedConfig:
    chosen = copy.deepcopy(_merge(EXCEPTIONS.get(config_class.model_type, {}), overrides))
    settings = _shrink(_defaults(config_class), tower, odd) | chosen
    original = _full_size(config_class)
    for name, part_class in config_class.sub_configs.items():
        part = getattr(original, name, None)
        if (part is None and name not in chosen) or "model_type" in chosen.get(name, {}):
            continue
        if part is not None:
            part_class = type(part)
        elif name == "text_config":
            part_class = CONFIG_MAPPING[config_class.model_type.replace("assistant", "text")]
        settings[name] = _tiny_config(part_class, chosen.get(name, {}), tower or name.startswith(_TOWERS), odd)
    config = config_class(**copy.deepcopy(settings))
    lost = _lost_layer_kinds(original, config)
    return config_class(**(lost | settings)) if lost else config


def _merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    parts = {key: base[key] | value for key, value in overrides.items() if key.endswith("_config") and key in base}
    return base | overrides | parts


def _full_size(config_class: type) -> PreTrainedConfig | None:
    """The default config; a few composite classes have none."""
    try:
        return config_class()
    except Exception:
        if not config_class.sub_configs:
            raise
        return None


def _shrink(defaults: dict[str, Any], tower: bool, odd: bool) -> dict[str, Any]:
    sizes = SIZES | TOWER_SIZES if tower else SIZES | ODD_SIZES if odd else SIZES
    settings = {name: sizes[name] for name in defaults if name in sizes}
    settings |= {name: limit for name, limit in LIMITS.items() if defaults.get(name)}
    settings |= {name: 3 for name in ("sep_token_id", "cls_token_id", "eod_token_id") if defaults.get(name)}
    if "kv_lora_rank" in defaults:
        # Latent attention expands to one key and value for each query head, and derives its head width.
        settings["num_key_value_heads"] = sizes["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings


def _lost_layer_kinds(original: PreTrainedConfig | None, config: PreTrainedConfig) -> dict[str, list[str]]:
    """New per-layer lists, wherever the default pattern is too long to show all its kinds in a few layers."""
    lists = {}
    for name in _LAYER_LISTS:
        if name not in _defaults(type(config)):
            continue
        kinds = list(dict.fromkeys(getattr(original, name, None) or ()))
        layers = getattr(config, name) or ()
        if layers and set(kinds) - set(layers):
            lists[name] = [kinds[index % len(kinds)] for index in range(len(layers))]
    return lists


def _build(config: PreTrainedConfig) -> PreTrainedModel:
    config = copy.deepcopy(config)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    ).eval()


def _write_model_type(folder: Path, model_type: str) -> None:
    """An alias such as gpt-sw3 is saved under the name of the type it stands for."""
    path = folder / "config.json"
    _write_json(path, json.loads(path.read_text(encoding="utf-8")) | {"model_type": model_type})


def _randomize(model: PreTrainedModel) -> None:
    saved = model.state_dict(keep_vars=True)
    seen = set()
    for name, tensor in saved.items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        module = model.get_submodule(name.rpartition(".")[0])
        if name.endswith("tid2eid"):
            experts = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
            tensor.copy_(experts[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and (isinstance(tensor, torch.nn.Parameter) or name.endswith("bias")):
            tensor.copy_(_random_like(name, tensor, module))


def _random_like(name: str, initial: torch.Tensor, module: torch.nn.Module) -> torch.Tensor:
    noise = torch.randn(initial.shape)
    if name.endswith(("A_log", "dt_bias", "dt_proj.bias")):
        return 0.5 * noise - 1  # slow decay, so that the state remembers many tokens
    if any(part in name for part in _RANGED):
        return initial * (1 - 0.1 * torch.rand(initial.shape))
    if "sink" in name.rpartition(".")[2]:
        return 1 + noise
    if name.endswith("bias"):
        return 0.1 * noise
    if (initial.squeeze().ndim < 2 and not isinstance(module, torch.nn.Linear)) or "Norm" in type(module).__name__:
        return initial * (1 + 0.2 * noise) if initial.all() else initial + 0.2 * noise
    gain = 1.5 if any(part in name for part in _SHARP) else 1.0
    return noise * gain / _fan_in(initial, module) ** 0.5


def _fan_in(weight: torch.Tensor, module: torch.nn.Module) -> int:
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return weight[0].numel()
    return weight.shape[0] if type(module).__name__ == "Conv1D" else weight.shape[-1]


def _scale_logits(model: PreTrainedModel) -> None:
    """Bring the logits near LOGIT_SPREAD, whatever multipliers the architecture applies."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return
    tokens = torch.randint(3, model.config.get_text_config().vocab_size, (1, 12))
    gains = head.weight
    if head.weight is model.get_input_embeddings().weight and (norm := _last_norm(model, tokens)) is not None:
        # With gains of one sign, a tied model scores its own input highest and repeats it for ever.
        gains = norm.weight
        gains[::2] *= -1
        if gains.abs().mean() < 0.5:  # stored as an offset from one
            gains[::2] -= 2
            head.weight.mul_(LOGIT_SPREAD)
            return
    gains.mul_(LOGIT_SPREAD / model(tokens, use_cache=False).logits.std())


def _last_norm(model: PreTrainedModel, tokens: torch.Tensor) -> torch.nn.Module | None:
    calls = []
    norms = [m for m in model.modules() if "Norm" in type(m).__name__ and getattr(m, "weight", None) is not None]
    hooks = [norm.register_forward_hook(lambda module, *_: calls.append(module)) for norm in norms]
    model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls[-1] if calls else None
