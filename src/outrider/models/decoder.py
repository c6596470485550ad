"""The native decoder: Llama, Mistral, Qwen2 and Qwen3, in six fused ops a layer."""

from collections.abc import Callable

from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache, CacheShape, kv_type
from outrider.models.checkpoint import Checkpoint
from outrider.models.reader import WeightReader
from outrider.models.spec import DecoderSpec
from outrider.ops import Ops
from outrider.ops.cpu import packed_bytes
from outrider.protocols import Taps

_EMBEDDING = "model.embed_tokens"


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        ops: Ops,
        weight_type: str,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """Pack the weights a few tensors at a time, so that loading needs little memory beyond the result."""
        check_tensors(checkpoint, spec)
        reader = WeightReader(checkpoint, spec, ops, weight_type)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self._ops = ops
        self._frequencies = spec.rope.inverse_frequencies().to(ops.device)
        self._rope_factor = spec.rope.attention_factor
        self._layers = []
        for index in range(spec.num_layers):
            self._layers.append(reader.layer(f"model.layers.{index}", spec.windows[index]))
            progress(index + 1, spec.num_layers)
        self.norm = reader.norm("model.norm")
        # As in Transformers, a head that is stored is used even if the config calls it tied.
        self.head = reader.linear("lm_head" if "lm_head.weight" in checkpoint.tensors else _EMBEDDING)
        self.embedding = reader.embedding(_EMBEDDING)
        self.streamed_bytes = reader.num_packed_bytes  # what one pass reads

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).float()

    def forward(self, batch: Batch, cache: Cache, taps: Taps | None = None) -> Tensor:
        x, start = self.embed(batch.tokens), 0
        angles = self._ops.rope_angles(batch.positions, self._frequencies, self._rope_factor)
        if taps is not None:
            for index, stop in enumerate(taps.layers):
                x, start = self._run_layers(start, stop, x, angles, batch, cache), stop
                taps.states[: len(x), index] = x
        return self._run_layers(start, len(self._layers), x, angles, batch, cache)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._ops.norm(states.contiguous(), self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self.head, self.norm)

    def _run_layers(self, start: int, stop: int, x: Tensor, angles: Tensor, batch: Batch, cache: Cache) -> Tensor:
        def run() -> Tensor:
            y = x
            for index in range(start, stop):
                y = self._layers[index].forward(self._ops, y, angles, batch, cache.layers[index])
            return y

        return self._ops.replay(cache.tapes, (start, stop, len(batch.floors)), run, (x, angles, *batch.tensors))


def check_tensors(checkpoint: Checkpoint, spec: DecoderSpec) -> None:
    checkpoint.require(spec.tensor_shapes(), ignore=[r"rotary_emb\.inv_freq$", r"^lm_head\.weight$"])


def cache_shape(spec: DecoderSpec, dtype: str) -> CacheShape:
    return CacheShape(((spec.num_kv_heads, spec.head_dim),) * spec.num_layers, kv_type(dtype))


def weight_bytes(spec: DecoderSpec, weight_type: str) -> int:
    """About what the loaded model takes, known before any weights are read."""
    shapes = {"lm_head.weight": (spec.vocab_size, spec.hidden_size), **spec.tensor_shapes()}
    table = shapes.pop(f"{_EMBEDDING}.weight")
    packed = sum(packed_bytes(shape[0], shape[1], weight_type) for shape in shapes.values() if len(shape) == 2)
    return packed + table[0] * table[1] * (4 if spec.dtype == "float32" else 2)
