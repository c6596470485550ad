"""Compiles a request's `structured_outputs` to a grammar, and its `bad_words` to banned token sequences."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.errors import InputError
from outrider.penalties import Bans, LogitAdjuster
from outrider.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from outrider.text.grammar.compiler import Grammar, GrammarCompiler


class Constraints(NamedTuple):
    grammar: "Grammar | None"
    bans: Bans


class ConstraintCompiler:
    """Compiles constraints for one tokenizer, and caches the results. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._bans = lru_cache(8)(self._encode_bans)

    def make(self, params: SamplingParams, stop_tokens: frozenset[int], prefix: str = "") -> Constraints:
        """The constraints of an answer. Its grammar goes on from `prefix`, the text of a prefill."""
        structured = params.structured_outputs
        grammar = self._compile(structured, prefix) if isinstance(structured, StructuredOutputsParams) else None
        constraints = Constraints(grammar, self._bans(tuple(params.bad_words)))
        if isinstance(structured, StructuredOutputsParams) and structured.choice:
            longest = max(len(choice.encode()) for choice in structured.choice)
            if params.min_tokens > longest:
                raise InputError(
                    f"min_tokens ({params.min_tokens}) is more than any choice can fill; lower it", "min_tokens"
                )
        if grammar is not None or params.bad_words:
            self._check_first_token(constraints, params, stop_tokens)
        return constraints

    def close(self) -> None:
        """End the helper processes. A constraint that is compiled after this leaves none behind."""
        with self._lock:
            self._closed = True
            if self._compiler is not None:
                self._compiler.close()

    def _compile(self, structured: StructuredOutputsParams, prefix: str) -> "Grammar":
        from outrider.text.grammar.compiler import GrammarCompiler

        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size)
                if self._closed:
                    self._compiler.close()
        return self._compiler.after(structured, prefix) if prefix else self._compiler.compile(structured)

    def _encode_bans(self, words: tuple[str, ...]) -> Bans:
        """Ban each word both with and without a leading space, since the two have different tokens."""
        bare = [check_text(word, "bad_words").lstrip() for word in words]
        texts = [space + word for word in bare for space in ("", " ")]
        phrases = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return Bans(phrase for phrase in phrases if phrase and max(phrase) < self._vocab_size)

    def _check_first_token(self, constraints: Constraints, params: SamplingParams, stop_tokens: frozenset[int]) -> None:
        """Refuse options that together allow no first token, before the request reaches the engine."""
        names = [name for name in ("allowed_token_ids", "bad_words", "min_tokens") if getattr(params, name)]
        adjust = LogitAdjuster(params, stop_tokens, constraints.bans, self._vocab_size)
        allowed = adjust(torch.zeros(self._vocab_size), [0], 1).isfinite()
        if constraints.grammar is None:
            possible = bool(allowed.any())
        else:
            names = ["structured_outputs", *names, *(["ignore_eos"] if params.ignore_eos else [])]
            matcher = constraints.grammar.matcher(stop_tokens)
            others = allowed.nonzero()[:, 0].tolist() if params.allowed_token_ids else []
            possible = bool((allowed & matcher.mask()).any()) or any(map(matcher.fits, others))
        if not possible:
            raise InputError(
                f"{' with '.join(names)} leaves no choice for the first token; "
                f"loosen or remove {'one' if names[1:] else 'it'}",
                names[0],
            )
