"""Opens the prefix cache on disk, under a digest of all that decides the bits of a model's keys, values and states."""

import json
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import torch

from outrider.config import EngineOptions
from outrider.engine.disk_cache import DiskCache
from outrider.engine.disk_store import DEFAULT_BYTES, OVERHEAD, DiskStore, private_folder
from outrider.errors import InputError
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.digests import weights_identity
from outrider.models.loader import ModelLoader
from outrider.ops import Ops
from outrider.ops.native import core

_PACKAGE = Path(__file__).parents[1]
_NUMERIC_CODE = ("models/**/*.py", "ops/*.py", "cuda/**/*.py", "batch.py", "*_cache.py")


def check_disk_cache(options: EngineOptions, shape: CacheShape, caches_prefixes: bool) -> None:
    """Refuse a `kv_cache_dir` that could not work, before the weights are read."""
    assert options.kv_cache_dir is not None
    if options.num_ranks > 1:
        message = "kv_cache_dir needs the whole cache in one process; leave it out, or use data_parallel_size alone"
        raise InputError(message, "kv_cache_dir")
    if not caches_prefixes:
        raise InputError(
            "kv_cache_dir needs the prefix cache, which is off for this model; leave it out", "kv_cache_dir"
        )
    least = 2 * (shape.page_bytes + 3 * shape.state_bytes + 5 * OVERHEAD)
    if (options.kv_cache_dir_bytes or DEFAULT_BYTES) < least:
        message = f"kv_cache_dir_bytes has no room for one page of this model; raise it to well over {least:,}"
        raise InputError(message, "kv_cache_dir_bytes")
    private_folder(options.kv_cache_dir)


def open_disk_cache(
    options: EngineOptions, loader: ModelLoader, weight_type: str, ops: Ops, cache: KvCache
) -> DiskCache:
    assert options.kv_cache_dir is not None
    is_gpu = ops.device.type == "cuda"
    parts = [
        weights_identity(loader.checkpoint),
        type(loader).__name__,
        [weight_type, options.dtype, options.batch_invariant, options.trust_remote_code],
        options.max_model_len,  # It chooses the factors of some RoPE types.
        repr(cache.shape),
        ops.name,
        torch.cuda.get_device_name(ops.device) if is_gpu else torch.backends.cpu.get_cpu_capability(),
        [version(name) for name in ("torch", "transformers", "pillow")],
    ]
    digest = sha256(json.dumps(parts).encode())
    for path in [Path(core.__file__), *sorted(path for pattern in _NUMERIC_CODE for path in _PACKAGE.glob(pattern))]:
        digest.update(path.read_bytes())
    store = DiskStore(private_folder(options.kv_cache_dir), options.kv_cache_dir_bytes or DEFAULT_BYTES)
    return DiskCache(store, digest.digest(), cache)
