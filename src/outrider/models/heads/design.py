"""What a head computes, in one form for all checkpoint layouts."""

from dataclasses import dataclass

from torch import Tensor

from outrider.models.spec import DecoderSpec

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Design:
    """Strings name the checkpoint's modules."""

    layout: str
    decoder: DecoderSpec
    taps: tuple[int, ...]
    guessed_taps: bool = False  # the layout normally records them, and this checkpoint does not
    prefixes: tuple[str, ...]  # one for each layer
    shapes: Shapes  # every tensor but the embedding, the LM head and the vocabulary map
    logit_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class EagleDesign(Design):
    pass


@dataclass(frozen=True, kw_only=True)
class Eagle3Design(Design):
    input_norms: tuple[str, ...]  # of the layers after the first
    fuses_taps: bool  # otherwise the feature is the target's last state, after its final norm
    norm_before_fc: bool
    tap_norms: tuple[str, ...]
    norm_before_residual: bool
    norm_before_head: bool
    norm_feedback: bool


@dataclass(frozen=True, kw_only=True)
class DFlashDesign(Design):
    block_size: int
    mask_token: int
    mask_embedding: Tensor | None
    sample_from_anchor: bool
    both_ways: tuple[bool, ...]  # for each layer
