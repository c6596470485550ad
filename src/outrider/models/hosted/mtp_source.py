"""Finding and loading the MTP layers in a target's checkpoint, as Transformers' `MtpModel`."""

import re
from typing import Any, cast

import torch
import transformers
from transformers import modeling_layers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from outrider.cache import CacheShape
from outrider.models.blueprint import MTP_COUNT_KEYS, Blueprint
from outrider.models.cut import WHOLE, Cut
from outrider.models.hosted import attention, loading, sketch
from outrider.models.hosted.attention import Call, UnfitError
from outrider.models.hosted.blueprint import HostedBlueprint
from outrider.models.hosted.context import Context
from outrider.models.hosted.model import HostedModel
from outrider.models.hosted.mtp import MtpHead
from outrider.models.hosted.packing import Packer
from outrider.models.hosted.probe import describe
from outrider.models.hosted.splitting import Splitter, layer_plan
from outrider.models.split_ops import Rehearsal, SplitOps
from outrider.ops import Ops
from outrider.ops.cpu import packed_bytes
from outrider.protocols import Model

_LEAST_VERSION = "5.20"


def find_mtp(target: Blueprint) -> "HostedMtp | None":
    """None if the model has no MTP layers. Those that it should have, but that cannot be used, are a ValueError."""
    assert isinstance(target, HostedBlueprint)
    checkpoint, depth = target.checkpoint, target.spec.num_layers
    count, names = _declared_count(target), checkpoint.known_tensor_names()
    if count is None:  # Qwen3-Next's config does not say
        count = len({found[1] for name in names or () if (found := re.match(r"mtp\.layers\.(\d+)\.", name))})
    if not count:
        return None
    if names is None:
        checkpoint.fetch_weights()
        names = list(checkpoint.tensors)
    appended = [rf"layers\.{depth + index}\." for index in range(count)]
    follow_the_last = any(re.search(appended[0], name) for name in names)
    if not follow_the_last and not any(re.search(r"(^|\.)mtp", name) for name in names):
        raise ValueError(
            f"config.json implies {count} MTP layer{'s' * (count > 1)}, but the weights hold none "
            f"(model.layers.{depth}.* or mtp.*); use a checkpoint that they were not stripped from"
        )
    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        raise ValueError(
            f"MTP needs Transformers {_LEAST_VERSION} or later, and {transformers.__version__} is installed; upgrade it"
        )
    try:
        return HostedMtp(target, count, appended if follow_the_last else None)
    except Exception as error:  # the model's own code can raise anything
        reason = f"each {error}" if isinstance(error, UnfitError) else describe(error)
        raise ValueError(
            f"this architecture's MTP layers cannot run on paged attention ({reason}); do without"
        ) from None


def _declared_count(target: HostedBlueprint) -> int | None:
    raw = target.checkpoint.config
    stated = [
        part.get(key) for part in (raw.get("text_config"), raw) if isinstance(part, dict) for key in MTP_COUNT_KEYS
    ]
    default = getattr(target.sketch.config.get_text_config(decoder=True), "num_mtp_layers", None)
    return next((count for count in (*stated, default) if isinstance(count, int)), None)


