"""Other readings of a head's files, each with the edit that would make it the loader's own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from outrider.models.draft_source import HeadSource
from outrider.models.heads import settings
from outrider.models.heads.design import Eagle3Design, EagleDesign
from outrider.models.heads.taps import recorded_taps
from outrider.models.spec import ModelSpec

_COMMON_BASES = (1e4, 1e5, 5e5, 1e6)
_OVERRIDING_KEY = "eagle_aux_hidden_state_layer_ids"  # counts layer inputs, and takes precedence in every layout


class Variant(NamedTuple):
    cause: str
    change: str
    remedy: str
    source: HeadSource


def variants(source: HeadSource, target: ModelSpec) -> list[Variant]:
    return [*_taps(source, target), *_rope(source, target), *_vocabulary(source)]


def _taps(source: HeadSource, target: ModelSpec) -> Iterator[Variant]:
    design, own = source.design, source.taps
    if isinstance(design, EagleDesign) or (isinstance(design, Eagle3Design) and not design.fuses_taps):
        return  # it reads the last state, and no key says otherwise
    for step, way in ((-1, "earlier"), (1, "later")):
        tried = {f"every tap one layer {way}": tuple(tap + step for tap in own)}
        if len(own) >= 3:
            tried[f"the third tap one layer {way}"] = (*own[:2], own[2] + step, *own[3:])
        for change, taps in tried.items():
            if taps[0] >= 0 and taps[-1] <= target.num_layers and len(set(taps)) == len(taps):
                keys = _tap_keys(source, target.num_layers)
                if any(taps[0] < shift for shift in keys.values()):
                    keys = {_OVERRIDING_KEY: 0}
                edits = " and ".join(f"{key} to {[tap - shift for tap in taps]}" for key, shift in keys.items())
                yield Variant("taps", change, f"set {edits} in its config.json", replace(source, taps=taps))


def _tap_keys(source: HeadSource, num_layers: int) -> dict[str, int]:
    """The keys that give the taps, or else the layout's usual one, each with what the loader adds to its ids."""
    config, keys = settings.flatten(source.checkpoint.config), {}
    for parent in ("", "eagle_config", "dflash_config"):
        for key, ids in (settings.section(config, parent) if parent else config).items():
            try:
                taps = recorded_taps({parent: {key: ids}} if parent else {key: ids}, num_layers)
            except ValueError:  # a key that another overrides can hold anything
                continue
            if taps == source.taps and isinstance(ids, list):
                keys[f"{parent}.{key}" if parent else key] = taps[0] - min(ids)
    if keys:
        return keys
    if source.kind == "dflash":
        return {"dflash_config.target_layer_ids": 1} if source.layout == "native" else {"aux_hidden_state_layer_ids": 0}
    if source.layout in ("SpecForge", "ModelOpt"):
        return {f"eagle_config.{_OVERRIDING_KEY}": 1}
    return {_OVERRIDING_KEY: 0}


def _rope(source: HeadSource, target: ModelSpec) -> Iterator[Variant]:
    key = _rope_key(source.checkpoint.config)
    for base in dict.fromkeys((target.rope_base or source.rope.theta, *_COMMON_BASES)):
        if base != source.rope.theta:
            change = f"RoPE base {base:,.10g}" + (", the target's" if base == target.rope_base else "")
            variant = replace(source, rope=replace(source.rope, theta=base))
            yield Variant("rope", change, f"set {key} to {base:.10g} in its config.json", variant)


def _rope_key(config: settings.Config) -> str:
    flat, nest = settings.flatten(config), "transformer_layer_config"
    group = "rope_scaling" if flat.get("rope_scaling") else "rope_parameters"
    key = "rope_theta" if settings.section(flat, group).get("rope_theta") is None else f"{group}.rope_theta"
    nested, top = settings.section(config, nest), key.partition(".")[0]
    return f"{nest}.{key}" if nested and (nested.get(top) is not None or config.get(top) is None) else key


def _vocabulary(source: HeadSource) -> Iterator[Variant]:
    if (ids := source.token_ids) is None:
        return
    own = torch.arange(len(ids))
    stored = ids - own
    if stored.min() >= 0 and len(stored.unique()) == len(stored):
        remedy = "store d2t as offsets, d2t - arange(len(d2t)), and drop or rebuild t2d"
        yield Variant("vocabulary", "d2t read as absolute ids", remedy, replace(source, token_ids=stored))
    if stored.any() and not torch.equal(stored, own):
        remedy = "set d2t to zeros, as the head drafts the target's first ids, and drop or rebuild t2d"
        yield Variant("vocabulary", "d2t ignored", remedy, replace(source, token_ids=own))
