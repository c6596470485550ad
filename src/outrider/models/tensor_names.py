"""Removing from tensors' names what a trainer's wrappers added when the model was saved."""

import re
from collections.abc import Collection
from itertools import takewhile

# torch.compile, FSDP and activation checkpointing can wrap a module at any depth.
_INNER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\.")
# DDP and DeepSpeed, Lightning, TRL's model with a value head, and PEFT wrap the whole model.
_OUTER = re.compile(r"^(module\.|_forward_module\.|pretrained_model\.|base_model\.model\.)+")
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
_BODIES = ("model", "transformer", "gpt_neox", "backbone")  # What causal language models call their stack of layers.


def unwrapped(stored: Collection[str], has_own_code: bool = False) -> dict[str, str]:
    """The model's own name for each stored one. Of several that would get the same name, only the shortest does.

    A model that `has_own_code` may nest its modules in any way, so it loses only the prefixes of known wrappers.
    """
    names = {name: _OUTER.sub("", _INNER.sub("", name)) for name in stored}
    if not any(".lora_" in name for name in stored):  # With an adapter that was never merged, these are not the model.
        names = {old: new.replace(".base_layer.", ".") for old, new in names.items()}
    if not has_own_code and (prefix := _common_wrapper([new for new in names.values() if not _VALUE_HEAD.match(new)])):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
    owners = {names[old]: old for old in sorted(stored, key=len, reverse=True)}
    return {old: new if owners[new] == old else old for old, new in names.items()}


def _common_wrapper(names: list[str]) -> str:
    """The attribute under which a training script kept the whole model, such as "policy." or Lightning's "model."."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    parts = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    if parts and f"{'.'.join(parts)}.lm_head.weight" in names:
        return f"{'.'.join(parts)}."
    # With a tied head, all names also share the body's. A lone "model." before another body is the model's own.
    for length in reversed(range(1, len(parts))):
        if parts[length] in _BODIES and (parts[length] == "model" or parts[:length] != ["model"]):
            return f"{'.'.join(parts[:length])}."
    return ""
