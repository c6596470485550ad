"""Draft models and block heads on a device. The host still grows their trees, but their passes are graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.graphs import CapturedPass, DeviceRoom, buckets_up_to
from outrider.models.heads import BlockHead
from outrider.protocols import Model

_ROWS = (1, 4, 16, 32, 64, 128, 256)
_BLOCKS = (1, 2, 4, 8, 16, 32)


class CapturedModel:
    """The model, for use with this one cache."""

    def __init__(self, model: Model, cache: Cache, room: DeviceRoom) -> None:
        self._model, sequences = model, {size: min(size, room.max_sequences) for size in _ROWS}
        forward = partial(model.forward, cache=cache)
        self._pass = CapturedPass("draft model's pass", forward, sequences, room, cache.device, cache.num_pages - 1)

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        return self._pass(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def captured_blocks(head: BlockHead, cache: Cache, room: DeviceRoom) -> Callable[[Batch], Tensor]:
    """In place of `BlockHead.forward`."""
    sequences = {count * head.block_size: count for count in buckets_up_to(_BLOCKS, room.max_sequences)}
    forward = partial(head.forward, cache=cache)
    return CapturedPass("block head's pass", forward, sequences, room, cache.device, cache.num_pages - 1)
