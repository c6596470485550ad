"""Data-parallel training: the ranks that torchrun started, or just this process, and their collectives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

from outrider.config import EngineOptions
from outrider.ops.devices import choose_device

T = TypeVar("T")

_TIMEOUT = timedelta(hours=12)  # ranks finish writing answers at different times
_TARGET_SHARE = 0.5  # of a GPU's memory


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank, once all have made this call."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values[0]

    def barrier(self) -> None:
        self.broadcast(None)

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce(torch.tensor([int(flag)])))


def with_own_device(options: EngineOptions) -> EngineOptions:
    """Pick this rank's device, and on a GPU leave memory for training the head."""
    name = options.device
    if name.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise ValueError(
            f"--device {name} would put every process on one GPU; use --device cuda, "
            "and pick the GPUs with CUDA_VISIBLE_DEVICES"
        )
    device = choose_device(name)
    if device.type == "cpu":
        return replace(options, device="cpu")
    if not name.startswith("cuda:") and "LOCAL_RANK" in os.environ:
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return replace(options, device=str(device), gpu_memory_utilization=options.gpu_memory_utilization or _TARGET_SHARE)


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if (size := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        yield Ranks(device)
        return
    distributed.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=_TIMEOUT)
    try:
        yield Ranks(device, distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()
