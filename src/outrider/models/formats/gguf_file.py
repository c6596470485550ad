"""The GGUF container: a header of settings and tensor descriptions, and the tensors' bytes.

The types and their sizes come from the `gguf` package. Its reader is not used, because it takes ten seconds for a large
vocabulary, and believes whatever counts a header claims.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from outrider.files import check_present
from outrider.models.gguf_names import parts_of
from outrider.models.weights import TensorInfo, load_tensor
from outrider.ops.stored import BLOCK_TYPES, FLOAT_NAMES, StoredMatrix, StoredTensor, decode

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32, "I64": torch.int64}
_MAX_ENTRIES = 1 << 16  # settings or tensors in one file
_MAX_ITEMS = 1 << 22  # in an array; the largest vocabularies have half a million merges
_MAX_STRING_BYTES = 1 << 26
_SAMPLE_BYTES = 256  # of each tensor, for the digest
_FETCH_AGAIN = "delete it and download it again"


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]  # in torch's order
    kind: str
    stored: TensorInfo  # [rows, bytes] of uint8

    @property
    def is_widened(self) -> bool:
        """Whether we have no kernel for its type."""
        return self.kind not in BLOCK_TYPES and self.kind not in _PLAIN

    def values(self) -> Tensor:
        data = load_tensor("", self.stored)
        return (data.view(_PLAIN[self.kind]) if self.kind in _PLAIN else decode(self.kind, data)).view(self.shape)

    def matrix(self, order: Tensor | None = None) -> StoredTensor:
        """The tensor, in its stored type. `order` is the input that each stored column takes."""
        sizes = math.prod(self.shape[:-1]), self.shape[-1]
        if self.kind not in _PLAIN:
            matrix = StoredMatrix(self.kind, *sizes, partial(load_tensor, "", self.stored), order)
        else:
            kind = FLOAT_NAMES[_PLAIN[self.kind]]
            columns = slice(None) if order is None else order.argsort()
            matrix = StoredMatrix(kind, *sizes, lambda: self.values().view(sizes)[:, columns])
        return StoredTensor.of(matrix, *self.shape[:-1])


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file, or all the parts of a split one."""

    path: Path
    settings: dict[str, Any]
    tensors: dict[str, GgufTensor]
    digest: str  # of the headers and a sample of each tensor


def read_gguf(path: Path) -> GgufFile:
    """Read the headers, and check that each file is whole."""
    parts = [_read_part(path.with_name(name)) for name in parts_of(path.name)]
    first, tensors = parts[0], {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if first.settings.get("split.count", 1) not in (0, len(parts)):
        raise ValueError(
            f"{path} is one of {first.settings['split.count']!r:.20} parts, but its name does not say so; "
            "give the parts their names back, which end as in -00001-of-00003.gguf"
        )
    if (
        not first.settings.get("split.tensors.count", len(tensors))
        == len(tensors)
        == sum(len(p.tensors) for p in parts)
    ):
        raise ValueError(f"the parts of {path} do not belong together; delete them and download them again")
    return GgufFile(first.path, first.settings, tensors, sha256("".join(p.digest for p in parts).encode()).hexdigest())


def _read_part(path: Path) -> GgufFile:
    check_present(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file, since it does not start with those letters; {_FETCH_AGAIN}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Header(path, data).read()


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 4

    def read(self) -> GgufFile:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(
                f"{self._path} is not in version 2 or 3 of little-endian GGUF, but says {version}; convert it again"
            )
        num_tensors, num_settings = self._count("tensors", _MAX_ENTRIES), self._count("settings", _MAX_ENTRIES)
        settings = {self._string(): self._value(self._number("I")) for _ in range(num_settings)}
        entries = [self._entry() for _ in range(num_tensors)]
        if type(alignment := settings.get("general.alignment", 32)) is not int or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        start, digest, tensors = self._at + -self._at % alignment, sha256(self._data[: self._at]), {}
        for name, shape, kind, row_bytes, offset in entries:
            stored = TensorInfo((math.prod(shape[:-1]), row_bytes), torch.uint8, self._path, start + offset)
            if (end := start + offset + stored.num_bytes) > len(self._data):
                raise self._damaged(f"it has {len(self._data):,} bytes, but tensor {name} ends at {end:,}")
            if name in tensors:
                raise self._damaged(f"it has tensor {name} twice")
            digest.update(self._data[end - min(_SAMPLE_BYTES, stored.num_bytes) : end])
            tensors[name] = GgufTensor(shape, kind, stored)
        return GgufFile(self._path, settings, tensors, digest.hexdigest())

    def _entry(self) -> tuple[str, tuple[int, ...], str, int, int]:
        name, num_axes = self._string()[:200], self._number("I")
        if not 1 <= num_axes <= 4:
            raise self._damaged(f"tensor {name} claims {num_axes:,} axes")
        shape, code, offset = self._numbers("Q", num_axes)[::-1], self._number("I"), self._number("Q")
        kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == code), None)
        if kind is None or not (kind.name in _PLAIN or kind in gguf.quants._type_traits):
            raise ValueError(
                f"{self._path} holds tensor {name} in type {kind.name if kind else code}, which is not "
                "known to the gguf package; use a file of another type, such as Q4_K_M, or upgrade that package"
            )
        block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if not min(shape) or shape[-1] % block_inputs:
            raise self._damaged(f"tensor {name} cannot have the shape {shape} in type {kind.name}")
        return name, shape, kind.name, shape[-1] // block_inputs * block_bytes, offset

    def _value(self, kind: int) -> Any:
        is_array = kind == _ARRAY
        kind, count = (self._number("I"), self._count("items in an array", _MAX_ITEMS)) if is_array else (kind, 1)
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"a setting has the unknown type {kind}")
        values = (
            [self._string() for _ in range(count)] if kind == _STRING else list(self._numbers(_NUMBERS[kind], count))
        )
        return values if is_array else values[0]

    def _string(self) -> str:
        return self._take(self._count("bytes in a string", _MAX_STRING_BYTES)).decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        if (count := int.from_bytes(self._take(8), "little")) > most:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _take(self, num_bytes: int) -> bytes:
        start, self._at = self._at, self._at + num_bytes
        if self._at > len(self._data):
            raise self._damaged(f"it has {len(self._data):,} bytes, which end inside its header")
        return self._data[start : self._at]

    def _damaged(self, how: str) -> ValueError:
        return ValueError(f"{self._path} is cut off or damaged: {how}; {_FETCH_AGAIN}")
