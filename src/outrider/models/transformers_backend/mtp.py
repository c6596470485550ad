"""A model's multi-token prediction (MTP) layers: finding and loading them, and running them as a `StepHead`.

Layer k's row at slot i pairs token i with layer k - 1's output at slot i - 1, the first layer taking the target's
state. So a page depends on no later token and can be shared, and layer k's first valid slot lies k after the first's.
Every row runs through all the layers, since a node at depth d drafts with layer d % n, which attends to its ancestors.
"""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers import modeling_layers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from outrider.batch import PAGE_SIZE, Batch
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads.modules import StepHead
from outrider.models.loader import MTP_COUNT_KEYS, ModelLoader
from outrider.models.sharding import WHOLE, DummyGroup, ShardedOps, ShardingError, ShardSpec
from outrider.models.transformers_backend import attention, dummy_weights, from_pretrained
from outrider.models.transformers_backend.attention import AttentionCall, UnsupportedError
from outrider.models.transformers_backend.context import Context, PassInputs
from outrider.models.transformers_backend.lazy_weights import lazy_state_dict
from outrider.models.transformers_backend.loader import TransformersLoader
from outrider.models.transformers_backend.model import TransformersModel
from outrider.models.transformers_backend.packing import Packer
from outrider.models.transformers_backend.probe import describe
from outrider.models.transformers_backend.replay import Replayer
from outrider.models.transformers_backend.sharding import LayerSharder, layer_plan
from outrider.models.transformers_backend.vision import position_ids
from outrider.ops import Ops, PackedLinear
from outrider.ops.cpu import packed_bytes
from outrider.ops.devices import lazy_zeros

_LEAST_VERSION = "5.20"


