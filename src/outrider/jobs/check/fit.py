"""What a drafter is, as far as its files say."""

from math import prod
from typing import Any

from outrider.llm.runner import Runner
from outrider.models.draft_source import ModelSource
from outrider.models.spec import DecoderSpec


def describe(runner: Runner, name: str) -> dict[str, Any]:
    source, target = runner.drafters.source_of.get(name), runner.spec
    if source is None:
        return {"kind": name}
    if isinstance(source, ModelSource):
        size = _num_parameters(source.spec)
        own = {"kind": "draft_model", "layout": source.checkpoint.config.get("model_type"), "taps": None}
        own |= {"rope_base": source.spec.rope.theta, "vocab_size": source.spec.vocab_size, "trained_for": None}
    else:
        size = sum(prod(info.shape) for key, info in source.checkpoint.tensors.items() if key not in ("d2t", "t2d"))
        own = {"kind": source.kind, "layout": source.layout, "taps": list(source.taps), "rope_base": source.rope.theta}
        own["vocab_size"] = target.vocab_size if source.token_ids is None else len(source.token_ids)
        own["trained_for"] = source.trained_for
    return own | {"num_parameters": size, "size_ratio": size / _num_parameters(target)}


def describe_target(spec: DecoderSpec) -> dict[str, Any]:
    return {
        "num_layers": spec.num_layers,
        "rope_base": spec.rope.theta,
        "vocab_size": spec.vocab_size,
        "num_parameters": _num_parameters(spec),
    }


def _num_parameters(spec: DecoderSpec) -> int:
    return sum(prod(shape) for shape in spec.tensor_shapes().values())
