"""Weights in the type in which a checkpoint stores them, which the CPU multiplies without rounding them again.

A `StoredTensor` looks like a tensor of floats. Slicing, joining, reordering and transposing it only rearranges the
numbers of its rows, so loaders treat it like any other weight. Any other op sees its decoded values.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from outrider.ops.native import core

STORED = "stored"  # the weight type that keeps each tensor's own

_aten = torch.ops.aten
_DECODED_AT_ONCE = 1 << 22  # values, which bounds the decoder's temporaries
_MAPPED_TABLE_BYTES = 256 << 20


class BlockType(NamedTuple):
    inputs: int  # in a block of the file
    num_bytes: int
    group_bytes: int  # of 64 inputs, once packed


# In the order of the kernels' codes. All but the last three are GGUF's. Those hold the integers of AWQ, GPTQ and
# compressed-tensors: a float32 scale whose low byte is the zero point, and 32 codes of a byte each. A "wide" scale
# covers 64 inputs or more.
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, 68),
    "Q4_0": BlockType(32, 18, 36),
    "Q4_1": BlockType(32, 20, 40),
    "Q5_0": BlockType(32, 22, 44),
    "Q5_1": BlockType(32, 24, 48),
    "Q4_K": BlockType(256, 144, 37),
    "Q5_K": BlockType(256, 176, 45),
    "Q6_K": BlockType(256, 210, 53),
    "IQ4_NL": BlockType(32, 18, 36),
    "IQ4_XS": BlockType(256, 136, 35),
    "MXFP4": BlockType(32, 17, 34),
    "affine4": BlockType(32, 36, 40),
    "affine4_wide": BlockType(32, 36, 36),
    "affine8": BlockType(32, 36, 72),
}


BLOCK_CODES = {name: code for code, name in enumerate(BLOCK_TYPES, 7)}
FLOAT_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_AS_VALUES = (*FLOAT_NAMES.values(), "int8")


@dataclass(eq=False)
class StoredMatrix:
    """A matrix as a file has it.

    Attributes:
        kind: One of `BLOCK_TYPES`, another of GGUF's types, or else the weight type to pack its values in.
        read: Gives [rows, bytes] of uint8, or for a weight type [rows, inputs] of floats.
        order: The input that each stored column of bytes takes, if they are not in order.
        read_rows: Gives the float32 values of some rows, where reading them all would be wasteful.
    """

    kind: str
    num_rows: int
    num_inputs: int
    read: Callable[[], Tensor]
    order: Tensor | None = None
    read_rows: Callable[[Tensor], Tensor] | None = None

    @cached_property
    def data(self) -> Tensor:
        return self.read()

    @property
    def weight_type(self) -> str:
        return self.kind if self.kind in BLOCK_TYPES or self.kind in _AS_VALUES else "int8"

    def values(self, rows: Tensor) -> Tensor:
        if self.read_rows is not None:
            return self.read_rows(rows)
        if self.kind in _AS_VALUES:
            return self.data[rows].float()
        values = _decode_rows(self.data, self.kind, self.num_inputs, rows)
        return values if self.order is None else values[:, self.order.argsort()]

    def columns(self, start: int, stop: int) -> "StoredMatrix":
        """Some of the inputs. A cut through a block can only be kept in int8."""
        block = BLOCK_TYPES.get(self.kind)
        if block is None or self.order is not None or start % block.inputs or stop % block.inputs:

            def read(rows: Tensor) -> Tensor:
                if block is not None:
                    warn_once(f"a matrix in {self.kind} is divided inside a block, so its parts are widened to int8")
                return self.values(rows)[:, start:stop]

            kind, count = "int8" if block else self.weight_type, self.num_rows
            return StoredMatrix(kind, count, stop - start, lambda: read(torch.arange(count)), read_rows=read)
        own = slice(start // block.inputs * block.num_bytes, stop // block.inputs * block.num_bytes)
        kind = "affine4" if self.kind == "affine4_wide" and start % 64 else self.kind
        return StoredMatrix(kind, self.num_rows, stop - start, lambda: self.data[:, own])


@cache
def warn_once(message: str) -> None:
    logging.getLogger("outrider").warning(message)


def _decode_rows(data: Tensor, kind: str, num_inputs: int, rows: Tensor) -> Tensor:
    out = torch.empty(len(rows), num_inputs, dtype=torch.float32)
    if kind in BLOCK_TYPES:
        arguments = data, BLOCK_CODES[kind], data.stride(0), num_inputs, len(data), rows.long().contiguous(), len(rows)
        _decoder()(*arguments, out, torch.get_num_threads())
        return out
    count = max(_DECODED_AT_ONCE // num_inputs, 1)
    for start in range(0, len(rows), count):
        out[start : start + count] = decode(kind, data[rows[start : start + count]])
    return out


@cache
def _decoder() -> Callable[..., None]:
    return core.kernel_sets()["portable"]["decode_rows"]


# As an op of torch's, a look-up becomes a step of a recorded pass.
_LIBRARY = torch.library.Library("outrider", "FRAGMENT")
_LIBRARY.define("decode_rows(Tensor data, str kind, int num_inputs, Tensor rows) -> Tensor")
_LIBRARY.impl("decode_rows", _decode_rows, "CPU")


class StoredTable:
    """An embedding table that stays in its stored type. Indexing it decodes those rows."""

    def __init__(self, data: Tensor, kind: str, num_inputs: int) -> None:
        self._data, self._kind, self.shape = data, kind, torch.Size((len(data), num_inputs))

    def __getitem__(self, ids: Tensor) -> Tensor:
        rows = torch.ops.outrider.decode_rows.default(self._data, self._kind, self.shape[1], ids.flatten())
        return rows.view(*ids.shape, self.shape[1])

    def float(self) -> Tensor:
        return self[torch.arange(self.shape[0])]


def stays_mapped(num_bytes: int) -> bool:
    """Whether an embedding table is so large that the CPU reads its rows from the checkpoint's file."""
    return num_bytes >= _MAPPED_TABLE_BYTES


