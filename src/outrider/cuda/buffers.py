"""The fixed buffers that graphs read and write, and the copies between them and pinned host memory."""

from collections.abc import Mapping, Sequence
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, columns_of

Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]

_ALIGNMENT = 64  # bytes; kernels are compiled again for pointers that are less well aligned

_FOR_ROWS = ("tokens", "positions", "slots")
_FOR_NODES = ("node_positions", "parents")
_STARTS = ("row_starts", "node_starts", "page_starts")


class _Mirrored:
    """Named arrays in one buffer on the device and one in pinned memory, so that a single copy moves them all."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._starts, end = dict[str, int](), 0
        for name, (dtype, shape) in layout.items():
            self._starts[name] = end = end + -end % _ALIGNMENT
            end += dtype.itemsize * torch.Size(shape).numel()
        on_gpu = device.type == "cuda"
        self._host_bytes = torch.zeros(end, dtype=torch.uint8, pin_memory=on_gpu)
        self._device_bytes = torch.zeros(end, dtype=torch.uint8, device=device)
        self._copied = torch.cuda.Event() if on_gpu else None
        self.device = self._views(self._device_bytes, layout)
        self.host: dict[str, np.ndarray] = {
            name: view.numpy() for name, view in self._views(self._host_bytes, layout).items()
        }

    def wait(self) -> None:
        """Wait until the last copy is done."""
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
        """Copy all the arrays before `last`, and its first `count` entries."""
        end = self._starts[last] + count * self.host[last].itemsize
        self._copy(self._device_bytes[:end], self._host_bytes[:end])


class Download(_Mirrored):
    def fetch(self) -> dict[str, np.ndarray]:
        """The arrays are overwritten by the next call."""
        self._copy(self._host_bytes, self._device_bytes)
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


class PaddedBatch:
    """A batch in fixed buffers. Padding rows belong to no sequence, and write to a null page that no request holds.

    The arrays of `extras` travel with the batch: set them between `load` and `send`.
    """

    def __init__(
        self,
        device: torch.device,
        max_rows: int,
        max_sequences: int,
        max_pages: int,
        null_page: int,
        extras: Layout,
        max_nodes: int | None = None,
    ) -> None:
        """`max_pages` is for each sequence. Without `max_nodes` every node is a row, and has only one position."""
        self.null_page, self._max_nodes = null_page, max_nodes
        sizes = dict.fromkeys(_FOR_ROWS, max_rows) | dict.fromkeys(_FOR_NODES, max_nodes or max_rows)
        sizes |= dict.fromkeys(_STARTS, max_sequences + 1) | {"floors": max_sequences}
        sizes["pages"] = max_sequences * max_pages  # last, so that only the part in use is sent
        self._upload = Upload({**extras, **{name: (torch.int32, (size,)) for name, size in sizes.items()}}, device)
        self.host, self.device = self._upload.host, self._upload.device
        self._null_slots = null_page * PAGE_SIZE + np.arange(max_rows) % PAGE_SIZE
        self._segments: Sequence[Segment] = ()
        self._num_rows = self._num_pages = 0

    def load(self, segments: Sequence[Segment], size: int) -> None:
        """Write the segments to the host's buffer, padded to `size` rows."""
        columns, host = dict(zip(Batch._fields, columns_of(segments), strict=False)), self.host
        self._segments, self._num_rows, self._num_pages = segments, len(columns["tokens"]), len(columns["pages"])
        assert self._num_rows <= size and len(columns["parents"]) <= (self._max_nodes or self._num_rows)
        self._upload.wait()
        for name, values in columns.items():
            host[name][: len(values)] = values
        spare = slice(self._num_rows, size)
        for name, value in zip(_FOR_ROWS, (0, 0, self._null_slots[spare]), strict=True):
            host[name][spare] = value
        for name in _STARTS:
            host[name][len(segments) :] = columns[name][-1]

    def send(self) -> None:
        self._upload.send("pages", self._num_pages)

    def padded(self, size: int, num_sequences: int) -> Batch:
        """The batch for a graph: the same tensors whatever is loaded. It has no segments, which are host data."""
        return self._batch(size, num_sequences, len(self.host["pages"]), ())

    def exact(self) -> Batch:
        return self._batch(self._num_rows, len(self._segments), self._num_pages, self._segments)

    def _batch(self, num_rows: int, num_sequences: int, num_pages: int, segments: Sequence[Segment]) -> Batch:
        sizes = dict.fromkeys(_FOR_ROWS, num_rows) | dict.fromkeys(_FOR_NODES, self._max_nodes or num_rows)
        sizes |= dict.fromkeys(_STARTS, num_sequences + 1) | {"floors": num_sequences, "pages": num_pages}
        tensors = {name: self.device[name][:size] for name, size in sizes.items()}
        if self._max_nodes is None:
            tensors["node_positions"] = tensors["positions"]
        return Batch(**tensors, segments=segments)
