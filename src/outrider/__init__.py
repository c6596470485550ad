"""Speculative decoding for Hugging Face language models: the same text, faster.

The names in `__all__` are the public interface, with those of vLLM's import paths that docs/vllm.md lists. Every other
submodule is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.errors import InputError
from outrider.inputs import PromptType, TextPrompt, TokensPrompt
from outrider.outputs import CompletionOutput, Logprob, Metrics, RequestOutput, Step

if TYPE_CHECKING:
    from outrider.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from outrider.llm import LLM
    from outrider.llm.async_llm import AsyncLLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "InputError",
    "Logprob",
    "Metrics",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "Step",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
__version__ = "0.1.0"

# These are imported on first use. The first two bring torch with them, which takes seconds.
_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "llm.async_llm",
    "EngineArgs": "engine.arg_utils",
    "AsyncEngineArgs": "engine.arg_utils",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"outrider.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")
