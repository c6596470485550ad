"""Records a run of kernel calls, so that later runs cost one call from Python instead of hundreds."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outrider.ops.native import core

MAX_ROWS = 64  # with more, Python's share of the time is negligible


class Workspace:
    """Buffers for the results of recorded calls. They never move, and one is lent again once its tensor is gone."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[Tensor]] = {}
        self._lent = weakref.WeakValueDictionary[int, np.ndarray]()

    def empty(self, num_rows: int, width: int) -> Tensor:
        buffers = self._buffers.setdefault(width, [])
        buffer = next((buffer for buffer in buffers if id(buffer) not in self._lent), None)
        if buffer is None:
            buffers.append(buffer := torch.empty(MAX_ROWS, width, dtype=torch.float32))
        loan = self._lent[id(buffer)] = buffer.numpy()[:num_rows]  # it lives as long as any view of the tensor
        return torch.from_numpy(loan)


class Recorder(Mapping[str, Callable[..., None]]):
    """Kernels that also write each call on a tape. An argument that is one of `inputs` can differ at each replay."""

    def __init__(self, kernels: Mapping[str, Callable[..., None]], inputs: Sequence[Tensor]) -> None:
        self.tape = core.Tape()
        self._kernels = kernels
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}

    def __getitem__(self, name: str) -> Callable[..., None]:
        return partial(self._call, self._kernels[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def _call(self, kernel: Callable[..., None], *arguments: object) -> None:
        kernel(*arguments)
        self.tape.append(kernel, arguments, [self._inputs.get(id(argument), -1) for argument in arguments])
