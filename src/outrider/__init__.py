"""Speculative decoding for Hugging Face language models: the same text, faster.

The names in `__all__` are the public interface. Every submodule is private and may change.
"""

from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.outputs import CompletionOutput, Logprob, Metrics, RequestOutput, Step

if TYPE_CHECKING:
    from outrider.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "Metrics",
    "RequestOutput",
    "SamplingParams",
    "Step",
    "StructuredOutputsParams",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "LLM":  # brings torch with it, which takes seconds
        from outrider.llm import LLM

        return LLM
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")
