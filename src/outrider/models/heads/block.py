"""DFlash: a head that drafts a whole block of positions in one pass."""

from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.models.heads.design import DFlashDesign
from outrider.models.heads.parts import Head, Wiring
from outrider.models.reader import WeightReader


class BlockHead(Head):
    """A block is the newest token (the anchor) followed by masks. It attends to itself and to the target's states.

    Attributes:
        block_size: The rows of a block, the anchor included.
        num_drafts: The positions after the anchor that one block foretells.
    """

    def __init__(self, design: DFlashDesign, reader: WeightReader, wiring: Wiring) -> None:
        settings = zip(design.prefixes, design.decoder.windows, design.both_ways, strict=True)
        super().__init__(wiring, [reader.layer(name, window, both_ways=both) for name, window, both in settings])
        self.block_size = design.block_size
        self.num_drafts = design.block_size - (not design.sample_from_anchor)
        self._mask_token, self._mask_embedding = design.mask_token, design.mask_embedding
        self._fc = reader.linear("fc")
        self._context_norm, self._head_norm = reader.norm("hidden_norm"), reader.norm("norm")
        # Context rows are never queries, so a second copy without the query matrix saves most of their cost.
        self._context_kv = [
            reader.linear(f"{prefix}.self_attn.k_proj", f"{prefix}.self_attn.v_proj") for prefix in design.prefixes
        ]

    def store_context(self, tapped: Tensor, batch: Batch, cache: Cache) -> None:
        """Cache keys and values made from the target's [rows, taps, hidden] states, at these rows' own slots."""
        context, angles = self._ops.linear(tapped.flatten(1).contiguous(), self._fc), self._angles(batch)
        for index, layer in enumerate(self._layers):
            keys_and_values = self._ops.linear(context, self._context_kv[index], self._context_norm)
            self._ops.rope_and_store(keys_and_values, angles, layer.qk_norms, batch, cache.layers[index])

    def block(self, anchor: int) -> list[int]:
        return [anchor, *[self._mask_token] * (self.block_size - 1)]

    def draft(self, batch: Batch, cache: Cache) -> Tensor:
        return self.logits(self.forward(batch, cache))

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        """Run one whole block for each sequence."""
        x = self._wiring.embed(batch.tokens)
        if self._mask_embedding is not None:
            x.unflatten(0, (-1, self.block_size))[:, 1:] = self._mask_embedding
        return self._run_layers(x, batch, cache)

    def logits(self, y: Tensor) -> Tensor:
        """[sequences, num_drafts, draft vocabulary]"""
        y = y.unflatten(0, (-1, self.block_size))[:, -self.num_drafts :]
        return self._logits(y.flatten(0, 1).contiguous(), self._head_norm).unflatten(0, y.shape[:2])
