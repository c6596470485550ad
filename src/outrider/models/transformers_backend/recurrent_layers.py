"""Puts a hybrid's recurrent modules on the `convolve` and `scan` ops, which take a flat batch of prompts and trees.

Transformers' hybrids call the same few functions for these layers. A module gets a copy of its `forward` in which those
names mean ours, so no other model in the process is affected. It is given no cache, and so takes its path for a whole
text. The k-th call in a pass owns the k-th recurrent layer of our cache.
"""

import inspect
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from outrider.models.transformers_backend.context import Context
from outrider.ops import Norm
from outrider.ops.interface import ScanInputs, convolution_size, scan_size

_L2_EPS = 1e-6


def has_ops(module: nn.Module) -> bool:
    """Whether the module's `forward` calls any function that we replace."""
    return not _NAMES.keys().isdisjoint(inspect.unwrap(type(module).forward).__code__.co_names)


def install(module: nn.Module, context: Context) -> None:
    original, layers = inspect.unwrap(type(module).forward), _Layers(module, context)
    names = original.__globals__ | {name: getattr(layers, method) for name, method in _NAMES.items()}
    forward = FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)
    forward.__kwdefaults__ = original.__kwdefaults__
    module.__dict__["forward"] = MethodType(forward, module)


class _Layers:
    """The replacements for one module. Outside a pass they only note their sizes in the context, and give zeros."""

    def __init__(self, module: nn.Module, context: Context) -> None:
        self._context = context
        convolutions = (inner for inner in module.modules() if isinstance(inner, nn.Conv1d))
        self._taps = {inner: inner.weight[:, 0].T.contiguous() for inner in convolutions}

    def convolve(
        self, layer: nn.Conv1d, x: Tensor, cache: None, index: int, activation: str | None = None, **unused: Any
    ) -> Tensor:
        """`x` and the result are [1, channels, rows]."""
        if (plans := self._context.recurrent_plans) is None:
            self._context.seen_recurrent.append(convolution_size(x.shape[1], len(self._taps[layer])))
            return torch.zeros_like(x)
        y = self._context.ops.convolve(_packed_rows(x[0].T), self._taps[layer], layer.bias, next(plans))
        return (y if activation is None else ACT2FN[activation](y)).T[None]

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """The tensors are [1, rows, heads, ...]. `g` is the logarithm of a head's decay, or of each of its keys'."""
        width, ops = key.shape[3], self._context.ops
        if use_qk_l2norm_in_kernel:
            query = ops.norm(query.contiguous(), _l2_norm(width, width**-0.5, ops.device))
            key = ops.norm(key.contiguous(), _l2_norm(width, 1.0, ops.device))
        else:
            query = query * width**-0.5
        decays = g[0].exp().reshape(*value.shape[1:3], -1)
        return self._scan(query[0], key[0], value[0], decays, beta[0], delta_rule=True)[None], None

    def mamba2(
        self, module: Any, x: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, *unused: Any, **more: Any
    ) -> Tensor:
        """The tensors are [1, rows, width]. Mamba calls the keys B, and the queries C."""
        steps = functional.softplus(dt[0] + module.dt_bias).clamp(*module.time_step_limit)
        decays = (steps * -module.A_log.exp()).exp()[..., None]
        queries, keys = (one[0].unflatten(1, (-1, module.ssm_state_size)) for one in (queries, keys))
        values = x[0].unflatten(1, (-1, module.head_dim))
        y = self._scan(queries, keys, values, decays, steps, delta_rule=False)
        return (y + values * module.D[:, None]).view(x.shape)

    def _scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, *, delta_rule: bool
    ) -> Tensor:
        queries, keys, values = map(_packed_rows, (queries, keys, values))
        inputs = ScanInputs(queries, keys, values, decays.contiguous(), rates.contiguous(), delta_rule)
        if (plans := self._context.recurrent_plans) is None:
            self._context.seen_recurrent.append(scan_size(inputs))
            return values.new_zeros(values.shape)
        return self._context.ops.scan(inputs, next(plans))


_NAMES = {
    "causal_conv1d_forward": "convolve",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_scan_forward": "mamba2",
}


def _packed_rows(x: Tensor) -> Tensor:
    """The tensor with each row contiguous, though the rows may lie apart."""
    return x if x[0].is_contiguous() else x.contiguous()


@cache
def _l2_norm(width: int, length: float, device: torch.device) -> Norm:
    """The RMS norm that scales a vector to this length."""
    return Norm(torch.full((width,), length * width**-0.5, dtype=torch.float32, device=device), _L2_EPS / width)
