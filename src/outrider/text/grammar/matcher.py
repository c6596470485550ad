"""llguidance's implementations of the engine's `GrammarMatcher` and `GrammarCursor`.

A matcher follows the tokens that an answer has accepted. Its cursor tries draft tokens on a copy of that state.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from time import thread_time

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from outrider.text.grammar.sources import failure
from outrider.text.grammar.unique_items import UniqueItems

_MAX_FORCED = 64  # The most forced tokens to read at once.
_MAX_HINTED = 24  # A hint is given only where the grammar allows at most this many tokens.

# llguidance's limits count parser items, and the time of an item has no bound: it grows with the text if a grammar is
# ambiguous. An answer therefore has an allowance of CPU time for each token, and may fall only so far behind it.
SECONDS_PER_TOKEN = 0.05
MOST_EXCESS_SECONDS = 0.5
# Drafts have an allowance of their own. Half way to the limit they get no masks or hints, and past it all are refused.
DRAFT_SECONDS_PER_TOKEN = 0.01
MOST_DRAFT_EXCESS_SECONDS = 0.05


class TimeBudget:
    """Adds up the thread's CPU time within `with` blocks, against an allowance for each token."""

    def __init__(self, seconds_per_token: float) -> None:
        self._seconds_per_token = seconds_per_token
        self.seconds = self.excess = self._longest = self._started = 0.0

    def __enter__(self) -> None:
        self._started = thread_time()

    def __exit__(self, *error: object) -> None:
        seconds = thread_time() - self._started
        self.seconds += seconds
        # The longest block is not counted, since it may be a pause of the garbage collector.
        self.excess += min(seconds, self._longest)
        self._longest = max(seconds, self._longest)

    def add_token(self) -> None:
        self.excess = max(0.0, self.excess - self._seconds_per_token)


@lru_cache(16)
def _as_array(tokens: frozenset[int]) -> np.ndarray:
    return np.fromiter(tokens, np.int64)


@dataclass(frozen=True)
class MatcherState:
    """One llguidance matcher, and the tokens that it allows next. Stop tokens are allowed where the grammar may end."""

    native: LLMatcher
    vocabulary: LLTokenizer
    vocab_size: int
    stop_tokens: Collection[int] = frozenset()
    unique: UniqueItems | None = None

    def copy(self) -> "MatcherState":
        return replace(self, native=self.native.deep_copy(), unique=self.unique and self.unique.copy())

    def advance(self, token: int) -> bool:
        """Whether the text still fits."""
        is_unique = self.unique is None or self.unique.advance(self.native, token)
        return self.native.consume_token(token) and is_unique

    def repeats(self, token: int) -> bool:
        if self.unique is None or (token in self.stop_tokens and self.native.is_accepting()):
            return False
        return self.unique.repeats(self.native, token)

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
            mask[_as_array(frozenset(self.stop_tokens))] = True
        return torch.from_numpy(mask)

    def _start_of_a_marker(self) -> list[int]:
        """The first ordinary token of forced text such as <|im_start|>, whose special token a grammar would refuse."""
        return self.vocabulary.greedy_tokenize(self.native.compute_ff_bytes().decode(errors="ignore"))[:1]


