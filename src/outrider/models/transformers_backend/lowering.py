"""Runs the torch ops of a model's own code on our kernels, whose result for a row does not depend on the other rows.

torch picks its code by a tensor's size and strides, and the choices round differently. That cannot affect an op that
only moves data or does one IEEE operation, so those may stay with torch. Sums, matmuls and transcendental functions may
not. A recording has all of them lowered, because a kernel on a tape costs far less than a call of torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from outrider.models.transformers_backend.context import Context
from outrider.ops import PackedLinear
from outrider.ops.cpu import MAX_AXES

_Operand = Tensor | float

# Ops whose result for a row is the same bits on every path through torch.
_EXACT = frozenset(
    """abs add amax amin arange argmax argmin bitwise_not cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy
    div embedding empty empty_like empty_strided eq fill flip floor full full_like gather ge gt index index_add
    index_copy index_put index_select le lift_fresh logical_not lt masked_fill masked_scatter max maximum min minimum
    mul ne neg new_empty new_full new_ones new_zeros nonzero ones ones_like reciprocal relu repeat repeat_interleave
    roll round rsub scalar_tensor scatter sign sort stack sub to_copy tril triu unsafe_view where zero zeros
    zeros_like""".split()  # noqa: SIM905
)
_UNARY = ("abs", "exp", "sigmoid", "silu", "tanh", "erf", "sqrt", "rsqrt", "expm1", "log", "log1p", "cos", "sin")


class _NotLoweredError(Exception):
    """Our kernels do not take these arguments."""


class Lowering(TorchDispatchMode):
    """Each public method stands for the aten op of its name, and takes that op's arguments.

    An op that stays with torch although its bits could depend on the batch is noted in the context's `inexact_ops`.
    """

    def __init__(self, context: Context, *, every_op: bool = False) -> None:
        super().__init__()
        self._context, self._every_op = context, every_op
        self._ops: Any = context.ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (kind := _KINDS.get(func)) is None:
            kind = _KINDS[func] = _Kind(func)
        if kind.is_view or (kind.is_exact and not self._every_op and not kind.has_variants(args, kwargs)):
            return func(*args, **kwargs)
        if kind.lower is not None and "out" not in kwargs:
            try:
                result = kind.lower(self, *args, **kwargs)
                return self.copy(args[0], result) if kind.in_place and result is not args[0] else result
            except _NotLoweredError:
                pass
        if kind.is_composite:
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        if not kind.is_exact and func.namespace == "aten" and any(map(_is_rounded, tree_leaves(result))):
            self._context.inexact_ops.add(kind.name)
        return result

    # Elementwise ops

    def _map(self, function: str, *inputs: _Operand, dtype: torch.dtype = torch.float32) -> Tensor:
        """An op that computes in float32, which torch does if one of its inputs has that type and none a wider one."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        _require(any(x.dtype is torch.float32 for x in tensors))
        shape = _broadcast(tensors)
        like = next((x for x in tensors if x.shape == shape), None)  # torch also keeps the order of its axes in memory
        out = torch.empty(shape, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
        return self._map_into(out, function, *inputs)

    def _map_into(self, out: Tensor, function: str, *inputs: _Operand) -> Tensor:
        _require(out.dtype in (torch.float32, torch.bool) and _fits(out) and all(map(_is_operand, inputs)))
        return self._ops.map(function, out, *inputs)

    def add(self, a: Tensor, b: _Operand, alpha: float = 1) -> Tensor:
        return self._map("plus", a, b if alpha == 1 else self._scaled(b, alpha))

    def sub(self, a: _Operand, b: _Operand, alpha: float = 1) -> Tensor:
        return self._map("minus", a, b if alpha == 1 else self._scaled(b, alpha))

    def rsub(self, a: Tensor, b: _Operand, alpha: float = 1) -> Tensor:
        return self.sub(b, a, alpha)

    def mul(self, a: Tensor, b: _Operand) -> Tensor:
        if a.is_complex() and isinstance(b, Tensor) and b.is_complex():  # as some models write RoPE
            (p, q), (r, s) = (torch.view_as_real(z).unbind(-1) for z in (a, b))
            return self._complex(self.sub(self.mul(p, r), self.mul(q, s)), self.add(self.mul(p, s), self.mul(q, r)))
        return self._map("times", a, b)

    def div(self, a: Tensor, b: _Operand, rounding_mode: str | None = None) -> Tensor:
        _require(rounding_mode is None)
        return self._map("over", a, b)

    def polar(self, size: Tensor, angle: Tensor) -> Tensor:
        return self._complex(*(self.mul(size, self._map(part, angle)) for part in ("cos", "sin")))

    def _complex(self, *parts: Tensor) -> Tensor:
        return torch.view_as_complex(self.stack(parts, -1))

    def _scaled(self, x: _Operand, factor: float) -> _Operand:
        return self.mul(x, factor) if isinstance(x, Tensor) else x * factor

    def neg(self, x: Tensor) -> Tensor:
        return self.mul(x, -1.0)

    def reciprocal(self, x: Tensor) -> Tensor:
        return self._map("over", 1.0, x)

    def addcmul(self, x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
        return self.add(x, self.mul(a, b), value)

    def lerp(self, start: Tensor, end: Tensor, weight: _Operand) -> Tensor:
        return self.add(start, self.mul(self.sub(end, start), weight))

    def pow(self, x: _Operand, power: _Operand) -> Tensor:
        if isinstance(x, Tensor) and not isinstance(power, Tensor):
            if power in (2, 3):
                return self.mul(x, x if power == 2 else self.mul(x, x))
            if power in (0.5, -0.5):
                return self._map("sqrt" if power > 0 else "rsqrt", x)
        return self._map("pow", x, power)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._map("gelu_tanh" if approximate == "tanh" else "gelu", x)

    def softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        if beta == 1:
            return self._map("softplus", x, threshold)
        return self.div(self._map("softplus", self.mul(x, beta), threshold), beta)

    def log_sigmoid(self, x: Tensor) -> Tensor:
        return self.softplus(x, -1)

    def maximum(self, a: Tensor, b: _Operand) -> Tensor:
        return self._map("maximum", a, b)

    def minimum(self, a: Tensor, b: _Operand) -> Tensor:
        return self._map("minimum", a, b)

    clamp_min, clamp_max = maximum, minimum

    def clamp(self, x: Tensor, min: _Operand | None = None, max: _Operand | None = None) -> Tensor:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def relu(self, x: Tensor) -> Tensor:
        return self.maximum(x, 0.0)

    def lt(self, a: _Operand, b: _Operand) -> Tensor:
        return self._map("less", a, b, dtype=torch.bool)

    def le(self, a: _Operand, b: _Operand) -> Tensor:
        return self._map("at_most", a, b, dtype=torch.bool)

    def gt(self, a: Tensor, b: _Operand) -> Tensor:
        return self.lt(b, a)

    def ge(self, a: Tensor, b: _Operand) -> Tensor:
        return self.le(b, a)

    def eq(self, a: Tensor, b: _Operand) -> Tensor:
        return self._map("equal", a, b, dtype=torch.bool)

    def bitwise_not(self, x: Tensor) -> Tensor:
        return self._map_into(torch.empty_like(x), "equal", x, 0.0)

    def where(self, mask: Tensor, *values: _Operand) -> Tensor:
        return self._map("where", mask, *values)

    def masked_fill(self, x: Tensor, mask: Tensor, value: _Operand) -> Tensor:
        _require(x.dtype is torch.float32)
        return self._map_into(torch.empty_like(x), "where", mask, value, x)

    # Copies

    def copy(self, out: Tensor, x: _Operand, non_blocking: bool = False) -> Tensor:
        return self._map_into(out, "copy", x)

    fill = copy

    def zero(self, out: Tensor) -> Tensor:
        return self.copy(out, 0.0)

    def clone(self, x: Tensor, **options: Any) -> Tensor:
        return self.copy(torch.empty_like(x, **options), x)

    def to_copy(self, x: Tensor, non_blocking: bool = False, **options: Any) -> Tensor:
        return self.clone(x, **options)

    def zeros_like(self, x: Tensor, **options: Any) -> Tensor:
        return self.zero(torch.empty_like(x, **options))

    def new_zeros(self, x: Tensor, size: Sequence[int], **options: Any) -> Tensor:
        return self.zero(x.new_empty(size, **options))

    def cat(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        parts = [part for part in parts if part.numel()]
        _require(
            bool(parts)
            and all(part.dtype is torch.float32 and part.ndim == parts[0].ndim and _fits(part) for part in parts)
        )
        shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
        shape[dim] = sum(sizes)
        out = parts[0].new_empty(shape)
        for place, part in zip(out.split_with_sizes(sizes, dim), parts, strict=True):
            self.copy(place, part)
        return out

    def stack(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self.cat([part.unsqueeze(dim) for part in parts], dim)

    def constant_pad_nd(self, x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
        _require(len(pad) == 2 and min(pad) >= 0)
        out = self.copy(x.new_empty(*x.shape[:-1], x.shape[-1] + sum(pad)), value)
        self.copy(out.narrow(-1, pad[0], x.shape[-1]), x)
        return out

    # Ops along an axis

    def _along(self, function: str, dim: int, out: Tensor, x: Tensor, other: _Operand = 1.0) -> Tensor:
        _require(x.dtype is torch.float32 and x.ndim > 0 and _fits(x, x.shape[dim] == 1) and _is_operand(other))
        moved = (one.transpose(dim, -1) if isinstance(one, Tensor) else one for one in (out, x, other))
        self._ops.along(function, *moved)
        return out

    def _reduce(self, function: str, x: Tensor, dims: Sequence[int] | None, keepdim: bool) -> Tensor:
        dims = list(dims or range(x.ndim))
        _require(bool(dims))
        for dim in dims:
            x = self._along(function, dim, _resized(x, dim, 1), x)
        return x if keepdim else x.squeeze(dims)

    def sum(self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        _require(dtype in (None, torch.float32))
        return self._reduce("dot", x, dim, keepdim)

    def mean(self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        total = self.sum(x, dim, keepdim, dtype)
        return self.div(total, x.numel() // total.numel())

    def var(self, x: Tensor, dim: Any = None, *options: bool, correction: float = 1, keepdim: bool = False) -> Tensor:
        _require(not options and not isinstance(dim, bool))  # the overloads with `unbiased` come back as this one
        total = self.sum(self.pow(self.sub(x, self.mean(x, dim, True)), 2), dim, keepdim)
        return self.div(total, x.numel() // total.numel() - correction)

    def std(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return self._map("sqrt", self.var(x, *args, **options))

    def amax(self, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
        return self._reduce("greatest", x, dim, keepdim)

    def linalg_vector_norm(
        self, x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        _require(0 < ord < float("inf"))
        return self.pow(self.sum(self.pow(x if ord == 2 else self._map("abs", x), ord), dim, keepdim, dtype), 1 / ord)

    def softmax(self, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        _require(dtype in (None, False, torch.float32))
        weights = self._map("exp", self.sub(x, self.amax(x, [dim], True)))
        return self.div(weights, self.sum(weights, [dim], True))

    def rms_norm(self, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
        variance = self.mean(self.mul(x, x), range(-len(shape), 0), True)
        x = self.mul(x, self._map("rsqrt", self.add(variance, torch.finfo(x.dtype).eps if eps is None else eps)))
        return x if weight is None else self.mul(x, weight)

    def layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *unused: bool
    ) -> Tensor:
        x = self.rms_norm(self.sub(x, self.mean(x, range(-len(shape), 0), True)), shape, weight, eps)
        return x if bias is None else self.add(x, bias)

    def topk(
        self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Tensor, Tensor]:
        _require(x.ndim > 0 and 0 < k <= x.shape[dim])
        indices = self._along("top_k", dim, _resized(x, dim, k, torch.int64), x if largest else self.neg(x))
        return self.gather(x, dim, indices), indices

    def gather(self, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
        _require(_indexes(index, x, dim))
        return self._along("gather", dim, x.new_empty(index.shape), x, index)

    def scatter(self, x: Tensor, dim: int, index: Tensor, source: _Operand, reduce: str | None = None) -> Tensor:
        _require(reduce is None and x.dtype is torch.float32 and _indexes(index, x, dim))
        source = source if isinstance(source, Tensor) else self.copy(x.new_empty(index.shape), source)
        _require(source.shape == index.shape)
        return self._along("scatter", dim, self.clone(x), source, index)

    # Matmuls that are not modules of their own, such as a router's

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.matmul(x, weight.t())
        return y if bias is None else self.add(y, bias)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        _require(alpha == 1)
        return self.add(self.matmul(a, b), bias, beta)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        _require(a.dtype is b.dtype is torch.float32 and min(a.ndim, b.ndim) > 0 and min(a.numel(), b.numel()) > 0)
        if b.ndim == 1:
            return self.matmul(a, b.unsqueeze(1)).squeeze(-1)
        if a.ndim == 1:
            return self.matmul(a.unsqueeze(0), b).squeeze(-2)
        if b.ndim == 2 and (packed := self._packed(b)) is not None:
            rows = a if a.is_contiguous() else self.clone(a, memory_format=torch.contiguous_format)
            return self._ops.linear(rows.view(-1, len(b)), packed).view(*a.shape[:-1], -1)
        a, b = a.unsqueeze(-2), b.transpose(-1, -2).unsqueeze(-3)
        shape = _broadcast([a, b])
        return self._along("dot", -1, a.new_empty(*shape[:-1], 1), a.expand(shape), b).squeeze(-1)

    mm = bmm = matmul

    def _packed(self, matrix: Tensor) -> PackedLinear | None:
        """An [inputs, outputs] view of one of the model's weights, packed at its first use with no loss."""
        context = self._context
        if matrix.untyped_storage().data_ptr() not in context.weights:
            return None
        if (key := (matrix.data_ptr(), matrix.shape, matrix.stride())) not in context.packed_weights:
            _require(not self._every_op)  # a recording runs no kernel, so it cannot pack
            with _disable_current_modes():
                weight_type = "bfloat16" if torch.equal(matrix.bfloat16().float(), matrix) else "float32"
                context.packed_weights[key] = self._ops.pack([matrix.T], weight_type)
        return context.packed_weights[key]


class _Kind:
    """What `Lowering` needs to know of an op."""

    def __init__(self, func: Any) -> None:
        full_name = func.overloadpacket.__name__
        name = self.name = full_name.strip("_")
        self.in_place = full_name.endswith("_") and not full_name.endswith("__")
        self.is_composite = func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        self.is_view = func.is_view and not self.is_composite
        self.is_exact = name in _EXACT and not self.is_composite
        self.lower: Callable[..., Any] | None = vars(Lowering).get(name) if func.namespace == "aten" else None
        if name in _UNARY:
            self.lower = lambda lowering, x: lowering._map(name, x)
        if name == "where" and self.is_composite:
            self.lower = None

    def has_variants(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a call of an exact op is not exact after all: torch may fuse a product into a sum."""
        if self.name == "mul":
            return isinstance(args[1], Tensor) and args[1].is_complex()
        return self.name in ("add", "sub", "rsub") and (len(args) > 2 or "alpha" in kwargs)


_KINDS: dict[Any, _Kind] = {}


def _require(holds: bool) -> None:
    if not holds:
        raise _NotLoweredError


def _is_rounded(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0 and (value.is_floating_point() or value.is_complex())


def _is_operand(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in (torch.float32, torch.int64, torch.bool) and value.is_cpu
    return isinstance(value, int | float)


def _fits(x: Tensor, extra_axes: int = 0) -> bool:
    return x.numel() > 0 and x.is_cpu and sum(size != 1 for size in x.shape) + extra_axes <= MAX_AXES


def _indexes(index: Tensor, x: Tensor, dim: int) -> bool:
    """Whether `index` has an entry for each of `x`'s lines along `dim`."""
    same = index.ndim == x.ndim > 0 and index.transpose(dim, -1).shape[:-1] == x.transpose(dim, -1).shape[:-1]
    return same and index.dtype is torch.int64 and index.numel() > 0


def _broadcast(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    shape = [1] * max(x.ndim for x in tensors)
    for x in tensors:
        for axis, size in enumerate(x.shape, len(shape) - x.ndim):
            _require(1 in (size, shape[axis]) or size == shape[axis])  # torch reports the mismatch
            shape[axis] = size if size != 1 else shape[axis]
    return tuple(shape)


def _resized(x: Tensor, dim: int, size: int, dtype: torch.dtype | None = None) -> Tensor:
    shape = list(x.shape)
    shape[dim] = size
    return x.new_empty(shape, dtype=dtype)
