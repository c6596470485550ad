"""Telling what a module computes by trying it."""

import copy
import inspect
from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from outrider.ops import Norm


def sample(width: int, seed: int = 0) -> Tensor:
    """A [1, 4, width] test input whose rows differ widely in scale and are off centre, to expose clamps and groups."""
    noise = torch.randn(1, 4, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return (noise + 0.5) * torch.linspace(0.5, 2, width) * torch.tensor([1e-3, 1, 30, 1e3])[:, None]


def gives(compute: Callable[[], object], expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether `compute` succeeds and returns `expected`, within a relative tolerance for each row."""
    try:
        result = compute()
    except Exception:  # any module may be tried, with inputs that it was not made for
        return False
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return bool(((result - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def matrix_of(module: nn.Module) -> Tensor | None:
    """The [outputs, inputs] weight of a module that is a linear layer and nothing more."""
    if isinstance(module, Conv1D):
        return module.weight.T
    if not isinstance(module, nn.Linear) or module.weight.ndim != 2 or not module.weight.numel():
        return None
    if type(module).forward is nn.Linear.forward:
        return module.weight
    trial, x, weight = detached(module), sample(8), sample(8, 1)[0]
    trial._parameters.update(weight=weight, bias=None if module.bias is None else weight[:, 0])
    return module.weight if gives(lambda: trial.forward(x), functional.linear(x, weight, trial.bias)) else None


def as_rms_norm(module: nn.Module) -> Norm | None:
    weight, eps = module._parameters.get("weight"), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.ndim != 1 or not isinstance(eps, float) or module._modules:
        return None
    x = sample(len(weight))
    for gain in (weight.detach(), weight.detach() + 1):
        if gives(lambda: module.forward(x), functional.rms_norm(x, gain.shape, gain, eps)):
            return Norm(gain.contiguous(), eps)
    return None


def as_swiglu(module: nn.Module) -> tuple[nn.Linear, nn.Linear, nn.Linear] | None:
    """The gate, up and down layers of a module that is down(silu(gate(x)) * up(x))."""
    names = [name for name, child in module.named_children() if type(child) is nn.Linear]
    if len(names) != 3 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    own = {id(parameter) for name in names for parameter in getattr(module, name).parameters()}
    if any(id(parameter) not in own for parameter in module.parameters()):
        return None
    for order in permutations(names):
        gate, up, down = layers = tuple(getattr(module, name) for name in order)
        alike = gate.weight.shape == up.weight.shape == down.weight.shape[::-1] and (gate.bias is None) == (
            up.bias is None
        )
        if alike and _is_swiglu(module, order, *gate.weight.shape):
            return layers
    return None


def _is_swiglu(module: nn.Module, names: tuple[str, ...], inner: int, width: int) -> bool:
    """Try the module with cheap functions in place of its three layers, so that no weights are read."""

    trial, x = detached(module), sample(width)
    gate, up, down = layers = cheap_layer(inner, 1), cheap_layer(inner, 2), cheap_layer(width, 3)
    trial.__dict__.update(zip(names, layers, strict=True))
    return gives(lambda: trial.forward(x), down(functional.silu(gate(x)) * up(x)))


def cheap_layer(num_outputs: int, seed: int) -> Callable[[Tensor], Tensor]:
    """A linear map with no weights, to stand for a layer when a module is tried."""
    picks = torch.randperm(num_outputs, generator=torch.Generator().manual_seed(seed))
    return lambda x: x[..., picks % x.shape[-1]] - x.mean(-1, keepdim=True)


def detached(module: nn.Module) -> Any:
    trial = copy.copy(module)
    trial._parameters = dict(module._parameters)
    return trial