def embedding_table(table: Tensor, weight_type: str, device: torch.device) -> Tensor | StoredTable:
    """The table to keep. A small one is copied out of its mapped file, so that the file may then be overwritten."""
    if isinstance(table, StoredTensor):
        matrix, rows = table.matrices[0], table.rows.flatten()
        first = int(rows[0]) if len(rows) else 0
        is_slice = len(table.matrices) == 1 and torch.equal(rows, torch.arange(first, first + len(rows)))
        data = matrix.data[first : first + len(rows)]
        if not is_slice or matrix.order is not None:
            table = table.dense()
        elif matrix.kind in _AS_VALUES:
            table = data
        elif device.type == "cpu":
            return StoredTable(data if stays_mapped(data.nbytes) else data.clone(), matrix.kind, matrix.num_inputs)
        else:
            table = table.dense().to(torch.float32 if weight_type == "float32" else torch.float16)
    dtype = getattr(torch, weight_type) if weight_type in ("bfloat16", "float16") else table.dtype
    return table.to(device, dtype, copy=not stays_mapped(table.nbytes))


def decode(kind: str, rows: Tensor) -> Tensor:
    """The float32 values of [rows, bytes] in any of GGUF's types, or in an affine one."""
    if kind.startswith("affine"):
        blocks = rows.reshape(len(rows), -1, 36).view(torch.int8)
        scales = (blocks[..., :4].contiguous().view(torch.int32) & ~255).view(torch.float32)
        return (scales * (blocks[..., 4:].float() - blocks[..., :1])).flatten(1)
    import gguf

    return torch.from_numpy(gguf.quants.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))


