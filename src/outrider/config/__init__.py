"""Options, validated once. This package imports nothing heavy, so that a bad option fails at once."""

from outrider.config.checks import UnknownOptionError
from outrider.config.engine import EngineOptions
from outrider.config.sampling import MAX_CHOICES, MAX_LOGPROBS, SamplingParams
from outrider.config.shape import MAX_TREE_NODES, Shape
from outrider.config.speculation import Speculation
from outrider.config.structured import StructuredOutputsParams

__all__ = [
    "MAX_CHOICES",
    "MAX_LOGPROBS",
    "MAX_TREE_NODES",
    "EngineOptions",
    "SamplingParams",
    "Shape",
    "Speculation",
    "StructuredOutputsParams",
    "UnknownOptionError",
]
