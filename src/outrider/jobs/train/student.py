"""The head that is being trained: its weights, and the engine's `Eagle3Head` built on them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.jobs.train.autograd import TrainingOps
from outrider.models.heads.design import Eagle3Design
from outrider.models.heads.parts import Wiring
from outrider.models.heads.step import Eagle3Head
from outrider.models.heads.tables import EMBEDDING
from outrider.models.reader import WeightReader
from outrider.protocols import Model

# The target's channels differ in size by orders of magnitude. fc learns on standardised ones, and their fixed scales
# are folded into it, so that no layout needs a switch for them.
INPUT_SCALES = "input_scales"


@dataclass
class Student:
    design: Eagle3Design
    weights: dict[str, Tensor]  # float32; those that learn require gradients
    token_ids: Tensor | None
    target: Model  # on the weights' device

    def __post_init__(self) -> None:
        self.set_vocabulary(self.token_ids)

    def set_vocabulary(self, token_ids: Tensor | None) -> None:
        self.token_ids, vocab_size = token_ids, self.design.decoder.vocab_size
        ids = torch.arange(vocab_size) if token_ids is None else token_ids.cpu()
        self.target_ids = ids.to(self.device)
        # One longer, so that the -1 which pads a top-k list has no draft id either.
        self.draft_ids = torch.full((vocab_size + 1,), -1).index_copy_(0, ids, torch.arange(len(ids))).to(self.device)

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    @property
    def tensors(self) -> list[str]:
        return [name for name in self.weights if name != INPUT_SCALES]

    def load(self, name: str) -> Tensor:
        """A tensor as the engine reads it."""
        weight = self.weights[name]
        return weight * self.weights[INPUT_SCALES] if name == "fc.weight" else weight

    def head(self) -> Eagle3Head:
        """Good for one backward pass."""
        design, ops, table = self.design, TrainingOps(self.device), self.weights.get(EMBEDDING)
        reader = WeightReader(self, design.decoder, ops, "float32")
        wiring = Wiring(
            ops=ops,
            taps=design.taps,
            rope=design.decoder.rope,
            token_ids=self.token_ids,
            embed=_frozen(self.target.embed) if table is None else table.__getitem__,
            lm_head=reader.linear("lm_head"),
            logit_scale=design.logit_scale,
            target_norm=_frozen(self.target.final_norm),
        )
        return Eagle3Head(design, reader, wiring)


def _frozen(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return torch.no_grad()(lambda x: function(x).float())