class HostedMtp:
    name = "mtp"

    def __init__(self, target: HostedBlueprint, count: int, patterns: list[str] | None, cut: Cut = WHOLE) -> None:
        if not target.spec.has_taps:
            raise UnfitError("reads several streams")
        self.checkpoint, self._count, self._patterns = target.checkpoint, count, patterns
        self._target, self._cut = target, cut
        self._depth, self._width = target.spec.num_layers, target.spec.hidden_size
        with loading.quiet():
            self._opt_in(target.sketch)
            with torch.device("meta"):
                module = modeling_layers.MtpModel(target.sketch, count)
            self.num_parameters = sum(parameter.numel() for parameter in module.layers.parameters())
            sketch.fill(loading.prepare(module))
            context = target.sketch_context()
            context.ops = cast(Ops, SplitOps(context.ops, Rehearsal()))
            splitter = self._divide(module)
            self._shapes = [tuple(parameter.shape) for parameter in module.layers.parameters()]
            _pack(module, context, "float32", splitter)
            self._calls = [self._survey(module, context, index) for index in range(count)]

    def part(self, cut: Cut) -> "HostedMtp":
        try:
            return HostedMtp(self._target, self._count, self._patterns, cut)
        except Exception as error:
            reason = f"it {error}" if isinstance(error, UnfitError) else describe(error)
            raise ValueError(f"tensor_parallel_size {cut.size} does not divide it ({reason})") from None

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape:
        layers = tuple((call.num_kv_heads, call.width) for calls in self._calls for call in calls)
        return CacheShape(layers, kv_dtype, slot_bytes=4 * self._width * (self._count - 1))

    def weight_bytes(self, weight_type: str) -> int:
        matrices = (shape for shape in self._shapes if len(shape) > 1)
        return sum(packed_bytes(torch.Size(shape[:-1]).numel(), shape[-1], weight_type) for shape in matrices)

    def load(self, ops: Ops, target: Model, weight_type: str) -> MtpHead:
        assert isinstance(target, HostedModel)
        with loading.quiet():
            self._opt_in(target.module)
            try:
                _offer_converters(target)
                module = loading.prepare(modeling_layers.MtpModel.from_pretrained(target.module))
            except Exception as error:
                raise ValueError(
                    f"the MTP layers of model {self.checkpoint.name!r} cannot be loaded ({_cause(error)}); "
                    "check that its weights are whole safetensors files, or use drafter 'lookup'"
                ) from None
            streamed_bytes = _pack(module, target.context, weight_type, self._divide(module))
            streamed_bytes += target.head.data.nbytes
        attention.select([module.config, *attention.configs_of(module.layers)], attention.PAGED)
        return MtpHead(module, target, self._calls, self._depth, streamed_bytes)

    def _divide(self, module: Any) -> Splitter:
        """Each block is a layer of the target's kind, so the plan for those fits it."""
        plan = layer_plan(self._target.sketch.config.get_text_config(decoder=True)) if self._cut.size > 1 else {}
        splitter = Splitter(self._cut, plan)
        for layer in module.layers if plan else ():
            splitter.divide(layer.mtp_block)
        return splitter

    def _opt_in(self, model: Any) -> None:
        """Tell Transformers what it knows only of the models that it supports, and only at their real depths."""
        config = model.config.get_text_config(decoder=True)
        config.num_mtp_layers = self._count
        for kinds, usual in (("layer_types", "full_attention"), ("mlp_layer_types", None)):
            if (own := getattr(config, kinds, None)) and getattr(config, f"mtp_{kinds}", None) is None:
                setattr(config, f"mtp_{kinds}", [usual or own[-1]] * self._count)
        known = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = self._patterns or known or [r"(^|\.)mtp"]

    def _survey(self, module: Any, context: Context, index: int) -> tuple[Call, ...]:
        states, positions = torch.ones(1, 3, self._width), torch.arange(3)[None]
        with torch.inference_mode():
            calls = attention.survey(
                context,
                [module.config, *attention.configs_of(module.layers)],
                lambda: module.forward_layer(index, states, positions, None, inputs_embeds=states),
            )
        if not calls:
            raise UnfitError("has no attention")
        return calls


def _offer_converters(target: HostedModel) -> None:
    """Transformers would pass on only those that the target's tensors needed, and only for names in its decoder.

    But an MTP layer lies outside a vision model's decoder, and may store apart the experts that the target stacks.
    """
    model = target.module
    every = get_model_conversion_mapping(model.get_submodule(target.layout.decoder), add_legacy=False)
    converters = [conversion for conversion in every if isinstance(conversion, WeightConverter)]
    model._weight_conversions = [*model._weight_conversions, *converters]


def _pack(module: Any, context: Context, weight_type: str, splitter: Splitter) -> int:
    """All but what is shared with the target. Returns what a pass reads."""
    packer = Packer(context, weight_type, module.config)
    with torch.no_grad():
        for name, part in module.named_children():
            if name not in ("embed_tokens", "shared_head", "rotary_emb"):
                packer.pack(part)
    splitter.join(cast(SplitOps, context.ops))
    return sum(packer.streamed_bytes.values())


def _cause(error: Exception) -> str:
    missing = re.findall(r"'(layers\.[\w.]+)'", str(error))
    return (
        f"they lack {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1) if missing else describe(error)
    )
