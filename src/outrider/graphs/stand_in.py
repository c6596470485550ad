"""Graphs without a GPU, as strict as real ones, so that the code around them can be tested anywhere.

A capture notes every call of torch and of the ops, with its very tensors and numbers. A replay repeats those calls and
runs none of the Python between them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider.graphs.capture import Region
from outrider.ops import Ops

# Each counts as one kernel, whatever it does inside.
_KERNELS = (
    *("linear", "norm", "rope_angles", "rope_and_store", "store", "attend"),
    *("move_paths", "sample_rows", "gumbel", "top_tokens"),
)
_HOST_OPS = ("sample", "move_slots")
_READS = frozenset(("tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"))  # these never reach a kernel
_INDEXING = ("index", "index_put", "index_put_")


class HostAccessError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} moves values between the host and the device")


class StandIn:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def rehearse(self, region: Region) -> None:
        self.capture(region)

    def capture(self, region: Region) -> Region:
        tape = _Tape()
        with _intercepting(self._ops, tape), _NoReads(tape), tape:
            region()
        return tape.replay


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.in_kernel = False
        self._calls: list[tuple[Callable[[], Any], list[Tensor]]] = []

    def replay(self) -> None:
        for call, outputs in self._calls:
            result = call()
            if outputs:
                for output, value in zip(outputs, _tensors(result), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def kernel(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.in_kernel:
            return op(*args, **kwargs)
        self.in_kernel = True
        try:
            result = op(*args, **kwargs)
            self._calls.append((partial(op, *args, **kwargs), _tensors(_frozen(result))))
        finally:
            self.in_kernel = False
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.in_kernel:
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # a read may hide among its parts
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _needs_host(func, args):
            raise HostAccessError(str(func))
        result = func(*args, **kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            outputs = [] if func._schema.is_mutable else _tensors(_frozen(result))
            self._calls.append((partial(func, *_frozen(args), **_frozen(kwargs)), outputs))
        return result


class _NoReads(TorchFunctionMode):
    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not self._tape.in_kernel and (name := getattr(func, "__name__", "")) in _READS:
            raise HostAccessError(name)
        return func(*args, **(kwargs or {}))


def _needs_host(func: Any, args: Sequence[Any]) -> bool:
    name = func.overloadpacket.__name__
    if name in _INDEXING:  # a mask's count of entries is read
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "lift_fresh":  # a list becomes a tensor; a lone number is only a kernel's argument
        return args[0].dim() > 0
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


@contextmanager
def _intercepting(ops: Ops, tape: _Tape) -> Iterator[None]:
    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise HostAccessError(f"ops.{name}")

    patches = {name: partial(tape.kernel, getattr(ops, name)) for name in _KERNELS}
    patches |= {name: partial(refuse, name) for name in _HOST_OPS}
    own = vars(ops)
    before = {name: own[name] for name in patches if name in own}
    own.update(patches)
    try:
        yield
    finally:
        for name in patches:
            del own[name]
        own.update(before)


def _frozen(values: Any) -> Any:
    """The same memory under today's shapes, which later calls may change in place."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _tensors(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [leaf for leaf in tree_leaves(values) if leaf is not None]
