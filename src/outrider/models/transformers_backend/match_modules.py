"""Telling what a module computes by trying it, and running a mixture of experts on our matmul."""

import copy
import inspect
from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from outrider.models.transformers_backend.context import Context
from outrider.ops import Norm, PackedLinear
from outrider.ops.quantize import down_type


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
    trial, x, weight = _detached(module), sample(8), sample(8, 1)[0]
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

    def cheap(num_outputs: int, seed: int) -> Callable[[Tensor], Tensor]:
        picks = torch.randperm(num_outputs, generator=torch.Generator().manual_seed(seed))
        return lambda x: x[..., picks % x.shape[-1]] - x.mean(-1, keepdim=True)

    trial, x = _detached(module), sample(width)
    gate, up, down = layers = cheap(inner, 1), cheap(inner, 2), cheap(width, 3)
    trial.__dict__.update(zip(names, layers, strict=True))
    return gives(lambda: trial.forward(x), down(functional.silu(gate(x)) * up(x)))


def _detached(module: nn.Module) -> Any:
    trial = copy.copy(module)
    trial._parameters = dict(module._parameters)
    return trial


def matrix_names(module: nn.Module) -> tuple[str, str] | None:
    """The names of the stacked up and down matrices, if the module follows Transformers' interface for experts."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj")):
        return None
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts:
    """The replacement `forward` of a mixture of experts, which runs only the chosen ones, on our matmul."""

    def __init__(self, module: Any, names: tuple[str, str], context: Context, weight_type: str) -> None:
        self._context = context
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        self._post_norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        stacks = [getattr(module, name).detach() for name in names]
        ups, downs = (stack.transpose(1, 2) if module.is_transposed else stack for stack in stacks)
        trial = sample(ups.shape[1])[0]
        gate, up = trial.chunk(2, dim=-1)
        self._fused = module.has_gate and gives(lambda: self._activate(trial), functional.silu(gate) * up)

        def pack(name: str, index: int, matrix: Tensor, parts: int, weight_type: str) -> PackedLinear:
            biases = getattr(module, f"{name}_bias")[index].detach().chunk(parts) if module.has_bias else ()
            return context.ops.pack(matrix.chunk(parts), weight_type, biases, gated=parts == 2)

        self._ups = [pack(names[0], index, matrix, 1 + self._fused, weight_type) for index, matrix in enumerate(ups)]
        types = [down_type(weight_type, matrix.chunk(2)) if self._fused else weight_type for matrix in ups]
        self._downs = [pack(names[1], index, matrix, 1, types[index]) for index, matrix in enumerate(downs)]
        self.num_experts = len(self._ups)
        self.num_bytes = sum(weights.data.nbytes for weights in (*self._ups, *self._downs))

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if (recorder := self._context.recorder) is not None:  # which experts run depends on the values
            return recorder.opaque(self._run, hidden_states, top_k_index, top_k_weights)
        if (memo := self._context.memo) is None:
            return self._run(hidden_states, top_k_index, top_k_weights)
        return memo.through(self, hidden_states, lambda: self._run(hidden_states, top_k_index, top_k_weights))

    def _run(self, x: Tensor, chosen: Tensor, shares: Tensor, linear: Callable[..., Tensor] | None = None) -> Tensor:
        linear, (num_rows, top_k) = linear or self._context.ops.linear, chosen.shape
        if not num_rows:
            return x
        ids, order = chosen.flatten().sort(stable=True)
        used, counts = ids.unique_consecutive(return_counts=True)
        experts, sizes = used.tolist(), counts.tolist()
        parts = x.float().index_select(0, order // top_k).split_with_sizes(sizes)
        inner = [linear(part, self._ups[expert]) for expert, part in zip(experts, parts, strict=True)]
        if not self._fused:
            inner = list(self._activate(torch.cat(inner)).contiguous().split_with_sizes(sizes))
        y = torch.cat([linear(part, self._downs[expert]) for expert, part in zip(experts, inner, strict=True)])
        if self._post_norm is not None:
            y = self._post_norm(y, ids)
        y = torch.empty_like(y).index_copy_(0, order, y).view(num_rows, top_k, -1)
        return (y * shares[..., None]).sum(1)

    def agrees_with(self, module: Any) -> bool:
        """Whether the module's own code gives the same result. A later Transformers may compute something else."""
        stack = module.down_proj
        x = sample(stack.shape[2 if module.is_transposed else 1])[0, 1:2].to(stack.dtype)
        chosen, shares = torch.tensor([[self.num_experts - 1, 0]]), torch.tensor([[0.75, 0.25]], dtype=stack.dtype)
        ops = self._context.ops  # the module is still on the CPU
        ours = self._run(
            x, chosen, shares.float(), lambda rows, weights: ops.linear(rows.to(ops.device), weights).cpu()
        )
        tolerance = 0.4 if self._ups[0].weight_type == "int4" else 0.1
        return gives(lambda: module.forward(x, chosen, shares).float(), ours, tolerance)
