"""Loads a model that Transformers can build, or one rank's shard of it, after probing it on dummy weights."""

import copy
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from outrider.errors import InputError
from outrider.kv_cache import CacheShape, kv_type
from outrider.models.checkpoint import Checkpoint
from outrider.models.loader import Progress
from outrider.models.sharding import DummyGroup, ShardedOps, ShardingError, ShardSpec
from outrider.models.spec import TransformersSpec
from outrider.models.transformers_backend import (
    attention,
    dummy_weights,
    from_pretrained,
    probe,
    sharding,
    verdict_cache,
)
from outrider.models.transformers_backend.attention import UnsupportedError
from outrider.models.transformers_backend.context import Context
from outrider.models.transformers_backend.layout import find_layout, some_tokens
from outrider.models.transformers_backend.model import TransformersModel
from outrider.models.transformers_backend.module_choices import ModuleChoices
from outrider.models.transformers_backend.packing import Packer, WeightPlaceholder
from outrider.ops import Ops, select_ops
from outrider.ops.stored import stays_mapped

_log = logging.getLogger("outrider")

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "max_sequence_length", "seq_length")
_UNSTATED_LENGTH = 1 << 17  # for models that have no positions

_ELSEWHERE = ".expert_of_another_rank."


class TransformersLoader:
    """The `ModelLoader` of the Transformers back end.

    Attributes:
        dummy_model: The model with dummy weights, on which it was probed.
        verdict: What the probe found.
        on_cpu: Whether it will run on the CPU. Only there can heads be wide enough for MLA to cache just its latents.
    """

    def __init__(
        self, checkpoint: Checkpoint, *, trust_remote_code: bool, max_model_len: int | None, on_cpu: bool = False
    ) -> None:
        self.checkpoint, self._trusted, self.on_cpu = checkpoint, trust_remote_code, on_cpu
        with from_pretrained.quiet():
            self._config, self._auto_class = from_pretrained.read_config(checkpoint, trust_remote_code)
            self._text = self._config.get_text_config(decoder=True)
            switch = rope_switch(self._text)
            self._pinned_at = switch if switch and max_model_len and max_model_len > switch else None
            try:
                self._examine(None if self._pinned_at else switch)
            except Exception as error:  # the model's own code can raise anything
                raise InputError(
                    f"the architecture {checkpoint.config['model_type']!r} is not supported: "
                    f"it {_reason(error, 'fails on text')}; check config.json, or use another model",
                    "model",
                ) from None
        self.takes_images = self._auto_class.__name__ == "AutoModelForImageTextToText"
        if switch and not max_model_len:
            _log.warning("this model changes its RoPE past %d tokens; a larger max_model_len allows more", switch)

    def _examine(self, most_positions: int | None) -> None:
        text = self._text
        try:
            model = self._blank()
        except ImportError as error:  # A vision or audio tower needs a package, which text does not.
            if text is self._config:
                raise
            _log.warning("this model takes only text here, because %s", " ".join(str(error).split()).partition(". ")[0])
            text.dtype = self._config.dtype or text.dtype
            self._config, self._auto_class = text, AutoModelForCausalLM
            model = self._blank()
        num_parameters = sum(parameter.numel() for parameter in model.parameters())
        length = min(max_positions(text, model), most_positions or 2**31)
        dummy_weights.fill(from_pretrained.prepare(model))
        self._ops = select_ops("float32")
        self._dummy_ops = dummy_weights.DummyOps(self._ops)
        context = Context(cast(Ops, self._dummy_ops))
        self.num_active_parameters = self._adapt(model, context, "float32").num_active_weights
        dummy_weights.thin_out(model)
        if not isinstance(getattr(text, "hidden_size", None), int):
            raise UnsupportedError("has no single hidden size")
        with torch.inference_mode():
            layout = find_layout(model, getattr(text, "num_hidden_layers", 0), text.hidden_size)
            surveys, memory = probe.Surveys(model, context, layout, length), self._verdict_file(length)
            if (verdict := verdict_cache.read(memory) if memory else None) is not None:
                self.layout = surveys.recalled(verdict)
            else:
                self.layout, verdict = probe.choose_layout(model, context, surveys)
                if memory is not None:
                    verdict_cache.write(memory, verdict)
        self.dummy_model, self.verdict, self.why_inexact = model, verdict, verdict.why_inexact
        inner = getattr(text, "intermediate_size", None)
        self.spec = TransformersSpec(
            vocab_size=layout.vocab_size,
            hidden_size=text.hidden_size,
            intermediate_size=inner if isinstance(inner, int) else 4 * text.hidden_size,
            num_layers=getattr(text, "num_hidden_layers", 0),
            max_positions=length,
            windows=tuple(call.window for call in self.layout.calls),
            dtype=str(self._config.dtype or text.dtype).removeprefix("torch."),
            num_parameters=num_parameters,
            rope_base=next((rope.get("rope_theta") for rope in rope_settings(text)), None),
            has_taps=layout.layers is not None,
        )

    def _verdict_file(self, length: int) -> Path | None:
        """None for code that came with the model, which may have changed."""
        is_own_code = self._trusted and bool(self.checkpoint.config.get("auto_map"))
        return (
            None
            if is_own_code
            else verdict_cache.path_for(self.checkpoint.config, length, self._pinned_at, self._ops.name)
        )

    def _blank(self) -> Any:
        with torch.device("meta"):
            return self._auto_class.from_config(
                copy.deepcopy(self._config),
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=self._trusted,
            )

    def for_shard(self, shard: ShardSpec) -> "TransformersLoader":
        return TransformersShardLoader(self, shard)

    def dummy_context(self) -> Context:
        """A context for probing extra modules, such as MTP layers, without adding them to `weight_bytes`."""
        return Context(cast(Ops, dummy_weights.DummyOps(self._ops)))

    def cache_shape(self, dtype: str) -> CacheShape:
        return probe.cache_shape(self.layout, kv_type(dtype), self.on_cpu)

    def weight_bytes(self, weight_type: str) -> int:
        # Under quantisation, an embedding table keeps the checkpoint's type.
        bits, table_type = self.checkpoint.bits, weight_type if "float" in weight_type else str(self.spec.dtype)
        table_bits = bits.tables if bits.tables and self.on_cpu else 16 if "16" in table_type or bits.tables else 32
        total = self._dummy_ops.packed_bytes(weight_type, self.layout.vocab_size, bits.matrices)
        for weight in self.dummy_model.parameters():
            if not isinstance(weight, WeightPlaceholder) or weight.dense is not None:
                total += 4 * weight.numel()
            elif weight.look_up is not None:
                size = int(table_bits * weight.numel() / 8)
                total += 0 if self.on_cpu and stays_mapped(size) else size
        return total

    def check_tensors(self) -> None:
        """Does nothing. Transformers renames tensors as it loads them, so only `load` can check them."""

    def load(self, ops: Ops, weight_type: str, progress: Progress = lambda done, total: None) -> TransformersModel:
        with from_pretrained.quiet():
            config, context = copy.deepcopy(self._config), Context(ops)
            if not isinstance(config, type(self.dummy_model.config)):
                config = config.get_text_config(decoder=True)
            model = self._read(config, weight_type)
            keeps_latents = self.on_cpu and any(call.latent_width for call in self.layout.calls)
            choices = ModuleChoices(weight_type, model, self.layout.input_norms)
            packer = self._adapt(model, context, weight_type, progress, keeps_latents, choices)
            decoder = model.get_submodule(self.layout.decoder)
            in_each_pass = {*decoder.modules(), model.get_output_embeddings()}
            for tower in model.modules():
                if isinstance(tower, PreTrainedModel) and tower._supports_sdpa and decoder not in tower.modules():
                    attention.select([] if tower in in_each_pass else [tower.config], "sdpa")
            streamed = sum(size for module, size in packer.streamed_bytes.items() if module in in_each_pass)
            return self._wrap(model, context, packer, max(streamed, 1))

    def _read(self, config: Any, weight_type: str) -> Any:
        return from_pretrained.load_module(self.checkpoint, config, type(self.dummy_model), weight_type)

    def _wrap(self, model: Any, context: Context, packer: Packer, streamed_bytes: int) -> TransformersModel:
        wrapped = TransformersModel(model, context, self.layout, streamed_bytes)
        wrapped.experts = packer.expert_use(streamed_bytes)
        return wrapped

    def _adapt(
        self,
        model: Any,
        context: Context,
        weight_type: str,
        progress: Progress = lambda done, total: None,
        keeps_latents: bool = False,
        choices: ModuleChoices | None = None,
    ) -> Packer:
        packer = Packer(context, weight_type, self._text, keeps_latents, choices)
        with torch.no_grad():
            packer.pack(model, progress)
        if self._pinned_at:
            pin_long_rope(model, self._pinned_at)
        return packer


