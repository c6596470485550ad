"""What takes a weight's place in its module once the weight is packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_FACTS = frozenset(
    "device dim dtype element_size grad is_cuda is_floating_point is_meta layout ndim numel requires_grad shape size".split()  # noqa: SIM905, E501
)


class StandIn(Tensor):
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
    ) -> "StandIn":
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
        if name not in _FACTS:
            args, kwargs = tree_map_only(cls, cls.values_in_full, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
