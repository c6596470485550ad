"""Heads that draft one level a pass: EAGLE (whose checkpoints EAGLE-2 shares) and EAGLE-3."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.models.heads.design import Eagle3Design, EagleDesign
from outrider.models.heads.parts import Head, Wiring
from outrider.models.reader import WeightReader


class StepHead(ABC):
    """The row at slot i pairs token i with the target's state at i - 1, so slot 0 stays empty (`Segment.floor`)."""

    taps: tuple[int, ...]
    token_ids: Tensor | None
    streamed_bytes: int

    @abstractmethod
    def features(self, tapped: Tensor) -> Tensor:
        """From the target's [rows, taps, hidden] states to [rows, width] features."""

    @abstractmethod
    def forward(self, batch: Batch, features: Tensor, cache: Cache) -> Tensor:
        """Run rows of target token ids with their features, which stay as they are, and cache keys and values."""

    @abstractmethod
    def feedback(self, y: Tensor) -> Tensor:
        """The features for the children of these rows. It may be `y` itself."""

    def at_depths(self, y: Tensor, depths: Sequence[int] | Tensor) -> Tensor:
        """What `logits` takes, for rows that lie this far below the root."""
        return y

    @abstractmethod
    def logits(self, y: Tensor) -> Tensor:
        """[rows, draft vocabulary]"""


class EagleHead(Head, StepHead):
    def __init__(self, design: EagleDesign, reader: WeightReader, wiring: Wiring) -> None:
        norms = [None, *["input_layernorm"] * (len(design.prefixes) - 1)]
        super().__init__(wiring, list(map(reader.layer, design.prefixes, design.decoder.windows, norms)))
        self._fc = reader.linear("fc")
        self.streamed_bytes += self._fc.data.nbytes

    def features(self, tapped: Tensor) -> Tensor:
        return self._wiring.target_norm(tapped[:, 0])

    def forward(self, batch: Batch, features: Tensor, cache: Cache) -> Tensor:
        joined = torch.cat([self._embed(batch), features], dim=1)
        return self._run_layers(self._ops.linear(joined, self._fc), batch, cache)

    def feedback(self, y: Tensor) -> Tensor:
        return y

    def logits(self, y: Tensor) -> Tensor:
        return self._logits(y, None)


class Eagle3Head(Head, StepHead):
    def __init__(self, design: Eagle3Design, reader: WeightReader, wiring: Wiring) -> None:
        norms = [None, *design.input_norms]
        super().__init__(wiring, list(map(reader.layer, design.prefixes, design.decoder.windows, norms)))
        self._fc = reader.linear("fc") if design.fuses_taps else None
        self._joint_norm = reader.norm("input_norm") if design.norm_before_fc else None
        self._tap_norms = [reader.norm(name) for name in design.tap_norms]
        self._token_norm = reader.norm(f"{design.prefixes[0]}.input_layernorm")
        self._feature_norm = reader.norm(f"{design.prefixes[0]}.hidden_norm")
        self._norm_before_residual = design.norm_before_residual
        self._head_norm = reader.norm("norm") if design.norm_before_head else None
        self._feedback_norm = self._head_norm if design.norm_feedback else None

    def features(self, tapped: Tensor) -> Tensor:
        if self._fc is None:
            return self._wiring.target_norm(tapped[:, 0])
        joined = tapped.flatten(1).contiguous()
        if not self._tap_norms:
            return self._ops.linear(joined, self._fc, self._joint_norm)
        if self._joint_norm is not None:
            joined = self._norm(joined, self._joint_norm)
        parts = map(self._norm, joined.chunk(len(self._tap_norms), dim=1), self._tap_norms)
        return self._ops.linear(torch.cat(list(parts), dim=1), self._fc)

    def forward(self, batch: Batch, features: Tensor, cache: Cache) -> Tensor:
        normed = self._norm(features, self._feature_norm)
        joined = torch.cat([self._norm(self._embed(batch), self._token_norm), normed], dim=1)
        stream = normed if self._norm_before_residual else features.clone(memory_format=torch.contiguous_format)
        return self._run_layers(stream, batch, cache, joined)

    def feedback(self, y: Tensor) -> Tensor:
        return y if self._feedback_norm is None else self._norm(y, self._feedback_norm)

    def logits(self, y: Tensor) -> Tensor:
        return self._logits(y, self._head_norm)
