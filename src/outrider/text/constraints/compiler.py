"""Compiles constraints for one tokenizer, from any thread, and keeps the most recent."""

import threading
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outrider.config import StructuredOutputsParams
from outrider.text.constraints.matcher import Matcher, failure
from outrider.text.constraints.sources import grammar_source
from outrider.text.constraints.vocabulary import vocabulary_of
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


class Grammar:
    """Compiled, and shared between requests, so its matcher is only ever copied."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int) -> None:
        self._start, self._vocabulary, self._vocab_size = start, vocabulary, vocab_size

    def matcher(self, stop_tokens: Collection[int]) -> Matcher:
        return Matcher(self._start, self._vocabulary, self._vocab_size, stop_tokens)


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self.compile = lru_cache(_MOST_CACHED)(self._compile)

    def _compile(self, params: StructuredOutputsParams) -> Grammar:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = vocabulary_of(self._tokenizer, self._vocab_size)
        try:
            source = grammar_source(params, self._vocabulary)
            start = LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            # Some grammars fail only at their first mask.
            trial = start.deep_copy()
            trial.compute_bitmask()
            if trial.is_error():
                raise ValueError(failure(trial))
        except (ValueError, RecursionError) as error:
            remedy = _REMEDIES[params.kind]
            raise ValueError(f"structured_outputs.{params.kind} does not compile ({error}); {remedy}") from None
        return Grammar(start, self._vocabulary, self._vocab_size)
