"""The compiled module, loaded after torch so that both share torch's OpenMP runtime and its pool of threads."""

from importlib import import_module
from typing import Any

import torch  # noqa: F401

core: Any = import_module("outrider._native")
