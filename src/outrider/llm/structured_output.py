"""What a request's `structured_outputs` and `bad_words` come to for one tokenizer."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from outrider.config import SamplingParams, StructuredOutputsParams
from outrider.penalties import Bans, adjusted
from outrider.text.messages import check_text
from outrider.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from outrider.text.grammar.compiler import Grammar, GrammarCompiler


class Constraints(NamedTuple):
    grammar: "Grammar | None"
    bans: Bans


class ConstraintCompiler:
    """May be called from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        self._bans = lru_cache(8)(self._encode_bans)

    def make(self, params: SamplingParams, stop_tokens: frozenset[int]) -> Constraints:
        form = params.structured_outputs
        grammar = self._compile(form) if isinstance(form, StructuredOutputsParams) else None
        rules = Constraints(grammar, self._bans(tuple(params.bad_words)))
        if isinstance(form, StructuredOutputsParams) and form.choice:
            longest = max(len(choice.encode()) for choice in form.choice)
            if params.min_tokens > longest:
                raise ValueError(f"min_tokens ({params.min_tokens}) is more than any choice can fill; lower it")
        if grammar is not None or params.bad_words:
            self._check_first_token(rules, params, stop_tokens)
        return rules

    def _compile(self, form: StructuredOutputsParams) -> "Grammar":
        from outrider.text.grammar.compiler import GrammarCompiler

        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size)
        return self._compiler.compile(form)

    def _encode_bans(self, words: tuple[str, ...]) -> Bans:
        """Each word as it starts a text, and as it follows a space."""
        bare = [check_text(word, "bad_words").lstrip() for word in words]
        texts = [space + word for word in bare for space in ("", " ")]
        phrases = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return Bans(phrase for phrase in phrases if phrase and max(phrase) < self._vocab_size)

    def _check_first_token(self, rules: Constraints, params: SamplingParams, stop_tokens: frozenset[int]) -> None:
        names = [name for name in ("allowed_token_ids", "bad_words", "min_tokens") if getattr(params, name)]
        left = adjusted(torch.zeros(self._vocab_size), params, [0], 1, stop_tokens, rules.bans).isfinite()
        if rules.grammar is None:
            possible = bool(left.any())
        else:
            names = ["structured_outputs", *names, *(["ignore_eos"] if params.ignore_eos else [])]
            matcher = rules.grammar.matcher(stop_tokens)
            others = (token for token in params.allowed_token_ids or () if left[token])
            possible = bool((left & matcher.mask()).any()) or any(map(matcher.fits, others))
        if not possible:
            raise ValueError(
                f"{' with '.join(names)} leaves no choice for the first token; "
                f"loosen or remove {'one' if names[1:] else 'it'}"
            )
