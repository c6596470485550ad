"""Reading a config and its weights with Transformers, with its errors turned into ours."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging as their_logging

from outrider.models.checkpoint import Checkpoint
from outrider.models.transformers_backend import attention
from outrider.models.transformers_backend.lazy_weights import lazy_state_dict
from outrider.models.transformers_backend.probe import describe

_WRITES_TEXT = re.compile(r"For(CausalLM|ConditionalGeneration|\w*Generation|VisionText2Text)|^(?!\w+For[A-Z])")
_SPARE = re.compile(r"mtp|nextn|vis(ion|ual)|audio|projector")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Transformers' progress bars and warnings, which are about its own way of running a model."""
    verbosity, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.CRITICAL)
    their_logging._tqdm_active = False  # its public switch would also silence the Hub's downloads
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        their_logging.set_verbosity(verbosity)
        their_logging._tqdm_active = bars


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """The config, and the Auto class that builds its model."""
    raw, family = checkpoint.config, checkpoint.config.get("model_type")
    remote = raw.get("auto_map") if isinstance(raw.get("auto_map"), dict) else {}
    if not isinstance(family, str):
        raise ValueError("config.json: model_type is missing; use a model that was saved by Transformers")
    if family not in transformers.CONFIG_MAPPING and not (remote and trust_remote_code):
        remedy = "set trust_remote_code to run the code that comes with it" if remote else "upgrade Transformers"
        raise ValueError(
            f"the architecture {family!r} is not known to Transformers {transformers.__version__}; {remedy}"
        )
    if remote and trust_remote_code:
        checkpoint.fetch_code()
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each config class has checks of its own
        raise ValueError(f"config.json was refused by Transformers ({describe(error)}); correct it") from None
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # The checkpoint describes its weights as plain ones.
        for key, value in checkpoint.overrides.items():
            if hasattr(part, key):
                setattr(part, key, value)
    return config, _auto_class(config, family, remote if trust_remote_code else {})


def _auto_class(config: Any, family: str, remote: Any) -> Any:
    saved = str(next(iter(config.architectures or ()), ""))
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)
    if (
        (causal or multimodal or remote)
        and _WRITES_TEXT.search(saved)
        and not getattr(config, "is_encoder_decoder", False)
    ):
        if "AutoModelForImageTextToText" in remote or (multimodal and (saved == multimodal or not causal)):
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM
    raise ValueError(f"the architecture {saved or family} is not a causal language model of text; use one that is")


def load_module(
    checkpoint: Checkpoint,
    config: Any,
    model_class: Any,
    weight_type: str,
    renamed: dict[str, str] | None = None,
) -> Any:
    """Have Transformers build the model on lazy weights, and refuse missing or misshapen ones.

    `renamed` maps patterns in the tensors' names. A shard always passes it, even if empty, which also turns off the
    warning about unused tensors.
    """
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=lazy_state_dict(checkpoint),
            dtype=torch.float32 if weight_type == "float32" else "auto",
            attn_implementation="eager",
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
            key_mapping=renamed or None,
        )
    except Exception as error:
        raise ValueError(
            f"Transformers could not load model {checkpoint.name!r} ({describe(error)}); "
            "check that its weights are complete and belong with its config.json"
        ) from None
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"tensor {name} has shape {tuple(stored)}, but config.json implies {tuple(wanted)}; "
            "use the config.json that was saved with these weights"
        )
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.missing(missing)
    depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0)
    if renamed is None:
        unused = [name for name in report["unexpected_keys"] if not _SPARE.search(name)]
        checkpoint.warn_of_spare([name for name in unused if not _is_mtp(name, depth, checkpoint)])
    return prepare(model)


def _is_mtp(name: str, depth: int, checkpoint: Checkpoint) -> bool:
    layer = re.search(r"layers\.(\d+)\.", name)
    return bool(layer) and int(layer[1]) >= depth and any(".eh_proj." in other for other in checkpoint.tensors)  # type: ignore[index]


def prepare(model: Any) -> Any:
    for config in attention.configs_of(model):
        config._experts_implementation_internal = "eager"
    return model.eval().requires_grad_(False)
