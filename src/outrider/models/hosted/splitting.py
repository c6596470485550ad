"""Dividing Transformers' layers among ranks, as the model's own `tp_plan` says. Experts are dealt out whole."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from outrider.models.cut import Cut, take
from outrider.models.hosted import experts
from outrider.models.hosted.attention import UnfitError
from outrider.models.hosted.packing import Matmuls
from outrider.models.split_ops import SplitOps

_BY_OUTPUTS = ("colwise", "colwise_gather_output")
_BY_INPUTS = ("rowwise", "rowwise_split_input")
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")  # they differ only in training


def layer_plan(config: Any) -> dict[str, str]:
    """The plan for any one layer, so that it fits an MTP block too: from patterns of names to styles."""
    plan = {}
    for name, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        if "*." in name:
            plan[re.escape(name.partition("*.")[2]).replace(r"\*", r"\d+")] = style
        elif style in ("colwise", "rowwise"):
            raise UnfitError(f"has a tp_plan that divides {name}, outside its layers")
    if not plan:
        raise UnfitError("has no tp_plan for its layers")
    return plan


class Splitter:
    """First `divide` each layer, then pack the model, then `join`."""

    def __init__(self, cut: Cut, plan: dict[str, str]) -> None:
        self._cut, self._plan = cut, plan
        self._joins: list[Callable[[SplitOps], None]] = []
        self._summed: list[nn.Module] = []

    def divide(self, layer: nn.Module) -> None:
        dealt = list(expert_modules(layer))
        for module in dealt:
            span = keep_own_experts(module, self._cut)
            self._joins.append(partial(_join_experts, module, span))
        for name, module in layer.named_modules():
            if module in dealt:
                continue
            if (style := self._style(name)) is not None:
                self._divide_linear(layer.get_submodule(name.rpartition(".")[0]), module, name, style)
            for own, parameter in list(module.named_parameters(name, recurse=False)):
                if (style := self._style(own)) is not None:  # such as a sink for each head
                    if style != "colwise":
                        raise _unknown(own, style)
                    keep(module, own.rpartition(".")[2], self._even(len(parameter), own))

    def join(self, ops: SplitOps) -> None:
        for join in self._joins:
            join(ops)

    def check_unread(self) -> None:
        """Call after a pass."""
        if any(getattr(module.weight, "dense", None) is not None for module in self._summed):
            raise UnfitError("reads the weights of a divided layer in place of calling it")

    def _style(self, name: str) -> str | None:
        style = next((style for pattern, style in self._plan.items() if re.fullmatch(pattern, name)), None)
        return None if style in _WHOLE else style

    def _divide_linear(self, parent: Any, module: nn.Module, name: str, style: str) -> None:
        if style not in (*_BY_OUTPUTS, *_BY_INPUTS) or not isinstance(module, nn.Linear):
            raise _unknown(name, style)
        cut, (num_outputs, num_inputs) = self._cut, module.weight.shape
        if style in _BY_INPUTS:
            span = self._even(num_inputs, name)
            keep(module, "weight", span, axis=1)
            if cut.rank and module.bias is not None:
                module.bias = nn.Parameter(module.bias.new_zeros(num_outputs), requires_grad=False)
            self._summed.append(module)
            self._joins.append(partial(_join_inputs, parent, module, span if style != "rowwise" else None))
        elif style == "colwise_gather_output":
            keep_outputs(module, self._even(num_outputs, name))
            self._joins.append(partial(mark_last, module, SplitOps.joined, cut.spans(num_outputs)))
        elif name.endswith(("k_proj", "v_proj")) and (count := _num_kv_heads(parent)) and count < cut.size:
            keep_outputs(module, cut.heads(count, num_outputs // count))
            self._joins.append(partial(_regroup, parent, parent.num_key_value_groups * count // cut.size))
        else:
            keep_outputs(module, self._even(num_outputs, name))

    def _even(self, count: int, name: str) -> range:
        if count % self._cut.size:
            raise UnfitError(f"has a width of {count} at {name}, which does not divide")
        return self._cut.spans(count)[self._cut.rank]


def expert_modules(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if experts.matrix_names(module) and not getattr(module, "has_post_expert_norm", False):
            yield module


def keep_own_experts(module: Any, cut: Cut) -> range:
    if module.num_experts < cut.size:
        raise UnfitError(f"has only {module.num_experts} experts")
    span = cut.spans(module.num_experts)[cut.rank]
    if len(module.down_proj) == module.num_experts:  # otherwise only its own were loaded
        for name, _ in list(module.named_parameters(recurse=False)):
            keep(module, name, span)
    return span


def keep(module: nn.Module, name: str, span: range, axis: int = 0) -> None:
    module._parameters[name] = nn.Parameter(take(getattr(module, name).detach(), span, axis), requires_grad=False)


def keep_outputs(module: nn.Module, span: range) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        keep(module, name, span)


def mark_last(module: nn.Module, mark: Callable[..., Any], detail: object, ops: SplitOps) -> None:
    """Turn a packed module's last matrix into a `Part`."""
    if not isinstance(matmuls := module.forward, Matmuls):
        raise UnfitError("has a layer to divide that is not a plain matrix")
    matmuls.layers = (*matmuls.layers[:-1], mark(ops, matmuls.layers[-1], detail))


def _join_inputs(parent: nn.Module, module: nn.Module, span: range | None, ops: SplitOps) -> None:
    if isinstance(parent.forward, Matmuls):  # a SwiGLU block that was packed as one, so its halves match
        mark_last(parent, SplitOps.summed, None, ops)
    else:
        mark_last(module, SplitOps.summed, span, ops)


def _join_experts(module: nn.Module, span: range, ops: SplitOps) -> None:
    run = module.forward

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        own = rows, _ = ((top_k_index >= span.start) & (top_k_index < span.stop)).nonzero(as_tuple=True)
        y = hidden_states.new_zeros(*top_k_index.shape, hidden_states.shape[1])
        if len(rows):
            y[own] = run(hidden_states[rows], top_k_index[own][:, None] - span.start, top_k_weights[own][:, None])
        return ops.sum(y.sum(1))

    module.__dict__["forward"] = forward


def _num_kv_heads(attention: Any) -> int | None:
    groups = getattr(attention, "num_key_value_groups", None)
    return attention.config.num_attention_heads // groups if groups and hasattr(attention, "config") else None


def _regroup(attention: Any, groups: int, ops: SplitOps) -> None:
    attention.num_key_value_groups = groups


def _unknown(name: str, style: str) -> UnfitError:
    return UnfitError(f"has a tp_plan that gives {name} the style {style!r}, which is not supported")
