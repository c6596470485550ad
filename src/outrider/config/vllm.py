"""Translation of vLLM's `speculative_config`, and of the connector settings of its `extract_hidden_states` method."""

import json
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from outrider.config import checks
from outrider.config.speculation import Shape, Speculation, fixed_shape
from outrider.errors import InputError
from outrider.files import read_optional_json

logger = logging.getLogger("outrider")

EXTRACTION_METHOD = "extract_hidden_states"

_EXAMPLE = '{"method": "suffix"}'
_BUILT_IN_METHODS = {"lookup": "lookup", "ngram": "ngram", "ngram_gpu": "ngram", "suffix": "suffix"}
_MODEL_METHODS = ("draft_model", "eagle", "eagle3", "dflash", "dspark")
_UNSUPPORTED_METHODS = ("dfly", "medusa", "mlp_speculator")
_SUFFIX_CHAIN_LENGTH = 8
_DRAFT_SIZE = "draft_tensor_parallel_size"

_TRANSLATED_KEYS = (
    "method",
    "model",
    "revision",
    "subfolder",
    "num_speculative_tokens",
    "speculative_token_tree",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
)
# The drafters that read each key. With any other drafter, the key has no effect.
_READ_BY = {
    "prompt_lookup_min": ("ngram",),
    "prompt_lookup_max": ("ngram",),
    "suffix_decoding_max_tree_depth": ("suffix",),
    "suffix_decoding_max_cached_requests": ("suffix", "lookup"),
    "suffix_decoding_corpus_tokens": ("suffix", "lookup"),
}
# These tune vLLM's own machinery, and cannot change the distribution of the text.
_TUNING_KEYS = (
    "attention_backend",
    "code_revision",
    "disable_padded_drafter_batch",
    "draft_decode_context_parallel_size",
    "draft_enable_eplb",
    "draft_lm_head_quantization",
    "draft_load_config",
    "draft_sample_method",
    "dspark_draft_topk",
    "enable_adaptive_verification",
    "enforce_eager",
    "index_share_for_mtp_iteration",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",
    "prefill_context_kv_only",
    "quantization",
    "rejection_sample_method",
    "speculator_options",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "use_local_argmax_reduction",
    "xpress_topc",
)
IDLE_KEYS = (*_TUNING_KEYS, _DRAFT_SIZE)  # The keys that have no effect where nothing is drafted.
# These relax the acceptance rule, which would change the text.
_LOSSY_KEYS = (
    "fly_entropy_threshold",
    "fly_entropy_top_k",
    "fly_window_size",
    "synthetic_acceptance_length",
    "synthetic_acceptance_rates",
)

_CONNECTOR = "ExampleHiddenStatesConnector"
_CONNECTOR_EXAMPLE = f'{{"kv_connector": "{_CONNECTOR}", "kv_role": "kv_producer"}}'
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_EXTRACTION_KEYS = (
    "method",
    "num_speculative_tokens",
    "draft_model_config",
    "draft_sample_method",
    "disable_padded_drafter_batch",
)
_CONNECTOR_KEYS = ("shared_storage_path", "allow_custom_save_path", "use_synchronization_lock", "num_writer_threads")

LAYERS_NAME = f"speculative_config: {_LAYERS}"


@checks.blaming("speculative_config")
def from_speculative_config(value: object) -> Speculation:
    config = _read(value)
    refuse_unhonoured(config)
    subfolder = _subfolder(config)
    drafter = _drafter(config) if subfolder is None else f"./{subfolder}"
    shortest, longest = _lookup_range(config)
    depth = _integer(config, "suffix_decoding_max_tree_depth", Speculation.suffix_max_depth, 1)
    num_tokens = _integer(config, "suffix_decoding_corpus_tokens", Speculation.suffix_corpus_tokens, 0)
    remembers = _integer(config, "suffix_decoding_max_cached_requests", 1, 0) > 0
    speculation = Speculation(
        drafters=(drafter,),
        shape=_shape(config, drafter, depth),
        prompt_lookup_min=shortest,
        prompt_lookup_max=longest,
        suffix_max_depth=depth,
        suffix_corpus_tokens=num_tokens if remembers else 0,
        method=config["method"] if config.get("method") in _MODEL_METHODS else None,
        revision=_revision(config, drafter),
        subfolder=subfolder,
        tensor_parallel_size=checks.optional_integer(f"speculative_config: {_DRAFT_SIZE}", config.get(_DRAFT_SIZE), 1),
    )
    idle = [key for key in config if key in _TUNING_KEYS or drafter not in _READ_BY.get(key, (drafter,))]
    count = "suffix_decoding_max_cached_requests"
    if config.get(count) and count not in idle:  # The corpus is bounded in tokens, so only 0 has a meaning.
        idle.append(count)
    warn_of_idle(idle)
    return speculation


def read_settings(name: str, value: object, example: str = _EXAMPLE) -> dict[str, Any]:
    """The settings that are not null, with underscores in their keys."""
    return {key: setting for key, setting in _parsed(name, value, example).items() if setting is not None}


