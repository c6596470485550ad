"""llguidance's implementations of the engine's `GrammarMatcher` and `GrammarCursor`.

A matcher follows the tokens that an answer has accepted. Its cursor tries draft tokens on a copy of that state.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from outrider.text.grammar.sources import failure

_MAX_FORCED = 64  # The most forced tokens to read at once.
_MAX_HINTED = 24  # A hint is given only where the grammar allows at most this many tokens.


@dataclass(frozen=True)
class MatcherState:
    """One llguidance matcher, and the tokens that it allows next. Stop tokens are allowed where the grammar may end."""

    native: LLMatcher
    vocabulary: LLTokenizer
    vocab_size: int
    stop_tokens: Collection[int]

    def copy(self) -> "MatcherState":
        return replace(self, native=self.native.deep_copy())

    def forced(self) -> list[int]:
        """The tokens that the grammar dictates next, if any. llguidance tokenizes forced text as the tokenizer does."""
        if tokens := self.native.compute_ff_tokens()[:_MAX_FORCED]:
            tokens = tokens[: self.native.validate_tokens(tokens)] or self._start_of_a_marker()
        return list(takewhile(lambda token: token < self.vocab_size, tokens))

    def fits(self, token: int) -> bool:
        if token in self.stop_tokens and self.native.is_accepting():
            return True
        return not self.native.is_stopped() and self.native.validate_tokens([token]) == 1

    def mask(self) -> Tensor:
        if forced := self.forced():
            return torch.zeros(self.vocab_size, dtype=torch.bool).index_fill_(0, torch.tensor(forced[:1]), True)
        bits = np.frombuffer(self.native.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(np.bool_)
        if self.native.is_accepting():
            mask[list(self.stop_tokens)] = True
        return torch.from_numpy(mask)

    def _start_of_a_marker(self) -> list[int]:
        """The first ordinary token of forced text such as <|im_start|>, whose special token a grammar would refuse."""
        return self.vocabulary.greedy_tokenize(self.native.compute_ff_bytes().decode(errors="ignore"))[:1]


class LlguidanceCursor:
    """Answers questions about draft paths. It keeps one copy of the root's matcher, and rolls it between paths."""

    def __init__(self, root: MatcherState) -> None:
        self._root = root
        self._forced: dict[tuple[int, ...], int | None] = {}
        self._hints: dict[tuple[int, ...], list[int]] = {}  # the tokens of each hint, by path
        self._num_hinted, self._num_chosen = Counter[int](), Counter[int]()
        self._copy_root()

    def advance(self, token: int) -> None:
        """Move on by a token that the answer has just accepted."""
        self._forced.clear()
        if hinted := self._hints.get(()):
            self._num_hinted.update(hinted)
            self._num_chosen[token] += 1
        self._hints = {path[1:]: hinted for path, hinted in self._hints.items() if path[:1] == (token,)}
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
        return [t for t in tokens if 0 <= t < self._root.vocab_size and self._state.fits(t)] if self._move(path) else []

    def goes_on(self, path: Sequence[int]) -> bool:
        return self._move(path) and not self._state.native.is_stopped()

    def mask(self, path: Sequence[int]) -> Tensor | None:
        return self._state.mask() if self._move(path) else None

    def hint(self, path: Sequence[int]) -> dict[int, float]:
        spellings = {token: self._root.vocabulary.decode_bytes([token]) for token in self._few_allowed(path)}
        if spellings:
            self._hints[tuple(path)] = list(spellings)
        # The prior discounts a token that is a prefix of another, since models prefer long tokens. Counts of what this
        # answer chose after earlier hints then correct it.
        priors = {
            token: 0.15 if any(other != own and other.startswith(own) for other in spellings.values()) else 1.0
            for token, own in spellings.items()
        }
        total = sum(priors.values())
        weights = {
            t: (prior / total + 2 * self._num_chosen[t]) / (1 + 2 * self._num_hinted[t]) for t, prior in priors.items()
        }
        total = sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def _few_allowed(self, path: Sequence[int]) -> list[int]:
        """The tokens that are allowed after this path, or none if there are more than `_MAX_HINTED`."""
        if not self.goes_on(path):
            return []
        words = np.frombuffer(self._state.native.compute_bitmask(), dtype=np.uint32)
        if np.count_nonzero(words) > _MAX_HINTED:
            return []
        places = np.flatnonzero(words)
        rows, bits = np.nonzero(words[places, None] >> np.arange(32, dtype=np.uint32) & 1)
        tokens = [token for token in (32 * places[rows] + bits).tolist() if token < self._root.vocab_size]
        return tokens if len(tokens) <= _MAX_HINTED else []

    def _copy_root(self) -> None:
        self._state = self._root.copy()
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
            if token in self._root.stop_tokens or native.is_stopped() or not native.try_consume_tokens([token]):
                return False
            self._path.append(token)
        return not native.is_error()


class LlguidanceMatcher:
    """One answer's state in its grammar. Drafts only touch a copy, so they cannot push it into a parser limit."""

    def __init__(self, start: MatcherState) -> None:
        self._start = start
        self.restart()

    def restart(self) -> None:
        self._state = self._start.copy()
        self._ahead: LlguidanceCursor | None = None

    def close(self) -> None:
        self._state, self._ahead = self._start, None

    @property
    def error(self) -> str | None:
        return failure(self._state.native) if self._state.native.is_error() else None

    @property
    def finished(self) -> bool:
        return self._state.native.is_stopped() and not self._state.native.is_error()

    @property
    def ahead(self) -> LlguidanceCursor:
        if self._ahead is None:
            self._ahead = LlguidanceCursor(self._state)
        return self._ahead

    def allows(self, token: int) -> bool:
        forced = self._state.forced()
        return token == forced[0] if forced else self._state.fits(token)

    def fits(self, token: int) -> bool:
        return self._state.fits(token)

    def mask(self) -> Tensor:
        return self._state.mask()

    def advance(self, token: int) -> None:
        self._state.native.consume_token(token)
        if self._ahead is not None:
            self._ahead.advance(token)
