"""vLLM's import path for the types that `get_metrics` returns."""

from outrider.llm.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
