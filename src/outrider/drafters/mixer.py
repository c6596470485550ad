"""Turns several drafters' opinions into one calibrated distribution.

A token's score is a weighted sum of its log-probabilities, and "none of these" has a score too. The weights are learned
from the tokens that the target emits. So a timid drafter is sharpened, two that agree reinforce each other, and one
that knows nothing is soon ignored.
"""

import math
from collections.abc import Mapping
from operator import mul

from outrider.drafters.draft_probs import DraftProbs

_NONE = -1
_RATE = 0.25
_MEMORY = 0.997  # of past gradients, for each example
_LEAST_WEIGHT, _MOST_WEIGHT = 0.02, 4.0


class LogLinearMixer:
    def __init__(self) -> None:
        self._voices: dict[tuple[int, ...], _Weights] = {}  # for each set of drafters that can speak together

    def ranked(self, opinions: Mapping[int, DraftProbs]) -> list[tuple[float, int]]:
        weights, evidence = self._evidence(opinions)
        probs = weights.probs(evidence)
        del probs[_NONE]
        # The sort is stable, so equal chances keep the drafter's own order.
        return sorted(((prob, token) for token, prob in probs.items()), key=lambda entry: -entry[0])

    def learn(self, opinions: Mapping[int, DraftProbs], token: int) -> None:
        weights, evidence = self._evidence(opinions)
        weights.learn(evidence, token if token in evidence else _NONE)

    def _evidence(self, opinions: Mapping[int, DraftProbs]) -> tuple["_Weights", dict[int, list[float]]]:
        """For each token and for none: 1 if it is none, then its log-probability by each drafter."""
        speakers = tuple(sorted(number for number, opinion in opinions.items() if opinion))
        if speakers not in self._voices:
            self._voices[speakers] = _Weights(len(speakers))
        evidence = {token: [0.0] for number in speakers for token in opinions[number]}
        doubt = 2e-3 if len(speakers) > 1 else 1e-9  # no drafter has a veto
        none = [1.0]
        for number in speakers:
            opinion = opinions[number]
            rest = max(1 - sum(opinion.values()), 0)
            unlisted = math.log(0.3 * min(rest, *opinion.values()) + doubt)
            for token, row in evidence.items():
                row.append(math.log(opinion[token] + doubt) if token in opinion else unlisted)
            none.append(math.log(rest + doubt))
        evidence[_NONE] = none
        return self._voices[speakers], evidence


class _Weights:
    def __init__(self, num_speakers: int) -> None:
        self._values = [0.0] + [min(1.0, 1.2 / num_speakers) for _ in range(num_speakers)]
        self._squares = [4.0] * len(self._values)

    def probs(self, evidence: dict[int, list[float]]) -> dict[int, float]:
        scores = [sum(map(mul, self._values, row)) for row in evidence.values()]
        top = max(scores)
        shares = [math.exp(score - top) for score in scores]
        total = sum(shares)
        return {token: share / total for token, share in zip(evidence, shares, strict=True)}

    def learn(self, evidence: dict[int, list[float]], token: int) -> None:
        probs = self.probs(evidence).values()
        for index, column in enumerate(zip(*evidence.values(), strict=True)):
            gradient = evidence[token][index] - sum(map(mul, probs, column))
            self._squares[index] = _MEMORY * self._squares[index] + gradient * gradient + 0.01
            value = self._values[index] + _RATE * gradient / math.sqrt(self._squares[index])
            self._values[index] = min(max(value, _LEAST_WEIGHT), _MOST_WEIGHT) if index else min(max(value, -6), 12)
