"""The hidden states that a request asked for, and the taps that serve a whole pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.protocols import Taps


class HiddenStates:
    """One row for each position from the first, with no gaps. Rows outlive preemption, so each is recorded once."""

    def __init__(self, layers: Sequence[int], known: Tensor | None = None) -> None:
        self.layers = tuple(layers)
        # Each chunk carries its end, so that an interrupt cannot part the rows from their count.
        self._chunks: list[tuple[int, Tensor]] = [] if known is None else [(len(known), known)]

    def __len__(self) -> int:
        return self._chunks[-1][0] if self._chunks else 0

    def record(self, start: int, taps: Taps, rows: Sequence[int]) -> None:
        """Keep these rows of a pass, which hold the positions from `start` on."""
        assert start <= len(self)
        if new := rows[len(self) - start :]:
            self._chunks.append((start + len(rows), select(taps, new, self.layers).cpu()))

    def joined(self, num_rows: int) -> Tensor:
        """[num_rows, layers, hidden]"""
        assert num_rows <= len(self)
        whole = torch.cat([chunk for _, chunk in self._chunks])
        self._chunks = [(len(whole), whole)]
        return whole[:num_rows]


def select(taps: Taps, rows: Sequence[int], layers: tuple[int, ...]) -> Tensor:
    """A copy of some rows and layers, in the order given."""
    states = taps.states.index_select(
        0, torch.tensor(rows, dtype=torch.int64).to(taps.states.device, non_blocking=True)
    )
    return states if layers == taps.layers else states[:, [taps.layers.index(layer) for layer in layers]]
