"""A model's structure with dummy weights: it takes almost no memory, and can be probed before any download.

Its linear layers are sparse random maps in float32. So a probe's verdict depends on neither the real weights nor their
number type, and a tight tolerance can be used.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from outrider.ops import Norm, Ops, PackedLinear
from outrider.ops.cpu import packed_bytes
from outrider.ops.interface import Choices, PackedExperts
from outrider.ops.quantize import head_type

_LARGEST_FILLED = 1 << 16  # elements; a larger matrix is a view of a short random vector
_NUM_MAPS = 8  # the distinct random maps for each shape of matrix


class DummyOps:
    """The real ops, but with a cheap random map as the matmul. It also counts what the real weights would take."""

    name = "dummy"

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._shapes: list[tuple[int, int]] = []
        self._maps: dict[tuple[int, int, int], Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        shape = num_columns, num_inputs = sum(map(len, parts)), parts[0].shape[1]
        key = (*shape, len(self._shapes) % _NUM_MAPS)
        if key not in self._maps:
            generator = torch.Generator().manual_seed(len(self._maps))
            self._maps[key] = torch.randint(num_inputs, (2, num_columns), generator=generator)
        self._shapes.append(shape)
        return PackedLinear(self._maps[key], None, weight_type, num_inputs, num_columns // (1 + gated), gated)

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        assert norm is None and add_to is None
        y = 0.8 * x.index_select(1, weights.data[0]) - 0.6 * x.index_select(1, weights.data[1])
        if weights.gated:
            gate, up = y.chunk(2, dim=1)
            return silu(gate) * up
        return y

    def pack_experts(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), *, one_input: bool
    ) -> PackedExperts:
        layer = self.pack([part[0] for part in parts], weight_type, gated=len(parts) == 2)
        self._shapes += self._shapes[-1:] * (len(parts[0]) - 1)
        return PackedExperts([layer], len(parts[0]), one_input)

    def experts(self, x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None = None) -> Tensor:
        """All experts have one map, which each applies to the input rotated by its own number."""
        chosen, width = choices.experts, x.shape[1]
        x = x.repeat_interleave(chosen.shape[1], 0) if weights.one_input else x
        y = self.linear(x.gather(1, (torch.arange(width) + chosen.reshape(-1, 1)) % width), weights.layers[0])
        return y if shares is None else (y.view(*chosen.shape, -1) * shares[..., None]).sum(1)

    def packed_bytes(self, weight_type: str, vocab_size: int, stored_bits: float) -> int:
        types = {vocab_size: head_type(weight_type)}
        return sum(packed_bytes(*shape, types.get(shape[0], weight_type), stored_bits) for shape in self._shapes)


def fill(model: Any) -> None:
    """Give values to a model that was built on the meta device."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        for module in model.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.is_meta and not _is_matrix(parameter):
                    noise = 0.1 * torch.randn(parameter.shape)
                    module._parameters[name] = nn.Parameter(noise.to(parameter.dtype), requires_grad=False)
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.is_meta:
                    module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype)
        model.initialize_weights()  # also computes the buffers that no checkpoint holds
        for module in model.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.is_meta:
                    module._parameters[name] = nn.Parameter(_matrix(module, parameter), requires_grad=False)
                elif type(parameter) is nn.Parameter and parameter.is_floating_point():
                    parameter.add_(
                        0.1 * torch.randn(parameter.shape)
                    )  # a gate that starts at zero would hide its layer


class _Stack(Tensor):
    """Stacked matrices that the model passes to `bmm` itself, made sparse: a dense product would take minutes."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is not torch.bmm or kwargs or isinstance(args[0], cls):
                return func(*args, **(kwargs or {}))
            x, stack = args
            picks = torch.randint(stack.shape[1], stack.shape[2:], generator=torch.Generator().manual_seed(0))
            return x[..., picks] * stack[:, :1] * math.sqrt(stack.shape[2])


def thin_out(model: nn.Module) -> None:
    """Make the large stacks that packing left behind as sparse as the linear layers."""
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if type(parameter) is nn.Parameter and parameter.ndim == 3 and _is_matrix(parameter):
                module._parameters[name] = Tensor._make_subclass(_Stack, parameter)  # type: ignore[assignment]


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.ndim > 1 and parameter.numel() > _LARGEST_FILLED


def _matrix(module: nn.Module, like: Tensor) -> Tensor:
    strides = [2 * axis + 1 for axis in reversed(range(like.ndim))]
    noise = torch.randn(sum(size * stride for size, stride in zip(like.shape, strides, strict=True)))
    scale = 1.0 if isinstance(module, nn.Embedding) else 1 / math.sqrt(like.shape[-1])
    return (scale * noise).as_strided(like.shape, strides)
