"""Translating between two tokenizers by way of bytes, so that a model of one can draft for a model of the other."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path

from outrider.text.chat_template import render_chat
from outrider.text.tokenizer import Tokenizer

_CACHED_SPLITS = 1 << 15
_LONGEST_TOKEN = 32  # in bytes, where tokens are matched without the tokenizer
_CONTENT = "OutriderContent"


class ByteVocabulary:
    """A tokenizer for any bytes, even those that start or end inside a character. A special token is its own name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bytes_of: Callable[[int], bytes] = cache(self._bytes_of)
        self.split: Callable[[bytes], Sequence[int]] = lru_cache(_CACHED_SPLITS)(self._split)

    def _bytes_of(self, token: int) -> bytes:
        known = self.tokenizer.token_bytes(token, skip_special_tokens=False)
        return self.tokenizer.spell(token).encode() if known is None else known

    def _split(self, data: bytes) -> Sequence[int]:
        """The tokenizer's own tokens, unless it cannot read these bytes or would change them, as by adding a space."""
        tokens = self.tokenizer.encode(data.decode(errors="ignore"), add_special_tokens=False)
        if b"".join(map(self.bytes_of, tokens)) == data:
            return tokens
        tokens = []
        while data:
            found = ((end, self.tokenizer.token_of(data[:end])) for end in range(min(len(data), _LONGEST_TOKEN), 0, -1))
            end, token = next((match for match in found if match[1] is not None), (1, None))
            tokens, data = tokens if token is None else [*tokens, token], data[end:]
        return tokens


class TokenizerBridge:
    """The target's and the drafter's vocabularies, and what each one's chat template puts around a turn.

    Attributes:
        ends: The target's token for each of the drafter's that ends an answer.
    """

    def __init__(self, target: Tokenizer, folder: Path, trust_remote_code: bool) -> None:
        draft = Tokenizer.load(folder, trust_remote_code=trust_remote_code)
        self.target, self.draft = ByteVocabulary(target), ByteVocabulary(draft)
        theirs, ours = _separators(target), _separators(draft)
        self._separators = {theirs[key]: ours[key] for key in theirs if key in ours and _marks(target, theirs[key])}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._separators, key=len, reverse=True))) or "(?!)")
        end, own_end = (
            next(iter(_marks(tokenizer, separators.get("assistant", ""))), tokenizer.eos_token_id)
            for tokenizer, separators in ((target, theirs), (draft, ours))
        )
        self.ends = {own: end for own in (own_end, draft.eos_token_id) if own is not None and end is not None}

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        """The drafter's tokens for the target's, with a conversation in the drafter's own template."""
        special = self.target.tokenizer.special_ids  # An image is a long run of one special token.
        kept = (
            token for token, last in zip(tokens, [-1, *tokens], strict=False) if token != last or token not in special
        )
        text = b"".join(map(self.target.bytes_of, kept)).decode(errors="ignore")
        text = self._pattern.sub(lambda found: self._separators[found[0]], text)
        return self.draft.tokenizer.encode(text, add_special_tokens=False)


def _marks(tokenizer: Tokenizer, text: str) -> list[int]:
    marks = tokenizer.special_ids | tokenizer.marker_ids()
    return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in marks]


def _separators(tokenizer: Tokenizer) -> dict[str, str]:
    """The template's text before the first message and after that of each role, found by rendering conversations."""

    def around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            template, variables = tokenizer.chat_templates["default"], tokenizer.special_tokens
            text = render_chat(template, messages, variables, add_generation_prompt=True, continue_final_message=False)
        except (KeyError, ValueError):  # There is no template, or it refuses one of the roles.
            return []
        return parts if len(parts := text.split(_CONTENT)) == len(roles) + 1 else []

    found: dict[str, str] = {}
    if parts := around("user", "assistant", "user"):
        # A template may add to the last turn, or to earlier ones, such as an empty block of reasoning.
        shared = "".join(
            a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(parts[1], parts[3], strict=False))
        )
        found |= {"start": parts[0], "user": shared, "assistant": parts[2]}
    if parts := around("system", "user"):
        found |= {"start of system": parts[0], "system": parts[1]}
    return found
