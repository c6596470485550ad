"""A model that Transformers can build, probed as a sketch before its weights are fetched."""

import copy
import logging
from dataclasses import dataclass
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from outrider.cache import CacheShape, kv_type
from outrider.models.blueprint import Progress
from outrider.models.checkpoint import Checkpoint
from outrider.models.cut import Cut
from outrider.models.hosted import attention, limits, loading, probe, sketch
from outrider.models.hosted.context import Context
from outrider.models.hosted.layout import find_parts
from outrider.models.hosted.model import HostedModel
from outrider.models.hosted.packing import Packer
from outrider.models.hosted.stand_in import StandIn
from outrider.ops import Ops, select_ops

_log = logging.getLogger("outrider")


@dataclass(frozen=True)
class HostedSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    max_positions: int
    windows: tuple[int, ...]
    dtype: str | None
    num_parameters: int
    rope_base: float | None
    has_taps: bool


class HostedBlueprint:
    """Attributes:
    sketch: The model with made-up weights.
    why_not_paged: What keeps it on its own attention, if anything does.
    """

    def __init__(self, checkpoint: Checkpoint, *, trust_remote_code: bool, max_model_len: int | None) -> None:
        self.checkpoint, self._trusted = checkpoint, trust_remote_code
        with loading.quiet():
            self._config, self._auto_class = loading.read_config(checkpoint, trust_remote_code)
            self._text = self._config.get_text_config(decoder=True)
            switch = limits.rope_switch(self._text)
            self._pinned_at = switch if switch and max_model_len and max_model_len > switch else None
            try:
                self._examine(None if self._pinned_at else switch)
            except Exception as error:  # the model's own code can raise anything
                reason = (
                    str(error)
                    if isinstance(error, attention.UnfitError)
                    else f"fails on text ({probe.describe(error)})"
                )
                raise ValueError(
                    f"the architecture {checkpoint.config['model_type']!r} is not supported: it {reason}; "
                    "check config.json, or use another model"
                ) from None
        self.takes_images = self._auto_class.__name__ == "AutoModelForImageTextToText"
        if switch and not max_model_len:
            _log.warning("this model changes its RoPE past %d tokens; a larger max_model_len allows more", switch)

    def _examine(self, most_positions: int | None) -> None:
        text = self._text
        model = self._blank()
        num_parameters = sum(parameter.numel() for parameter in model.parameters())
        length = min(limits.max_positions(text, model), most_positions or 2**31)
        sketch.fill(loading.prepare(model))
        self._ops = select_ops("float32")
        self._sketch_ops = sketch.SketchOps(self._ops)
        context = Context(cast(Ops, self._sketch_ops))
        self._adapt(model, context, "float32")
        sketch.thin_out(model)
        if not isinstance(getattr(text, "hidden_size", None), int):
            raise attention.UnfitError("has no single hidden size")
        with torch.inference_mode():
            parts = find_parts(model, getattr(text, "num_hidden_layers", 0), text.hidden_size)
            verdict = probe.choose_layout(model, context, parts, length)
        self.sketch, self.layout, self.why_not_paged = model, verdict.layout, verdict.why_not_paged
        inner = getattr(text, "intermediate_size", None)
        self.spec = HostedSpec(
            vocab_size=parts.vocab_size,
            hidden_size=text.hidden_size,
            intermediate_size=inner if isinstance(inner, int) else 4 * text.hidden_size,
            num_layers=getattr(text, "num_hidden_layers", 0),
            max_positions=length,
            windows=tuple(call.window for call in self.layout.calls),
            dtype=str(self._config.dtype or text.dtype).removeprefix("torch."),
            num_parameters=num_parameters,
            rope_base=next((rope.get("rope_theta") for rope in limits.rope_settings(text)), None),
            has_taps=parts.layers is not None,
        )

    def _blank(self) -> Any:
        with torch.device("meta"):
            return self._auto_class.from_config(
                copy.deepcopy(self._config),
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=self._trusted,
            )

    def part(self, cut: Cut) -> "HostedBlueprint":
        from outrider.models.hosted.part import HostedPart

        return HostedPart(self, cut)

    def sketch_context(self) -> Context:
        """For parts beside the model, whose weights are counted apart."""
        return Context(cast(Ops, sketch.SketchOps(self._ops)))

    def cache_shape(self, dtype: str) -> CacheShape:
        return probe.cache_shape(self.layout, kv_type(dtype))

    def weight_bytes(self, weight_type: str) -> int:
        # Under quantisation, an embedding table keeps the checkpoint's type.
        table_bytes = 2 if "16" in (weight_type if "float" in weight_type else str(self.spec.dtype)) else 4
        total = self._sketch_ops.packed_bytes(weight_type, self.layout.vocab_size)
        for weight in self.sketch.parameters():
            if not isinstance(weight, StandIn) or weight.dense is not None:
                total += 4 * weight.numel()
            elif weight.look_up is not None:
                total += table_bytes * weight.numel()
        return total

    def check_tensors(self) -> None:
        """Their names change as Transformers loads them, so only loading can tell."""

    def load(self, ops: Ops, weight_type: str, progress: Progress = lambda done, total: None) -> HostedModel:
        with loading.quiet():
            config, context = copy.deepcopy(self._config), Context(ops)
            model = self._read(config, weight_type)
            packer = self._adapt(model, context, weight_type, progress)
            decoder = model.get_submodule(self.layout.decoder)
            in_each_pass = {*decoder.modules(), model.get_output_embeddings()}
            for tower in model.modules():
                if isinstance(tower, PreTrainedModel) and tower._supports_sdpa and decoder not in tower.modules():
                    attention.select([] if tower in in_each_pass else [tower.config], "sdpa")
            streamed = sum(size for module, size in packer.streamed_bytes.items() if module in in_each_pass)
            return self._host(model, context, max(streamed, 1))

    def _read(self, config: Any, weight_type: str) -> Any:
        return loading.load_module(self.checkpoint, config, self._auto_class, weight_type, self._trusted)

    def _host(self, model: Any, context: Context, streamed_bytes: int) -> HostedModel:
        return HostedModel(model, context, self.layout, streamed_bytes)

    def _adapt(
        self, model: Any, context: Context, weight_type: str, progress: Progress = lambda done, total: None
    ) -> Packer:
        packer = Packer(context, weight_type, self._text)
        with torch.no_grad():
            packer.pack(model, progress)
        if self._pinned_at:
            limits.pin_long_rope(model, self._pinned_at)
        return packer
