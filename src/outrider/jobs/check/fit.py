"""What a drafter is, as far as its files say."""

from math import prod
from typing import Any

from outrider.llm.runner import Runner
from outrider.models.draft_source import HeadSource, ModelSource
from outrider.models.spec import ModelSpec


def describe(runner: Runner, name: str) -> dict[str, Any]:
    source, target = runner.drafters.source_of.get(name), runner.spec
    if source is None:
        return {"kind": name}
    if isinstance(source, ModelSource):
        size = source.spec.num_parameters
        own = {"kind": "draft_model", "layout": source.checkpoint.config.get("model_type"), "taps": None}
        own |= {"rope_base": source.spec.rope_base, "vocab_size": source.spec.vocab_size, "trained_for": None}
    elif isinstance(source, HeadSource):
        size = sum(prod(info.shape) for key, info in source.checkpoint.tensors.items() if key not in ("d2t", "t2d"))
        own = {"kind": source.kind, "layout": source.layout, "taps": list(source.taps), "rope_base": source.rope.theta}
        own["vocab_size"] = target.vocab_size if source.token_ids is None else len(source.token_ids)
        own["trained_for"] = source.trained_for
    else:
        size = source.num_parameters
        own = {"kind": "mtp", "layout": runner.checkpoint.config.get("model_type"), "taps": [target.num_layers]}
        own |= {"rope_base": target.rope_base, "vocab_size": target.vocab_size, "trained_for": None}
    return own | {"num_parameters": size, "size_ratio": size / target.num_parameters}


def describe_target(spec: ModelSpec) -> dict[str, Any]:
    return {
        "num_layers": spec.num_layers,
        "rope_base": spec.rope_base,
        "vocab_size": spec.vocab_size,
        "num_parameters": spec.num_parameters,
    }
