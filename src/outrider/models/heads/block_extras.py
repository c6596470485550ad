"""What DSpark and DFlash2 add to a DFlash head.

A block predicts its slots independently. Both rescore a slot's likeliest tokens by the token before, which costs no
pass, so each node of a tree gets probabilities of its own. DFlash2 also convolves along the block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from outrider.config import checks
from outrider.models.decoder import WeightReader
from outrider.models.heads.head_config import Config, Shapes, architectures, first, section, switch
from outrider.models.spec import DecoderSpec
from outrider.ops import Ops

_MARKOV_CANDIDATES = 256  # Scoring a whole vocabulary would read as much for each node as a pass of a small model does.
_CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")


class Rescored(NamedTuple):
    logits: Tensor  # [candidates]
    confidence: float | None = None  # that the slot's draft is accepted


class Rescorer(Protocol):
    num_candidates: int

    def __call__(self, hidden: Tensor, logits: Tensor, columns: Tensor, tokens: Sequence[int]) -> Rescored:
        """`tokens` are the anchor and a path. `logits` are the next slot's, at `columns`. `hidden` is all slots'."""


@dataclass(frozen=True)
class BlockExtras:
    """Their settings. `name` is "DSpark" or "DFlash2"."""

    name: str
    shapes: Shapes
    top_k: int
    kernel_size: int = 0

    @classmethod
    def read(
        cls, config: Config, tensors: Sequence[str], decoder: DecoderSpec, draft_size: int
    ) -> "BlockExtras | None":
        settings, width = config | section(config, "dflash_config"), decoder.hidden_size
        labels = (
            f"{architectures(config)} {config.get('speculators_model_type')} {settings.get('projector_type')}".lower()
        )
        if "dflash2" in labels or settings.get("conv_group_size"):
            defaults = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
            size, group, rank, top_k = (
                checks.integer(key, settings.get(key, usual), 1) for key, usual in defaults.items()
            )
            if width % group:
                raise checks.invalid("conv_group_size", f"a divisor of the hidden size {width}", group)
            shapes: Shapes = {"candidate_selector.hidden_projection.weight": (rank, width)}
            shapes |= {name + ".weight" * (name not in tensors): (decoder.vocab_size, rank) for name in _CODEBOOKS}
            for name in (
                f"layers.{index}.{part}_conv" for index in range(decoder.num_layers) for part in ("attention", "mlp")
            ):
                shapes[f"{name}.base_kernel"] = (2, size, width)
                shapes[f"{name}.kernel_projection.weight"] = (2 * size * width // group, width)
            return cls("DFlash2", shapes, top_k, size)
        if "dspark" not in labels and not settings.get("markov_rank"):
            return None
        rank = checks.integer(
            "markov_rank", settings.get("markov_rank", 256 * ("markov_head.markov_w1.weight" in tensors)), 0
        )
        kind = checks.choice(
            "markov_head_type", first(settings.get("markov_head_type"), "vanilla"), ("vanilla", "gated", "rnn")
        )
        layers = {"markov_head.markov_w1": (decoder.vocab_size, rank), "markov_head.markov_w2": (draft_size, rank)}
        biased = {"gated": {"markov_head.gate_proj": (rank, width + rank)}}.get(kind, {})
        biased |= {"markov_head.joint_proj": (3 * rank, width + 2 * rank)} if kind == "rnn" else {}
        layers, biased = (layers, biased) if rank else ({}, {})
        if "confidence_head.proj.weight" in tensors:
            with_markov = switch("confidence_head_with_markov", settings, default="speculators_model_type" in config)
            biased["confidence_head.proj"] = (1, width + rank * with_markov)
        shapes = {f"{name}.weight": shape for name, shape in (layers | biased).items()}
        return cls("DSpark", shapes | {f"{name}.bias": shape[:1] for name, shape in biased.items()}, _MARKOV_CANDIDATES)

    def rescorer(self, reader: WeightReader, token_ids: Tensor | None) -> Rescorer:
        weights = {name: reader.tensor(name) for name in self.shapes if not name.startswith("layers.")}
        weights = {
            name.removesuffix(".weight").removeprefix("markov_head."): values for name, values in weights.items()
        }
        return _Selector(weights, self.top_k, token_ids) if self.name == "DFlash2" else _Markov(weights, self.top_k)


class _Selector:
    def __init__(self, weights: dict[str, Tensor], top_k: int, token_ids: Tensor | None) -> None:
        self.num_candidates, (self._before, after) = top_k, (weights[name] for name in _CODEBOOKS)
        self._after = after if token_ids is None else after[token_ids]
        self._projection = weights["candidate_selector.hidden_projection"].float()

    def __call__(self, hidden: Tensor, logits: Tensor, columns: Tensor, tokens: Sequence[int]) -> Rescored:
        query = self._before[tokens[-1]].float() * (self._projection @ hidden[len(tokens) - 1])
        return Rescored(logits + self._after[columns].float() @ query)


class _Markov:
    def __init__(self, weights: dict[str, Tensor], top_k: int) -> None:
        self.num_candidates = top_k
        self._weights = {name: values if "markov_w" in name else values.float() for name, values in weights.items()}

    def __call__(self, hidden: Tensor, logits: Tensor, columns: Tensor, tokens: Sequence[int]) -> Rescored:
        weights, own = self._weights, hidden[len(tokens) - 1]
        features = own
        if "markov_w1" in weights:
            latent = before = weights["markov_w1"][tokens[-1]].float()
            features = torch.cat([own, before])
            if "gate_proj" in weights:
                latent = before * self._layer("gate_proj", features).sigmoid()
            state = torch.zeros_like(before)
            for token, slot in zip(tokens, hidden, strict=False) if "joint_proj" in weights else ():
                inputs = torch.cat([state, weights["markov_w1"][token].float(), slot])
                gate, update, output = self._layer("joint_proj", inputs).chunk(3)
                state, latent = torch.lerp(update.tanh(), state, gate.sigmoid()), output.tanh()
            logits = logits + weights["markov_w2"][columns].float() @ latent
        if (head := weights.get("confidence_head.proj")) is None:
            return Rescored(logits)
        return Rescored(logits, float(self._layer("confidence_head.proj", features[: head.shape[1]]).sigmoid()))

    def _layer(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self._weights[name], self._weights[f"{name}.bias"])


class BlockConvolution:
    """Two causal convolutions along a block, around attention or an MLP. Each row's input adds to both kernels."""

    def __init__(self, ops: Ops, reader: WeightReader, name: str, block_size: int) -> None:
        self._ops, self._block_size = ops, block_size
        self._base, self._projection = (
            reader.tensor(f"{name}.base_kernel").float(),
            reader.linear(f"{name}.kernel_projection"),
        )

    def kernels(self, x: Tensor) -> Tensor:
        """[2, blocks, slots, offsets, hidden]"""
        (_, size, width), own = self._base.shape, self._ops.linear(x, self._projection)
        own = own.view(-1, self._block_size, 2, size, own.shape[1] // (2 * size))
        return (own.repeat_interleave(width // own.shape[-1], -1) + self._base).movedim(2, 0)

    def __call__(self, x: Tensor, kernel: Tensor) -> Tensor:
        blocks, size = x.view(-1, self._block_size, x.shape[1]), kernel.shape[2]
        earlier = pad(blocks, (0, 0, size - 1, 0)).unfold(1, size, 1).flip(-1).transpose(2, 3)
        return (earlier * kernel).sum(2).view(x.shape).contiguous()