class MtpHead(StepHead):
    """A model's MTP layers as a draft head. `forward` gives [rows, layers, hidden]."""

    def __init__(
        self,
        module: Any,
        target: TransformersModel,
        calls: Sequence[Sequence[AttentionCall]],
        depth: int,
        streamed_bytes: int,
    ) -> None:
        self.taps, self.token_ids, self.streamed_bytes = (depth,), None, streamed_bytes
        self._module, self._target, self._calls = module, target, calls
        self._outputs: Tensor | None = None  # [slots, layers but the last, hidden], paged like the keys

    def features(self, aux_states: Tensor) -> Tensor:
        return self._target.final_norm(aux_states[:, 0])

    def forward(self, batch: Batch, features: Tensor, cache: KvCache) -> Tensor:
        embeddings = batch.embed_images(self._module.embed_tokens(batch.tokens.long()))
        positions, outputs = position_ids(batch).movedim(-1, 0), list[Tensor]()
        for index in range(len(self._calls)):
            if index:
                features = self._passed_on(outputs[-1], index - 1, batch, cache)
            if (key := (index, positions.shape[1:], torch.get_num_threads())) not in cache.tapes:
                cache.tapes[key] = Replayer(self._target.context, partial(self._run_layer, index))
            given = PassInputs.of(batch._replace(floors=batch.floors + index) if index else batch, cache)
            outputs += cache.tapes[key](given, [features, embeddings, positions])
        return torch.stack(outputs, 1)

    def _run_layer(self, index: int, given: PassInputs | None, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert given is not None
        context, (features, embeddings, positions) = self._target.context, inputs
        first_layer = sum(call.stores for calls in self._calls[:index] for call in calls)
        context.calls = attention.bound(self._calls[index], given, first_layer)
        try:
            y = self._module.forward_layer(
                index, features[None], positions.movedim(0, -1), None, inputs_embeds=embeddings[None]
            )
        finally:
            context.calls = None
        return [y[0]]

    def feedback(self, y: Tensor) -> Tensor:
        return y[:, -1]

    def at_depths(self, y: Tensor, depths: Sequence[int] | Tensor) -> Tensor:
        return y[torch.arange(len(y), device=y.device), torch.as_tensor(depths, device=y.device) % y.shape[1]]

    def logits(self, y: Tensor, lm_head: PackedLinear | None = None) -> Tensor:
        return self._target.logits(y) if lm_head is None else self._target.context.ops.linear(y.contiguous(), lm_head)

    def _passed_on(self, y: Tensor, index: int, batch: Batch, cache: KvCache) -> Tensor:
        """Store a layer's outputs, and return those of each row's parent."""
        if self._outputs is None:
            shape = cache.num_pages * PAGE_SIZE, len(self._calls) - 1, y.shape[1]
            memory = lazy_zeros(4 * torch.Size(shape).numel(), huge_pages=False, device=y.device)
            self._outputs = memory.view(torch.float32).view(shape)
        self._outputs[batch.slots.long(), index] = y
        return self._outputs[_parent_slots(batch), index]


def _parent_slots(batch: Batch) -> Tensor:
    """The slot of each row's parent. A padding row gets its own slot, as does the text's first token."""
    rows = torch.arange(len(batch.slots), dtype=torch.int32, device=batch.slots.device)
    real = rows < batch.row_starts[-1:]
    sequences = torch.searchsorted(batch.row_starts[1:], rows, right=True) * real
    nodes = (rows + batch.node_starts[sequences + 1] - batch.row_starts[sequences + 1]) * real
    offsets = (batch.node_positions[batch.node_starts[sequences]] + batch.parents[nodes]).clamp(min=0)
    slots = batch.pages[batch.page_starts[sequences] + offsets // PAGE_SIZE] * PAGE_SIZE + offsets % PAGE_SIZE
    return torch.where(real, slots, batch.slots)


def find_mtp(target: ModelLoader) -> "TransformersMtpSource | None":
    """None if the model has no MTP layers. Those that it should have, but that cannot be used, are a ValueError."""
    assert isinstance(target, TransformersLoader)
    checkpoint, depth = target.checkpoint, target.spec.num_layers
    count, names = _declared_count(target), checkpoint.known_tensor_names()
    if count is None:  # Qwen3-Next's config does not say
        count = len({found[1] for name in names or () if (found := re.match(r"mtp\.layers\.(\d+)\.", name))})
    if not count:
        return None
    if names is not None:  # Otherwise they are checked when they load.
        _name_patterns(names, count, depth)
    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        raise ValueError(
            f"MTP needs Transformers {_LEAST_VERSION} or later, and {transformers.__version__} is installed; upgrade it"
        )
    try:
        return TransformersMtpSource(target, count)
    except Exception as error:  # the model's own code can raise anything
        reason = f"each {error}" if isinstance(error, UnsupportedError) else describe(error)
        raise ValueError(
            f"this architecture's MTP layers cannot run on paged attention ({reason}); do without"
        ) from None


def _name_patterns(names: Collection[str], count: int, depth: int) -> list[str] | None:
    """Patterns for the layers' tensors, if those are numbered on from the model's own. It raises if there are none."""
    appended = [rf"layers\.{depth + index}\." for index in range(count)]
    if any(re.search(appended[0], name) for name in names):
        return appended
    if not any(re.search(r"(^|\.)mtp", name) for name in names):
        raise ValueError(
            f"config.json implies {count} MTP layer{'s' * (count > 1)}, but the weights hold none "
            f"(model.layers.{depth}.* or mtp.*); use a checkpoint that they were not stripped from"
        )
    return None


def _declared_count(target: TransformersLoader) -> int | None:
    raw = target.checkpoint.config
    stated = [
        part.get(key) for part in (raw.get("text_config"), raw) if isinstance(part, dict) for key in MTP_COUNT_KEYS
    ]
    default = getattr(target.dummy_model.config.get_text_config(decoder=True), "num_mtp_layers", None)
    return next((count for count in (*stated, default) if isinstance(count, int)), None)


class TransformersMtpSource:
    name = "mtp"

    def __init__(self, target: TransformersLoader, count: int, shard: ShardSpec = WHOLE) -> None:
        if not target.spec.has_taps:
            raise UnsupportedError("reads several streams")
        self.checkpoint, self._count = target.checkpoint, count
        self._target, self._shard = target, shard
        self._depth, self._width = target.spec.num_layers, target.spec.hidden_size
        with from_pretrained.quiet():
            self._opt_in(target.dummy_model, None)
            with torch.device("meta"):
                module = modeling_layers.MtpModel(target.dummy_model, count)
            self.num_parameters = sum(parameter.numel() for parameter in module.layers.parameters())
            dummy_weights.fill(from_pretrained.prepare(module))
            context = target.dummy_context()
            context.ops = cast(Ops, ShardedOps(context.ops, DummyGroup()))
            sharder = self._divide(module)
            self._shapes = [tuple(parameter.shape) for parameter in module.layers.parameters()]
            _pack(module, context, "float32", sharder)
            self._calls = [self._survey(module, context, index) for index in range(count)]
        self._keeps_latents = target.on_cpu and all(call.latent_width for calls in self._calls for call in calls)

    def for_shard(self, shard: ShardSpec) -> "TransformersMtpSource":
        try:
            return TransformersMtpSource(self._target, self._count, shard)
        except Exception as error:
            reason = f"it {error}" if isinstance(error, UnsupportedError) else describe(error)
            raise ShardingError(f"tensor_parallel_size {shard.size} does not divide it ({reason})") from None

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape:
        layers = attention.cached_layers([call for calls in self._calls for call in calls], self._keeps_latents)
        return CacheShape(layers, kv_dtype, slot_bytes=4 * self._width * (self._count - 1))

    def weight_bytes(self, weight_type: str) -> int:
        matrices, bits = (shape for shape in self._shapes if len(shape) > 1), self.checkpoint.bits.matrices
        return sum(packed_bytes(torch.Size(shape[:-1]).numel(), shape[-1], weight_type, bits) for shape in matrices)

    def load(self, ops: Ops, target: Model, weight_type: str) -> MtpHead:
        assert isinstance(target, TransformersModel)
        with from_pretrained.quiet():
            self._opt_in(target.module, _name_patterns(self.checkpoint.tensors, self._count, self._depth))
            try:
                _offer_converters(target)
                module = from_pretrained.prepare(_read(self.checkpoint, target.module, self._count))
            except Exception as error:
                cause = error if isinstance(error, _LackingError) else describe(error)
                raise ValueError(
                    f"the MTP layers of model {self.checkpoint.name!r} cannot be loaded ({cause}); "
                    "check that its weights are whole, or use drafter 'lookup'"
                ) from None
            streamed_bytes = _pack(module, target.context, weight_type, self._divide(module), self._keeps_latents)
            streamed_bytes += target.head.data.nbytes
        attention.select([module.config, *attention.configs_of(module.layers)], attention.PAGED)
        return MtpHead(module, target, self._calls, self._depth, streamed_bytes)

    def _divide(self, module: Any) -> LayerSharder:
        """Each block is a layer of the target's kind, so the plan for those fits it."""
        plan = layer_plan(self._target.dummy_model.config.get_text_config(decoder=True)) if self._shard.size > 1 else {}
        sharder = LayerSharder(self._shard, plan)
        for layer in module.layers if plan else ():
            sharder.divide(layer.mtp_block)
        return sharder

    def _opt_in(self, model: Any, patterns: list[str] | None) -> None:
        """Set what Transformers needs to build MTP layers, which it knows only for some models at their full depth."""
        config = model.config.get_text_config(decoder=True)
        config.num_mtp_layers = self._count
        for kinds, usual in (("layer_types", "full_attention"), ("mlp_layer_types", None)):
            if (own := getattr(config, kinds, None)) and getattr(config, f"mtp_{kinds}", None) is None:
                setattr(config, f"mtp_{kinds}", [usual or own[-1]] * self._count)
        known = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = patterns or known or [r"(^|\.)mtp"]

    def _survey(self, module: Any, context: Context, index: int) -> tuple[AttentionCall, ...]:
        states, positions = torch.ones(1, 3, self._width), torch.arange(3)[None]
        with torch.inference_mode():
            calls = attention.survey(
                context,
                module,
                lambda: module.forward_layer(index, states, positions, None, inputs_embeds=states),
            )
        if not calls:
            raise UnsupportedError("has no attention")
        return calls


class _LackingError(Exception):
    """The checkpoint lacks some of the MTP layers' tensors."""


def _read(checkpoint: Checkpoint, target: Any, count: int) -> Any:
    """What `MtpModel.from_pretrained` does, but from lazy weights of any format."""
    with torch.device("meta"):
        module = modeling_layers.MtpModel(target, count)
    own = module.get_mtp_weights_regex(target)
    weights = lazy_state_dict(checkpoint, filter(own.search, checkpoint.tensors))
    config = LoadStateDictConfig(weight_mapping=module.get_weight_conversions(target), dtype=target.config.dtype)
    report = convert_and_load_state_dict_in_model(model=module, state_dict=weights, load_config=config)[0]
    module._adjust_missing_and_unexpected_keys(report)
    if missing := sorted({*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}):
        raise _LackingError(f"they lack {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1))
    module.tie_with_main_model(target)
    return module


def _offer_converters(target: TransformersModel) -> None:
    """Make all of the decoder's weight converters available for loading the MTP layers.

    Transformers would pass on only those that the target's tensors needed, and only for names in its decoder. But an
    MTP layer lies outside a vision model's decoder, and may store apart the experts that the target stacks.
    """
    model = target.module
    every = get_model_conversion_mapping(model.get_submodule(target.layout.decoder), add_legacy=False)
    converters = [conversion for conversion in every if isinstance(conversion, WeightConverter)]
    model._weight_conversions = [*model._weight_conversions, *converters]


def _pack(module: Any, context: Context, weight_type: str, sharder: LayerSharder, keeps_latents: bool = False) -> int:
    """Pack all modules but those shared with the target, and return the bytes of weights that a pass reads."""
    packer = Packer(context, weight_type, module.config, keeps_latents)
    with torch.no_grad():
        for name, part in module.named_children():
            if name not in ("embed_tokens", "shared_head", "rotary_emb"):
                packer.pack(part)
    sharder.join(cast(ShardedOps, context.ops))
    return sum(packer.streamed_bytes.values())
