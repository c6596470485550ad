"""Where one answer stands in its grammar."""

from collections.abc import Collection

from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from outrider.text.constraints.building import failure
from outrider.text.constraints.lookahead import Lookahead
from outrider.text.constraints.state import State


class Matcher:
    """Drafts are tried on a copy. So not even a limit of llguidance's can make them change the answer."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._start, self._vocabulary, self._vocab_size, self._stop_tokens = start, vocabulary, vocab_size, stop_tokens
        self.restart()

    def restart(self) -> None:
        self._state = State(self._start.deep_copy(), self._vocabulary, self._vocab_size, self._stop_tokens)
        self._ahead: Lookahead | None = None

    def close(self) -> None:
        self._state, self._ahead = State(self._start, self._vocabulary, self._vocab_size, self._stop_tokens), None

    @property
    def error(self) -> str | None:
        return failure(self._state.native) if self._state.native.is_error() else None

    @property
    def finished(self) -> bool:
        return self._state.native.is_stopped() and not self._state.native.is_error()

    @property
    def ahead(self) -> Lookahead:
        if self._ahead is None:
            self._ahead = Lookahead(self._state.native, self._vocabulary, self._vocab_size, self._stop_tokens)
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
