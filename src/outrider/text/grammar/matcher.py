"""Where one answer stands in its grammar, and where its drafts would lead."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from outrider.text.grammar.sources import failure

_LONGEST_RUN = 64  # of forced tokens, read at once


_FEW = 24  # tokens


class MatcherState:
    """The tokens that may come next. A stop token may wherever the grammar may end."""

    def __init__(self, native: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._vocabulary = vocabulary
        self.native, self._vocab_size, self._stop_tokens = native, vocab_size, stop_tokens

    def forced(self) -> list[int]:
        """llguidance spells forced text as the tokenizer would, and its mask then holds only the first such token."""
        if tokens := self.native.compute_ff_tokens()[:_LONGEST_RUN]:
            tokens = tokens[: self.native.validate_tokens(tokens)] or self._start_of_a_marker()
        return list(takewhile(lambda token: token < self._vocab_size, tokens))

    def fits(self, token: int) -> bool:
        if token in self._stop_tokens and self.native.is_accepting():
            return True
        return not self.native.is_stopped() and self.native.validate_tokens([token]) == 1

    def mask(self) -> Tensor:
        if forced := self.forced():
            return torch.zeros(self._vocab_size, dtype=torch.bool).index_fill_(0, torch.tensor(forced[:1]), True)
        bits = np.frombuffer(self.native.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self.native.is_accepting():
            mask[list(self._stop_tokens)] = True
        return torch.from_numpy(mask)

    def _start_of_a_marker(self) -> list[int]:
        """The tokenizer turns text such as <|im_start|> into one token, which the grammar's text does not match."""
        return self._vocabulary.greedy_tokenize(self.native.compute_ff_bytes().decode(errors="ignore"))[:1]


class LlguidanceCursor:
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
        self._state = MatcherState(self._root.deep_copy(), self._vocabulary, self._vocab_size, self._stop_tokens)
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


class LlguidanceMatcher:
    """Drafts are tried on a copy. So not even a limit of llguidance's can make them change the answer."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._start, self._vocabulary, self._vocab_size, self._stop_tokens = start, vocabulary, vocab_size, stop_tokens
        self.restart()

    def restart(self) -> None:
        self._state = MatcherState(self._start.deep_copy(), self._vocabulary, self._vocab_size, self._stop_tokens)
        self._ahead: LlguidanceCursor | None = None

    def close(self) -> None:
        self._state, self._ahead = (
            MatcherState(self._start, self._vocabulary, self._vocab_size, self._stop_tokens),
            None,
        )

    @property
    def error(self) -> str | None:
        return failure(self._state.native) if self._state.native.is_error() else None

    @property
    def finished(self) -> bool:
        return self._state.native.is_stopped() and not self._state.native.is_error()

    @property
    def ahead(self) -> LlguidanceCursor:
        if self._ahead is None:
            self._ahead = LlguidanceCursor(self._state.native, self._vocabulary, self._vocab_size, self._stop_tokens)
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
