"""Runs regions of work as graphs.

A region takes and returns nothing: it reads and writes tensors that outlive it. So no graph keeps memory of its own,
all can share one pool, and they may replay in any order. What a region does must depend only on its key.
"""

import gc
import logging
import threading
import warnings
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Protocol

import torch

from outrider.ops import Ops
from outrider.ops.devices import is_out_of_memory

Region = Callable[[], None]

_log = logging.getLogger("outrider")
_recording = threading.Lock()  # the debug mode and the collector's switch belong to the whole process


class Recorder(Protocol):
    """Each method has the effect of running the region once."""

    def rehearse(self, region: Region) -> None:
        """Raises RuntimeError if the region waits for the device."""

    def capture(self, region: Region) -> Region:
        """Returns the replay."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Its own stream, since freeing any graph frees the cuBLAS workspace of all that were captured on the same one.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def rehearse(self, region: Region) -> None:
        # Torch does not clean up after a capture that fails, so waits are looked for beforehand.
        with _recording:
            before = torch.cuda.get_sync_debug_mode()
            try:
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
                region()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def capture(self, region: Region) -> Region:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        with _recording:
            collecting = gc.isenabled()
            gc.disable()  # freeing another engine's graphs would spoil the capture
            try:
                with torch.cuda.stream(torch.cuda.current_stream()), capturing:  # which may fail to switch back
                    region()
            except BaseException:
                self._abandon_pool()
                raise
            finally:
                if collecting:
                    gc.enable()
        graph.replay()
        return graph.replay

    def _abandon_pool(self) -> None:
        """A failed capture leaves the pool either still recording or released, and both refuse the next capture."""
        with suppress(RuntimeError):  # it was not recording
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)


class Graphs:
    """A region runs eagerly the first time, which compiles its kernels, is captured the second, and then replays."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.refused: dict[str, str] = {}  # the kinds of region that cannot be captured, and why
        self._recorder = recorder
        self._replays: dict[tuple[str, Hashable], Region | None] = {}

    @classmethod
    def on(cls, ops: Ops, *, enforce_eager: bool = False) -> "Graphs":
        if enforce_eager:
            return cls(None)
        if ops.device.type == "cuda":
            return cls(CudaRecorder(ops.device))
        from outrider.graphs.stand_in import StandIn

        return cls(StandIn(ops))

    def __len__(self) -> int:
        return sum(replay is not None for replay in self._replays.values())

    def takes(self, kind: str) -> bool:
        return self._recorder is not None and kind not in self.refused

    def run(self, kind: str, shape: Hashable, region: Region) -> bool:
        """Returns whether a graph did the work. A region that is refused halfway starts again, so it must bear that."""
        key = kind, shape
        if (replay := self._replays.get(key)) is not None:
            replay()
            return True
        if self._recorder is None or kind in self.refused:
            region()
            return False
        try:
            if key in self._replays:
                self._replays[key] = self._recorder.capture(region)
                return True
            self._recorder.rehearse(region)
            self._replays[key] = None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            region()  # an error that has nothing to do with capturing comes again
            self.refused[kind] = str(error).partition("\n")[0]
            _log.warning("the %s cannot be captured in a graph (%s), so it runs eagerly", kind, self.refused[kind])
        return False


def buckets_up_to(sizes: Sequence[int], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def bucket_of(buckets: Sequence[int], size: int) -> int:
    """The smallest that holds `size`, or else `size` itself."""
    return buckets[bisect_left(buckets, size)] if size <= buckets[-1] else size
