"""How long a text a model takes, and keeping its RoPE the same over all of it."""

from typing import Any

import torch
from torch import Tensor, nn

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "max_sequence_length", "seq_length")
_UNSTATED_LENGTH = 1 << 17  # for models that have no positions


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [own for own in [settings, *settings.values()] if isinstance(own, dict) and "rope_type" in own]


def max_positions(config: Any, decoder: nn.Module) -> int:
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((value for value in stated if isinstance(value, int) and value > 0), _UNSTATED_LENGTH)
    for rope in rope_settings(config):
        if rope["rope_type"] == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
            length = max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    for name, table in decoder.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            length = min(length, table.num_embeddings - table.padding_idx - 1)  # its positions start after that row
    return length


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE turns every position, the earlier ones too, by other frequencies."""
    lengths = [
        rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", None)
        for rope in rope_settings(config)
        if rope["rope_type"] == "longrope"
    ]
    return min(filter(None, lengths), default=None)


def pin_long_rope(model: nn.Module, switch: int) -> None:
    """Use the long frequencies at any length, so that neither a text's growth nor its company changes cached keys."""
    for module in model.modules():
        if hasattr(module, "rope_type") and hasattr(module, "original_inv_freq"):
            module.forward = _with_far_position(module.forward, switch)


def _with_far_position(forward: Any, far: int) -> Any:
    def run(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        padded = torch.cat([position_ids, torch.full_like(position_ids[..., :1], far)], dim=-1)
        return tuple(angles[..., :-1, :] for angles in forward(x, padded, *args, **kwargs))

    return run
