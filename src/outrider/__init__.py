"""Speculative decoding for Hugging Face language models: the same text, faster.

The names in `__all__` are the public interface. Every submodule is private and may change.
"""

from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.errors import InputError
from outrider.outputs import CompletionOutput, Logprob, Metrics, RequestOutput, Step

if TYPE_CHECKING:
    from outrider.llm import LLM
    from outrider.llm.async_llm import AsyncLLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "InputError",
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
    if name == "AsyncLLM":
        from outrider.llm.async_llm import AsyncLLM

        return AsyncLLM
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")
