"""Keeps the special tokens that a message spells as plain text, while those that the template writes stay tokens.

`guard` breaks each spelling with a mark before the conversation is rendered, so the tokens that are whole afterwards
are the template's. `encode` then uses a copy of the tokenizer that knows those tokens only under other names.
"""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from outrider.text.markers import CallStyle, style_of, thinking_of
from outrider.text.messages import Turn, map_texts, parts_of
from outrider.text.tokenizer import Tokenizer

_BREAK, _ALIAS = (secrets.token_hex(12).upper() for _ in range(2))  # No message can hold them.
_ZERO_WIDTH_SPACE = "\u200b"
_UNFINISHED = re.compile(r"[<\[][^\s<>\[\]]{0,64}(?=\s*$)")
_SUPPLIED = "<tool_response></tool_response><|tool_response|>"  # adaptation.py writes these around results.
_MAX_TEMPLATES = 2  # Each may hold a copy of the tokenizer.

_guards: "WeakKeyDictionary[Tokenizer, dict[str, TokenGuard]]" = WeakKeyDictionary()


def guard_for(tokenizer: Tokenizer, template: str) -> "TokenGuard":
    known = _guards.get(tokenizer, {})
    if template not in known:
        known = dict([*known.items(), (template, TokenGuard(tokenizer, template))][-_MAX_TEMPLATES:])
        _guards[tokenizer] = known
    return known[template]


class TokenGuard:
    """Guards the special tokens, and the other added tokens that mark the template's turns, reasoning or calls."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        style, thinking = style_of(template) or CallStyle.TAGGED, thinking_of(template)
        own = "".join([*style.value, *((thinking.start, thinking.end) if thinking else ())])
        self._pipeline = tokenizer.pipeline_json()
        self._tokens = {tokenizer.decode([token], skip_special_tokens=False).strip() for token in tokenizer.special_ids}
        markup = template + own + _SUPPLIED
        for token in json.loads(self._pipeline)["added_tokens"] if self._pipeline else ():
            text = token["content"]
            # Phi's templates assemble <|user|> and the like from a role's name.
            if token["special"] or (text[:1] + text[-1:] in ("<>", "[]") and (text in markup or text[1] in "|｜")):
                self._tokens.add(text)
        self._tokens = {text for text in self._tokens if len(text) > 1}
        self._any = _pattern(self._tokens)
        # A system message may show the markers of reasoning and calls, and an assistant's text may hold them.
        self._turn_ending = _pattern({t for t in self._tokens if t not in own or style is CallStyle.HARMONY})
        self._aliased: tuple[Any, dict[int, int]] | None = None

    def guard(self, value: Any) -> Any:
        """A copy of a template's variable, or of a part of a message, in which no token is whole."""
        return _broken(self._any, value)

    def guard_message(self, message: Turn) -> Turn:
        guarded = self.guard(message) | {"role": message["role"]}
        if "content" in message and message["role"] in ("system", "developer", "assistant"):
            guarded["content"] = _broken(self._turn_ending, message["content"])
        for part in parts_of(guarded)[:-1]:  # A template may join parts, and so complete a token.
            if "text" in part:
                part["text"] = _UNFINISHED.sub(rf"\g<0>{_BREAK}", part["text"])
        return guarded

    def separated(self, prompt: str) -> str:
        """The prompt for a tokenizer that cannot be copied: a zero-width space breaks each guarded token."""
        return prompt.replace(_BREAK, _ZERO_WIDTH_SPACE)

    def encode(self, tokenizer: Tokenizer, prompt: str, limit: int | None) -> list[int]:
        if _BREAK not in prompt or not self._pipeline:
            return tokenizer.encode(self.separated(prompt), add_special_tokens=False, limit=limit)
        if limit is not None:
            tokenizer.check_length(prompt.replace(_BREAK, ""), limit)
        backend, real_ids = self._aliased = self._aliased or self._copy_with_aliases(self._pipeline)
        text = self._any.sub(rf"{_ALIAS}\g<0>", prompt).replace(_BREAK, "")
        ids = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [real_ids.get(token, token) for token in ids]

    def _copy_with_aliases(self, pipeline: str) -> tuple[Any, dict[int, int]]:
        import tokenizers

        state = json.loads(pipeline) | {"truncation": None, "padding": None}
        guarded = [token for token in state["added_tokens"] if token["content"] in self._tokens]
        for token in guarded:
            token["special"] = True
        backend = tokenizers.Tokenizer.from_str(json.dumps(state))
        backend.encode_special_tokens = True
        options = ("lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [tokenizers.AddedToken(_ALIAS + t["content"], **{k: t[k] for k in options}) for t in guarded]
        )
        ids = backend.get_vocab()
        return backend, {ids[_ALIAS + token["content"]]: token["id"] for token in guarded}


def _pattern(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _broken(tokens: re.Pattern[str], value: Any) -> Any:
    def break_up(found: re.Match[str]) -> str:
        return found[0][0] + _BREAK + tokens.sub(break_up, found[0][1:])

    return map_texts(lambda text: tokens.sub(break_up, text), value)
