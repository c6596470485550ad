"""A batch in fixed buffers. Spare rows belong to no sequence, and write to a null page that no request holds."""

from collections.abc import Sequence

import numpy as np
import torch

from outrider.batch import PAGE_SIZE, Batch, Segment, columns_of
from outrider.graphs.transfer import Layout, Upload

_FOR_ROWS = ("tokens", "positions", "slots", "parents")
_STARTS = ("row_starts", "page_starts")


class PaddedBatch:
    """Every node is a row. The arrays of `extras` travel with the batch: set them between `load` and `send`."""

    def __init__(
        self, device: torch.device, max_rows: int, max_sequences: int, max_pages: int, null_page: int, extras: Layout
    ) -> None:
        """`max_pages` is for each sequence."""
        self.null_page, self.max_sequences = null_page, max_sequences
        sizes = dict.fromkeys(_FOR_ROWS, max_rows) | dict.fromkeys(_STARTS, max_sequences + 1)
        sizes |= {"floors": max_sequences, "pages": max_sequences * max_pages}
        self._upload = Upload({**extras, **{name: (torch.int32, (size,)) for name, size in sizes.items()}}, device)
        self.host, self.device = self._upload.host, self._upload.device
        self._null_slots = null_page * PAGE_SIZE + np.arange(max_rows) % PAGE_SIZE
        self._segments: Sequence[Segment] = ()
        self._num_rows = self._num_pages = 0

    def load(self, segments: Sequence[Segment], size: int) -> None:
        """Padded to `size` rows."""
        columns, host = dict(zip(Batch._fields, columns_of(segments), strict=False)), self.host
        self._segments, self._num_rows, self._num_pages = segments, len(columns["tokens"]), len(columns["pages"])
        assert self._num_rows == len(columns["parents"]) <= size
        self._upload.wait()
        for name in (*_FOR_ROWS, *_STARTS, "floors", "pages"):
            host[name][: len(columns[name])] = columns[name]
        spare = slice(self._num_rows, size)
        for name, value in zip(_FOR_ROWS, (0, 0, self._null_slots[spare], -1), strict=True):
            host[name][spare] = value
        for name in _STARTS:
            host[name][len(segments) :] = columns[name][-1]
        host["floors"][len(segments) :] = 0

    def send(self) -> None:
        self._upload.send("pages", self._num_pages)

    def padded(self, size: int, num_sequences: int | None = None) -> Batch:
        """The same tensors whatever is loaded. It has no segments, since a graph would not see them change."""
        return self._batch(size, num_sequences or min(size, self.max_sequences), len(self.host["pages"]), ())

    def exact(self) -> Batch:
        return self._batch(self._num_rows, len(self._segments), self._num_pages, self._segments)

    def _batch(self, num_rows: int, num_sequences: int, num_pages: int, segments: Sequence[Segment]) -> Batch:
        tokens, positions, slots, parents = (self.device[name][:num_rows] for name in _FOR_ROWS)
        starts, page_starts = (self.device[name][: num_sequences + 1] for name in _STARTS)
        floors, pages = self.device["floors"][:num_sequences], self.device["pages"][:num_pages]
        return Batch(tokens, positions, slots, positions, parents, floors, starts, starts, page_starts, pages, segments)
