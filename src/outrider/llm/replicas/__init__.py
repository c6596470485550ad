"""Data parallelism: independent engines in worker processes, behind one runner."""

from outrider.config import EngineOptions
from outrider.llm.replicas.front import Front


def open_replicas(options: EngineOptions) -> Front:
    return Front(options)
