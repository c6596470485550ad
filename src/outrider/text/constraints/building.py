"""From the text of a grammar to llguidance's matcher at its start."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LONGEST_FAILURE = 300  # characters

_MOST_FORCED_BYTES = 2**14  # llguidance tokenises all the forced text again for every token
_STACK_BYTES = 2**29  # address space, touched only as deep as a grammar goes

_stack_size_lock = threading.Lock()  # the size is one setting for the whole process


def failure(matcher: LLMatcher) -> str:
    if matcher.get_error().startswith("NoExtension"):
        return "no token can come next"
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:LONGEST_FAILURE]


def build(source: str, vocabulary: LLTokenizer) -> LLMatcher:
    """A ValueError says what is wrong, without naming the field."""
    return _on_a_deep_stack(partial(_start_of, source, vocabulary))


def _start_of(source: str, vocabulary: LLTokenizer) -> LLMatcher:
    start = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    copy = start.deep_copy()  # some grammars fail only at their first mask
    if len(copy.compute_ff_bytes()) > _MOST_FORCED_BYTES:
        raise ValueError(f"its fixed opening must be shortened to {_MOST_FORCED_BYTES} bytes")
    copy.compute_bitmask()
    if copy.is_error():
        raise ValueError(failure(copy))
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
