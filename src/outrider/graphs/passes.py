"""Graphs for a drafter whose batches the host builds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.graphs.capture import Graphs, bucket_of
from outrider.graphs.padded import PaddedBatch

_NODES = 64  # for each sequence, those of earlier passes included
_SPARE_SLOTS = 640  # after a request's last token


class DeviceRoom(NamedTuple):
    """What a drafter needs in order to size its buffers. The last page of its cache is the null page."""

    graphs: Graphs
    max_sequences: int
    max_length: int  # of a request
    sees_trees: bool  # the target needs each tree on the host, so none may grow on the device

    @property
    def max_pages(self) -> int:
        """Of a request."""
        return (self.max_length + _SPARE_SLOTS) // PAGE_SIZE


class CapturedPass:
    """Stands for a function from a batch to one state for each row. Its result holds until the next call."""

    def __init__(
        self,
        kind: str,
        forward: Callable[[Batch], Tensor],
        sequences: Mapping[int, int],
        room: DeviceRoom,
        device: torch.device,
        null_page: int,
    ) -> None:
        """`sequences` has the number of sequences for each bucket of rows."""
        self._kind, self._forward, self._sequences, self._graphs = kind, forward, sequences, room.graphs
        self._buckets, most = sorted(sequences), max(sequences.values())
        self._max_nodes = self._buckets[-1] + most * _NODES
        self._inputs = PaddedBatch(device, self._buckets[-1], most, room.max_pages, null_page, {}, self._max_nodes)
        self._states: Tensor | None = None
        if device.type == "cuda":
            self.warm_up()

    @torch.inference_mode()
    def warm_up(self) -> None:
        for size in reversed(self._buckets):
            for _ in range(2):
                self._inputs.load([Segment(Tree.chain([0]), 0, [self._inputs.null_page])], size)
                self._inputs.send()
                self._graphs.run(self._kind, (id(self), size), partial(self._region, size))

    def __call__(self, batch: Batch) -> Tensor:
        num_rows, inputs = len(batch.tokens), self._inputs
        size = bucket_of(self._buckets, num_rows)
        fits = size in self._sequences and len(batch.parents) <= self._max_nodes
        if not fits or len(batch.pages) > len(inputs.host["pages"]) or not self._graphs.takes(self._kind):
            return self._forward(batch)
        inputs.load(batch.segments, size)
        inputs.send()
        for name in ("tokens", "positions"):  # the caller may have changed them
            inputs.device[name][:num_rows] = getattr(batch, name)
        self._graphs.run(self._kind, (id(self), size), partial(self._region, size))
        assert self._states is not None
        return self._states[:num_rows]

    def _region(self, size: int) -> None:
        states = self._forward(self._inputs.padded(size, self._sequences[size]))
        if self._states is None:  # in the very first run, which is never a capture
            self._states = states.new_empty(self._buckets[-1], states.shape[1])
        self._states[:size] = states
