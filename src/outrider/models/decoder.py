"""The native decoder: Llama, Mistral, Qwen2 and Qwen3, in six fused ops a layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache, CacheShape, kv_type
from outrider.models.checkpoint import Checkpoint
from outrider.models.cut import WHOLE, Cut, CutCheckpoint
from outrider.models.reader import WeightReader
from outrider.models.spec import DecoderSpec
from outrider.models.split_ops import SplitOps
from outrider.ops import Ops
from outrider.ops.cpu import packed_bytes
from outrider.ops.grids import head_type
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
        cut: Cut = WHOLE,
    ) -> None:
        """Pack the weights a few tensors at a time, so that loading needs little memory beyond the result."""
        check_tensors(checkpoint, spec)
        reader = WeightReader(CutCheckpoint(checkpoint, cut), spec, ops, weight_type)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self._ops = ops
        self._frequencies = spec.rope.inverse_frequencies().to(ops.device)
        self._rope_factor = spec.rope.attention_factor
        self._span, self._layers = cut.layers(spec.num_layers), []
        for index in self._span:
            self._layers.append(reader.layer(f"model.layers.{index}", spec.windows[index]))
            progress(len(self._layers), len(self._span))
        self.norm = reader.norm("model.norm")
        if cut.is_last and not (cut.whole_tables and cut.rank):
            # As in Transformers, a head that is stored is used even if the config calls it tied.
            self.head = reader.linear("lm_head" if "lm_head.weight" in checkpoint.tensors else _EMBEDDING)
        rows = _table_rows(spec, cut)
        table = self.embedding = reader.embedding(_EMBEDDING, rows)
        self._look_up: Callable[[Tensor], Tensor] = lambda tokens: table.index_select(0, tokens).float()
        if 0 < len(rows) < spec.vocab_size:
            self._look_up = cast(SplitOps, ops).table(self._look_up, rows)
        self.streamed_bytes = reader.num_packed_bytes  # what one pass reads

    def embed(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)

    def forward(self, batch: Batch, cache: Cache, taps: Taps | None = None, stream: Tensor | None = None) -> Tensor:
        """A later stage of a pipeline is given the `stream`, and may overwrite it. It taps only its own layers."""
        x, start = self.embed(batch.tokens) if stream is None else stream, 0
        angles = self._ops.rope_angles(batch.positions, self._frequencies, self._rope_factor)
        if taps is not None:
            for index, layer in enumerate(taps.layers):
                stop = layer - self._span.start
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


def check_cut(spec: DecoderSpec, cut: Cut) -> None:
    cut.check_layers(spec.num_layers)
    cut.check_heads(spec.num_heads, spec.num_kv_heads)
    if min(spec.intermediate_size, spec.vocab_size) < cut.size:
        raise ValueError(f"tensor_parallel_size {cut.size} is more than the MLP's width or the vocabulary; lower it")


def cache_shape(spec: DecoderSpec, dtype: str, cut: Cut = WHOLE) -> CacheShape:
    layer = len(cut.heads(spec.num_kv_heads)), spec.head_dim
    return CacheShape((layer,) * len(cut.layers(spec.num_layers)), kv_type(dtype))


def weight_bytes(spec: DecoderSpec, weight_type: str, cut: Cut = WHOLE) -> int:
    """About what the loaded model takes, known before any weights are read."""
    own = replace(
        spec,
        num_heads=len(cut.heads(spec.num_heads)),
        num_kv_heads=len(cut.heads(spec.num_kv_heads)),
        intermediate_size=len(cut.inner(spec.intermediate_size)),
    )
    layer = sum(packed_bytes(shape[0], shape[1], weight_type) for shape in own.layer_shapes().values() if shape[1:])
    head = packed_bytes(len(_own_tokens(spec, cut)), spec.hidden_size, head_type(weight_type)) if cut.is_last else 0
    table = len(_table_rows(spec, cut)) * spec.hidden_size * (4 if spec.dtype == "float32" else 2)
    return layer * len(cut.layers(spec.num_layers)) + head + table


def _own_tokens(spec: DecoderSpec, cut: Cut) -> range:
    return range(spec.vocab_size) if cut.whole_tables else cut.spans(spec.vocab_size)[cut.rank]


def _table_rows(spec: DecoderSpec, cut: Cut) -> range:
    return _own_tokens(spec, cut) if cut.embeds else range(0)