class LlguidanceCursor:
    """Answers questions about draft paths. It keeps one copy of the root's matcher, and rolls it between paths."""

    def __init__(self, root: MatcherState, budget: TimeBudget) -> None:
        # A draft may repeat an item, since the root checks each token that is accepted.
        self._root, self._budget = replace(root, unique=None), budget
        self._forced: dict[tuple[int, ...], int | None] = {}
        self._hints: dict[tuple[int, ...], list[int]] = {}  # the tokens of each hint, by path
        self._num_hinted, self._num_chosen = Counter[int](), Counter[int]()
        self._state, self._path = self._root, list[int]()  # `_move` copies the root before it changes anything.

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
            self._state, self._path = self._root, []

    def forced(self, path: Sequence[int]) -> int | None:
        if (key := tuple(path)) not in self._forced:
            run = []
            if self._move(path):
                with self._budget:
                    run = self._state.forced()
            self._forced[key] = None
            self._forced.update({(*key, *run[:index]): token for index, token in enumerate(run)})
        return self._forced[key]

    def allowed(self, path: Sequence[int], tokens: Collection[int]) -> list[int]:
        if (forced := self.forced(path)) is not None:
            return [forced] if forced in tokens else []
        if not self._move(path):
            return []
        with self._budget:
            return [token for token in tokens if 0 <= token < self._root.vocab_size and self._state.fits(token)]

    def goes_on(self, path: Sequence[int]) -> bool:
        return self._move(path) and not self._state.native.is_stopped()

    def mask(self, path: Sequence[int]) -> Tensor | None:
        if not (self._affords_masks and self._move(path)):
            return None
        with self._budget:
            return self._state.mask()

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
        if not (self._affords_masks and self.goes_on(path)):
            return []
        with self._budget:
            words = np.frombuffer(self._state.native.compute_bitmask(), dtype=np.uint32)
        if np.count_nonzero(words) > _MAX_HINTED:
            return []
        places = np.flatnonzero(words)
        rows, bits = np.nonzero(words[places, None] >> np.arange(32, dtype=np.uint32) & 1)
        tokens = [token for token in (32 * places[rows] + bits).tolist() if token < self._root.vocab_size]
        return tokens if len(tokens) <= _MAX_HINTED else []

    @property
    def _affords_masks(self) -> bool:
        return self._budget.excess <= MOST_DRAFT_EXCESS_SECONDS / 2

    def _move(self, path: Sequence[int], after_root: bool = False) -> bool:
        """Whether the grammar and the budget allow this path. If so, the copy is then at its end."""
        if self._budget.excess > MOST_DRAFT_EXCESS_SECONDS:
            return False
        if self._state is not self._root and path == self._path:
            return not self._state.native.is_error()
        with self._budget:
            return self._follow(path, after_root)

    def _follow(self, path: Sequence[int], after_root: bool) -> bool:
        shared = 0
        while shared < min(len(path), len(self._path)) and path[shared] == self._path[shared]:
            shared += 1
        native, excess = self._state.native, len(self._path) - shared
        # Some grammars cannot roll back.
        if self._state is self._root or native.is_error() or (excess and not native.rollback(excess)):
            if after_root:
                return False
            self._state = self._root.copy()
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
        self._budget, self._draft_budget = TimeBudget(SECONDS_PER_TOKEN), TimeBudget(DRAFT_SECONDS_PER_TOKEN)
        self.restart()

    def restart(self) -> None:
        self._copy: MatcherState | None = None
        self._ahead: LlguidanceCursor | None = None
        self._failure: str | None = None

    def close(self) -> None:
        self.restart()

    @property
    def _state(self) -> MatcherState:
        """The start is copied at its first use, so an answer that still waits for its turn holds no state."""
        if self._copy is None:
            self._copy = self._start.copy()
        return self._copy

    @property
    def seconds(self) -> float:
        """The CPU time that the grammar has taken so far, drafts included."""
        return self._budget.seconds + self._draft_budget.seconds

    @property
    def error(self) -> str | None:
        if self._budget.excess > MOST_EXCESS_SECONDS:
            return f"it takes more than {SECONDS_PER_TOKEN * 1000:g} ms a token, as an ambiguous grammar may"
        return failure(self._state.native) if self._state.native.is_error() else self._failure

    @property
    def finished(self) -> bool:
        return self._state.native.is_stopped() and not self._state.native.is_error() and self._failure is None

    @property
    def ahead(self) -> LlguidanceCursor:
        if self._ahead is None:
            self._ahead = LlguidanceCursor(self._state, self._draft_budget)
        return self._ahead

    def allows(self, token: int) -> bool:
        with self._budget:
            forced = self._state.forced()
            return (token == forced[0] if forced else self._state.fits(token)) and not self._state.repeats(token)

    def fits(self, token: int) -> bool:
        if self.error is not None:
            return False
        with self._budget:
            return self._state.fits(token) and not self._state.repeats(token)

    def repeats(self, token: int) -> bool:
        if self._start.unique is None or self.error is not None:
            return False
        with self._budget:
            return self._state.repeats(token)

    def mask(self) -> Tensor:
        with self._budget:
            return self._state.mask()

    def advance(self, token: int) -> None:
        self._budget.add_token()
        self._draft_budget.add_token()
        with self._budget:
            if not self._state.advance(token):
                self._failure = "uniqueItems could not be kept"
        if self._ahead is not None:
            self._ahead.advance(token)
