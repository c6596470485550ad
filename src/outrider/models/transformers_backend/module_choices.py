"""The weight type of each module's matrices, from their rounding error after the norm that the module reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outrider.models.transformers_backend import match_modules
from outrider.models.transformers_backend.lazy_weights import loaded
from outrider.ops.interface import INTEGER_TYPES
from outrider.ops.quantize import down_type
from outrider.ops.stored import dense
from outrider.ops.weight_choice import NormOutput, WeightChoice, choose


class ModuleChoices:
    """Chooses once for each module. It must be made before the model is packed, which changes the norms."""

    def __init__(self, weight_type: str, model: Any = None, input_norms: Mapping[str, str] | None = None) -> None:
        """`input_norms` is the layout's. Without it, no matrix is measured."""
        self._weight_type = weight_type
        self._norms: dict[nn.Module, NormOutput | None] = {}
        self._made: dict[nn.Module, WeightChoice] = {}
        self._down_types: dict[nn.Module, str] = {}
        if input_norms and weight_type in INTEGER_TYPES:
            modules = dict(model.named_modules())  # A pipeline stage lacks the modules of the others.
            outputs = {name: _output_of(modules[name]) for name in modules.keys() & input_norms.values()}
            self._norms = {modules[name]: outputs[norm] for name, norm in input_norms.items() if name in modules}

    def first(self, module: nn.Module, parts: Sequence[Tensor], is_head: bool = False) -> WeightChoice:
        """For the matrices that read the module's input."""
        if module not in self._made:
            self._made[module] = choose(parts, self._weight_type, self._norms.get(module), is_head)
        return self._made[module]

    def down(self, module: nn.Module, gate_and_up: Sequence[Tensor]) -> str:
        """For the last matrix of a SwiGLU block."""
        if module not in self._down_types:
            self._down_types[module] = down_type(self._weight_type, gate_and_up)
        return self._down_types[module]

    def make_all(self, model: Any) -> None:
        """Choose now, from whole matrices, since ranks that chose from their slices could disagree."""
        head = model.get_output_embeddings()
        for module in model.modules() if self._weight_type in INTEGER_TYPES else ():
            if (matrix := match_modules.matrix_of(module)) is not None:
                if module is head or module in self._norms:
                    self.first(module, [loaded(matrix)], module is head)
            elif (layers := match_modules.as_swiglu(module)) is not None:
                halves = [loaded(layer.weight) for layer in layers[:2]]
                self.first(module, halves)
                self.down(module, halves)


def _output_of(norm: nn.Module) -> NormOutput | None:
    """Found by trying two rows that are already normalised, so it holds however the norm stores its gain."""
    trial = match_modules.detached(norm)
    trial._parameters.update({name: dense(loaded(value)).float() for name, value in norm.named_parameters()})
    signs = 1 - 2 * (torch.arange(len(trial.weight)) % 2).float()
    try:
        above, below = trial.forward(torch.stack([signs, -signs])[None])[0]
    except Exception:  # Only shapes made it pass for a norm, and it may take other inputs.
        return None
    return NormOutput((above - below).abs() / 2, (above + below) / 2)
