"""Mixes several drafters' probabilities into one calibrated distribution.

A token's score is a weighted sum of its log-probabilities, and "none of these" has a score too. The weights are learned
online from the tokens that the target emits. So an underconfident drafter is sharpened, two that agree reinforce each
other, and one that knows nothing is soon ignored.
"""

import math
from collections.abc import Mapping
from operator import mul

from outrider.drafters.draft_probs import DraftProbs

_NONE = -1  # stands for all tokens that no drafter lists
_LEARNING_RATE = 0.25
_DECAY = 0.997  # of the sums of squared gradients, at each update
_MIN_WEIGHT, _MAX_WEIGHT = 0.02, 4.0


class LogLinearMixer:
    def __init__(self) -> None:
        self._weights: dict[tuple[int, ...], _MixerWeights] = {}  # by the ids of the drafters that have candidates

    def ranked(self, inputs: Mapping[int, DraftProbs]) -> list[tuple[float, int]]:
        """(probability, token), likeliest first. The sort is stable, so ties keep the drafter's own order."""
        weights, features = self._features(inputs)
        probs = weights.probs(features)
        del probs[_NONE]
        return sorted(((prob, token) for token, prob in probs.items()), key=lambda entry: -entry[0])

    def update(self, inputs: Mapping[int, DraftProbs], token: int) -> None:
        weights, features = self._features(inputs)
        weights.update(features, token if token in features else _NONE)

    def _features(self, inputs: Mapping[int, DraftProbs]) -> tuple["_MixerWeights", dict[int, list[float]]]:
        """A candidate's features are a flag that marks `_NONE`, and then its log-probability by each drafter."""
        ids = tuple(sorted(drafter_id for drafter_id, probs in inputs.items() if probs))
        if ids not in self._weights:
            self._weights[ids] = _MixerWeights(len(ids))
        features = {token: [0.0] for drafter_id in ids for token in inputs[drafter_id]}
        smoothing = 2e-3 if len(ids) > 1 else 1e-9  # It keeps one drafter from ruling out another's token.
        none = [1.0]
        for drafter_id in ids:
            probs = inputs[drafter_id]
            remainder = max(1 - sum(probs.values()), 0)
            unlisted = math.log(0.3 * min(remainder, *probs.values()) + smoothing)
            for token, row in features.items():
                row.append(math.log(probs[token] + smoothing) if token in probs else unlisted)
            none.append(math.log(remainder + smoothing))
        features[_NONE] = none
        return self._weights[ids], features


class _MixerWeights:
    """A softmax regression, trained with RMSProp."""

    def __init__(self, num_drafters: int) -> None:
        self._values = [0.0] + [min(1.0, 1.2 / num_drafters) for _ in range(num_drafters)]
        self._squares = [4.0] * len(self._values)

    def probs(self, features: dict[int, list[float]]) -> dict[int, float]:
        scores = [sum(map(mul, self._values, row)) for row in features.values()]
        top = max(scores)
        shares = [math.exp(score - top) for score in scores]
        total = sum(shares)
        return {token: share / total for token, share in zip(features, shares, strict=True)}

    def update(self, features: dict[int, list[float]], token: int) -> None:
        probs = self.probs(features).values()
        for index, column in enumerate(zip(*features.values(), strict=True)):
            gradient = features[token][index] - sum(map(mul, probs, column))
            self._squares[index] = _DECAY * self._squares[index] + gradient * gradient + 0.01
            value = self._values[index] + _LEARNING_RATE * gradient / math.sqrt(self._squares[index])
            self._values[index] = min(max(value, _MIN_WEIGHT), _MAX_WEIGHT) if index else min(max(value, -6), 12)
