"""Structured output, on llguidance. Nothing is imported here, so that the helper process starts without torch."""
