"""The Transformers back end: a model's own modules, running on our matmul, attention and cache.

`loader` builds the model on `dummy_weights`, and `probe` finds the `layout` in which it gives the right logits. The
real weights then go through `packing`, and `model` runs them. Importing any module here imports Transformers.
"""
