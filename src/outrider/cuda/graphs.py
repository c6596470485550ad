"""Captures regions of work as CUDA graphs and replays them, on a GPU or in a simulation of one.

A region is a function without arguments or result: it reads and writes tensors that outlive it. So no graph keeps
memory of its own, all share one pool, and they may replay in any order. Its work must depend only on its key.
"""

import gc
import logging
import threading
import warnings
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider.ops import Ops
from outrider.ops.devices import is_out_of_memory

Region = Callable[[], None]

_log = logging.getLogger("outrider")
_recording = threading.Lock()  # the debug mode and the collector's switch belong to the whole process

# The simulation records each of these ops as one kernel, whatever it does inside.
_KERNELS = (
    *("linear", "norm", "rope_angles", "rope_and_store", "store", "attend"),
    *("move_paths", "sample_rows", "gumbel", "top_tokens"),
)
_HOST_OPS = ("sample", "move_slots")
_READS = frozenset(("tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"))  # these never reach a kernel
_INDEXING = ("index", "index_put", "index_put_")


class GraphRecorder(Protocol):
    """Each method has the effect of running the region once."""

    def dry_run(self, region: Region) -> None:
        """Run it without capturing. Raises RuntimeError if it waits for the device, which would spoil a capture."""

    def capture(self, region: Region) -> Region:
        """Returns the replay."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Its own stream, since freeing any graph frees the cuBLAS workspace of all that were captured on the same one.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def dry_run(self, region: Region) -> None:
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

    def __init__(self, recorder: GraphRecorder | None) -> None:
        self.refused: dict[str, str] = {}  # the kinds of region that cannot be captured, and why
        self._recorder = recorder
        self._replays: dict[tuple[str, Hashable], Region | None] = {}

    @classmethod
    def on(cls, ops: Ops, *, enforce_eager: bool = False) -> "Graphs":
        if enforce_eager:
            return cls(None)
        if ops.device.type == "cuda":
            return cls(CudaRecorder(ops.device))
        return cls(SimulatedRecorder(ops))

    def __len__(self) -> int:
        return sum(replay is not None for replay in self._replays.values())

    def can_capture(self, kind: str) -> bool:
        return self._recorder is not None and kind not in self.refused

    def run(self, kind: str, shape: Hashable, region: Region) -> bool:
        """Returns whether a graph did the work. If a capture fails halfway, the region runs again from its start."""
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
            self._recorder.dry_run(region)
            self._replays[key] = None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            region()  # an error that has nothing to do with capturing comes again
            self.refused[kind] = str(error).partition("\n")[0]
            _log.warning("the %s cannot be captured in a graph (%s), so it runs eagerly", kind, self.refused[kind])
        return False


def buckets_up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


def bucket_of(buckets: Sequence[int], size: int) -> int:
    """The smallest that holds `size`, or else `size` itself."""
    return buckets[bisect_left(buckets, size)] if size <= buckets[-1] else size


class HostAccessError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} moves values between the host and the device")


class SimulatedRecorder:
    """As strict as a real graph, so that the code around graphs can be tested without a GPU.

    A capture records every call of torch and of the ops with its exact arguments. A replay repeats those calls, and
    runs none of the Python between them.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def dry_run(self, region: Region) -> None:
        self.capture(region)

    def capture(self, region: Region) -> Region:
        record = _CallRecord()
        with _intercepting(self._ops, record), _NoReads(record), record:
            region()
        return record.replay


class _CallRecord(TorchDispatchMode):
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
    def __init__(self, record: _CallRecord) -> None:
        super().__init__()
        self._record = record

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not self._record.in_kernel and (name := getattr(func, "__name__", "")) in _READS:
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
def _intercepting(ops: Ops, record: _CallRecord) -> Iterator[None]:
    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise HostAccessError(f"ops.{name}")

    patches = {name: partial(record.kernel, getattr(ops, name)) for name in _KERNELS}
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
    """Views of the same memory that keep the current shapes, which later calls may change in place."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _tensors(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [leaf for leaf in tree_leaves(values) if leaf is not None]
