"""Tells the user when a drafter is almost never right. The text is still correct, so nothing else would show it."""

import logging

from outrider.drafters.nodes import Opinion

_log = logging.getLogger("outrider")

_LEAST_TRIES = 24
_TRIES_FOR_EACH_HIT = 20


class Watch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._tries = self._hits = 0
        self._warned = False

    def record(self, opinion: Opinion, token: int) -> None:
        self._tries += 1
        self._hits += next(iter(opinion), None) == token
        if not self._warned and self._tries >= _LEAST_TRIES + _TRIES_FOR_EACH_HIT * self._hits:
            self._warned = True
            _log.warning(
                "drafter %r guessed %d of %d tokens, so it may not suit this model; `outrider check` can tell why",
                self._name,
                self._hits,
                self._tries,
            )
