"""The benchmark's arithmetic. A figure that the runs cannot support is None."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider.results import Metrics

_NUM_RESAMPLES = 2000
_LEAST_LOOP = 32  # tokens
_LONGEST_PERIOD = 256


class Answer(NamedTuple):
    token_ids: list[int]
    metrics: Metrics


class Timing(NamedTuple):
    """The same work on both sides: one prompt's decoding, or one group from start to end."""

    plain_tokens: int
    plain_seconds: float
    speculative_tokens: int
    speculative_seconds: float


@dataclass(frozen=True)
class Pair:
    """One prompt, answered both ways."""

    line: int
    task: str
    num_prompt_tokens: int
    plain: Answer
    speculative: Answer
    loops: bool

    @property
    def identical(self) -> bool:
        return self.plain.token_ids == self.speculative.token_ids

    @property
    def timing(self) -> Timing:
        """The first token comes from the prefill, so it is not counted."""
        return Timing(
            len(self.plain.token_ids) - 1,
            self.plain.metrics.decode_seconds,
            len(self.speculative.token_ids) - 1,
            self.speculative.metrics.decode_seconds,
        )


def loops(tokens: Sequence[int]) -> bool:
    """Whether a passage is followed at once by a whole copy of itself, and the copying lasts 32 tokens or more."""
    for period in range(1, min(len(tokens) // 2, _LONGEST_PERIOD) + 1):
        run, enough = 0, max(period, _LEAST_LOOP)
        for earlier, later in zip(tokens, tokens[period:], strict=False):
            run = run + 1 if earlier == later else 0
            if run >= enough:
                return True
    return False


def summarise(pairs: Sequence[Pair], groups: Sequence[Timing] | None, *, first_tokens: bool) -> dict[str, Any]:
    """Speeds come from `groups` if given, and otherwise from the pairs that do not loop."""
    kept = [pair for pair in pairs if not pair.loops]
    timings = [pair.timing for pair in kept if pair.plain.metrics.num_steps] if groups is None else groups
    plain_speed, speculative_speed = _speeds(timings)
    return {
        "num_prompts": len(pairs),
        "num_looping": len(pairs) - len(kept),
        "identical": all(pair.identical for pair in pairs),
        "speedup": _speedup(timings),
        "speedup_interval": _interval(timings),
        "plain": _side([pair.plain for pair in kept], plain_speed, first_tokens),
        "speculative": _side([pair.speculative for pair in kept], speculative_speed, first_tokens),
    }


def plain_bytes_per_second(
    pairs: Sequence[Pair], weight_bytes: int, slot_bytes: int, windows: Sequence[int]
) -> float | None:
    """How fast plain decoding reads memory. `slot_bytes` is one token's KV in one layer; a window of 0 sees all."""
    kept = [pair for pair in pairs if not pair.loops]
    total = 0
    for pair in kept:
        for context in range(pair.num_prompt_tokens + 1, pair.num_prompt_tokens + len(pair.plain.token_ids)):
            total += weight_bytes + slot_bytes * sum(min(context, window or context) for window in windows)
    return quotient(total, sum(pair.plain.metrics.decode_seconds for pair in kept))


def quotient(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _side(answers: Sequence[Answer], speed: float | None, first_tokens: bool) -> dict[str, float | None]:
    num_steps = sum(answer.metrics.num_steps for answer in answers)
    waits = [answer.metrics.first_token_seconds for answer in answers]
    return {
        "tokens_per_second": speed,
        "tokens_per_step": quotient(sum(len(answer.token_ids) - 1 for answer in answers), num_steps),
        "rows_per_step": quotient(num_steps + sum(answer.metrics.num_draft_tokens for answer in answers), num_steps),
        "first_token_seconds": statistics.fmean(waits) if first_tokens and waits else None,
    }


def _speeds(timings: Sequence[Timing]) -> tuple[float | None, float | None]:
    if not timings:
        return None, None
    total = Timing(*map(sum, zip(*timings, strict=True)))
    return (
        quotient(total.plain_tokens, total.plain_seconds),
        quotient(total.speculative_tokens, total.speculative_seconds),
    )


def _speedup(timings: Sequence[Timing]) -> float | None:
    plain, speculative = _speeds(timings)
    return quotient(speculative, plain)


def _interval(timings: Sequence[Timing]) -> list[float] | None:
    """A 95% percentile bootstrap. Both sides of a timing are drawn together, since they met the same conditions."""
    if len(timings) < 2:
        return None
    draw = random.Random(0)
    samples = [_speedup(draw.choices(timings, k=len(timings))) for _ in range(_NUM_RESAMPLES)]
    known = [sample for sample in samples if sample is not None]
    if len(known) < 2:
        return None
    cuts = statistics.quantiles(known, n=40, method="inclusive")
    return [cuts[0], cuts[-1]]
