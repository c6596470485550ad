"""Structured output, on llguidance. Importing this package imports llguidance, so it is imported only when needed."""

from outrider.text.constraints.compiler import Compiler, Grammar

__all__ = ["Compiler", "Grammar"]
