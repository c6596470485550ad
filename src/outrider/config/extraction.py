"""Translation of vLLM's `extract_hidden_states` method and of its connector's settings."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.config import checks
from outrider.config.vllm import EXTRACTION_METHOD, IDLE_KEYS, read_settings, refuse_unhonoured, warn_of_idle

_CONNECTOR = "ExampleHiddenStatesConnector"
_CONNECTOR_EXAMPLE = f'{{"kv_connector": "{_CONNECTOR}", "kv_role": "kv_producer"}}'
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_KEYS = (
    "method",
    "num_speculative_tokens",
    "draft_model_config",
    "draft_sample_method",
    "disable_padded_drafter_batch",
)
_EXTRA_KEYS = ("shared_storage_path", "allow_custom_save_path", "use_synchronization_lock", "num_writer_threads")

LAYERS_NAME = f"speculative_config: {_LAYERS}"


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """Which states a server saves of every request, and where."""

    layers: tuple[int, ...]  # ascending
    folder: Path  # absolute, since clients run elsewhere in the file system
    allows_custom_paths: bool
    uses_locks: bool
    num_threads: int


def from_configs(speculative_config: object, kv_transfer_config: object) -> Extraction | None:
    """None if neither asks for hidden states."""
    config = {} if speculative_config is None else read_settings("speculative_config", speculative_config)
    if config.get("method") != EXTRACTION_METHOD:
        if kv_transfer_config is not None:
            raise ValueError(
                f"kv_transfer_config serves only speculative_config's method {EXTRACTION_METHOD!r}; "
                "add that, or leave it out"
            )
        return None
    _check_method(config)
    layers, extra = _layers(config), _connector_settings(kv_transfer_config)
    folder = extra["shared_storage_path"] if "shared_storage_path" in extra else tempfile.gettempdir()
    owner = "kv_transfer_config:"
    return Extraction(
        layers=layers,
        folder=Path(checks.location(f"{owner} shared_storage_path", folder, "a folder")).absolute(),
        allows_custom_paths=checks.flag(f"{owner} allow_custom_save_path", extra.get("allow_custom_save_path", False)),
        uses_locks=checks.flag(f"{owner} use_synchronization_lock", extra.get("use_synchronization_lock", True)),
        num_threads=checks.integer(f"{owner} num_writer_threads", extra.get("num_writer_threads", 8), 1),
    )


def _check_method(config: dict[str, Any]) -> None:
    refuse_unhonoured(config)
    checks.refuse_unknown(f"speculative_config with method {EXTRACTION_METHOD!r}", config, {*_KEYS, *IDLE_KEYS})
    for key, only, spelt in (
        ("num_speculative_tokens", 1, "1"),
        ("draft_sample_method", "greedy", "'greedy'"),
        ("disable_padded_drafter_batch", False, "false"),
    ):
        if (value := config.get(key, only)) != only or type(value) is not type(only):
            raise checks.invalid(f"speculative_config: with method {EXTRACTION_METHOD!r}, {key}", spelt, value)
    warn_of_idle([key for key in config if key not in _KEYS])


def _layers(config: dict[str, Any]) -> tuple[int, ...]:
    for key, inner in (("draft_model_config", "hf_config"), ("hf_config", _LAYERS)):
        config = read_settings(f"speculative_config: {key}", config.get(key, {}), f'{{"{inner}": ...}}')
        checks.refuse_unknown(f"speculative_config: {key}", config, (inner,))
    given = checks.items(LAYERS_NAME, config.get(_LAYERS, ()), "a list of layer ids")
    layers = sorted(checks.integer(f"speculative_config: each id in {_LAYERS}", layer, 0) for layer in given)
    if not layers:
        raise ValueError(
            f"speculative_config: method {EXTRACTION_METHOD!r} needs layer ids; "
            f"list them in draft_model_config.hf_config.{_LAYERS}"
        )
    if len(set(layers)) < len(layers):
        raise ValueError(f"{LAYERS_NAME} names a layer twice; list each id once")
    return tuple(layers)


def _connector_settings(value: object) -> dict[str, Any]:
    if value is None:
        raise ValueError(
            f"speculative_config: method {EXTRACTION_METHOD!r} needs a connector to save the states; "
            f"add --kv-transfer-config '{_CONNECTOR_EXAMPLE}'"
        )
    config = read_settings("kv_transfer_config", value, _CONNECTOR_EXAMPLE)
    checks.choice("kv_transfer_config: kv_connector", config.get("kv_connector"), (_CONNECTOR,))
    checks.choice("kv_transfer_config: kv_role", config.get("kv_role"), ("kv_producer", "kv_both"))
    checks.refuse_unknown("kv_transfer_config", config, ("kv_connector", "kv_role", "kv_connector_extra_config"))
    name = "kv_transfer_config: kv_connector_extra_config"
    extra = read_settings(name, config.get("kv_connector_extra_config", {}), '{"shared_storage_path": "states"}')
    checks.refuse_unknown(name, extra, _EXTRA_KEYS)
    return extra