def warn_of_idle(keys: list[str]) -> None:
    if keys:
        logger.warning("speculative_config: these vLLM settings have no effect here: %s", ", ".join(keys))


def _parsed(name: str, value: object, example: str) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value, parse_int=checks.json_integer)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON ({error}); write it like {example}", name) from None
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict or a JSON object", value)
    config = {str(key).replace("-", "_"): setting for key, setting in value.items()}
    if len(config) < len(value):
        raise InputError(f"{name} spells a key both with hyphens and with underscores; keep one", name)
    return config


def _read(value: object) -> dict[str, Any]:
    config = _parsed("speculative_config", value, _EXAMPLE)
    if config.get("method") == EXTRACTION_METHOD:
        raise InputError(
            f"speculative_config: method {EXTRACTION_METHOD!r} is for `outrider serve` only; "
            "use SamplingParams(hidden_state_layers=...) in Python, or `outrider extract` to write files"
        )
    checks.refuse_unknown("speculative_config", config, _TRANSLATED_KEYS + IDLE_KEYS + _LOSSY_KEYS)
    return read_settings("speculative_config", config)


def refuse_unhonoured(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if key in _LOSSY_KEYS or (key == "rejection_sample_method" and value in ("synthetic", "fly")):
            raise InputError(
                f"speculative_config: {key}={value!r} would change the model's text, which Outrider never does; "
                "leave it out"
            )
        if key == "method" and value in _UNSUPPORTED_METHODS:
            raise InputError(
                f"speculative_config: method {value!r} is not supported; "
                f"use a drafter for one of {', '.join(_MODEL_METHODS)}"
            )
    for key, choices in (
        ("rejection_sample_method", ("standard", "block")),
        ("draft_sample_method", ("greedy", "probabilistic")),
    ):
        if key in config:
            checks.choice(f"speculative_config: {key}", config[key], choices)


def _subfolder(config: dict[str, Any]) -> str | None:
    """The drafter's folder in the target's repository, if no model is named. It defaults to the method's name."""
    method = config.get("method")
    if "subfolder" not in config:
        return method if method in _MODEL_METHODS and "model" not in config else None
    if "model" in config:
        raise InputError("speculative_config: subfolder is a folder of the target, so it excludes model; leave one out")
    if method is not None:
        checks.choice("speculative_config: with subfolder, method", method, _MODEL_METHODS)
    name, wanted = "speculative_config: subfolder", "a folder inside the target's repository"
    path = PurePosixPath(checks.location(name, config["subfolder"], wanted))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise checks.invalid(name, wanted, config["subfolder"])
    return str(path)


def _revision(config: dict[str, Any], drafter: str) -> str | None:
    if "revision" not in config:
        return None
    if drafter in (*_BUILT_IN_METHODS, "mtp"):
        raise InputError(f"speculative_config: revision needs a model, and {drafter!r} uses none; leave it out")
    return checks.location("speculative_config: revision", config["revision"], "a branch, tag or commit")


def _drafter(config: dict[str, Any]) -> str:
    model = checks.location("speculative_config: model", config["model"]) if "model" in config else None
    method = config.get("method")
    if method is None:
        if model is None:
            raise InputError("speculative_config names no drafter; give it a method, such as 'ngram', or a model")
        return _BUILT_IN_METHODS.get(model, model)
    if method == "mtp" or (isinstance(method, str) and method.endswith("_mtp")):
        if model is not None and _is_assistant(model):
            return model
        if model is not None:
            logger.warning(
                "speculative_config: model has no effect, since method 'mtp' drafts with the target's layers"
            )
        return "mtp"
    checks.choice("speculative_config: method", method, (*_BUILT_IN_METHODS, "mtp", *_MODEL_METHODS))
    if method in _MODEL_METHODS:
        if model is None or model in _BUILT_IN_METHODS:
            raise InputError(f"speculative_config: method {method!r} needs a model; give its Hub id or folder")
        return model
    if model is not None and _BUILT_IN_METHODS.get(model) != _BUILT_IN_METHODS[method]:
        raise InputError(f"speculative_config: method {method!r} uses no model, but model is {model!r}; leave one out")
    return _BUILT_IN_METHODS[method]


def _shape(config: dict[str, Any], drafter: str, suffix_depth: int) -> Shape | None:
    shape = fixed_shape(config.get("num_speculative_tokens"), config.get("speculative_token_tree"))
    if shape is None and drafter == "suffix":
        return fixed_shape(min(_SUFFIX_CHAIN_LENGTH, suffix_depth), None)
    if shape is None and drafter == "ngram":
        raise InputError(
            "speculative_config: method 'ngram' needs num_speculative_tokens; "
            "add it, or use drafter='ngram' instead to have the length planned"
        )
    return shape


def _lookup_range(config: dict[str, Any]) -> tuple[int, int]:
    longest = _integer(config, "prompt_lookup_max", 0, 1)
    shortest = _integer(config, "prompt_lookup_min", longest or Speculation.prompt_lookup_min, 1)
    if 0 < longest < shortest:
        raise InputError(
            f"speculative_config: prompt_lookup_min ({shortest}) is above prompt_lookup_max ({longest}); swap them"
        )
    return shortest, longest or shortest


def _integer(config: dict[str, Any], key: str, default: int, low: int) -> int:
    return checks.integer(f"speculative_config: {key}", config[key], low) if key in config else default


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """Which hidden states a server saves for every request, and where."""

    layers: tuple[int, ...]  # ascending
    folder: Path  # absolute, since clients have other working directories
    allows_custom_paths: bool
    uses_locks: bool
    num_threads: int


def from_configs(speculative_config: object, kv_transfer_config: object) -> Extraction | None:
    """The settings of the `extract_hidden_states` method, or None if `speculative_config` names another."""
    config = {} if speculative_config is None else read_settings("speculative_config", speculative_config)
    if config.get("method") != EXTRACTION_METHOD:
        if kv_transfer_config is not None:
            raise InputError(
                f"kv_transfer_config serves only speculative_config's method {EXTRACTION_METHOD!r}; "
                "add that, or leave it out",
                "kv_transfer_config",
            )
        return None
    _check_method(config)
    layers, extra = _layers(config), _connector_settings(kv_transfer_config)
    folder = extra["shared_storage_path"] if "shared_storage_path" in extra else tempfile.gettempdir()
    owner = "kv_transfer_config:"
    with checks.blaming("kv_transfer_config"):
        return Extraction(
            layers=layers,
            folder=Path(checks.location(f"{owner} shared_storage_path", folder, "a folder")).absolute(),
            allows_custom_paths=checks.flag(
                f"{owner} allow_custom_save_path", extra.get("allow_custom_save_path", False)
            ),
            uses_locks=checks.flag(f"{owner} use_synchronization_lock", extra.get("use_synchronization_lock", True)),
            num_threads=checks.integer(f"{owner} num_writer_threads", extra.get("num_writer_threads", 8), 1),
        )


def _is_assistant(model: str) -> bool:
    """Gemma 4's MTP layers are a checkpoint of their own. Nothing is fetched here, so a Hub id goes by its name."""
    if config := read_optional_json(Path(model).expanduser() / "config.json"):
        return str(config.get("model_type")).endswith("_assistant")
    return "assistant" in PurePosixPath(model).name.lower()


@checks.blaming("speculative_config")
def _check_method(config: dict[str, Any]) -> None:
    refuse_unhonoured(config)
    checks.refuse_unknown(
        f"speculative_config with method {EXTRACTION_METHOD!r}", config, {*_EXTRACTION_KEYS, *IDLE_KEYS}
    )
    for key, only, spelt in (
        ("num_speculative_tokens", 1, "1"),
        ("draft_sample_method", "greedy", "'greedy'"),
        ("disable_padded_drafter_batch", False, "false"),
    ):
        if (value := config.get(key, only)) != only or type(value) is not type(only):
            raise checks.invalid(f"speculative_config: with method {EXTRACTION_METHOD!r}, {key}", spelt, value)
    warn_of_idle([key for key in config if key not in _EXTRACTION_KEYS])


@checks.blaming("speculative_config")
def _layers(config: dict[str, Any]) -> tuple[int, ...]:
    for key, inner in (("draft_model_config", "hf_config"), ("hf_config", _LAYERS)):
        config = read_settings(f"speculative_config: {key}", config.get(key, {}), f'{{"{inner}": ...}}')
        checks.refuse_unknown(f"speculative_config: {key}", config, (inner,))
    given = checks.items(LAYERS_NAME, config.get(_LAYERS, ()), "a list of layer ids")
    layers = sorted(checks.integer(f"speculative_config: each id in {_LAYERS}", layer, 0) for layer in given)
    if not layers:
        raise InputError(
            f"speculative_config: method {EXTRACTION_METHOD!r} needs layer ids; "
            f"list them in draft_model_config.hf_config.{_LAYERS}"
        )
    if len(set(layers)) < len(layers):
        raise InputError(f"{LAYERS_NAME} names a layer twice; list each id once")
    return tuple(layers)


@checks.blaming("kv_transfer_config")
def _connector_settings(value: object) -> dict[str, Any]:
    if value is None:
        raise InputError(
            f"speculative_config: method {EXTRACTION_METHOD!r} needs a connector to save the states; "
            f"add --kv-transfer-config '{_CONNECTOR_EXAMPLE}'"
        )
    config = read_settings("kv_transfer_config", value, _CONNECTOR_EXAMPLE)
    checks.choice("kv_transfer_config: kv_connector", config.get("kv_connector"), (_CONNECTOR,))
    checks.choice("kv_transfer_config: kv_role", config.get("kv_role"), ("kv_producer", "kv_both"))
    checks.refuse_unknown("kv_transfer_config", config, ("kv_connector", "kv_role", "kv_connector_extra_config"))
    name = "kv_transfer_config: kv_connector_extra_config"
    extra = read_settings(name, config.get("kv_connector_extra_config", {}), '{"shared_storage_path": "states"}')
    checks.refuse_unknown(name, extra, _CONNECTOR_KEYS)
    return extra
