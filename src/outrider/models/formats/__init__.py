"""Checkpoints that are not plain floats under Hugging Face's names: GGUF, quantised safetensors and LoRA adapters.

Each module describes such a checkpoint as a plain one. Its tensors are computed one at a time, when they are loaded.
"""
