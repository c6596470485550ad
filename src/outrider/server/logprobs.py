"""Tokens and their log-probabilities in the API's three shapes: for chats, for completions and for prompts."""

import codecs
from collections.abc import Sequence
from functools import cache

from outrider.outputs import Logprob
from outrider.server.protocol import Object
from outrider.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

Entry = dict[int, Logprob]


class TokenSpeller:
    """Gives each token's bytes and text. Its cache is bounded by the size of the vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bytes = cache(self._bytes)

    def text(self, token: int) -> str:
        return self.bytes(token).decode(errors="replace")

    def name(self, token: int, as_id: bool) -> str:
        """A token's name in logprobs. A partial character is written as hex bytes, as OpenAI does, to be unique."""
        if as_id:
            return f"token_id:{token}"
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def _bytes(self, token: int) -> bytes:
        known = self.tokenizer.token_bytes(token, skip_special_tokens=False)
        return self.tokenizer.spell(token).encode() if known is None else known


class TextOffsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self, speller: TokenSpeller, skips_special_tokens: bool) -> None:
        self._speller, self._skips = speller, skips_special_tokens
        self._utf8, self._offset = _Utf8Decoder(errors="replace"), 0

    def in_prompt(self, tokens: list[int], text: str) -> list[int]:
        """The offsets of an echoed prompt's tokens. Tokens and spaces that the tokenizer added take up no text."""
        offsets, utf8 = [], _Utf8Decoder(errors="replace")
        for token in tokens:
            offsets.append(self._offset)
            piece = utf8.decode(self._speller.bytes(token))
            self._offset += next(len(p) for p in (piece, piece.lstrip(), "") if text.startswith(p, self._offset))
        self._offset = len(text)
        return offsets

    def in_answer(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if self._speller.tokenizer.token_bytes(token, skip_special_tokens=self._skips) != b"":
                self._offset += len(self._utf8.decode(self._speller.bytes(token)))
        return offsets


def chat_logprobs(speller: TokenSpeller, tokens: list[int], entries: list[Entry], num_top: int, as_ids: bool) -> Object:
    def described(token: int, entry: Entry) -> Object:
        name, raw = speller.name(token, as_ids), speller.bytes(token)
        return {"token": name, "logprob": _finite(entry[token]), "bytes": list(raw)}

    def likeliest(entry: Entry) -> list[int]:
        return sorted(entry, key=lambda token: (-entry[token].logprob, token))[:num_top]

    content = [
        described(token, entry) | {"top_logprobs": [described(other, entry) for other in likeliest(entry)]}
        for token, entry in zip(tokens, entries, strict=True)
    ]
    return {"content": content}


def text_logprobs(
    speller: TokenSpeller, tokens: list[int], entries: Sequence[Entry | None], offsets: list[int], as_ids: bool
) -> Object:
    def top(entry: Entry) -> dict[str, float]:
        ranked = sorted(entry.items(), key=lambda item: item[1].rank)
        named: dict[str, float] = {}
        for token, logprob in ranked:
            named.setdefault(speller.name(token, as_ids), _finite(logprob))
        return named

    return {
        "tokens": [speller.name(token, as_ids) for token in tokens],
        "token_logprobs": [entry and _finite(entry[token]) for token, entry in zip(tokens, entries, strict=True)],
        "top_logprobs": [entry and top(entry) for entry in entries],
        "text_offset": offsets,
    }


def prompt_logprobs(speller: TokenSpeller, entries: Sequence[Entry | None]) -> list[Object | None]:
    def described(token: int, logprob: Logprob) -> Object:
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": speller.text(token)}

    return [{str(t): described(t, logprob) for t, logprob in entry.items()} if entry else None for entry in entries]


def _finite(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > _FLOOR else _FLOOR
