"""Options, validated once. This package imports nothing heavy, so that a bad option fails at once."""

from outrider.config.checks import UnknownOptionError
from outrider.config.engine_options import EngineOptions
from outrider.config.sampling_params import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from outrider.config.speculation import MAX_TREE_NODES, Shape, Speculation

__all__ = [
    "MAX_CHOICES",
    "MAX_LOGPROBS",
    "MAX_TREE_NODES",
    "EngineOptions",
    "RequestOutputKind",
    "SamplingParams",
    "Shape",
    "Speculation",
    "StructuredOutputsParams",
    "UnknownOptionError",
]
