"""Dividing a Transformers model among ranks: by its `tp_plan`, by experts, and into pipeline stages."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outrider.batch import Batch
from outrider.interfaces import AuxHiddenStates
from outrider.kv_cache import KvCache
from outrider.models.sharding import ShardedOps, ShardSpec, take
from outrider.models.transformers_backend.attention import UnsupportedError
from outrider.models.transformers_backend.context import Context, Flattened, first_tensor, tensors_in
from outrider.models.transformers_backend.experts import Experts, matrix_names
from outrider.models.transformers_backend.layout import ModelLayout, some_tokens
from outrider.models.transformers_backend.model import TransformersModel, watch_stream
from outrider.models.transformers_backend.packing import Matmuls

_COLUMN_PARALLEL = ("colwise", "colwise_gather_output")
_ROW_PARALLEL = ("rowwise", "rowwise_split_input")
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")  # they differ only in training

_TRIED_ROWS = 5


def layer_plan(config: Any) -> dict[str, str]:
    """The model's `tp_plan` for a single layer, from patterns of names to styles. It fits an MTP block too."""
    plan = {}
    for name, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        if "*." in name:
            plan[re.escape(name.partition("*.")[2]).replace(r"\*", r"\d+")] = style
        elif style in ("colwise", "rowwise"):
            raise UnsupportedError(f"has a tp_plan that divides {name}, outside its layers")
    if not plan:
        raise UnsupportedError("has no tp_plan for its layers")
    return plan


