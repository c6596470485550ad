"""Compiles constraints for one tokenizer, from any thread, and keeps the most recent."""

import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outrider.config import StructuredOutputsParams
from outrider.text.constraints.matcher import Matcher
from outrider.text.constraints.sources import grammar_source
from outrider.text.constraints.state import LONGEST_FAILURE, failure
from outrider.text.constraints.vocabulary import markers_of, vocabulary_of
from outrider.text.tokenizer import Tokenizer

_MOST_CACHED = 64
_MOST_FORCED_BYTES = 2**14  # llguidance tokenises all the forced text again for every token
_STACK_BYTES = 2**29  # address space, touched only as deep as a grammar goes
_SCHEMA_REMEDY = "correct the schema, remove the keyword that is not supported, and keep each $ref within the schema"
_REMEDIES = {
    "json": _SCHEMA_REMEDY,
    "regex": "use the syntax of Rust's regex crate, which has no look-around or back-references",
    "choice": "give fewer or shorter choices",
    "grammar": "give llguidance's Lark dialect with a rule 'start', or GBNF with a rule 'root'",
    "json_object": "correct whitespace_pattern",
    "structural_tag": "correct the tags or their schemas",
}

_stack_size_lock = threading.Lock()  # the size is one setting for the whole process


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
        self._markers: dict[str, int] = {}
        self._lock = threading.Lock()
        self.compile = lru_cache(_MOST_CACHED)(self._compile)

    def _compile(self, params: StructuredOutputsParams) -> Grammar:
        with self._lock:
            if self._vocabulary is None:
                vocabulary = vocabulary_of(self._tokenizer, self._vocab_size)
                self._markers, self._vocabulary = markers_of(self._tokenizer, vocabulary), vocabulary
        try:
            start = _on_a_deep_stack(partial(_start_of, params, self._vocabulary, self._markers))
        except (ValueError, RecursionError) as error:
            reason, remedy = str(error)[:LONGEST_FAILURE], _REMEDIES[params.kind]
            raise ValueError(f"structured_outputs.{params.kind} does not compile ({reason}); {remedy}") from None
        return Grammar(start, self._vocabulary, self._vocab_size)


def _start_of(params: StructuredOutputsParams, vocabulary: LLTokenizer, markers: Mapping[str, int]) -> LLMatcher:
    source = grammar_source(params, markers)
    start = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    trial = start.deep_copy()  # some grammars fail only at their first mask
    if len(trial.compute_ff_bytes()) > _MOST_FORCED_BYTES:
        raise ValueError(f"its fixed opening must be shortened to {_MOST_FORCED_BYTES} bytes")
    trial.compute_bitmask()
    if trial.is_error():
        raise ValueError(failure(trial))
    return start


def _on_a_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    """llguidance recurses along a chain of rules or references, and a long one would crash an ordinary thread."""
    with ThreadPoolExecutor(1, "outrider-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()
