"""Which of the target's streams a head reads. Tap k is the stream entering layer k, or leaving the last."""

from collections.abc import Sequence

from outrider.config import checks
from outrider.models.heads.settings import OTHER_TARGET, Config, section

# Where ids may be, in order of precedence, and what turns them into taps: 1 if they count layer outputs.
_PLACES = (
    ("", "eagle_aux_hidden_state_layer_ids", 0),
    ("", "aux_hidden_state_layer_ids", 0),
    ("dflash_config", "target_layer_ids", 1),
    ("", "target_layer_ids", 1),
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),
    ("dflash_config", "layer_ids", 0),
    ("eagle_config", "layer_ids", 0),
)


def recorded_taps(config: Config, num_layers: int) -> tuple[int, ...] | None:
    for parent, key, shift in _PLACES:
        value = (section(config, parent) if parent else config).get(key)
        if value is None or value == []:
            continue
        name = f"{parent}.{key}" if parent else key
        ids = [checks.integer(f"each of {name}", item) for item in checks.items(name, value, "a list of layer ids")]
        if len(set(ids)) < len(ids):
            raise ValueError(f"{name} {ids} names a layer twice; correct config.json")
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
