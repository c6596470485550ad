"""MTP layers as a stepwise head.

Layer k's row at slot i pairs token i with layer k - 1's output at slot i - 1, the first layer taking the target's
state. So a page depends on no later token and can be shared, and layer k's first valid slot lies k after the first's.
Every row runs through all the layers, since a node at depth d drafts with layer d % n, which attends to its ancestors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch
from outrider.cache import Cache
from outrider.models.heads.step import StepHead
from outrider.models.hosted.attention import Call
from outrider.models.hosted.images import position_ids
from outrider.models.hosted.model import HostedModel
from outrider.ops.memory import lazy_zeros


class MtpHead(StepHead):
    """`forward` gives [rows, layers, hidden]."""

    def __init__(
        self, module: Any, target: HostedModel, calls: Sequence[Sequence[Call]], depth: int, streamed_bytes: int
    ) -> None:
        self.taps, self.token_ids, self.streamed_bytes = (depth,), None, streamed_bytes
        self._module, self._target, self._calls = module, target, calls
        self._outputs: Tensor | None = None  # [slots, layers but the last, hidden], paged like the keys

    def features(self, tapped: Tensor) -> Tensor:
        return self._target.final_norm(tapped[:, 0])

    def forward(self, batch: Batch, features: Tensor, cache: Cache) -> Tensor:
        embeddings = batch.embed_images(self._module.embed_tokens(batch.tokens.long()))[None]
        context, layers, positions = self._target.context, iter(cache.layers), position_ids(batch)
        outputs: list[Tensor] = []
        for index, calls in enumerate(self._calls):
            if index:
                features = self._passed_on(outputs[-1], index - 1, batch, cache)
            own = batch._replace(floors=batch.floors + index) if index else batch
            context.calls = iter([(own, next(layers), call.window) for call in calls])
            try:
                y = self._module.forward_layer(index, features[None], positions, None, inputs_embeds=embeddings)
            finally:
                context.calls = None
            outputs.append(y[0])
        return torch.stack(outputs, 1)

    def feedback(self, y: Tensor) -> Tensor:
        return y[:, -1]

    def at_depths(self, y: Tensor, depths: Sequence[int] | Tensor) -> Tensor:
        return y[torch.arange(len(y), device=y.device), torch.as_tensor(depths, device=y.device) % y.shape[1]]

    def logits(self, y: Tensor) -> Tensor:
        return self._target.logits(y)

    def _passed_on(self, y: Tensor, index: int, batch: Batch, cache: Cache) -> Tensor:
        """Store a layer's outputs, and return those of each row's parent."""
        if self._outputs is None:
            shape = cache.num_pages * PAGE_SIZE, len(self._calls) - 1, y.shape[1]
            memory = lazy_zeros(4 * torch.Size(shape).numel(), huge_pages=False, device=y.device)
            self._outputs = memory.view(torch.float32).view(shape)
        self._outputs[batch.slots.long(), index] = y
        return self._outputs[_parent_slots(batch), index]


def _parent_slots(batch: Batch) -> Tensor:
    """For each row. A spare row of a padded batch gets its own slot, as does the text's first token."""
    rows = torch.arange(len(batch.slots), dtype=torch.int32, device=batch.slots.device)
    real = rows < batch.row_starts[-1:]
    sequences = torch.searchsorted(batch.row_starts[1:], rows, right=True) * real
    nodes = (rows + batch.node_starts[sequences + 1] - batch.row_starts[sequences + 1]) * real
    offsets = (batch.node_positions[batch.node_starts[sequences]] + batch.parents[nodes]).clamp(min=0)
    slots = batch.pages[batch.page_starts[sequences] + offsets // PAGE_SIZE] * PAGE_SIZE + offsets % PAGE_SIZE
    return torch.where(real, slots, batch.slots)
