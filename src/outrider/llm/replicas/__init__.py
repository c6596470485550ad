"""Data parallelism: independent engines in worker processes, behind one runner."""
