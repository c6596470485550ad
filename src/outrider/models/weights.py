"""Weight file formats (safetensors and PyTorch): choosing a model's files, listing their tensors, and reading one."""

import math
import mmap
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from outrider.files import check_present, read_json

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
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
# A map holds a file descriptor, so norm gains and biases, which are many and kept for long, are read instead.
_MIN_MAPPED_BYTES = 256 * 1024
_FETCH_AGAIN = "delete it and download it again"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's shape and type, and where it is stored."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Path
    offset: int | None = None  # of its first byte in a safetensors file; None in a PyTorch file
    compute: Callable[[], torch.Tensor] | None = None  # if it is not stored as it is, but made from what is
    key: str | None = None  # its name in a PyTorch file, by which it is read even if it is renamed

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
        return {
            name: TensorInfo(tuple(t.shape), t.dtype, path, key=name) for name, t in _map_pytorch_file(path).items()
        }
    try:
        # This validates the header against the file's size. The NumPy mode maps the file read-only; see `load_tensor`.
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, tuple(entry.get_shape()), entry.get_dtype()) for name, entry in slices.items()]
    except SafetensorError as error:
        size = path.stat().st_size
        raise ValueError(f"{path} is cut off or damaged: it has {size:,} bytes ({error}); {_FETCH_AGAIN}") from None
    except (OSError, MemoryError) as error:
        raise ValueError(f"{path} cannot be mapped ({error}); copy it to a local disk, or free memory") from None
    # The format leaves no gaps between tensors, so each offset follows from the sizes of those after it.
    infos, offset = {}, path.stat().st_size
    for name, shape, dtype in reversed(entries):
        if dtype not in _DTYPES or max(shape, default=0) >= 2**63:
            raise ValueError(f"{path} holds tensor {name} of unsupported type {dtype} or shape; use the original model")
        offset -= math.prod(shape) * _DTYPES[dtype].itemsize
        infos[name] = TensorInfo(shape, _DTYPES[dtype], path, offset)
    return dict(reversed(infos.items()))


def load_tensor(name: str, info: TensorInfo) -> torch.Tensor:
    """Read one tensor through a memory map of its own, which is released with the tensor.

    `safe_open(...).get_tensor` makes a writable map of the whole file, which Linux refuses for a file larger than
    memory. Such a model can still fit once it is quantised.
    """
    if info.compute is not None:
        return info.compute()
    if info.offset is None:
        return _map_pytorch_file(info.file)[info.key or name].detach().contiguous()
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
    if isinstance(tensors, dict):  # A module's extra state, such as Transformer Engine's, need not be a tensor.
        tensors = {name: value for name, value in tensors.items() if not str(name).endswith("._extra_state")}
    if not isinstance(tensors, dict) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise ValueError(f"{path} holds objects other than named tensors, which are not loaded; save it as safetensors")
    return tensors
