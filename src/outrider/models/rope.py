"""Rotary position embeddings: the settings in a config, and the frequencies they give."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from outrider.config import checks

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MAX_POSITIONS = 2**63 - 1

_EXTREME = 1e12  # no model has a scaling setting near this or its inverse, and beyond them floats can overflow


@dataclass(frozen=True)
class RopeSpec:
    """The settings of RoPE over a whole head, where element i is rotated together with element i + head_dim / 2."""

    head_dim: int
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0  # by how much the slowest frequencies are slowed
    attention_factor: float = 1.0  # multiplies cos and sin
    original_positions: int = 0  # llama3 and yarn: the context before it was extended
    # llama3 and yarn: a frequency that turns fewer than slow_turns times in the original context is slowed by the
    # whole factor, one that turns more than fast_turns times is kept, and those between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True  # yarn: widen the blended range to whole indices

    @classmethod
    def from_config(cls, config: dict[str, Any], head_dim: int) -> Self:
        """Read `rope_theta` with `rope_scaling`, or `rope_parameters`, with Transformers' precedence."""
        settings = _settings(config)
        kind = settings.get("rope_type", settings.get("type", "default"))
        if kind not in ROPE_TYPES:
            raise ValueError(f"RoPE type {kind!r} is not supported; use a model with one of {', '.join(ROPE_TYPES)}")
        if settings.get("partial_rotary_factor", 1) != 1:
            raise ValueError(
                f"partial_rotary_factor {settings['partial_rotary_factor']!r} is not supported; "
                "use a model that rotates the whole head"
            )
        spec = cls(head_dim, checks.positive("rope_theta", settings.get("rope_theta", cls.theta)), kind)
        if kind == "default":
            return spec
        if kind == "linear":
            return replace(spec, factor=_positive(settings, "factor"))
        positions = config.get("max_position_embeddings")
        key = "original_max_position_embeddings"
        original = checks.integer(key, config.get(key) or settings.get(key, positions), 1, MAX_POSITIONS)
        spec = replace(spec, original_positions=original)
        return spec._with_llama3(settings) if kind == "llama3" else spec._with_yarn(settings, positions)

    def _with_llama3(self, settings: dict[str, Any]) -> Self:
        slow, fast = _positive(settings, "low_freq_factor"), _positive(settings, "high_freq_factor")
        if fast < slow:
            raise checks.invalid("RoPE's high_freq_factor", f"at least low_freq_factor ({slow})", fast)
        return replace(self, factor=_positive(settings, "factor"), slow_turns=slow, fast_turns=fast)

    def _with_yarn(self, settings: dict[str, Any], positions: object) -> Self:
        if self.theta <= 1:
            raise checks.invalid("rope_theta", "above 1 for yarn", self.theta)
        if "factor" in settings:
            factor = _positive(settings, "factor")
        else:
            factor = checks.integer("max_position_embeddings", positions, 1, MAX_POSITIONS) / self.original_positions
        return replace(
            self,
            factor=factor,
            attention_factor=_yarn_attention_factor(settings, factor),
            slow_turns=_positive(settings, "beta_slow") if settings.get("beta_slow") else self.slow_turns,
            fast_turns=_positive(settings, "beta_fast") if settings.get("beta_fast") else self.fast_turns,
            truncate=checks.flag("RoPE's truncate", settings.get("truncate", True)),
        )

    def over(self, share: object) -> Self:
        """RoPE over only the first part of a head. `head_dim` is then that part's width."""
        if share == 1:
            return self
        width = int(self.head_dim * checks.number("partial_rotary_factor", share, 0, 1))
        if width % 2 or not width or self.attention_factor != 1:
            raise checks.invalid("partial_rotary_factor", "1 with yarn, and else give an even width", share)
        return replace(self, head_dim=width)

    def usable_positions(self, max_position_embeddings: int) -> int:
        """The context length after scaling. A llama3 config already states the extended length."""
        if self.kind == "linear":
            return int(max_position_embeddings * self.factor)
        if self.kind == "yarn":
            return round(self.original_positions * self.factor)
        return max_position_embeddings

    def inverse_frequencies(self) -> torch.Tensor:
        """Radians per position: float32 [head_dim // 2].

        Each step rounds to float32 as in Transformers, since the position multiplies any error in the last bit.
        """
        periods = self.theta ** (torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim)
        plain = 1.0 / periods
        if self.kind == "yarn":
            kept = 1 - self._yarn_ramp()
            return 1.0 / (self.factor * periods) * (1 - kept) + plain * kept
        if self.kind == "llama3":
            turns = self.original_positions / (2 * math.pi / plain)
            kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).nan_to_num(1.0).clamp(0, 1)
            return (1 - kept) * plain / self.factor + kept * plain
        return plain / self.factor

    def _yarn_ramp(self) -> torch.Tensor:
        """For each frequency, from 0 (kept) to 1 (slowed by the whole factor)."""
        first, last = (
            self.head_dim * math.log(self.original_positions / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.head_dim - 1)
        indices = torch.arange(self.head_dim // 2, dtype=torch.float32)
        return ((indices - first) / (last - first or 0.001)).clamp(0, 1)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings of either spelling as one flat dict, without nulls."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, dict):
        raise checks.invalid(key, "a JSON object", nested)
    if any(isinstance(value, dict) for value in nested.values()):
        raise ValueError(f"{key} differs by layer type, which is not supported; use a model with one RoPE setting")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    return {name: value for source in (outer, nested) for name, value in source.items() if value is not None}


def _positive(settings: dict[str, Any], key: str) -> float:
    if key not in settings:
        raise ValueError(f"the RoPE scaling settings lack {key!r}; add it to rope_scaling or rope_parameters")
    value = checks.positive(f"RoPE's {key}", settings[key])
    if not 1 / _EXTREME <= value <= _EXTREME:
        raise checks.invalid(f"RoPE's {key}", f"from {1 / _EXTREME:g} to {_EXTREME:g}", value)
    return value


def _yarn_attention_factor(settings: dict[str, Any], factor: float) -> float:
    if "attention_factor" in settings:
        return _positive(settings, "attention_factor")

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0

    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(_positive(settings, "mscale")) / gain(_positive(settings, "mscale_all_dim"))
    return gain(1.0)
