"""The sampling settings that a model's authors recommend."""

from pathlib import Path
from typing import Any

from outrider.config.sampling_params import SamplingParams
from outrider.files import read_optional_json

DEFAULTED_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")


def model_sampling(folder: Path, remedy: str, **overrides: Any) -> dict[str, Any]:
    """The arguments of `SamplingParams` in the folder's generation_config.json, with `overrides` on top.

    `remedy` ends the error for a bad value in that file.
    """
    path = folder / "generation_config.json"
    config = read_optional_json(path)
    config = {**config, "max_tokens": config.get("max_new_tokens")}
    defaults = {name: config[name] for name in DEFAULTED_FIELDS if config.get(name) is not None} | overrides
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; {remedy}") from None
    return defaults
