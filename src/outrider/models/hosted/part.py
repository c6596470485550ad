"""One rank's part of a Transformers model, tried on a sketch before any weights are read."""

import re
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from outrider.models.blueprint import Progress
from outrider.models.cut import Cut
from outrider.models.hosted import loading, probe, sketch, splitting, stages
from outrider.models.hosted.attention import UnfitError
from outrider.models.hosted.blueprint import HostedBlueprint
from outrider.models.hosted.context import Context
from outrider.models.hosted.layout import some_tokens, survey_paged
from outrider.models.hosted.model import HostedModel
from outrider.models.hosted.packing import Packer
from outrider.models.split_ops import Rehearsal, SplitOps
from outrider.ops import Ops

_ELSEWHERE = ".expert_of_another_rank."


class HostedPart(HostedBlueprint):
    def __init__(self, whole: HostedBlueprint, cut: Cut) -> None:
        self.__dict__.update(whole.__dict__)
        self._cut, self._span = cut, cut.layers(self.spec.num_layers)
        self._num_results = 0
        cut.check_layers(self.spec.num_layers)
        try:
            with loading.quiet():
                self._try()
        except Exception as error:  # the model's own code can raise anything
            if isinstance(error, ValueError) and "tensor_parallel_size" in str(error):
                raise
            sizes = {"tensor_parallel_size": cut.size, "pipeline_parallel_size": cut.num_stages}
            asked = " and ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
            reason = str(error) if isinstance(error, UnfitError) else f"fails when divided ({probe.describe(error)})"
            raise ValueError(
                f"the architecture {self.checkpoint.config['model_type']!r} cannot run with {asked}: it {reason}; "
                "try another layout, or data_parallel_size"
            ) from None

    def _try(self) -> None:
        cut, layout = self._cut, self.layout
        if layout.cache_name:
            raise UnfitError(f"{self.why_not_paged}, and so runs on its own attention")
        if layout.layers is None:
            raise UnfitError("does not pass one stream of states from layer to layer")
        self._plan = splitting.layer_plan(self._text) if cut.size > 1 else {}
        if cut.size > 1:
            check_heads(self._text, self._plan, cut)
        if cut.num_stages > 1:
            with torch.inference_mode():
                self._num_results = stages.check_stage(self.sketch, layout, self._span)
        model = self._blank()
        sketch.fill(loading.prepare(model))
        self._sketch_ops = sketch.SketchOps(self._ops)
        context = Context(cast(Ops, SplitOps(cast(Ops, self._sketch_ops), Rehearsal())))
        self._adapt(model, context, "float32")
        sketch.thin_out(model)
        with torch.inference_mode():
            self.layout = survey_paged(model, context, replace(layout, mixers={}), self.spec.max_positions)
            width = model(input_ids=some_tokens(2), use_cache=False).logits.shape[-1]
        self._splitter.check_unread()
        if cut.is_last and width != self.spec.vocab_size:
            raise UnfitError("reads the weights of its LM head in place of calling it")
        self.sketch = model
        del self._splitter

    def _read(self, config: Any, weight_type: str) -> Any:
        """Transformers maps the files, and reads only what it must convert. So it is not shown what others hold."""
        whole, renamed = type(self.sketch), self._experts_of_others()

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            self._drop_other_layers(model)
            for module in splitting.expert_modules(model.get_submodule(self.layout.layers)) if renamed else ():
                splitting.keep_own_experts(module, self._cut)

        own = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
        if not isinstance(config, type(self.sketch.config)):
            config = config.get_text_config(decoder=True)
        model = loading.load_module(self.checkpoint, config, own, weight_type, self._trusted, renamed)
        # MTP layers are loaded with the target's conversions, and expect all their experts.
        kept = [each for each in getattr(model, "_weight_conversions", ()) if _ELSEWHERE not in each.target_patterns]
        model.__class__, model._weight_conversions = whole, kept
        return model

    def _experts_of_others(self) -> dict[str, str]:
        """Experts that are stored apart would all be read, to be stacked."""
        counts = {module.num_experts for module in splitting.expert_modules(self.sketch)}
        found = (re.search(r"^(?!.*mtp).*layers\.(\d+)\..*\.experts\.0\.", name) for name in self.checkpoint.tensors)
        if self._cut.size == 1 or len(counts) != 1 or not any(m and int(m[1]) in self._span for m in found):
            return {}
        own = self._cut.spans(count := counts.pop())[self._cut.rank]
        return {rf"\.experts\.{index}\.": _ELSEWHERE for index in range(count) if index not in own}

    def _drop_other_layers(self, model: Any) -> None:
        for index, layer in enumerate(model.get_submodule(self.layout.layers)):
            if index not in self._span:
                stages.hollow(layer, self._num_results)

    def _adapt(
        self, model: Any, context: Context, weight_type: str, progress: Progress = lambda done, total: None
    ) -> Packer:
        cut, ops = self._cut, cast(SplitOps, context.ops)
        self._drop_other_layers(model)
        splitter = self._splitter = splitting.Splitter(cut, self._plan)
        for index in self._span if cut.size > 1 else ():
            splitter.divide(model.get_submodule(self.layout.layers)[index])
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        rows = columns = None
        if isinstance(table, nn.Embedding) and (cut.size > 1 or not cut.embeds):
            rows = cut.spans(len(table.weight))[cut.rank] if cut.embeds else range(0)
            splitting.keep(table, "weight", rows)
        if type(head) is nn.Linear and (cut.size > 1 or not cut.is_last):
            columns = cut.spans(len(head.weight))
            splitting.keep_outputs(head, columns[cut.rank] if cut.is_last else range(0))
        packer = super()._adapt(model, context, weight_type, progress)
        splitter.join(ops)
        if rows is not None:
            weight: Any = table.weight
            weight.look_up = ops.table(weight.look_up, rows) if rows else _zeros(weight.shape[1])
        if columns is not None and cut.is_last:
            splitting.mark_last(head, SplitOps.head, columns, ops)
        return packer

    def _host(self, model: Any, context: Context, streamed_bytes: int) -> HostedModel:
        del self._splitter  # it would keep the weights alive
        return stages.HostedStage(model, context, self.layout, streamed_bytes, self._span)


def check_heads(config: Any, plan: dict[str, str], cut: Cut) -> None:
    """Where the plan gathers attention's inputs, every rank runs all heads."""
    if any(style == "colwise" and re.search(r"q(_b)?_proj$", name) for name, style in plan.items()):
        count = config.num_attention_heads
        cut.check_heads(count, getattr(config, "num_key_value_heads", None) or count)


def _zeros(width: int) -> Any:
    def look_up(tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*tokens.shape, width, dtype=torch.float32)

    return look_up
