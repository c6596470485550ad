"""A batch in fixed buffers. Spare rows belong to no sequence, and write to a null page that no request holds."""

from collections.abc import Sequence

import numpy as np
import torch

from outrider.batch import PAGE_SIZE, Batch, Segment, columns_of
from outrider.graphs.transfer import Layout, Upload

_FOR_ROWS = ("tokens", "positions", "slots")
_FOR_NODES = ("node_positions", "parents")
_STARTS = ("row_starts", "node_starts", "page_starts")


class PaddedBatch:
    """The arrays of `extras` travel with the batch: set them between `load` and `send`."""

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
        """Padded to `size` rows."""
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
        """The same tensors whatever is loaded. It has no segments, since a graph would not see them change."""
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