class LayerSharder:
    """Applies a `tp_plan`: `divide` slices each layer's weights, and after packing `join` adds the collectives."""

    def __init__(self, shard: ShardSpec, plan: dict[str, str]) -> None:
        self._shard, self._plan = shard, plan
        self._joins: list[Callable[[ShardedOps], None]] = []
        self._summed: list[nn.Module] = []

    def divide(self, layer: nn.Module) -> None:
        experts = list(expert_modules(layer))
        for module in experts:
            span = keep_own_experts(module, self._shard)
            self._joins.append(partial(_join_experts, module, span))
        for name, module in layer.named_modules():
            if module in experts:
                continue
            if (style := self._style(name)) is not None:
                self._divide_linear(layer.get_submodule(name.rpartition(".")[0]), module, name, style)
            for own, parameter in list(module.named_parameters(name, recurse=False)):
                if (style := self._style(own)) is not None:  # such as a sink for each head
                    if style != "colwise":
                        raise _unknown(own, style)
                    keep(module, own.rpartition(".")[2], self._even(len(parameter), own))

    def join(self, ops: ShardedOps) -> None:
        for join in self._joins:
            join(ops)

    def check_unread(self) -> None:
        """After a pass, refuse a model that read a row-parallel layer's weights, which skips the all-reduce."""
        if any(getattr(module.weight, "dense", None) is not None for module in self._summed):
            raise UnsupportedError("reads the weights of a divided layer in place of calling it")

    def _style(self, name: str) -> str | None:
        style = next((style for pattern, style in self._plan.items() if re.fullmatch(pattern, name)), None)
        return None if style in _WHOLE else style

    def _divide_linear(self, parent: Any, module: nn.Module, name: str, style: str) -> None:
        if style not in (*_COLUMN_PARALLEL, *_ROW_PARALLEL) or not isinstance(module, nn.Linear):
            raise _unknown(name, style)
        shard, (num_outputs, num_inputs) = self._shard, module.weight.shape
        if style in _ROW_PARALLEL:
            span = self._even(num_inputs, name)
            keep(module, "weight", span, axis=1)
            if shard.rank and module.bias is not None:
                module.bias = nn.Parameter(module.bias.new_zeros(num_outputs), requires_grad=False)
            self._summed.append(module)
            self._joins.append(partial(_join_inputs, parent, module, span if style != "rowwise" else None))
        elif style == "colwise_gather_output":
            keep_outputs(module, self._even(num_outputs, name))
            self._joins.append(partial(shard_last_matmul, module, ShardedOps.column_parallel, shard.spans(num_outputs)))
        elif name.endswith(("k_proj", "v_proj")) and (count := _num_kv_heads(parent)) and count < shard.size:
            keep_outputs(module, shard.heads(count, num_outputs // count))
            self._joins.append(partial(_regroup, parent, parent.num_key_value_groups * count // shard.size))
        else:
            keep_outputs(module, self._even(num_outputs, name))

    def _even(self, count: int, name: str) -> range:
        if count % self._shard.size:
            raise UnsupportedError(f"has a width of {count} at {name}, which does not divide")
        return self._shard.spans(count)[self._shard.rank]


def expert_modules(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if matrix_names(module) and not getattr(module, "has_post_expert_norm", False):
            yield module


def keep_own_experts(module: Any, shard: ShardSpec) -> range:
    if module.num_experts < shard.size:
        raise UnsupportedError(f"has only {module.num_experts} experts")
    span = shard.spans(module.num_experts)[shard.rank]
    if len(module.down_proj) == module.num_experts:  # otherwise only its own were loaded
        for name, _ in list(module.named_parameters(recurse=False)):
            keep(module, name, span)
    return span


def keep(module: nn.Module, name: str, span: range, axis: int = 0) -> None:
    module._parameters[name] = nn.Parameter(take(getattr(module, name).detach(), span, axis), requires_grad=False)


def keep_outputs(module: nn.Module, span: range) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        keep(module, name, span)


def shard_last_matmul(module: nn.Module, mark: Callable[..., Any], detail: object, ops: ShardedOps) -> None:
    """Turn a packed module's last matrix into a `ShardedLinear`, by the `ShardedOps` method `mark`."""
    if not isinstance(matmuls := module.forward, Matmuls):
        raise UnsupportedError("has a layer to divide that is not a plain matrix")
    matmuls.layers = (*matmuls.layers[:-1], mark(ops, matmuls.layers[-1], detail))


def _join_inputs(parent: nn.Module, module: nn.Module, span: range | None, ops: ShardedOps) -> None:
    if isinstance(parent.forward, Matmuls):  # a SwiGLU block that was packed as one, so its halves match
        shard_last_matmul(parent, ShardedOps.row_parallel, None, ops)
    else:
        shard_last_matmul(module, ShardedOps.row_parallel, span, ops)


def _join_experts(module: nn.Module, span: range, ops: ShardedOps) -> None:
    if not isinstance(run := module.forward, Experts):
        raise UnsupportedError("has experts that do not compute what their interface says")
    run.first = span.start

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ops.all_reduce(run(hidden_states, top_k_index, top_k_weights))

    module.__dict__["forward"] = forward


def _num_kv_heads(attention: Any) -> int | None:
    groups = getattr(attention, "num_key_value_groups", None)
    return attention.config.num_attention_heads // groups if groups and hasattr(attention, "config") else None


def _regroup(attention: Any, groups: int, ops: ShardedOps) -> None:
    attention.num_key_value_groups = groups


def _unknown(name: str, style: str) -> UnsupportedError:
    return UnsupportedError(f"has a tp_plan that gives {name} the style {style!r}, which is not supported")


class TransformersStage(TransformersModel):
    """One rank's shard of a model, which runs the layers of one pipeline stage."""

    def __init__(self, module: Any, context: Context, layout: ModelLayout, streamed_bytes: int, span: range) -> None:
        super().__init__(module, context, layout, streamed_bytes)
        self._span = span

    def forward(
        self, batch: Batch, cache: KvCache, aux: AuxHiddenStates | None = None, stream: Tensor | None = None
    ) -> Tensor:
        """Any stage but the last returns the stream that leaves it."""
        with ExitStack() as hooks:
            if stream is not None:
                hooks.callback(_feed(self._layers[self._span.start], stream[None]))
            if self._span.stop == len(self._layers):
                return super().forward(batch, cache, aux)
            layers = (*(aux.layers if aux else ()), self._span.stop)
            states = batch.tokens.new_empty(len(batch.tokens), len(layers), self.hidden_size, dtype=torch.float32)
            super().forward(batch, cache, AuxHiddenStates(layers, states))
        if aux is not None:
            aux.states[: len(states)] = states[:, :-1]
        return states[:, -1].contiguous()


def make_passthrough(layer: nn.Module, num_results: int) -> None:
    """Empty a layer of another stage. It keeps its class and plain attributes, which the model's loop may read."""
    layer._modules.clear()
    layer._parameters.clear()
    layer._buffers.clear()
    layer.__dict__["forward"] = _passing_on(num_results)


def check_stage(model: Any, layout: ModelLayout, span: range) -> int:
    """Check on the whole dummy model that these layers need nothing from the others but the residual stream.

    Returns the length of the tuple that a layer returns, or 0 if it returns a tensor.
    """
    decoder, layers = model.get_submodule(layout.decoder), model.get_submodule(layout.layers)

    def run() -> tuple[Tensor, Tensor, int]:
        seen: list[Any] = []
        with ExitStack() as hooks:
            hooks.callback(watch_stream(layers, span.start, seen).remove)
            hooks.callback(watch_stream(layers, span.stop, seen).remove)
            hook = layers[span.start].register_forward_hook(lambda _, args, result: results.append(result))
            hooks.callback(hook.remove)
            model(input_ids=some_tokens(_TRIED_ROWS), use_cache=False)
        return seen[0], seen[1], len(results[0]) if isinstance(results[0], tuple) else 0

    results: list[Any] = []
    entering, leaving, num_results = run()
    with ExitStack() as undo:
        for index, layer in enumerate(layers):
            if index not in span:
                layer.__dict__["forward"] = _passing_on(num_results)
                undo.callback(layer.__dict__.pop, "forward")
        if span.start:
            undo.callback(_feed(layers[span.start], entering))
            undo.callback(decoder.get_input_embeddings().register_forward_hook(lambda _, args, y: 0 * y).remove)
        if not torch.dist(run()[1], leaving) <= 1e-5 * leaving.norm():
            raise UnsupportedError("passes more than one stream of states from layer to layer")
    return num_results


def _passing_on(num_results: int) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        stream = first_tensor((args, kwargs))
        return (stream, *[None] * (num_results - 1)) if num_results else stream

    return forward


def _feed(layer: nn.Module, stream: Tensor) -> Callable[[], None]:
    def replace(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return Flattened((args, kwargs)).replacing({next(iter(tensors_in((args, kwargs)))): stream})

    return layer.register_forward_pre_hook(replace, with_kwargs=True).remove
