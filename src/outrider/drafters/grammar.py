"""What a request's grammar does to opinions."""

from outrider.drafters.nodes import Opinion
from outrider.protocols import Lookahead, RequestView

HINT = -1  # the grammar's number among the drafters
NUM_UNFILTERED = 24  # candidates to ask of a matching drafter, since most may be forbidden

_LEAST_LEFT = 0.02  # of an opinion's mass: below this, what is left is noise and is not scaled up to certainty


def lookahead_of(request: RequestView) -> Lookahead | None:
    if request.params.structured_outputs is None or request.constraint is None:
        return None
    return request.constraint.ahead


def within(opinion: Opinion, ahead: Lookahead, path: list[int], count: int) -> Opinion:
    """The likeliest tokens that the grammar allows, which share out the chances of those that it forbids."""
    allowed = ahead.allowed(path, opinion)
    forbidden = sum(opinion.values()) - sum(opinion[token] for token in allowed)
    left = max(1 - forbidden, _LEAST_LEFT)
    return {token: min(opinion[token] / left, 1.0) for token in allowed[:count]}
