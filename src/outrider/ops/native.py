"""The compiled module, loaded after torch so that both share torch's OpenMP runtime and its pool of threads."""

import torch  # noqa: F401

from outrider import _native as core

__all__ = ["core"]
