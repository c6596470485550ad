"""Whether one run of hits is better than another by more than chance."""

from collections.abc import Sequence
from math import hypot, sqrt
from typing import NamedTuple

Hits = Sequence[Sequence[bool]]  # for each answer, whether each first draft was right

_BLOCK = 8  # tokens; neighbours are right or wrong together, so they are not separate evidence
_STANDARD_ERRORS = 3  # among a dozen useless trials, one passes in under 2% of checks
_LEAST_PAIRED_GAIN, _LEAST_UNPAIRED_GAIN = 0.05, 0.10  # other text is easier or harder for any drafter


class Evidence(NamedTuple):
    before: float
    after: float
    num_drafts: int
    helps: bool


def paired(before: Hits, after: Hits) -> Evidence | None:
    """For guesses at the same tokens."""
    if not (count := _count(before)):
        return None
    changes = [[new - old for old, new in zip(*both, strict=True)] for both in zip(before, after, strict=True)]
    independent = sqrt(sum(abs(change) for answer in changes for change in answer)) / count
    error = max(_error(changes), independent)
    return _judge(before, after, error, _LEAST_PAIRED_GAIN)


def unpaired(before: Hits, after: Hits) -> Evidence | None:
    if not (_count(before) and _count(after)):
        return None
    pooled = _mean([*before, *after])
    independent = sqrt(pooled * (1 - pooled) * (1 / _count(before) + 1 / _count(after)))
    return _judge(before, after, max(hypot(_error(before), _error(after)), independent), _LEAST_UNPAIRED_GAIN)


def _judge(before: Hits, after: Hits, error: float, least_gain: float) -> Evidence:
    old, new = _mean(before), _mean(after)
    return Evidence(old, new, _count(after), new - old >= max(least_gain, _STANDARD_ERRORS * error))


def _count(answers: Sequence[Sequence[int]]) -> int:
    return sum(map(len, answers))


def _mean(answers: Sequence[Sequence[int]]) -> float:
    return sum(map(sum, answers)) / _count(answers)


def _error(answers: Sequence[Sequence[int]]) -> float:
    """The mean's standard error, with each block as one observation."""
    mean = _mean(answers)
    blocks = [answer[start : start + _BLOCK] for answer in answers for start in range(0, len(answer), _BLOCK)]
    return sqrt(sum((sum(block) - mean * len(block)) ** 2 for block in blocks)) / _count(answers)
