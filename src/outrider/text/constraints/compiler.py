"""Compiles constraints for one tokenizer, from any thread, and keeps the most recent."""

from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from outrider.config import StructuredOutputsParams
from outrider.text.constraints.building import LONGEST_FAILURE, build
from outrider.text.constraints.matcher import Matcher
from outrider.text.constraints.trial import TooComplex, Trials
from outrider.text.constraints.vocabulary import markers_of, vocabulary_of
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
        self._vocabulary, self._vocab_size = vocabulary_of(tokenizer, vocab_size), vocab_size
        self._trials = Trials(self._vocabulary, markers_of(tokenizer, self._vocabulary))
        self.compile = lru_cache(_MOST_CACHED)(self._compile)

    def _compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            start = build(self._trials.source_of(params), self._vocabulary)
        except ValueError as error:
            reason = str(error)[:LONGEST_FAILURE]
            remedy = "simplify it" if isinstance(error, TooComplex) else _REMEDIES[params.kind]
            raise ValueError(f"structured_outputs.{params.kind} does not compile ({reason}); {remedy}") from None
        return Grammar(start, self._vocabulary, self._vocab_size)
