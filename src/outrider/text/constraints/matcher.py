"""Where one answer stands in its grammar, and where drafts would lead from there."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

_LONGEST_FAILURE = 300  # characters
_FEW = 24  # tokens


def failure(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:_LONGEST_FAILURE]


class _State:
    """The tokens that may come next. A stop token may wherever the grammar may end."""

    def __init__(self, native: LLMatcher, vocab_size: int, stop_tokens: Collection[int]) -> None:
        self.native, self._vocab_size, self._stop_tokens = native, vocab_size, stop_tokens

    def forced(self) -> int | None:
        """llguidance spells forced text as the tokenizer would, and its mask then holds only the first such token."""
        tokens = self.native.compute_ff_tokens()
        return tokens[0] if tokens and tokens[0] < self._vocab_size else None

    def fits(self, token: int) -> bool:
        if token in self._stop_tokens and self.native.is_accepting():
            return True
        return not self.native.is_stopped() and self.native.validate_tokens([token]) == 1

    def mask(self) -> Tensor:
        bits = np.frombuffer(self.native.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self.native.is_accepting():
            mask[list(self._stop_tokens)] = True
        return torch.from_numpy(mask)


class Matcher:
    """Drafts are tried on a copy. So not even a limit of llguidance's can make them change the answer."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._start, self._vocabulary, self._vocab_size, self._stop_tokens = start, vocabulary, vocab_size, stop_tokens
        self.restart()

    def restart(self) -> None:
        self._state = _State(self._start.deep_copy(), self._vocab_size, self._stop_tokens)
        self._ahead: _Lookahead | None = None

    def close(self) -> None:
        self._state, self._ahead = _State(self._start, self._vocab_size, self._stop_tokens), None

    @property
    def error(self) -> str | None:
        return failure(self._state.native) if self._state.native.is_error() else None

    @property
    def finished(self) -> bool:
        return self._state.native.is_stopped() and not self._state.native.is_error()

    @property
    def ahead(self) -> "_Lookahead":
        if self._ahead is None:
            self._ahead = _Lookahead(self._state.native, self._vocabulary, self._vocab_size, self._stop_tokens)
        return self._ahead

    def allows(self, token: int) -> bool:
        forced = self._state.forced()
        return self._state.fits(token) if forced is None else token == forced

    def fits(self, token: int) -> bool:
        return self._state.fits(token)

    def mask(self) -> Tensor:
        return self._state.mask()

    def advance(self, token: int) -> None:
        self._state.native.consume_token(token)
        if self._ahead is not None:
            self._ahead.advance(token)


class _Lookahead:
    """One copy of the matcher, which is moved from path to path."""

    def __init__(self, root: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._root, self._vocabulary, self._vocab_size, self._stop_tokens = root, vocabulary, vocab_size, stop_tokens
        self._forced: dict[tuple[int, ...], int | None] = {}
        self._copy_root()

    def advance(self, token: int) -> None:
        """Follow the root, which has just taken this token."""
        self._forced.clear()
        if self._path[:1] == [token] or self._move([token], after_root=True):
            del self._path[0]
        else:
            self._copy_root()

    def forced(self, path: Sequence[int]) -> int | None:
        if (key := tuple(path)) not in self._forced:
            self._forced[key] = self._state.forced() if self._move(path) else None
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
        if not self.goes_on(path):
            return {}
        native = self._state.native
        words = np.frombuffer(native.compute_bitmask(), dtype=np.uint32)
        if np.count_nonzero(words) > _FEW:
            return {}
        tokens = [32 * i + bit for i in np.flatnonzero(words).tolist() for bit in range(32) if words[i] >> bit & 1]
        if len(tokens) > _FEW:
            return {}
        # Models spell text in the longest tokens that they can.
        spellings = {token: self._vocabulary.decode_bytes([token]) for token in tokens if token < self._vocab_size}
        weights = {
            token: 0.1 if any(other != own and other.startswith(own) for other in spellings.values()) else 1.0
            for token, own in spellings.items()
        }
        total = sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def _copy_root(self) -> None:
        self._state = _State(self._root.deep_copy(), self._vocab_size, self._stop_tokens)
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
