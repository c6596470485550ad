"""Safetensors checkpoints that are already quantised: AWQ, GPTQ, compressed-tensors, MXFP4, FP8 and NVFP4.

A layer's several tensors are described as the one weight that they stand for. Integers and MXFP4 keep their values.
FP8 and NVFP4 have no kernel, and become int8. Scales for activations or the KV cache are not needed, and are left out.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.models.weights import TensorInfo, load_tensor
from outrider.ops.devices import is_out_of_memory
from outrider.ops.stored import BLOCK_TYPES, StoredMatrix, StoredTensor, affine_blocks, warn_once

_METHODS = ("awq", "gptq", "auto-round", "compressed-tensors", "mxfp4", "fp8", "fbgemm_fp8", "modelopt")
_INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")
_FORMATS = (
    *_INTEGER_FORMATS,
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
_UNUSED = re.compile(r"[._]((input|output|[qkv]|kv|activation)_(global_)?(scale|zero_point)|input_scale_ub)$")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight outputs
_REMEDY = "use the original model with quantization 'int8' or 'int4', or its GGUF file"


class Quantization:
    """A config's `quantization_config`. What cannot be read is refused when this is made, before any download."""

    def __init__(self, config: object) -> None:
        self._config: dict[str, Any] = config if isinstance(config, dict) else {}
        config, method = self._config, str(self._config.get("quant_method")).lower()
        if method not in _METHODS:
            raise _unsupported(f"the method {method!r}" if "quant_method" in config else "no quant_method")
        self.name, groups = method, config.get("config_groups")
        weights = (
            [group.get("weights") for group in groups.values() if isinstance(group, dict)]
            if isinstance(groups, dict)
            else []
        )
        self._schemes = [scheme for scheme in weights if isinstance(scheme, dict)]
        bits = [scheme.get("num_bits") for scheme in self._schemes] or [config.get("bits", config.get("w_bit"))]
        is_narrow = method == "mxfp4" or "mxfp4" in str(config.get("format"))
        has_floats = "fp8" in method or method == "modelopt" or any(s.get("type") == "float" for s in self._schemes)
        self.is_widened = has_floats and not is_narrow
        self.bits_per_weight = 8.25 if self.is_widened else 9.0 if 8 in bits else 5.0
        packing = config.get("checkpoint_format") or config.get("format") or config.get("packing_format")
        self._zero_is_less_one = packing != "gptq_v2"
        if method == "auto-round":  # Its own packing holds the true zero points.
            packing = str(packing or config.get("backend") or "")
            self._zero_is_less_one = "gptq" in packing and "gptqmodel" not in packing
        for is_wrong, what in (
            (
                method == "awq" and str(config.get("version", "gemm")).lower() != "gemm",
                f"AWQ version {config.get('version')!r}",
            ),
            (method == "auto-round" and not packing, "no packing_format"),
            (method == "gptq" and packing not in (None, "gptq", "gptq_v2"), f"the GPTQ format {packing!r}"),
            (method in ("awq", "gptq", "auto-round") and bits[0] not in (2, 4, 8), f"{bits[0]!r} bits"),
            (method == "compressed-tensors" and packing not in _FORMATS, f"the format {packing!r}"),
            (bool(config.get("transform_config")), "a transform_config"),
            ((config.get("sparsity_config") or {}).get("format", "dense") != "dense", "sparse storage"),
        ):
            if is_wrong:
                raise _unsupported(what)

    def describe(self, stored: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        """The tensors of the unquantised model."""
        left, weights = {name: info for name, info in stored.items() if not _UNUSED.search(name)}, {}
        for name in list(left):
            if name not in left:
                continue
            stem = re.sub(r"(?<=\.)q(?=weight$)|(?<=\.weight)_packed$|_blocks$", "", name)
            layer, is_scaled = (
                _QuantizedLayer(stem, left, left[name].file),
                f"{name}_scale" in left or f"{name}_scale_inv" in left,
            )
            with layer.checked():
                if name.endswith(".qweight"):
                    weights[stem] = self._packed_integers(layer)
                elif name.endswith(".weight_packed"):
                    weights[stem] = self._compressed(layer)
                elif name.endswith("_blocks"):
                    weights[stem] = _gpt_oss_experts(layer)
                elif is_scaled and left[name].dtype.itemsize == 1:
                    weights[stem] = self._scaled(layer)
        return left | weights

    def _packed_integers(self, layer: "_QuantizedLayer") -> TensorInfo:
        """AWQ packs along the outputs and GPTQ along the inputs. Both have the inputs first."""
        stem = layer.stem.removesuffix(".weight")
        packed, zeros, scales = (layer.take(f"{stem}.{part}") for part in ("qweight", "qzeros", "scales"))
        groups, (num_groups, num_outputs) = layer.take_if_there(f"{stem}.g_idx"), scales.shape
        bits, is_awq = 32 * zeros.shape[1] // num_outputs, packed.shape[1] != num_outputs
        num_inputs = packed.shape[0] * (1 if is_awq else 32 // bits)
        _require(bits in ((4,) if is_awq else (2, 4, 8)) and zeros.shape[0] == num_groups)
        _require(packed.dtype is zeros.dtype is torch.int32 and scales.dtype.is_floating_point)

        def unpacked(words: Tensor) -> Tensor:
            fields = (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)).to(torch.uint8) & 2**bits - 1
            return (fields[..., _AWQ_ORDER] if is_awq else fields).flatten(1)

        def read() -> tuple[Tensor, Tensor, Tensor]:
            codes = unpacked(packed.load()).T if is_awq else unpacked(packed.load().T)
            points = unpacked(zeros.load()).T + (not is_awq and self._zero_is_less_one) & 2**bits - 1
            shift = 128 * (bits == 8)  # bytes are signed
            return (codes ^ shift).view(torch.int8), scales.load().T, (points ^ shift).view(torch.int8)

        return layer.integers(bits, (num_outputs, num_inputs), num_groups, read, groups, self._config.get("group_size"))

    def _compressed(self, layer: "_QuantizedLayer") -> TensorInfo:
        packed, scales = layer.take(f"{layer.stem}_packed"), layer.take(f"{layer.stem}_scale")
        if packed.dtype is torch.uint8:
            shape = packed.shape[0], 2 * packed.shape[1]
            if scales.dtype is torch.uint8:
                _require(scales.shape == (shape[0], shape[1] // 32))
                return layer.matrix("MXFP4", shape, lambda: _mxfp4_blocks(packed.load(), scales.load()))
            whole = layer.take(f"{layer.stem}_global_scale")
            return layer.floats(shape, packed, scales, lambda: 1 / whole.load().float())
        zeros, groups = (layer.take_if_there(f"{layer.stem}_{part}") for part in ("zero_point", "g_idx"))
        num_outputs, num_inputs = layer.take(f"{layer.stem}_shape").load().tolist()
        bits = 32 * packed.shape[1] // num_inputs
        _require(1 <= bits <= 8 and packed.shape[0] == num_outputs and scales.shape[0] in (1, num_outputs))

        def read() -> tuple[Tensor, Tensor, Tensor]:
            from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

            steps, shift = scales.load().view(scales.shape[0], -1), 8 * (bits <= 4)  # nibbles are unsigned
            points = torch.zeros(steps.shape, dtype=torch.int8) if zeros is None else zeros.load()
            points = unpack_from_int32(points, bits, steps.shape, 0) if points.dtype is torch.int32 else points
            codes = unpack_from_int32(packed.load(), bits, torch.Size((num_outputs, num_inputs)))
            return codes + shift, steps, points.view(steps.shape) + shift

        return layer.integers(bits, (num_outputs, num_inputs), math.prod(scales.shape[1:]), read, groups)

    def _scaled(self, layer: "_QuantizedLayer") -> TensorInfo:
        """A byte for each weight, or ModelOpt's two 4-bit floats."""
        values = layer.take(layer.stem)
        scales = layer.take_if_there(f"{layer.stem}_scale_inv") or layer.take(f"{layer.stem}_scale")
        zeros, shape = layer.take_if_there(f"{layer.stem}_zero_point"), values.shape
        if values.dtype is torch.uint8:
            whole, shape = layer.take(f"{layer.stem}_scale_2"), (*shape[:-1], 2 * shape[-1])
            return layer.floats(shape, values, scales, lambda: whole.load().float())
        if values.dtype is not torch.int8:
            _require(len(shape) > 1 and len(scales.shape) <= len(shape))
            blocks = [
                self._config.get("weight_block_size"),
                *(scheme.get("block_structure") for scheme in self._schemes),
            ]
            block = next(filter(None, blocks), None)
            return layer.floats(shape, values, scales, block=block)
        _require(len(shape) == 2 and math.prod(scales.shape[:1]) in (1, shape[0]))

        def read() -> tuple[Tensor, Tensor, Tensor]:
            steps = scales.load().view(math.prod(scales.shape[:1]), -1)
            return values.load(), steps, torch.zeros(steps.shape) if zeros is None else zeros.load().view(steps.shape)

        return layer.integers(8, shape, math.prod(scales.shape[1:]), read, layer.take_if_there(f"{layer.stem}_g_idx"))


class _MisfitError(Exception):
    """A layer's tensors do not have the shapes or types of its format."""


class _Part:
    def __init__(self, name: str, info: TensorInfo) -> None:
        self.shape, self.dtype, self.load = info.shape, info.dtype, partial(load_tensor, name, info)


class _QuantizedLayer:
    """Takes one layer's tensors out of those that are left, and describes its weight."""

    def __init__(self, stem: str, left: dict[str, TensorInfo], file: Path) -> None:
        self.stem, self._left, self._file = stem, left, file

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, RuntimeError, ZeroDivisionError, _MisfitError) as error:
            if is_out_of_memory(error) or str(self._file) in str(error):
                raise
            raise ValueError(
                f"the tensors that make up {self.stem} in {self._file} do not have the shapes and types that "
                f"quantization_config implies; download the model again, or {_REMEDY}"
            ) from None

    def take(self, name: str) -> _Part:
        return _Part(name, self._left.pop(name))

    def take_if_there(self, name: str) -> _Part | None:
        return self.take(name) if name in self._left else None

    def matrix(
        self, kind: str, shape: tuple[int, ...], read: Callable[[], Tensor], order: Tensor | None = None
    ) -> TensorInfo:
        num_rows, block = math.prod(shape[:-1]), BLOCK_TYPES.get(kind)
        width = shape[-1] // block.inputs * block.num_bytes if block else shape[-1]

        def data() -> Tensor:
            with self.checked():
                rows = read().flatten(0, -2).contiguous()
                _require(rows.shape == (num_rows, width) and (rows.dtype is torch.uint8) == bool(block))
            return rows

        def compute() -> Tensor:
            return StoredTensor.of(StoredMatrix(kind, num_rows, shape[-1], data, order), *shape[:-1])

        return TensorInfo(tuple(shape), torch.float32, self._file, compute=compute)

    def floats(
        self,
        shape: tuple[int, ...],
        stored: _Part,
        scales: _Part,
        factor: Callable[[], Tensor | float] = lambda: 1.0,
        block: list[int] | None = None,
    ) -> TensorInfo:
        """FP8 or FP4, decoded a few rows at a time: a layer's experts in float32 could take tens of gigabytes."""

        def values(rows: Tensor) -> Tensor:
            with self.checked():
                own = stored.load().flatten(0, -2).view(torch.uint8)[rows].view(stored.dtype)
                own = _fp4(own) if own.dtype is torch.uint8 else own.float()
                return own.mul_(_scales_of(rows, scales.load(), shape, block)).mul_(factor())

        def compute() -> Tensor:
            count = math.prod(shape[:-1])
            matrix = StoredMatrix("int8", count, shape[-1], lambda: values(torch.arange(count)), read_rows=values)
            return StoredTensor.of(matrix, *shape[:-1])

        return TensorInfo(tuple(shape), torch.float32, self._file, compute=compute)

    def integers(
        self,
        bits: int,
        shape: tuple[int, ...],
        num_groups: int,
        read: Callable[[], tuple[Tensor, Tensor, Tensor]],
        groups: _Part | None,
        group_size: object = None,
    ) -> TensorInfo:
        """`read` gives the codes, and each group's scale and zero point. `groups` is each input's group.

        With the inputs sorted by group, the kernels take any groups that are made of whole blocks of 32.
        """
        num_inputs = shape[1]
        size = group_size if isinstance(group_size, int) and group_size > 0 else 0
        size = size if size and -(-num_inputs // size) == num_groups else -(-num_inputs // num_groups)
        of_input = torch.arange(num_inputs) // size
        if groups is not None and (stated := groups.load().long()).max() >= 0:  # -1 stands for "in order"
            of_input = stated
        _require(of_input.shape == (num_inputs,) and 0 <= int(of_input.min()) <= int(of_input.max()) < num_groups)
        in_order, order = of_input.sort(stable=True)

        def in_blocks(width: int) -> bool:
            return torch.equal(in_order[::width].repeat_interleave(width)[:num_inputs], in_order)

        def values() -> Tensor:
            warn_once("this model's groups of weights are no multiple of 32, so it is widened to int8")
            codes, scales, zeros = read()
            return (codes.float() - zeros.float()[:, of_input]) * scales.float()[:, of_input]

        def blocks() -> Tensor:
            codes, scales, zeros = read()
            scales, zeros = (part[:, in_order[::32]].expand(len(codes), -1) for part in (scales, zeros))
            return affine_blocks(codes if is_sorted else codes[:, order], scales, zeros)

        if num_inputs % 32 or not in_blocks(32):
            return self.matrix("int8", shape, values)
        is_sorted, kind = torch.equal(in_order, of_input), "affine4_wide" if in_blocks(64) else "affine4"
        return self.matrix("affine8" if bits > 4 else kind, shape, blocks, None if is_sorted else order.int())


def _gpt_oss_experts(layer: _QuantizedLayer) -> TensorInfo:
    """[experts, outputs, blocks, 16] bytes, for a weight that has its inputs before its outputs."""
    blocks, scales = layer.take(f"{layer.stem}_blocks"), layer.take(f"{layer.stem}_scales")
    count, num_outputs, num_blocks, width = blocks.shape
    _require(width == 16 and scales.shape == blocks.shape[:3] and blocks.dtype is scales.dtype is torch.uint8)
    shape = count, num_outputs, 32 * num_blocks
    info = layer.matrix("MXFP4", shape, lambda: _mxfp4_blocks(blocks.load().flatten(2), scales.load()))
    return replace(info, shape=(count, shape[2], num_outputs), compute=lambda: load_tensor("", info).transpose(1, 2))


def _mxfp4_blocks(pairs: Tensor, exponents: Tensor) -> Tensor:
    """GGUF's blocks, where a byte holds inputs that lie 16 apart, from bytes that hold neighbours."""
    first, second = pairs.unflatten(-1, (-1, 2, 8)).unbind(-2)
    nibbles = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], -1).flatten(-2)
    return torch.cat([exponents[..., None], nibbles], -1).flatten(-2)


def _fp4(pairs: Tensor) -> Tensor:
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    return torch.cartesian_prod(values, values).flip(1)[pairs.int()].flatten(-2)


def _scales_of(rows: Tensor, scales: Tensor, shape: tuple[int, ...], block: list[int] | None) -> Tensor:
    """Each scale covers a block of the last two axes. Unless its size is given, the scales divide them evenly."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
    scales = scales.view(*scales.shape, *[1] * (len(shape) - scales.ndim))
    scales = scales.expand(*shape[:-2], -1, -1).reshape(-1, *scales.shape[-2:])
    height, width = (
        stated if stated and -(-size // stated) == count else -(-size // count)
        for size, count, stated in zip(shape[-2:], scales.shape[1:], block or (0, 0), strict=True)
    )
    own = scales[rows // shape[-2], rows % shape[-2] // height]
    return own if own.shape[1] == 1 else own[:, torch.arange(shape[-1]) // width]


def _require(holds: bool) -> None:
    if not holds:
        raise _MisfitError


def _unsupported(what: str) -> ValueError:
    return ValueError(f"quantization_config in config.json has {what}, which is not supported; {_REMEDY}")
