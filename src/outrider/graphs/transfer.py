"""Named arrays, end to end in one buffer on the device and one in pinned memory, so that one copy moves them all."""

from collections.abc import Mapping
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]

_ALIGNMENT = 64  # bytes; kernels are compiled again for pointers that are less well aligned


class _Mirrored:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._starts, end = dict[str, int](), 0
        for name, (dtype, shape) in layout.items():
            self._starts[name] = end = end + -end % _ALIGNMENT
            end += dtype.itemsize * torch.Size(shape).numel()
        on_gpu = device.type == "cuda"
        self._near = torch.zeros(end, dtype=torch.uint8, pin_memory=on_gpu)
        self._far = torch.zeros(end, dtype=torch.uint8, device=device)
        self._copied = torch.cuda.Event() if on_gpu else None
        self.device = self._views(self._far, layout)
        self.host: dict[str, np.ndarray] = {
            name: view.numpy() for name, view in self._views(self._near, layout).items()
        }

    def wait(self) -> None:
        """Until the last copy is done."""
        if self._copied is not None:
            self._copied.synchronize()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def _views(self, data: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {
            name: data[self._starts[name] :][: dtype.itemsize * torch.Size(shape).numel()].view(dtype).view(shape)
            for name, (dtype, shape) in layout.items()
        }


class Upload(_Mirrored):
    """Call `wait` before writing to `host`."""

    def send(self, last: str, count: int) -> None:
        """All the arrays before `last`, and its first `count` entries."""
        end = self._starts[last] + count * self.host[last].itemsize
        self._copy(self._far[:end], self._near[:end])


class Download(_Mirrored):
    def fetch(self) -> dict[str, np.ndarray]:
        """The arrays are overwritten by the next call."""
        self._copy(self._near, self._far)
        self.wait()
        return self.host


class Stopwatch:
    """Times work that is only queued, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._times = [0.0, 0.0]

    def __enter__(self) -> None:
        self._mark(0)

    def __exit__(self, *error: object) -> None:
        self._mark(1)

    @property
    def seconds(self) -> float:
        """To be read after something that was queued later has been waited for."""
        return self._events[0].elapsed_time(self._events[1]) / 1e3 if self._events else self._times[1] - self._times[0]

    def _mark(self, index: int) -> None:
        self._times[index] = perf_counter()
        if self._events:
            self._events[index].record()
