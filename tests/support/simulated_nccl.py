"""Ranks on simulated GPUs. Gloo carries the numbers, under NCCL's rules for what it may be given."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from outrider.distributed import process_group, shard_worker
from outrider.distributed.worker_group import WorkerGroup
from support.simulated_gpu import simulated_gpu

_DONE = SimpleNamespace(wait=lambda: None)


class Nccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2", "a lost rank would abort this process"
        self.error = "SUCCESS"
        self._gloo = process_group.ProcessGroup(store, rank, size, timeout=options._timeout)

    def send(self, tensors, to, tag):
        return self._gloo.send(_checked(*tensors), to)  # NCCL has no tags

    def recv(self, tensors, source, tag):
        return self._gloo.receive(_checked(*tensors), source)

    def allreduce(self, tensors):
        [x] = tensors
        x.copy_(self._gloo.all_reduce(_checked(x).cpu()))
        return _DONE

    def allgather(self, outputs, tensors):
        [parts] = outputs
        found = self._gloo._exchange(_checked(*tensors).cpu(), [part.shape for part in parts])
        for part, value in zip(parts, found, strict=True):
            _checked(part).copy_(value)
        return _DONE

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def abort(self):
        self._gloo.close()


def _checked(tensor):
    assert tensor.is_cuda and tensor.is_contiguous()
    return tensor


@contextmanager
def simulated_ranks():
    """Each process has a "cuda:0" of its own."""
    with simulated_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 8)
        patch.setattr(torch.cuda, "current_stream", lambda device=None: SimpleNamespace(synchronize=lambda: None))
        patch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
        patch.setattr(WorkerGroup, "device", lambda worker_group, asked: asked)
        patch.setattr("outrider.distributed.shard_setup.serve", serve)
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        yield


def serve(worker_group, orders):
    with simulated_ranks():
        shard_worker.serve(worker_group, orders)
