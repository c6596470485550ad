"""The head that is being trained: the engine's own `Eagle3Head`, on a differentiable back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from outrider.interfaces import Model
from outrider.models.decoder import WeightReader
from outrider.models.heads.head_config import Eagle3Config
from outrider.models.heads.head_source import EMBEDDING
from outrider.models.heads.modules import Eagle3Head, TargetBinding
from outrider.models.spec import DecoderSpec
from outrider.ops import Norm, PackedLinear
from outrider.ops.reference import ReferenceOps

# The target's channels differ in size by orders of magnitude. fc learns on standardised ones, and their fixed scales
# are folded into it, so that no layout needs a switch for them.
INPUT_SCALES = "input_scales"


@dataclass(frozen=True)
class TrainingBatch:
    """Stands in for a `Batch`. Each row lies `depth` drafts below the row that read the target's state `anchors`."""

    tokens: Tensor
    anchors: Tensor
    depth: int
    counts: list[int]  # of each text's rows, which lie together
    floors: tuple[()] = ()
    tensors: tuple[()] = ()

    @property
    def positions(self) -> Tensor:
        return self.anchors + self.depth + 1

    def embed_images(self, embeddings: Tensor) -> Tensor:
        return embeddings


@dataclass
class _Layer:
    """Stands in for `KvHeads`: for each pass so far, its rows and each text's keys and values."""

    data: range  # only its length, the number of heads, is read
    head_dim: int
    passes: list[tuple[TrainingBatch, Sequence[Tensor], Sequence[Tensor]]] = field(default_factory=list)


class TrainingCache:
    """Stands in for a `Cache`."""

    def __init__(self, decoder: DecoderSpec) -> None:
        self.layers = [_Layer(range(decoder.num_kv_heads), decoder.head_dim) for _ in range(decoder.num_layers)]
        self.tapes = None


class TrainingOps(ReferenceOps):
    """The reference ops, with attention that keeps its keys in the graph."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        data = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        bias = torch.cat(list(biases)) if biases else None
        return PackedLinear(data, bias, "float32", data.shape[1], len(data) // (1 + gated), gated)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], *norm)

    def rope_angles(self, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        return super().rope_angles(positions, frequencies.to(positions.device), factor)

    def store(self, keys: Tensor, values: Tensor, batch: Any, kv: Any) -> None:
        kv.passes.append((batch, keys.split(batch.counts), values.split(batch.counts)))

    def attend(self, queries: Tensor, batch: Any, kv: Any, scale: float, window: int, *_: Any, **__: Any) -> Tensor:
        """A row sees the rows of depth 0 up to its anchor, and the drafts on its own path."""
        outputs = []
        anchors = [rows.anchors.split(rows.counts) for rows, _, _ in kv.passes]
        for text, own in enumerate(queries.split(batch.counts)):
            if not len(own):
                continue
            masks = []
            for (rows, _, _), theirs in zip(kv.passes, anchors, strict=True):
                ahead = anchors[-1][text][:, None] - theirs[text]
                mask = ahead == 0 if rows.depth else ahead >= 0
                masks.append(mask & (ahead + batch.depth - rows.depth < window) if window else mask)
            keys, values = (torch.cat([one[part][text] for one in kv.passes]) for part in (1, 2))
            query, key, value = (x.unflatten(1, (-1, kv.head_dim)).transpose(0, 1)[None] for x in (own, keys, values))
            attended = functional.scaled_dot_product_attention(
                query, key, value, torch.cat(masks, dim=1), scale=scale, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)


@dataclass
class Student:
    design: Eagle3Config
    weights: dict[str, Tensor]  # float32; those that learn require gradients
    token_ids: Tensor | None
    target: Model  # on the weights' device

    def __post_init__(self) -> None:
        self.set_vocabulary(self.token_ids)

    def set_vocabulary(self, token_ids: Tensor | None) -> None:
        self.token_ids, vocab_size = token_ids, self.design.decoder.vocab_size
        ids = torch.arange(vocab_size) if token_ids is None else token_ids.cpu()
        self.target_ids = ids.to(self.device)
        # The table has an extra entry, so that the -1 that pads a top-k list also maps to no draft id.
        self.draft_ids = torch.full((vocab_size + 1,), -1).index_copy_(0, ids, torch.arange(len(ids))).to(self.device)

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    @property
    def tensors(self) -> list[str]:
        return [name for name in self.weights if name != INPUT_SCALES]

    def load(self, name: str) -> Tensor:
        """A tensor as the engine reads it."""
        weight = self.weights[name]
        return weight * self.weights.get(INPUT_SCALES, 1) if name == "fc.weight" else weight

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors as the head's checkpoint holds them, in bfloat16."""
        return {name: self.load(name).detach().bfloat16() for name in self.tensors}

    def as_stored(self) -> Self:
        """A copy with the checkpoint's rounded weights, which are the ones that an engine drafts with."""
        return replace(self, weights={name: tensor.float() for name, tensor in self.stored_tensors().items()})

    def head(self) -> Eagle3Head:
        """Build the head on the current weights. Its autograd graph serves one backward pass."""
        design, ops, table = self.design, TrainingOps(self.device), self.weights.get(EMBEDDING)
        reader = WeightReader(self, design.decoder, ops, "float32")
        wiring = TargetBinding(
            ops=ops,
            taps=design.taps,
            rope=design.decoder.rope,
            head_dim=design.decoder.head_dim,
            token_ids=self.token_ids,
            embed=_frozen(self.target.embed) if table is None else table.__getitem__,
            lm_head=reader.linear("lm_head"),
            logit_scale=design.logit_scale,
            target_norm=_frozen(self.target.final_norm),
        )
        return Eagle3Head(design, reader, wiring)


def _frozen(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return torch.no_grad()(lambda x: function(x).float())
