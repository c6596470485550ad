"""The Transformers path: a model's own modules, wrapped on our matmul, attention and cache.

Importing any module here imports Transformers.
"""
