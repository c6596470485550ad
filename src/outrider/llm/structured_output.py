"""Compiles a request's `structured_outputs` to a grammar, and its `bad_words` to banned token sequences."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.errors import InputError
from outrider.penalties import Bans, adjusted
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
        self._bans = lru_cache(8)(self._encode_bans)

    def make(self, params: SamplingParams, stop_tokens: frozenset[int]) -> Constraints:
        structured = params.structured_outputs
        grammar = self._compile(structured) if isinstance(structured, StructuredOutputsParams) else None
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

    def _compile(self, structured: StructuredOutputsParams) -> "Grammar":
        from outrider.text.grammar.compiler import GrammarCompiler

        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size)
        return self._compiler.compile(structured)

    def _encode_bans(self, words: tuple[str, ...]) -> Bans:
        """Ban each word both with and without a leading space, since the two have different tokens."""
        bare = [check_text(word, "bad_words").lstrip() for word in words]
        texts = [space + word for word in bare for space in ("", " ")]
        phrases = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return Bans(phrase for phrase in phrases if phrase and max(phrase) < self._vocab_size)

    def _check_first_token(self, constraints: Constraints, params: SamplingParams, stop_tokens: frozenset[int]) -> None:
        """Refuse options that together allow no first token, before the request reaches the engine."""
        names = [name for name in ("allowed_token_ids", "bad_words", "min_tokens") if getattr(params, name)]
        allowed = adjusted(torch.zeros(self._vocab_size), params, [0], 1, stop_tokens, constraints.bans).isfinite()
        if constraints.grammar is None:
            possible = bool(allowed.any())
        else:
            names = ["structured_outputs", *names, *(["ignore_eos"] if params.ignore_eos else [])]
            matcher = constraints.grammar.matcher(stop_tokens)
            others = (token for token in params.allowed_token_ids or () if allowed[token])
            possible = bool((allowed & matcher.mask()).any()) or any(map(matcher.fits, others))
        if not possible:
            raise InputError(
                f"{' with '.join(names)} leaves no choice for the first token; "
                f"loosen or remove {'one' if names[1:] else 'it'}",
                names[0],
            )
