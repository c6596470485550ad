"""Weight files: which ones make up a model, whether they are whole, and reading one tensor at a time."""

import json
import math
import mmap
import os
import pickle
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from outrider.files import check_present, read_json

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
# A map holds a file descriptor, so norm gains and biases, which are many and kept for long, are read instead.
_MIN_MAPPED_BYTES = 256 * 1024
_FETCH_AGAIN = "delete it and download it again"


@dataclass(frozen=True)
class TensorInfo:
    """What a tensor is and where it lies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Path
    offset: int | None = None  # of its first byte in a safetensors file; None in a PyTorch file

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def find_weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """The one set of weights to use among `files`, in Transformers' order of preference. An index is in `folder`."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        whole = f"{stem}.{suffix}"
        if whole in files:
            return [whole]
        if f"{whole}.index.json" in files:
            return _indexed_shards(folder / f"{whole}.index.json")
        for file in files:
            # Without an index, one shard's name still says which others there should be.
            if match := re.fullmatch(rf"{stem}-\d{{5}}-of-(\d{{5}})\.{suffix}", file):
                return [f"{stem}-{shard:05}-of-{match[1]}.{suffix}" for shard in range(1, int(match[1]) + 1)]
    return []


def read_tensor_infos(path: Path) -> dict[str, TensorInfo]:
    """The tensors in a weights file, once it is known to be whole. Reads none of their data."""
    check_present(path)
    if path.suffix != ".safetensors":
        return {name: TensorInfo(tuple(t.shape), t.dtype, path) for name, t in _map_pytorch_file(path).items()}
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, _MAX_HEADER_BYTES):
            raise ValueError(f"{path} is cut off or is not a safetensors file ({size:,} bytes); {_FETCH_AGAIN}")
        header = file.read(start - 8)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        infos = {name: _read_entry(name, entry, path, start) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} has an unreadable header ({error}); {_FETCH_AGAIN}") from None
    end = start
    for info in sorted(infos.values(), key=lambda info: (info.offset, info.num_bytes)):
        if info.offset != end:
            raise ValueError(f"{path} is damaged: its tensors overlap or leave gaps; {_FETCH_AGAIN}")
        end += info.num_bytes
    if size != end:
        state = "cut off" if size < end else "damaged"
        raise ValueError(f"{path} is {state}: it has {size:,} bytes and its header describes {end:,}; {_FETCH_AGAIN}")
    return infos


def load_tensor(name: str, info: TensorInfo) -> torch.Tensor:
    """Each call makes a map of its own, which lives exactly as long as the tensor."""
    if info.offset is None:
        return _map_pytorch_file(info.file)[name].detach().contiguous()
    if info.num_bytes == 0:
        return torch.empty(info.shape, dtype=info.dtype)
    with info.file.open("rb") as file:
        if os.fstat(file.fileno()).st_size < info.offset + info.num_bytes:
            raise ValueError(f"{info.file} was cut off while it was being loaded; {_FETCH_AGAIN}")
        # The format does not promise that a tensor is aligned for its type.
        if info.num_bytes < _MIN_MAPPED_BYTES or info.offset % info.dtype.itemsize:
            data = torch.empty(info.num_bytes, dtype=torch.uint8)
            file.seek(info.offset)
            file.readinto(data.numpy().data)
            return data.view(info.dtype).view(info.shape)
        lead = info.offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(file.fileno(), lead + info.num_bytes, access=mmap.ACCESS_COPY, offset=info.offset - lead)
    return torch.frombuffer(pages, dtype=info.dtype, offset=lead).view(info.shape)


def _indexed_shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{index} has no weight_map; {_FETCH_AGAIN}")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{index} names {shard!r}, which is not a file in the model's folder; {_FETCH_AGAIN}")
    return sorted(set(shards.values()))


def _read_entry(name: str, entry: dict[str, Any], path: Path, start: int) -> TensorInfo:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"tensor {name} has the unknown type {entry['dtype']}")
    first, last = entry["data_offsets"]
    info = TensorInfo(tuple(entry["shape"]), _DTYPES[entry["dtype"]], path, start + first)
    sizes_fit = all(type(value) is int and 0 <= value < 2**63 for value in (first, last, *info.shape))
    if not sizes_fit or last - first != info.num_bytes:
        raise ValueError(f"the shape and offsets of tensor {name} disagree")
    return info


def _map_pytorch_file(path: Path) -> dict[str, torch.Tensor]:
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is cut off, or in the format of PyTorch before 1.6; {_FETCH_AGAIN}, or convert it to safetensors"
        )
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        tensors = None
    except (RuntimeError, OSError, EOFError) as error:
        raise ValueError(f"{path} is damaged; {_FETCH_AGAIN}") from error
    if not isinstance(tensors, dict) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise ValueError(f"{path} holds objects other than named tensors, which are not loaded; save it as safetensors")
    return tensors
