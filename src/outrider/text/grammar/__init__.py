"""Structured output, on llguidance. Nothing is imported here, so that the trial process starts without torch."""
