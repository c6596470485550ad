"""The processes that torchrun started, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # ranks finish writing answers at different times


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def agree(self, value: T) -> T:
        """The leader's value, once every rank has come this far."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values[0]

    def anyone(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor([int(flag)])))


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    device, size = torch.device("cpu"), int(os.environ.get("WORLD_SIZE", "1"))
    if device_name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    if device_name != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    if size == 1:
        yield Ranks(device)
        return
    distributed.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=_PATIENCE)
    try:
        yield Ranks(device, distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()
