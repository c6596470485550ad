"""Describes a tokenizer's vocabulary to llguidance, and compiles constraints for it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from time import thread_time

from llguidance import LLTokenizer, TokenizerWrapper

from outrider.config import StructuredOutputsParams
from outrider.errors import InputError
from outrider.text.grammar.matcher import LlguidanceMatcher, MatcherState
from outrider.text.grammar.sources import LONGEST_FAILURE, GrammarError, build, pieces_of
from outrider.text.grammar.trial import TooComplexError, TrialPool, table_of
from outrider.text.grammar.unique_items import UniqueItems, single_bytes
from outrider.text.tokenizer import Tokenizer

_MOST_CACHED = 64
_MOST_PREFILL_SECONDS = 2.0
# A JSON string, which may be unfinished, or else whitespace that separates no two values.
_STRING_OR_SPACE = re.compile(r'("(?:\\.|[^"\\])*"?)|(?:^|(?<=[][{},:"]))[ \t\r\n]+|(?<!\s)[ \t\r\n]+(?=[]},:])')
_SCHEMA_REMEDY = "correct the schema, remove the keyword that is not supported, and keep each $ref within the schema"
_REMEDIES = {
    "json": _SCHEMA_REMEDY,
    "regex": "use the syntax of Rust's regex crate, which has no look-around or back-references",
    "choice": "give fewer or shorter choices",
    "grammar": "give llguidance's Lark dialect with a rule 'start', or GBNF with a rule 'root'",
    "json_object": "correct whitespace_pattern",
    "structural_tag": "correct the tags or their schemas",
}


def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """The vocabulary for llguidance. Its EOS is a made-up id, so that a grammar works with any stop tokens."""
    end = max(vocab_size, tokenizer.vocab_size)
    if (pipeline := tokenizer.pipeline_json()) is not None:
        with suppress(ValueError):  # llguidance reads only byte-level and byte-fallback pipelines
            vocabulary = LLTokenizer(_padded(pipeline, range(tokenizer.vocab_size, end + 1)), eos_token=end)
            if vocabulary.decode_str([end]) == _filler(end):
                return vocabulary
    return LLTokenizer(TokenizerWrapper(_DecodedVocabulary(tokenizer, end)))


def markers_of(tokenizer: Tokenizer, vocabulary: LLTokenizer) -> dict[str, int]:
    """The ids of special tokens such as <think>, by their text. A grammar can match these only by id."""
    ids = filter(vocabulary.is_special_token, tokenizer.special_ids | tokenizer.marker_ids())
    return {text: token for token in ids if (text := tokenizer.decode([token], skip_special_tokens=False))}


def _padded(pipeline: str, ids: range) -> str:
    """A tokenizer.json with a filler token for each of these ids."""
    document = json.loads(pipeline)
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document["added_tokens"] += [{"id": token, "content": _filler(token)} | flags for token in ids]
    return json.dumps(document | {"truncation": None, "padding": None})


def _filler(token: int) -> str:
    return f"<|outrider {token}|>"


class _DecodedVocabulary:
    """A vocabulary built by decoding every token, for tokenizers whose pipeline llguidance cannot read."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end
        special = {token for token in tokenizer.special_ids if token < end} | tokenizer.marker_ids()
        self._special, self.special_token_ids = special, [*sorted(special), end]
        # Decoders may strip the space from a text's first token, so each token is decoded after another.
        anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        skipped = len(tokenizer.decode(anchor, skip_special_tokens=False))
        self.tokens: list[bytes] = []
        for token in range(end):
            spelling = tokenizer.token_bytes(token, skip_special_tokens=False)
            if spelling is None:
                text = tokenizer.decode([*anchor, token], skip_special_tokens=False)[skipped:]
                spelling = b"" if "\ufffd" in text else text.encode()  # its true bytes are unknown
            self.tokens.append(spelling)
        self._ids = {spelling: token for token, spelling in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self._ids))
        self.tokens.append(_filler(end).encode())
        # llguidance must be able to tokenize any bytes, so missing ones get ids that the model never emits.
        for byte in (bytes([value]) for value in range(255)):
            if byte not in self._ids:
                self._ids[byte] = len(self.tokens)
                self.tokens.append(byte)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, or as much of its start as can be spelled."""
        tokens = self._tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)
        if b"".join(self.tokens[token] for token in tokens) == text and self._special.isdisjoint(tokens):
            return tokens
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens


class _TagsAsText:
    """A vocabulary in which some added tokens are plain text. llguidance takes any that is shaped <...> for special."""

    bos_token_id = None

    def __init__(self, vocabulary: LLTokenizer, ordinary: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self.tokens, special, self.eos_token_id = table_of(vocabulary)
        self.special_token_ids = [token for token in special if token not in ordinary]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize_bytes(text)


class Grammar:
    """A compiled constraint. Requests share it, and each gets a copy of its starting state."""

    def __init__(self, start: MatcherState) -> None:
        self.start = start

    def matcher(self, stop_tokens: Collection[int]) -> LlguidanceMatcher:
        return LlguidanceMatcher(replace(self.start, stop_tokens=stop_tokens))


class GrammarCompiler:
    """Compiles constraints for one tokenizer, and caches the most recent. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary_of(tokenizer, vocab_size), vocab_size
        self._markers = markers_of(tokenizer, self._vocabulary)
        self._ordinary_markers = set(self._markers.values()) - tokenizer.special_ids
        self._trials = TrialPool(self._vocabulary, self._markers)
        self.compile = lru_cache(_MOST_CACHED)(self._compile)

    def close(self) -> None:
        self._trials.close()

    def after(self, params: StructuredOutputsParams, prefix: str) -> Grammar:
        """The constraint on the rest of a text that starts with `prefix`."""
        start = self.compile(params).start
        try:
            return self._after(start, prefix)
        except InputError:
            if params.kind not in ("json", "json_object"):
                raise
        # A prefill may be indented, though the grammar allows the answer no such whitespace.
        return self._after(start, _STRING_OR_SPACE.sub(r"\1", prefix))

    def _after(self, start: MatcherState, prefix: str) -> Grammar:
        state, deadline = start.copy(), thread_time() + _MOST_PREFILL_SECONDS
        vocabulary, taken = state.vocabulary, list[int]()
        for piece in pieces_of(prefix, self._markers):
            if isinstance(piece, int) and state.fits(piece):
                tokens = [piece]
            else:
                tokens = vocabulary.greedy_tokenize(piece if isinstance(piece, str) else vocabulary.decode_str([piece]))
            for token in tokens:
                taken.append(token)
                if thread_time() > deadline:
                    raise _prefill_error("takes too long to follow in", "shorten it, or simplify the constraint")
                if not (state.fits(token) and state.advance(token)):
                    text = vocabulary.decode_str(taken[-12:])[-60:]
                    raise _prefill_error("does not fit", f"correct it at the end of {text!r}, or leave it out")
        return Grammar(state)

    @cached_property
    def _text_vocabulary(self) -> LLTokenizer:
        """The vocabulary in which a label such as <spam> can be written as the one token that the model knows it by."""
        if not self._ordinary_markers:
            return self._vocabulary
        return LLTokenizer(TokenizerWrapper(_TagsAsText(self._vocabulary, self._ordinary_markers)))

    def _compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            source = self._trials.source_of(params)
            vocabulary = self._text_vocabulary if source.spells_tags else self._vocabulary
            start, unique = build(source.text, vocabulary), None
            if source.probing_text is not None:
                unique = UniqueItems(build(source.probing_text, vocabulary), vocabulary, single_bytes(vocabulary))
        except ValueError as error:
            reason = str(error)[:LONGEST_FAILURE]
            remedy = "simplify it" if isinstance(error, TooComplexError) else _REMEDIES[params.kind]
            field = f"structured_outputs.{params.kind}"
            raise GrammarError(f"{field} does not compile ({reason}); {remedy}", field, reason) from None
        return Grammar(MatcherState(start, vocabulary, self._vocab_size, unique=unique))


def _prefill_error(fault: str, remedy: str) -> InputError:
    message = f"the message that continue_final_message goes on from {fault} structured_outputs; {remedy}"
    return InputError(message, "messages")
