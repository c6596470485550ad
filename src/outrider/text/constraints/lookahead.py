"""Where drafts would lead in an answer's grammar."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from outrider.text.constraints.state import State

_FEW = 24  # tokens


class Lookahead:
    """One copy of the matcher, which is moved from path to path."""

    def __init__(self, root: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._root, self._vocabulary, self._vocab_size, self._stop_tokens = root, vocabulary, vocab_size, stop_tokens
        self._forced: dict[tuple[int, ...], int | None] = {}
        self._offers: dict[tuple[int, ...], list[int]] = {}  # the tokens of each hint, by path
        self._offered, self._taken = Counter[int](), Counter[int]()
        self._copy_root()

    def advance(self, token: int) -> None:
        """Follow the root, which has just taken this token."""
        self._forced.clear()
        if offer := self._offers.get(()):
            self._offered.update(offer)
            self._taken[token] += 1
        self._offers = {path[1:]: offer for path, offer in self._offers.items() if path[:1] == (token,)}
        if self._path[:1] == [token] or self._move([token], after_root=True):
            del self._path[0]
        else:
            self._copy_root()

    def forced(self, path: Sequence[int]) -> int | None:
        if (key := tuple(path)) not in self._forced:
            run = self._state.forced() if self._move(path) else []
            self._forced[key] = None
            self._forced.update({(*key, *run[:index]): token for index, token in enumerate(run)})
        return self._forced[key]

    def allowed(self, path: Sequence[int], tokens: Collection[int]) -> list[int]:
        if (forced := self.forced(path)) is not None:
            return [forced] if forced in tokens else []
        return [t for t in tokens if 0 <= t < self._vocab_size and self._state.fits(t)] if self._move(path) else []

    def goes_on(self, path: Sequence[int]) -> bool:
        return self._move(path) and not self._state.native.is_stopped()

    def mask(self, path: Sequence[int]) -> Tensor | None:
        return self._state.mask() if self._move(path) else None

    def hint(self, path: Sequence[int]) -> dict[int, float]:
        spellings = {token: self._vocabulary.decode_bytes([token]) for token in self._few_allowed(path)}
        if spellings:
            self._offers[tuple(path)] = list(spellings)
        # Models spell text in the longest tokens that they can, and then keep to their habits.
        priors = {
            token: 0.15 if any(other != own and other.startswith(own) for other in spellings.values()) else 1.0
            for token, own in spellings.items()
        }
        total = sum(priors.values())
        weights = {t: (prior / total + 2 * self._taken[t]) / (1 + 2 * self._offered[t]) for t, prior in priors.items()}
        total = sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def _few_allowed(self, path: Sequence[int]) -> list[int]:
        """Empty if there are many."""
        if not self.goes_on(path):
            return []
        words = np.frombuffer(self._state.native.compute_bitmask(), dtype=np.uint32)
        if np.count_nonzero(words) > _FEW:
            return []
        places = np.flatnonzero(words)
        rows, bits = np.nonzero(words[places, None] >> np.arange(32, dtype=np.uint32) & 1)
        tokens = [token for token in (32 * places[rows] + bits).tolist() if token < self._vocab_size]
        return tokens if len(tokens) <= _FEW else []

    def _copy_root(self) -> None:
        self._state = State(self._root.deep_copy(), self._vocabulary, self._vocab_size, self._stop_tokens)
        self._path: list[int] = []

    def _move(self, path: Sequence[int], after_root: bool = False) -> bool:
        """Whether the grammar allows this path. If so, the copy is then at its end."""
        shared = 0
        while shared < min(len(path), len(self._path)) and path[shared] == self._path[shared]:
            shared += 1
        native, excess = self._state.native, len(self._path) - shared
        if native.is_error() or (excess and not native.rollback(excess)):  # some grammars cannot roll back
            if after_root:
                return False
            self._copy_root()
            native, shared = self._state.native, 0
        del self._path[shared:]
        for token in path[shared:]:
            if token in self._stop_tokens or native.is_stopped() or not native.try_consume_tokens([token]):
                return False
            self._path.append(token)
        return not native.is_error()
