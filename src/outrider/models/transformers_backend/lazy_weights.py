"""Weights that are read only when they are packed, so that loading holds one module's worth beyond the packed model.

Transformers renames, stacks, splits and transposes a checkpoint's tensors as it loads them. Given these stand-ins, it
does all of that to their descriptions.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider.models.checkpoint import Checkpoint

_aten = torch.ops.aten
_DEFERRED = (_aten.cat, _aten.stack, _aten.clone, _aten._to_copy, _aten._unsafe_view)


class LazyTensor(Tensor):
    """A tensor whose values are computed each time that they are needed. Views, joins and copies of it are lazy too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor, compute: Callable[[], Tensor], base: "LazyTensor | None" = None) -> "LazyTensor":
        return Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )

    def __init__(self, meta: Tensor, compute: Callable[[], Tensor], base: "LazyTensor | None" = None) -> None:
        """`base` is the tensor that this one is a view of."""
        self._meta, self._compute, self._viewed = meta, compute, base

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({tuple(self.shape)}, {self.dtype})"

    def _pin(self) -> None:
        """Keep the values from now on, so that they can be changed in place."""
        if self._viewed is not None:
            return self._viewed._pin()
        values = self._compute()
        self._compute = lambda: values
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def compute(index: int | None = None) -> Any:
            real_args, real_kwargs = tree_map_only(cls, loaded, (args, kwargs))
            result = func(*real_args, **real_kwargs)
            return result if index is None else result[index]

        if func._schema.is_mutable and isinstance(args[0], cls):
            args[0]._pin()
            compute()
            return args[0]
        if not func.is_view and func.overloadpacket not in _DEFERRED:
            return compute()
        on_meta = tree_map_only(Tensor, lambda one: one._meta if isinstance(one, cls) else one.to("meta"), args)
        meta = func(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        base = args[0] if func.is_view else None
        if isinstance(meta, Tensor):
            return cls(meta, compute, base)
        return [cls(part, partial(compute, index), base) for index, part in enumerate(tree_leaves(meta))]


def loaded(tensor: Tensor) -> Tensor:
    """A weight's values. Those of a lazy one leave memory when the result is dropped."""
    return tensor._compute() if isinstance(tensor, LazyTensor) else tensor.detach()


def lazy_state_dict(checkpoint: Checkpoint, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    infos = checkpoint.tensors if names is None else {name: checkpoint.tensors[name] for name in names}
    return {
        name: checkpoint.load(name)
        if len(info.shape) < 2
        else LazyTensor(torch.empty(info.shape, dtype=info.dtype, device="meta"), partial(checkpoint.load, name))
        for name, info in infos.items()
    }
