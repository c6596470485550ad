"""Describes a tokenizer's vocabulary to llguidance, and compiles constraints for it."""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from outrider.config import StructuredOutputsParams
from outrider.errors import InputError
from outrider.text.grammar.matcher import LlguidanceMatcher, MatcherState
from outrider.text.grammar.sources import LONGEST_FAILURE, GrammarError, build
from outrider.text.grammar.trial import TooComplexError, TrialPool
from outrider.text.tokenizer import Tokenizer

_MOST_CACHED = 64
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


class Grammar:
    """A compiled constraint. Requests share it, and each gets a copy of its starting state."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int) -> None:
        self._start, self._vocabulary, self._vocab_size = start, vocabulary, vocab_size

    def matcher(self, stop_tokens: Collection[int]) -> LlguidanceMatcher:
        return LlguidanceMatcher(MatcherState(self._start, self._vocabulary, self._vocab_size, stop_tokens))


class GrammarCompiler:
    """Compiles constraints for one tokenizer, and caches the most recent. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary_of(tokenizer, vocab_size), vocab_size
        self._markers = markers_of(tokenizer, self._vocabulary)
        self._trials = TrialPool(self._vocabulary, self._markers)
        self.compile = lru_cache(_MOST_CACHED)(self._compile)

    def close(self) -> None:
        self._trials.close()

    def after(self, params: StructuredOutputsParams, prefix: str) -> Grammar:
        """The constraint on the rest of a text that starts with `prefix`."""
        start, tokens = self.compile(params)._start.deep_copy(), self._vocabulary.greedy_tokenize(prefix)
        if start.try_consume_tokens(tokens) < len(tokens):
            raise InputError(
                "the message that continue_final_message continues does not fit structured_outputs; correct it",
                "messages",
            )
        return Grammar(start, self._vocabulary, self._vocab_size)

    def _compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            start = build(self._trials.source_of(params), self._vocabulary)
        except ValueError as error:
            reason = str(error)[:LONGEST_FAILURE]
            remedy = "simplify it" if isinstance(error, TooComplexError) else _REMEDIES[params.kind]
            field = f"structured_outputs.{params.kind}"
            raise GrammarError(f"{field} does not compile ({reason}); {remedy}", field, reason) from None
        return Grammar(start, self._vocabulary, self._vocab_size)
