"""Turn an answer's tokens into text as they arrive, in constant time per token."""

import codecs
from collections.abc import Sequence
from itertools import islice

from outrider.text.tokenizer import Tokenizer

_MAX_UNSURE = 3  # an unfinished character has up to three bytes, and some decoders give a U+FFFD for each
_CONTEXT = 12  # tokens: enough for that many unfinished characters, after a window that starts inside another
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The text of one answer, cut at the first stop string.

    A byte that is not part of a character becomes U+FFFD. `Tokenizer.decode` gives the same text, with one exception:
    under byte fallback it also replaces the valid characters in a run of byte tokens that holds an invalid one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in self._stops:
            raise ValueError("stop holds an empty string, which would match at once; remove it")
        self._initials = {string[0] for string in self._stops}
        self._include_stop = include_stop
        self._decoder = _Decoder(tokenizer, prompt_token_ids, skip_special_tokens)
        self._safe: list[str] = []
        self._num_taken = 0  # entries of `_safe`
        self._held = ""  # the longest end of the text that may yet become a stop string
        self._matched: str | None = None
        self._ended = False

    @property
    def text(self) -> str:
        """All text so far. Each read joins it anew; use `take` once per token."""
        return "".join(self._safe) + self._held

    def push(self, token: int, *, check_stop: bool = True) -> str | None:
        """Add a token, and return the stop string if one has matched. Tokens after the end are ignored."""
        if self._ended:
            return self._matched
        new = self._decoder.push(token)
        if not self._stops:
            self._safe.append(new)
            return None
        text = self._held + new
        if check_stop and (match := self._earliest_match(text)):
            start, self._matched = match
            self._end(text[:start] + (self._matched if self._include_stop else ""))
            return self._matched
        start = self._partial_match(text)
        self._safe.append(text[:start])
        self._held = text[start:]
        return None

    def finish(self) -> None:
        """End the answer, and release what was held back. An unfinished character becomes U+FFFD."""
        if not self._ended:
            self._end(self._held + self._decoder.flush())

    def take(self) -> str:
        """The text that is safe to show and was not taken before."""
        start, self._num_taken = self._num_taken, len(self._safe)
        return "".join(self._safe[start:])

    def _end(self, rest: str) -> None:
        self._safe.append(rest)
        self._held = ""
        self._ended = True

    def _earliest_match(self, text: str) -> tuple[int, str] | None:
        # A match must end in the new text: one that ended sooner was passed over with `check_stop` false.
        found = ((text.find(string, max(0, len(self._held) - len(string) + 1)), string) for string in self._stops)
        return min((match for match in found if match[0] >= 0), default=None)

    def _partial_match(self, text: str) -> int:
        for start, letter in enumerate(text):
            if letter in self._initials:
                end = text[start:]
                if any(len(string) > len(end) and string.startswith(end) for string in self._stops):
                    return start
        return len(text)


class _Decoder:
    """Gives each token's new whole characters.

    A token with known bytes goes through a UTF-8 decoder. Any other is decoded after a few of the tokens before it,
    which decide such things as its leading space.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._utf8 = _Utf8Decoder(errors="replace")
        self._window: list[int] = []
        self._num_given: int | None = 0  # characters of the window's text; None until a token needs the count
        self._unsure = ""  # trailing U+FFFDs that the next token may turn into a character
        visible = (token for token in reversed(prompt_token_ids) if self._bytes(token) != b"")
        for token in reversed(list(islice(visible, _CONTEXT))):
            self.push(token)

    def push(self, token: int) -> str:
        raw = self._bytes(token)
        if raw == b"":
            return ""
        # A text's first token may lose its space, even when that is spelled as a byte.
        if raw is None or (raw == b" " and not self._window):
            return self._flush_bytes() + self._decode_in_context(token)
        self._window, self._num_given = [token], None
        return self._utf8.decode(raw)

    def flush(self) -> str:
        return self._flush_bytes() + self._unsure

    def _flush_bytes(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes | None:
        return self._tokenizer.token_bytes(token, skip_special_tokens=self._skip)

    def _window_text(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=self._skip)

    def _decode_in_context(self, token: int) -> str:
        if self._num_given is None or len(self._window) >= 2 * _CONTEXT:
            self._window = self._window[-_CONTEXT:]
            self._num_given = len(self._window_text()) - len(self._unsure)
        self._window.append(token)
        new = self._window_text()[self._num_given :]
        sure = len(new)
        if not self._tokenizer.has_byte_fallback:  # with it, no token that comes here holds part of a character
            sure = max(len(new.rstrip("\ufffd")), len(new) - _MAX_UNSURE)
        self._num_given += sure
        self._unsure = new[sure:]
        return new[:sure]
