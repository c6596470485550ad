"""vLLM's import path for `AsyncLLM`."""

from outrider.llm.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
