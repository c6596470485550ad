"""A process group of our own, apart from torch's default group: gloo for CPU tensors, NCCL for a GPU's."""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

FOREVER = timedelta(days=3650)
CPU = torch.device("cpu")

_NCCL_ON_ERROR, _ABORT_KERNELS_ONLY = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"


class LostRankError(ChildProcessError):
    """Another process has died, or does not answer."""


class Transfer:
    """A send or receive under way. Its tensor must not be touched until `wait` returns."""

    def __init__(self, group: "ProcessGroup", work: Any, tensor: Tensor) -> None:
        self._group, self._work, self._tensor = group, work, tensor

    def wait(self, *, idle: bool = False) -> Tensor:
        """If `idle`, there is no time limit. The other side's death ends the wait either way."""
        if self._work is not None:
            limit = (FOREVER if idle else self._group.timeout,) if self._group.device == CPU else ()
            self._group.guarded(self._work.wait, *limit)
            self._work = None
        return self._tensor


class ProcessGroup:
    """Ranks count within the group. Messages between two ranks with one tag arrive in order.

    Attributes:
        is_ordered: Set it to keep NCCL's sums in the order of the ranks too.
        calls, sent_bytes: This rank's traffic, by kind.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        device: torch.device = CPU,
        loopback: bool = True,
        timeout: timedelta = FOREVER,
        explain: Callable[[Exception], Exception] = lambda error: LostRankError(str(error)),
    ) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        self.calls, self.sent_bytes = Counter[str](), Counter[str]()
        self.is_ordered = False
        self._explain = explain
        self._backend: Any = None
        if size > 1 and device == CPU:
            self._backend = self.guarded(_gloo, store, rank, size, loopback, timeout)
        elif size > 1:
            self._backend = self.guarded(_nccl, store, rank, size, loopback, timeout)

    def guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except RuntimeError as error:
            raise self._explain(error) from None

    def send(self, tensor: Tensor, to: int, tag: int = 0, kind: str = "send") -> Transfer:
        """Start a send. The caller must keep the returned transfer until it has waited for it."""
        self._count(kind, tensor.nbytes)
        return self._start("send", tensor, to, tag)

    def receive(self, tensor: Tensor, source: int, tag: int = 0) -> Transfer:
        """On gloo, the tensor may be longer than the message."""
        return self._start("recv", tensor, source, tag)

    def send_object(self, value: object, to: int, tag: int = 0, *, idle: bool = False) -> None:
        """Pickled. Returns once the other side has taken it. One thread at a time for each rank and tag."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for transfer in [self.send(part, to, tag, "object") for part in (torch.tensor([len(data)]), data)]:
            transfer.wait(idle=idle)

    def receive_object(self, source: int | None, tag: int = 0, *, idle: bool = True) -> Any:
        """With no `source` it comes from anyone, and nobody's death ends the wait."""
        size = torch.zeros(1, dtype=torch.int64)
        if source is None:
            work = self.guarded(self._backend.recv_anysource, [size], tag)
            Transfer(self, work, size).wait(idle=idle)
            source = work._source_rank()
        else:
            self.receive(size, source, tag).wait(idle=idle)
        data = self.receive(torch.empty(int(size), dtype=torch.uint8), source, tag).wait()
        return pickle.loads(data.numpy().data)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replace a contiguous tensor by its sum over the ranks.

        The terms are added in the order of the ranks, except by NCCL's all-reduce. Its order depends on where a number
        lies in the tensor, which makes a row's bits depend on the other rows.
        """
        if self.size == 1 or not x.numel():
            return x
        self._count("sum", x.nbytes * (self.size - 1))
        if self.device != CPU and not self.is_ordered:
            return Transfer(self, self.guarded(self._open().allreduce, [x]), x).wait()
        parts = self._exchange(x, [x.shape] * self.size)
        if self.size == 2:
            return x.add_(parts[1 - self.rank])
        return x.copy_(sum(parts[1:], parts[0]))

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Rank 0 gets every rank's [rows, width] columns, side by side. The others get their own."""
        if self.size == 1:
            return x
        if self.rank:
            if len(x):
                self.send(x, 0, kind="gather").wait()
            return x
        if not len(x):
            return x.new_empty(0, sum(widths))
        transfers = [self.receive(x.new_empty(len(x), widths[rank]), rank) for rank in range(1, self.size)]
        return torch.cat([x, *(transfer.wait() for transfer in transfers)], 1)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Like `gather`, but for every rank."""
        if self.size == 1 or not len(x):
            return x if self.size == 1 else x.new_empty(0, sum(widths))
        self._count("join", x.nbytes * (self.size - 1))
        return torch.cat(self._exchange(x, [(len(x), width) for width in widths]), 1)

    def confirm(self) -> None:
        """Raise if NCCL has failed. Its aborted kernels raise nothing and leave garbage, so call it before reading."""
        if self.size == 1 or self.device == CPU:
            return
        torch.cuda.current_stream(self.device).synchronize()
        if (error := self._open().get_error().name) != "SUCCESS":
            raise self._explain(RuntimeError("Timed out" if error == "TIMEOUT" else f"NCCL rank_stats {error}"))

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None and self.device != CPU:
            backend.abort()  # frees kernels that wait for a rank that is gone

    def _exchange(self, x: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        parts = [x if rank == self.rank else x.new_empty(shape) for rank, shape in enumerate(shapes)]
        if self.device != CPU:
            Transfer(self, self.guarded(self._open().allgather, [parts], [x]), x).wait()
            return parts
        # Sends and receives are faster than gloo's collectives, which switch to another thread and back.
        others = [rank for rank in range(self.size) if rank != self.rank]
        transfers = [self._start("recv", parts[rank], rank, 0) for rank in others]
        transfers += [self._start("send", x, rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()
        return parts

    def _start(self, verb: str, tensor: Tensor, other: int, tag: int) -> Transfer:
        return Transfer(self, self.guarded(getattr(self._open(), verb), [tensor], other, tag), tensor)

    def _open(self) -> Any:
        if self._backend is None:
            raise self._explain(RuntimeError("the group is closed"))
        return self._backend

    def _count(self, kind: str, num_bytes: int) -> None:
        self.calls[kind] += 1
        self.sent_bytes[kind] += num_bytes


def _gloo(store: dist.Store, rank: int, size: int, loopback: bool, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:
        return gloo(store, rank, size, timeout)  # follows GLOO_SOCKET_IFNAME, or else the host's name
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [gloo.create_device(hostname="127.0.0.1")], timeout, 1
    return gloo(store, rank, size, options)


def _nccl(store: dist.Store, rank: int, size: int, loopback: bool, timeout: timedelta) -> Any:
    if loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes this from nowhere else
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # By default, a lost rank makes torch abort this whole process. Each group reads the setting as it is made.
    before, os.environ[_NCCL_ON_ERROR] = os.environ.get(_NCCL_ON_ERROR), _ABORT_KERNELS_ONLY
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        del os.environ[_NCCL_ON_ERROR]
        if before is not None:
            os.environ[_NCCL_ON_ERROR] = before