def _reason(error: Exception, failure: str) -> str:
    """The end of a sentence that starts with "it", the model."""
    return str(error) if isinstance(error, UnsupportedError) else f"{failure} ({probe.describe(error)})"


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings: one dict for the model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [own for own in [settings, *settings.values()] if isinstance(own, dict) and "rope_type" in own]


def max_positions(config: Any, decoder: nn.Module) -> int:
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((value for value in stated if isinstance(value, int) and value > 0), _UNSTATED_LENGTH)
    for rope in rope_settings(config):
        if rope["rope_type"] == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
            length = max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    for name, table in decoder.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            length = min(length, table.num_embeddings - table.padding_idx - 1)  # its positions start after that row
    return length


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE uses other frequencies for all positions, or None without LongRoPE."""
    lengths = [
        rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", None)
        for rope in rope_settings(config)
        if rope["rope_type"] == "longrope"
    ]
    return min(filter(None, lengths), default=None)


def pin_long_rope(model: nn.Module, switch: int) -> None:
    """Use LongRoPE's long frequencies at any length, so that cached keys depend on neither length nor batch."""
    for module in model.modules():
        if hasattr(module, "rope_type") and hasattr(module, "original_inv_freq"):
            module.forward = _with_far_position(module.forward, switch)


def _with_far_position(forward: Any, far: int) -> Any:
    def run(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        padded = torch.cat([position_ids, torch.full_like(position_ids[..., :1], far)], dim=-1)
        return tuple(angles[..., :-1, :] for angles in forward(x, padded, *args, **kwargs))

    return run


class TransformersShardLoader(TransformersLoader):
    """Loads one rank's shard. It first tries the sharding on dummy weights, and refuses one that fails."""

    def __init__(self, whole: TransformersLoader, shard: ShardSpec) -> None:
        self.__dict__.update(whole.__dict__)
        self._shard, self._span = shard, shard.layers(self.spec.num_layers)
        self._num_results = 0
        shard.check_layers(self.spec.num_layers)
        try:
            with from_pretrained.quiet():
                self._probe_shard()
        except ShardingError:
            raise
        except Exception as error:  # the model's own code can raise anything
            sizes = {"tensor_parallel_size": shard.size, "pipeline_parallel_size": shard.num_stages}
            asked = " and ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
            reason = _reason(error, "fails when divided")
            raise ShardingError(
                f"the architecture {self.checkpoint.config['model_type']!r} cannot run with {asked}: it {reason}",
                "try another layout, or data_parallel_size",
                max(sizes, key=sizes.__getitem__),
            ) from None

    def _probe_shard(self) -> None:
        shard, layout = self._shard, self.layout
        if layout.cache_name:
            raise UnsupportedError(f"{self.verdict.why_not_paged}, and so runs on its own attention")
        if layout.layers is None:
            raise UnsupportedError("does not pass one stream of states from layer to layer")
        self._plan = sharding.layer_plan(self._text) if shard.size > 1 else {}
        if shard.size > 1:
            check_heads(self._text, self._plan, shard)
        if shard.num_stages > 1:
            with torch.inference_mode():
                self._num_results = sharding.check_stage(self.dummy_model, layout, self._span)
        model = self._blank()
        dummy_weights.fill(from_pretrained.prepare(model))
        self._dummy_ops = dummy_weights.DummyOps(self._ops)
        context = Context(cast(Ops, ShardedOps(cast(Ops, self._dummy_ops), DummyGroup())))
        self._adapt(model, context, "float32")
        dummy_weights.thin_out(model)
        with torch.inference_mode():
            base = replace(layout, mixers={}, recurrent_modules=(), recurrent=())
            surveys = probe.Surveys(model, context, base, self.spec.max_positions)
            self.layout = surveys.layout(self.verdict.way, layout.row_by_row)
            width = model(input_ids=some_tokens(2), use_cache=False).logits.shape[-1]
        self._sharder.check_unread()
        if shard.is_last and width != self.spec.vocab_size:
            raise UnsupportedError("reads the weights of its LM head in place of calling it")
        self.dummy_model = model
        del self._sharder

    def _read(self, config: Any, weight_type: str) -> Any:
        """Load the model without other ranks' layers and experts, which Transformers might read to convert them."""
        whole, renamed = type(self.dummy_model), self._experts_of_others()

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            self._drop_other_layers(model)
            for module in sharding.expert_modules(model.get_submodule(self.layout.layers)) if renamed else ():
                sharding.keep_own_experts(module, self._shard)

        own = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
        model = from_pretrained.load_module(self.checkpoint, config, own, weight_type, renamed)
        # MTP layers are loaded with the target's conversions, and expect all their experts.
        kept = [each for each in getattr(model, "_weight_conversions", ()) if _ELSEWHERE not in each.target_patterns]
        model.__class__, model._weight_conversions = whole, kept
        return model

    def _experts_of_others(self) -> dict[str, str]:
        """Renaming rules that hide other ranks' experts. Transformers would read them all, to stack them."""
        counts = {module.num_experts for module in sharding.expert_modules(self.dummy_model)}
        found = (re.search(r"^(?!.*mtp).*layers\.(\d+)\..*\.experts\.0\.", name) for name in self.checkpoint.tensors)
        if self._shard.size == 1 or len(counts) != 1 or not any(m and int(m[1]) in self._span for m in found):
            return {}
        own = self._shard.spans(count := counts.pop())[self._shard.rank]
        return {rf"\.experts\.{index}\.": _ELSEWHERE for index in range(count) if index not in own}

    def _drop_other_layers(self, model: Any) -> None:
        for index, layer in enumerate(model.get_submodule(self.layout.layers)):
            if index not in self._span:
                sharding.make_passthrough(layer, self._num_results)

    def _adapt(
        self,
        model: Any,
        context: Context,
        weight_type: str,
        progress: Progress = lambda done, total: None,
        keeps_latents: bool = False,
        choices: ModuleChoices | None = None,
    ) -> Packer:
        shard, ops = self._shard, cast(ShardedOps, context.ops)
        self._drop_other_layers(model)
        if choices is not None and shard.size > 1:
            choices.make_all(model)
        sharder = self._sharder = sharding.LayerSharder(shard, self._plan)
        for index in self._span if shard.size > 1 else ():
            sharder.divide(model.get_submodule(self.layout.layers)[index])
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        rows = columns = None
        if isinstance(table, nn.Embedding) and (shard.size > 1 or not shard.embeds):
            rows = shard.spans(len(table.weight))[shard.rank] if shard.embeds else range(0)
            sharding.keep(table, "weight", rows)
        if type(head) is nn.Linear and (shard.size > 1 or not shard.is_last):
            columns = shard.spans(len(head.weight))
            sharding.keep_outputs(head, columns[shard.rank] if shard.is_last else range(0))
        packer = super()._adapt(model, context, weight_type, progress, keeps_latents, choices)
        sharder.join(ops)
        if rows is not None:
            weight: Any = table.weight
            weight.look_up = ops.table(weight.look_up, rows) if rows else _zeros(weight.shape[1])
        if columns is not None and shard.is_last:
            sharding.shard_last_matmul(head, ShardedOps.head, columns, ops)
        return packer

    def _wrap(self, model: Any, context: Context, packer: Packer, streamed_bytes: int) -> TransformersModel:
        del self._sharder  # it would keep the weights alive
        return sharding.TransformersStage(model, context, self.layout, streamed_bytes, self._span)


def check_heads(config: Any, plan: dict[str, str], shard: ShardSpec) -> None:
    """Check that the heads divide among the ranks, unless the plan has every rank run all of them."""
    if any(style == "colwise" and re.search(r"q(_b)?_proj$", name) for name, style in plan.items()):
        count = config.num_attention_heads
        shard.check_heads(count, getattr(config, "num_key_value_heads", None) or count)


def _zeros(width: int) -> Any:
    def look_up(tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*tokens.shape, width, dtype=torch.float32)

    return look_up
