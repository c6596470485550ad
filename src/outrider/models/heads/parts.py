"""The parts that every head has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.models.layer import DecoderLayer
from outrider.models.rope import RopeSpec
from outrider.ops import Norm, Ops, Weights


@dataclass(frozen=True)
class Wiring:
    """How a head meets its target."""

    ops: Ops
    taps: tuple[int, ...]
    rope: RopeSpec
    token_ids: Tensor | None
    embed: Callable[[Tensor], Tensor]
    lm_head: Weights
    logit_scale: float
    target_norm: Callable[[Tensor], Tensor]


class Head:
    """A stack of layers between an embedding and an LM head.

    Attributes:
        taps: The target's streams that it reads, ascending.
        token_ids: The target's id for each draft id; None if they are the same.
        streamed_bytes: The weights that one drafting pass reads, the LM head included.
    """

    def __init__(self, wiring: Wiring, layers: Sequence[DecoderLayer]) -> None:
        self.taps, self.token_ids = wiring.taps, wiring.token_ids
        matrices = [matrix for layer in layers for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        self.streamed_bytes = sum(matrix.data.nbytes for matrix in (*matrices, wiring.lm_head))
        self._wiring, self._ops, self._layers = wiring, wiring.ops, layers
        self._frequencies = wiring.rope.inverse_frequencies().to(wiring.ops.device)

    def _embed(self, batch: Batch) -> Tensor:
        return batch.embed_images(self._wiring.embed(batch.tokens))

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._ops.norm(x.contiguous(), norm)

    def _angles(self, batch: Batch) -> Tensor:
        return self._ops.rope_angles(batch.positions, self._frequencies, self._wiring.rope.attention_factor)

    def _run_layers(self, x: Tensor, batch: Batch, cache: Cache, first_inputs: Tensor | None = None) -> Tensor:
        """May overwrite `x`. The first layer's attention reads `first_inputs`, if they are given."""
        angles = self._angles(batch)

        def run() -> Tensor:
            y = x
            for index, layer in enumerate(self._layers):
                y = layer.forward(self._ops, y, angles, batch, cache.layers[index], None if index else first_inputs)
            return y

        inputs = (x, angles, *batch.tensors, *([] if first_inputs is None else [first_inputs]))
        # With the head in the key, its weights live as long as the recordings that point into them.
        return self._ops.replay(cache.tapes, (self, len(batch.floors)), run, inputs)

    def _logits(self, y: Tensor, norm: Norm | None) -> Tensor:
        logits = self._ops.linear(y, self._wiring.lm_head, norm)
        return logits if self._wiring.logit_scale == 1 else logits.mul_(self._wiring.logit_scale)
