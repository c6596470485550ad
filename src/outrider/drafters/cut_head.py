"""A draft model's LM head, cut to the frequent tokens and those in each request's text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.ops import Norm, Ops, Weights
from outrider.protocols import RequestView

NUM_FREQUENT = 16384
_MOST_RARE = 1024  # for each request: the latest to appear


@dataclass
class _Rare:
    num_read: int  # of the request's tokens
    tokens: dict[int, None]
    token_ids: Tensor  # the frequent ones, then these
    rows: Tensor


class CutHead:
    def __init__(self, ops: Ops, table: Tensor, norm: Norm, whole: Weights, counts: Tensor) -> None:
        """`table` is the whole head, unpacked. Equal `counts` go to the lower id, as a rule the commoner token."""
        self._ops, self._table, self._norm = ops, table, norm
        frequent = counts.argsort(descending=True, stable=True)[:NUM_FREQUENT].sort().values
        self._frequent, self._is_frequent = frequent.to(ops.device), set(frequent.tolist())
        self._weights = ops.pack([table[frequent]], whole.weight_type)
        self._rare: dict[int, _Rare] = {}
        self.saved_bytes = whole.data.nbytes - self._weights.data.nbytes

    def logits(
        self, hidden: Tensor, sizes: Sequence[int], requests: Sequence[RequestView]
    ) -> list[tuple[Tensor, Tensor]]:
        """For each request's rows: their logits, and the token of each column."""
        frequent = self._ops.linear(hidden, self._weights, self._norm).split(sizes)
        normed = torch.rms_norm(hidden, hidden.shape[1:], *self._norm).split(sizes)
        return [
            (torch.cat([logits, rows @ rare.rows.T], 1), rare.token_ids)
            for logits, rows, rare in zip(frequent, normed, map(self._rare_in, requests), strict=True)
        ]

    def release(self, request: RequestView) -> None:
        self._rare.pop(request.id, None)

    def _rare_in(self, request: RequestView) -> _Rare:
        rare = self._rare.get(request.id)
        unread = request.tokens[rare.num_read :] if rare else request.prediction + request.tokens
        tokens = rare.tokens if rare else {}
        new = [t for t in unread if t not in self._is_frequent and t not in tokens and t < len(self._table)]
        if rare is None or new:
            kept = list(tokens | dict.fromkeys(new))[-_MOST_RARE:]
            ids, device = torch.tensor(kept, dtype=torch.int64), self._ops.device
            token_ids = torch.cat([self._frequent, ids.to(device)])
            rare = _Rare(0, dict.fromkeys(kept), token_ids, self._table[ids].to(device, torch.float32))
            self._rare[request.id] = rare
        rare.num_read = len(request.tokens)
        return rare
