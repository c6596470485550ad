"""How to quantise a layer that reads a norm's output, chosen from its rounding error on probe inputs.

The error grows where large inputs meet columns that add little to the result, since every weight of a group gets the
same noise. GPT-2's LM head is such a layer: a few inputs are hundreds of times the others, and their columns are
nearly constant. The measurement needs no data, and rounds in torch on the CPU, so no back end or kernel set changes it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.ops.interface import GROUP, INTEGER_TYPES, Ops, PackedLinear
from outrider.ops.quantize import balance_of, head_type, int8_grid
from outrider.ops.stored import dense, warn_once

_NUM_PROBES = 16
_LAYER_ROWS, _HEAD_ROWS = 64, 256  # the rows that are measured
_LEAST_ROWS = 32  # Fewer say too little about the columns.
# Errors are relative to the result, in int8. Gaussian weights and inputs give 0.0085, and int4 is ten times as coarse.
_HARMFUL = 0.025
_HARMFUL_AT_TWICE_THE_SIZE = 0.05  # An int8 head with this error is worth 16 bits.
_LEAST_GAIN = 1.25  # Rescaling must divide the error by this.
_EXPONENTS = (-4, 8)  # of the factors that rescale columns


class NormOutput(NamedTuple):
    """What the norm before a layer does to normalised values."""

    gain: Tensor
    bias: Tensor | float = 0.0


class WeightChoice(NamedTuple):
    weight_type: str
    factors: Tensor | None = None  # [inputs] powers of two, which multiply the columns and divide the inputs
    is_widened: bool = False

    def pack(
        self, ops: Ops, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        if self.is_widened:
            warn_once(
                f"a layer of {parts[0].shape[1]} inputs and {sum(map(len, parts))} outputs is kept in "
                f"{self.weight_type}, since fewer bits would spoil it; it takes twice its planned memory"
            )
        if self.factors is None:
            return ops.pack(parts, self.weight_type, biases, gated)
        scaled = [values * self.factors.to(values) for values in map(dense, parts)]
        weights = ops.pack(scaled, self.weight_type, biases, gated)
        assert weights.input_scales is not None
        return replace(weights, input_scales=weights.input_scales / self.factors.to(weights.input_scales))


def choose(parts: Sequence[Tensor], weight_type: str, norm: NormOutput | None, is_head: bool = False) -> WeightChoice:
    """Keep the type if its error is ordinary. Otherwise rescale the columns, which is free, or failing that add bits.

    `parts` are those of `Ops.pack`, but whole, so that all ranks choose alike. Only an LM head goes beyond int8.
    """
    weight_type = head_type(weight_type) if is_head else weight_type
    if weight_type not in INTEGER_TYPES or (norm is None and not is_head) or len(parts[-1]) < _LEAST_ROWS:
        return WeightChoice(weight_type)
    last = _sampled(parts[-1], is_head)
    probes, sizes = _probes(last, norm or NormOutput(torch.ones(())), is_head)
    if not _error([last], probes, is_head) > _HARMFUL:  # A matrix of zeros gives NaN.
        return WeightChoice(weight_type)
    samples = [*(_sampled(part, is_head) for part in parts[:-1]), last]
    factors = _factors(sizes, torch.cat(samples))
    plain = _error(samples, probes, is_head)
    rescaled = _error([sample * factors for sample in samples], probes / factors, is_head)
    error, kept = (rescaled, factors) if _LEAST_GAIN * rescaled < plain else (plain, None)
    if is_head and error > _HARMFUL_AT_TWICE_THE_SIZE:
        return WeightChoice("bfloat16" if parts[-1].dtype == torch.bfloat16 else "float16", is_widened=True)
    if weight_type == "int4" and error > _HARMFUL:
        return WeightChoice("int8", kept, is_widened=True)
    return WeightChoice(weight_type, kept)


def _sampled(matrix: Tensor, is_head: bool) -> Tensor:
    step = max(len(matrix) // (_HEAD_ROWS if is_head else _LAYER_ROWS), 1)
    return dense(matrix.detach()[::step]).cpu().float().contiguous()


def _probes(sample: Tensor, norm: NormOutput, is_head: bool) -> tuple[Tensor, Tensor]:
    """[probes, inputs] random outputs of the norm, and each input's usual size.

    As in `balance_of`, a column that matters little is taken for the trace of a large normalised value, which cannot
    exceed the root of the width. A softmax ignores what all rows share, so a head's columns count about their means.
    """
    width = sample.shape[1]
    effects = _lengths(sample - sample.double().mean(0) if is_head else sample)
    spreads = (effects.median() / effects).nan_to_num(1.0).clamp(1, width**0.5) * norm.gain.detach().cpu()
    return (_noise(width) * spreads + norm.bias).float(), (spreads.square() + norm.bias**2).sqrt()


def _factors(input_sizes: Tensor, sample: Tensor) -> Tensor:
    """Those that make each column as large as its input, which gives the least noise. They scale any float exactly."""
    exponents = (input_sizes / _lengths(sample)).log2() / 2
    return (exponents - exponents.nanmedian()).nan_to_num(0.0).round().clamp(*_EXPONENTS).exp2().float()


def _error(samples: Sequence[Tensor], probes: Tensor, is_head: bool) -> float:
    """The greatest relative error among a layer's parts, with both sides rounded as `Ops.pack` and `Ops.linear` do."""
    balance = balance_of(samples[-1])
    inputs, errors = _rounded(probes / balance, True) / GROUP, []
    for sample in samples:
        exact = probes @ sample.T
        signal = exact - exact.mean(1, keepdim=True) if is_head else exact
        errors.append(float((inputs @ _rounded(sample * balance, False).T - exact).norm() / signal.norm()))
    return max(errors)


def _rounded(x: Tensor, is_activation: bool) -> Tensor:
    levels, steps = int8_grid(x, is_activation)
    return (levels * steps).flatten(1)


def _lengths(sample: Tensor) -> Tensor:
    return sample.double().square().sum(0).sqrt()


@cache
def _noise(width: int) -> Tensor:
    return torch.randn(_NUM_PROBES, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