def affine_blocks(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """[rows, bytes] for int8 `codes` of [rows, inputs], with a scale and a zero point for each 32 of them."""
    rounded = scales.float().view(torch.int32) + 128 & ~255  # which changes no float16 or bfloat16
    words = (rounded | zeros.int() & 255).contiguous()[..., None].view(torch.uint8)
    return torch.cat([words, codes.contiguous().view(torch.uint8).unflatten(1, (-1, 32))], 2).flatten(1)


class StoredTensor(Tensor):
    """Rows of some `StoredMatrix`es, which are numbered on from one to the next."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrices: list[StoredMatrix], rows: Tensor, axis: int, dtype: torch.dtype) -> "StoredTensor":
        shape = (*rows.shape[:axis], matrices[0].num_inputs, *rows.shape[axis + 1 :])
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(self, matrices: list[StoredMatrix], rows: Tensor, axis: int, dtype: torch.dtype) -> None:
        """`rows` has this tensor's shape, but for a size of 1 along the `axis` of the inputs."""
        self.matrices, self.rows, self.axis = matrices, rows.contiguous(), axis

    @classmethod
    def of(cls, matrix: StoredMatrix, *leading: int, dtype: torch.dtype = torch.float32) -> "StoredTensor":
        rows = torch.arange(matrix.num_rows).view(*leading or (-1,), 1)
        return cls([matrix], rows, rows.ndim - 1, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor({tuple(self.shape)}, {[matrix.kind for matrix in self.matrices]})"

    def pieces(self) -> Iterator[tuple[StoredMatrix, Tensor, Tensor]]:
        """Each matrix that it has rows of, with their places among its own flattened rows, and their numbers there."""
        rows, starts = self.rows.flatten(), [0, *accumulate(matrix.num_rows for matrix in self.matrices)]
        owners, places = torch.bucketize(rows, torch.tensor(starts[1:]), right=True).sort(stable=True)
        used, counts = owners.unique_consecutive(return_counts=True)
        for index, own in zip(used.tolist(), places.split_with_sizes(counts.tolist()), strict=True):
            yield self.matrices[index], own, rows[own] - starts[index]

    def dense(self) -> Tensor:
        if len(self.matrices) == 1:
            out = self.matrices[0].values(self.rows.flatten())
        else:
            out = torch.empty(self.rows.numel(), self.shape[self.axis], dtype=torch.float32)
            for matrix, places, rows in self.pieces():
                out[places] = matrix.values(rows)
        return out.view(*self.rows.squeeze(self.axis).shape, out.shape[1]).movedim(-1, self.axis)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if (result := _rearranged(func, args, kwargs)) is not None:
            return result
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError("this model's code changes a weight in place, which a quantised one cannot take")
        args, kwargs = tree_map_only(cls, lambda one: one.dense().to(one.dtype).contiguous(), (args, kwargs))
        return func(*args, **kwargs)


def dense(weight: Tensor) -> Tensor:
    return weight.dense() if isinstance(weight, StoredTensor) else weight


class RowGroup(NamedTuple):
    """Rows that one call of a kernel can multiply."""

    weight_type: str
    order: Tensor | None
    places: Tensor  # among the flattened rows, ascending


def as_stored(weight: Tensor) -> StoredTensor:
    """Any weight whose last axis is its inputs. A block type has no transpose, so that becomes float16."""
    if isinstance(weight, StoredTensor) and weight.axis == weight.ndim - 1:
        return weight
    kind = FLOAT_NAMES.get(weight.dtype, "float32")
    if isinstance(weight, StoredTensor):
        kind = "float32" if any(matrix.kind in ("float32", "bfloat16") for matrix in weight.matrices) else "float16"
    matrix = StoredMatrix(kind, weight.shape[:-1].numel(), weight.shape[-1], lambda: dense(weight).flatten(0, -2))
    return StoredTensor.of(matrix, *weight.shape[:-1])


def row_groups(weight: StoredTensor) -> list[RowGroup]:
    groups: dict[tuple[str, bytes], list[RowGroup]] = {}
    for matrix, places, _ in weight.pieces():
        order = matrix.order if matrix.kind in BLOCK_TYPES else None
        key = matrix.weight_type, b"" if order is None else order.numpy().tobytes()
        groups.setdefault(key, []).append(RowGroup(key[0], order, places))
    return [same[0]._replace(places=torch.cat([one.places for one in same]).sort().values) for same in groups.values()]


def _rearranged(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result if it keeps each row whole, or slices all rows alike. Otherwise None."""
    name, x = func.overloadpacket, args[0]
    if name in (_aten.cat, _aten.stack):
        return _joined(func, x, args[1] if len(args) > 1 else 0)
    if not isinstance(x, StoredTensor):
        return None
    dtype, width = kwargs.get("dtype") or x.dtype, x.shape[x.axis]
    if name in (_aten.clone, _aten._to_copy):
        stays = dtype.is_floating_point and torch.device(kwargs.get("device") or "cpu").type == "cpu"
        return StoredTensor(x.matrices, x.rows, x.axis, dtype) if stays else None
    if name is _aten.slice and len(args) in (4, 5) and args[1] % x.ndim == x.axis and args[4:] in ((), (1,)):
        start, stop, _ = slice(args[2], args[3]).indices(width)
        matrices = [matrix if stop - start == width else matrix.columns(start, stop) for matrix in x.matrices]
        return StoredTensor(matrices, x.rows, x.axis, dtype)
    if name is _aten.index_select and args[1] % x.ndim != x.axis:
        return StoredTensor(x.matrices, x.rows.index_select(*args[1:]), x.axis, dtype)
    if not func.is_view and name is not _aten._unsafe_view:
        return None

    def wrap(view: Tensor) -> StoredTensor:
        [axis] = [axis for axis in range(view.ndim) if view.shape[axis] == width and not view.stride(axis)]
        return StoredTensor(x.matrices, view.narrow(axis, 0, 1), axis, dtype)

    try:  # In a view of the rows' numbers, the inputs are the axis without a stride.
        return tree_map(wrap, func(x.rows.expand(x.shape), *args[1:], **kwargs))
    except (RuntimeError, ValueError):
        return None


def _joined(func: Any, parts: Any, dim: int) -> StoredTensor | None:
    if not all(isinstance(part, StoredTensor) for part in parts):
        return None
    axis, stacks = parts[0].axis, func.overloadpacket is _aten.stack
    dim %= parts[0].ndim + stacks
    if len({(part.axis, part.shape[part.axis]) for part in parts}) > 1 or (dim == axis and not stacks):
        return None
    matrices, rows, first = list[StoredMatrix](), [], 0
    for part in parts:
        matrices += part.matrices
        rows.append(part.rows + first)
        first += sum(matrix.num_rows for matrix in part.matrices)
    return StoredTensor(matrices, func(rows, dim), axis + (stacks and dim <= axis), parts[0].dtype)
