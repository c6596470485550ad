"""Moves a model's weights onto our kernels. Its modules stay, and all that they compute is in float32."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from outrider.interfaces import ExpertUse
from outrider.models.transformers_backend import experts, latent_attention, match_modules
from outrider.models.transformers_backend.context import ATTRIBUTE, Context
from outrider.models.transformers_backend.lazy_weights import loaded
from outrider.models.transformers_backend.module_choices import ModuleChoices
from outrider.ops import Norm, Ops, PackedLinear
from outrider.ops.stored import FLOAT_NAMES, dense, embedding_table

_log = logging.getLogger("outrider")

_METADATA = frozenset(
    "device dim dtype element_size grad is_cuda is_floating_point is_meta layout ndim numel requires_grad shape size".split()  # noqa: SIM905, E501
)

_SCAN_ROWS = 32  # state-space layers pad every pass to whole chunks, and only rounding depends on their size
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class WeightPlaceholder(Tensor):
    """Looks like a float32 weight and holds nothing. A model that reads its values gets them, rebuilt once."""

    rebuild: Callable[[], Tensor]
    look_up: Callable[[Tensor], Tensor] | None  # rows of an embedding table
    dense: Tensor | None

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        device: torch.device,
        rebuild: Callable[[], Tensor],
        look_up: Callable[[Tensor], Tensor] | None = None,
    ) -> "WeightPlaceholder":
        weight = Tensor._make_subclass(cls, torch.zeros((), dtype=torch.float32, device=device).expand(shape))
        weight.rebuild, weight.look_up, weight.dense = rebuild, look_up, None
        return weight

    def values_in_full(self) -> Tensor:
        if self.dense is None:
            self.dense = self.rebuild()
        return self.dense

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and args[1].look_up is not None and kwargs.get("max_norm") is None:
            return args[1].look_up(args[0])
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("detach", "requires_grad_"):
            return args[0]
        if name not in _METADATA:
            args, kwargs = tree_map_only(cls, cls.values_in_full, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


class Matmuls:
    """The replacement `forward` of a linear layer (one matmul) or of a SwiGLU block (two)."""

    def __init__(self, context: Context, *layers: PackedLinear) -> None:
        self.layers, self._context = layers, context

    def __call__(self, x: Tensor) -> Tensor:
        *lead, width = x.shape
        rows = x.view(-1, width) if x.dtype is torch.float32 and x.is_contiguous() else _plain(x).view(-1, width)
        memo = self._context.memo
        y = self._run(rows) if memo is None else memo.through(self, rows, lambda: self._run(rows))
        return y.view(*lead, self.layers[-1].num_outputs)

    def _run(self, x: Tensor) -> Tensor:
        for weights in self.layers:
            x = self._context.ops.linear(x, weights)
        return x


class Packer:
    """Replaces a model's linear layers, experts, embeddings and norms with our ops.

    Attributes:
        streamed_bytes: For each packed module, the bytes of its weights that a pass of one row reads.
    """

    def __init__(
        self,
        context: Context,
        weight_type: str,
        config: Any,
        keeps_latents: bool = False,
        choices: ModuleChoices | None = None,
    ) -> None:
        self._choices = choices or ModuleChoices(weight_type)
        self._context, self._weight_type, self._keeps_latents = context, weight_type, keeps_latents
        self._experts_per_row = next(
            (k for key in _TOP_K_KEYS if isinstance(k := getattr(config, key, 0), int) and k), 2
        )
        self._experts: dict[nn.Module, int] = {}  # each packed mixture's number of experts
        self._num_touched = torch.zeros(1, dtype=torch.int64)
        self._tables: dict[int, tuple[Tensor, WeightPlaceholder]] = {}  # by the original's id, as many are shared
        self._checked: dict[type, bool] = {}
        self.streamed_bytes: dict[nn.Module, int] = {}
        self.num_active_weights = 0

    def pack(self, root: nn.Module, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Pack one module at a time, dropping its original weights. Each is matched on the CPU before it is moved."""
        modules, device = list(root.modules()), self._context.ops.device
        routed = {count for module in modules if isinstance(count := getattr(module, "num_experts", None), int)}
        head = root.get_output_embeddings() if hasattr(type(root), "get_output_embeddings") else None  # type: ignore[operator]
        for done, module in enumerate(modules, 1):
            module.__dict__[ATTRIBUTE] = self._context
            if not isinstance(module._parameters.get("weight"), WeightPlaceholder):
                self._pack_matrices(module, routed, module is head)
            _to_float32(module)
            if (norm := match_modules.as_rms_norm(module)) is not None:
                norm = norm._replace(gain=norm.gain.to(device))
                _replace_forward(module, _norm_forward(self._context.ops, norm, module.forward))
            move_own_tensors(module, device)
            for weight in module._parameters.values():
                if weight is not None and not isinstance(weight, WeightPlaceholder):
                    self._context.add_weight(weight)
            if hasattr(module, "A_log") and getattr(module, "chunk_size", 0) > _SCAN_ROWS:
                module.__dict__["chunk_size"] = _SCAN_ROWS
            progress(done, len(modules))
        self._tables.clear()

    def expert_use(self, streamed_bytes: int) -> ExpertUse | None:
        """None if no mixture was packed, or if every row takes all its experts."""
        top_k, count = self._experts_per_row, max(self._experts.values(), default=0)
        if top_k >= count:
            return None
        share = sum(self.streamed_bytes[module] for module in self._experts) / streamed_bytes
        return ExpertUse(count, top_k, min(share, 1.0), len(self._experts), self._num_touched)

    def _pack_matrices(self, module: nn.Module, routed: set[int], is_head: bool) -> None:
        ops = self._context.ops
        if isinstance(module, nn.Embedding) and "weight" in module._parameters:
            self._pack_table(module)
        elif (matrix := match_modules.matrix_of(module)) is not None:
            parts = [loaded(matrix)]
            if len(matrix) in routed:  # A router's near ties decide which experts run, so it is never quantised.
                weights = ops.pack(parts, FLOAT_NAMES.get(matrix.dtype, "float32"), _biases(module))
            else:
                weights = self._choices.first(module, parts, is_head).pack(ops, parts, _biases(module))
            self._install(module, weights)
            _leave_placeholder(module, self._context, weights, transposed=not isinstance(module, nn.Linear))
        elif (layers := match_modules.as_swiglu(module)) is not None:
            gate, up, down = layers
            halves = [loaded(gate.weight), loaded(up.weight)]
            first = self._choices.first(module, halves).pack(ops, halves, _biases(gate, up), True)
            self._install(
                module, first, ops.pack([loaded(down.weight)], self._choices.down(module, halves), _biases(down))
            )
            for layer in layers:
                self._drop(layer, "weight")
        elif (names := experts.matrix_names(module)) is not None:
            self._pack_experts(module, names)
        elif self._keeps_latents and latent_attention.latent_width(module):
            latent = latent_attention.LatentAttention(module, self._context, self._weight_type)
            module.__dict__.update({latent_attention.ATTRIBUTE: latent, "expand_kv": latent.expand_kv})
            self.streamed_bytes[module] = latent.num_bytes
            self._drop(module.get_submodule("kv_b_proj"), "weight")

    def _drop(self, module: nn.Module, name: str) -> None:
        gone = WeightPlaceholder.of(getattr(module, name).shape, self._context.ops.device, _unavailable)
        module._parameters[name] = gone  # type: ignore[assignment]

    def _install(self, module: nn.Module, *layers: PackedLinear) -> None:
        _replace_forward(module, Matmuls(self._context, *layers))
        self.streamed_bytes[module] = sum(weights.data.nbytes for weights in layers)
        self.num_active_weights += sum(one.num_inputs * one.num_outputs * (1 + one.gated) for one in layers)

    def _pack_table(self, module: nn.Embedding) -> None:
        original, device = module.weight, self._context.ops.device
        if id(original) not in self._tables:
            values = loaded(original)  # A dummy table is a view of a few numbers, and is not contiguous.
            table = embedding_table(values, self._weight_type, device) if values.is_contiguous() else values
            placeholder = WeightPlaceholder.of(table.shape, device, table.float, lambda ids: table[ids].float())
            self._tables[id(original)] = original, placeholder
        module._parameters["weight"] = self._tables[id(original)][1]  # type: ignore[assignment]

    def _pack_experts(self, module: nn.Module, names: tuple[str, str]) -> None:
        for name in names:  # Several steps read them, and stacking them is slow.
            module._parameters[name] = nn.Parameter(loaded(getattr(module, name)), requires_grad=False)
        packed = experts.Experts(module, self._context, self._weight_type, self._num_touched)
        if type(module) not in self._checked:
            self._checked[type(module)] = self._context.ops.name == "dummy" or packed.agrees_with(module)
            if not self._checked[type(module)]:
                _log.warning(
                    "%s computes something else than our kernel for experts, so it runs its own code in float32: "
                    "that is slower, takes more memory, and may tip a near tie between two tokens",
                    type(module).__name__,
                )
        if self._checked[type(module)]:
            _replace_forward(module, packed)
            self.streamed_bytes[module] = packed.num_bytes * self._experts_per_row // packed.num_experts
            self._experts[module] = packed.num_experts
            for name in names:
                self.num_active_weights += getattr(module, name).numel() * self._experts_per_row // packed.num_experts
                self._drop(module, name)


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.__dict__["forward"] = forward


