"""Muon for the layer's matrices and AdamW for the rest, with their state as named tensors."""

import torch
from torch import Tensor

from outrider.jobs.train.recipe import Recipe
from outrider.models.heads.tables import LM_HEAD

_MOMENTUM, _BETAS = 0.9, (0.9, 0.95)
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_GAIN_BOOST = 4.0  # a norm's gains are far larger than a matrix's entries


class Optimizer:
    """torch's own Muon multiplies whole matrices in bfloat16, which on most CPUs takes longer than the step itself."""

    def __init__(self, parameters: dict[str, Tensor], recipe: Recipe) -> None:
        self._parameters, self._recipe = parameters, recipe
        self.state = {f"momentum.{name}": torch.zeros_like(weight) for name, weight in parameters.items()}
        for name, weight in parameters.items():
            if recipe.optimizer == "adamw" or weight.ndim != 2 or name == LM_HEAD:
                self.state[f"variance.{name}"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], rate: float, number: int) -> None:
        """`number` counts from 1."""
        for name, weight in self._parameters.items():
            gradient, momentum = gradients[name], self.state[f"momentum.{name}"]
            if (variance := self.state.get(f"variance.{name}")) is None:
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                update = orthogonalize(gradient.lerp(momentum, _MOMENTUM), self._recipe.muon_rows)
            else:
                momentum.lerp_(gradient, 1 - _BETAS[0])
                variance.lerp_(gradient.square(), 1 - _BETAS[1])
                spread = (variance / (1 - _BETAS[1] ** number)).sqrt_().add_(1e-8)
                update = momentum / spread.mul_(1 - _BETAS[0] ** number)
            if weight.ndim == 2:
                weight.mul_(1 - rate * self._recipe.weight_decay)
            weight.sub_(update, alpha=rate * (1 if weight.ndim == 2 else _GAIN_BOOST))


def orthogonalize(matrix: Tensor, most_rows: int) -> Tensor:
    """Even out the singular values of each block of rows, at the size of a typical AdamW update."""
    blocks = []
    for block in matrix.tensor_split(-(-len(matrix) // most_rows)):
        is_tall = block.shape[0] > block.shape[1]
        x = (block.T if is_tall else block) / block.norm().clamp_min(1e-12)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        blocks.append((x.T if is_tall else x) * (0.2 * max(block.shape) ** 0.5))
    return torch.cat(blocks)
