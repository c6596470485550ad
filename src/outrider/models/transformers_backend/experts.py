"""A mixture of experts that follows Transformers' interface, on the `experts` op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from outrider.models.transformers_backend.context import Context
from outrider.models.transformers_backend.lazy_weights import loaded
from outrider.models.transformers_backend.match_modules import gives, sample
from outrider.ops.interface import Choices, PackedExperts
from outrider.ops.quantize import down_type


def matrix_names(module: nn.Module) -> tuple[str, str] | None:
    """The names of the stacked up and down matrices, if the module follows Transformers' interface for experts."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj")):
        return None
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts:
    """The replacement `forward` of the module. SwiGLU is fused into the first matmul, and any other gate runs after it.

    Attributes:
        first: The number of its first expert. It is not 0 where ranks divide the experts.
    """

    def __init__(self, module: Any, context: Context, weight_type: str, num_touched: Tensor) -> None:
        names = matrix_names(module)
        assert names is not None
        self._context, self._num_touched, self.first = context, num_touched, 0
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        self._post_norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        stacks = (loaded(getattr(module, name)) for name in names)
        ups, downs = (stack.transpose(1, 2) if module.is_transposed else stack for stack in stacks)
        trial = sample(ups.shape[1])[0]
        gate, up = trial.chunk(2, dim=-1)
        self._fused = module.has_gate and gives(lambda: self._activate(trial), functional.silu(gate) * up)

        def pack(name: str, stack: Tensor, parts: int, weight_type: str) -> PackedExperts:
            biases = loaded(getattr(module, f"{name}_bias")).chunk(parts, 1) if module.has_bias else ()
            return context.ops.pack_experts(stack.chunk(parts, 1), weight_type, biases, one_input=stack is ups)

        self._up = pack(names[0], ups, 1 + self._fused, weight_type)
        self._down = pack(names[1], downs, 1, down_type(weight_type, ups.chunk(2, 1)) if self._fused else weight_type)
        self.num_experts, self.num_bytes = len(ups), self._up.num_bytes + self._down.num_bytes

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def run() -> Tensor:
            return self._run(hidden_states, top_k_index, top_k_weights, self._context.ops.experts)

        memo = self._context.memo
        return run() if memo is None else memo.through(self, hidden_states, run)

    def _run(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: Callable[..., Tensor]) -> Tensor:
        chosen, shares = chosen.long().contiguous(), shares.float().contiguous()
        inner = experts(x.float().contiguous(), self._up, Choices(chosen, self.first, self._num_touched))
        if not self._fused:
            inner = self._activate(inner).contiguous()
        if self._post_norm is None:
            return experts(inner, self._down, Choices(chosen, self.first), shares)
        y = self._post_norm(experts(inner, self._down, Choices(chosen, self.first)), chosen.flatten())
        return (y.view(*chosen.shape, -1) * shares[..., None]).sum(1)

    def agrees_with(self, module: Any) -> bool:
        """Whether the module's own code gives the same result. A later Transformers may compute something else."""
        stack, ops = module.down_proj, self._context.ops
        x = sample(stack.shape[2 if module.is_transposed else 1])[0, 1:2].to(stack.dtype)
        chosen, shares = torch.tensor([[self.num_experts - 1, 0]]), torch.tensor([[0.75, 0.25]], dtype=stack.dtype)

        def on_device(x: Tensor, weights: PackedExperts, _: Choices, *shares: Tensor) -> Tensor:
            moved = [tensor.to(ops.device) for tensor in (x, chosen, *shares)]  # the module is still on the CPU
            return ops.experts(moved[0], weights, Choices(moved[1]), *moved[2:]).cpu()

        tolerance = 0.4 if self._up.layers[0].weight_type == "int4" else 0.1
        return gives(
            lambda: module.forward(x, chosen, shares).float(), self._run(x, chosen, shares, on_device), tolerance
        )