def _norm_forward(ops: Ops, norm: Norm, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    width = len(norm.gain)

    def forward(*args: Tensor, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or (x := args[0]).shape[-1] != width:  # such as a gate, which was not tried
            return original(*args, **kwargs)
        return ops.norm(x if x.dtype is torch.float32 and x.is_contiguous() else _plain(x), norm)

    return forward


def _plain(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _biases(*layers: nn.Module) -> list[Tensor]:
    return [loaded(layer.bias) for layer in layers if isinstance(layer.bias, Tensor)]


def _leave_placeholder(module: Any, context: Context, weights: PackedLinear, *, transposed: bool) -> None:
    ops = context.ops

    def rebuild() -> Tensor:
        identity = torch.eye(weights.num_inputs, dtype=torch.float32, device=ops.device)
        columns = ops.linear(identity, replace(weights, bias=None))
        return context.add_weight(columns if transposed else columns.T.contiguous())

    module._parameters["weight"] = WeightPlaceholder.of(module.weight.shape, ops.device, rebuild)


def _unavailable() -> Tensor:
    raise RuntimeError("it reads the weights of a block from outside that block")


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter.device != device:
            module._parameters[name] = nn.Parameter(parameter.to(device), requires_grad=False)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            module._buffers[name] = buffer.to(device)


def _to_float32(module: nn.Module) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and not isinstance(parameter, WeightPlaceholder):
            dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
            owned = dense(loaded(parameter)).to(dtype, copy=parameter.is_contiguous())
            module._parameters[name] = nn.Parameter(owned, requires_grad=False)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            module._buffers[name] = dense(loaded(buffer)).to(
                torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True
            )
