"""Speculative decoding for Hugging Face language models: the same text, faster."""
