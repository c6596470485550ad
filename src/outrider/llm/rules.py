"""Compiles a `SamplingParams` for one model. That is done once, however many prompts and choices share it."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

from outrider.config import SamplingParams
from outrider.errors import InputError
from outrider.llm.structured_output import ConstraintCompiler
from outrider.penalties import Bans, LogitAdjuster
from outrider.text.replies.events import Thinking
from outrider.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from outrider.text.grammar.compiler import Grammar

_NUM_RECENT = 8  # More than the threads that prepare requests at once.


class AnswerStart(NamedTuple):
    """How an answer follows its prompt, where the prompt's tokens do not show that."""

    prefill: str = ""  # The text of a message that is left open, which a grammar goes on from.
    is_reply: bool = False  # Whether it begins a message, so that a tokenizer's leading space is no part of it.
    thinking: Thinking | None = None  # The marks that a thinking budget follows, by default the model's own.
    may_escape: bool = False  # Whether it may be a tool call whose arguments are JSON strings.


@dataclass(frozen=True)
class Rules:
    """What the engine's requests take from their options."""

    params: SamplingParams
    stop_tokens: frozenset[int]
    named_stop_tokens: frozenset[int]
    adjust_logits: LogitAdjuster
    grammar: "Grammar | None"
    salt: bytes
    prediction: list[int]


def check_ids(name: str, ids: Collection[int] | None, vocab_size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise InputError(f"{name} holds token id {token}, which is out of range; use 0 to {vocab_size - 1}", name)


class RulesCompiler:
    """Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self.constraints = ConstraintCompiler(tokenizer, vocab_size)
        self._recent = deque[tuple[SamplingParams, str, Rules]](maxlen=_NUM_RECENT)

    def of(self, params: SamplingParams, prefill: str) -> Rules:
        """Recent options are found by identity, since comparing them could cost as much as compiling them."""
        for known, known_prefill, rules in self._recent.copy():
            if known is params and known_prefill == prefill:
                return rules
        rules = self._compile(params, prefill)
        self._recent.append((params, prefill, rules))
        return rules

    def _compile(self, params: SamplingParams, prefill: str) -> Rules:
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            check_ids(name, getattr(params, name), self._vocab_size)
        named = frozenset(params.stop_token_ids)
        stop_tokens = named if params.ignore_eos else named | self._end_tokens
        if params.min_tokens and params.allowed_token_ids and stop_tokens.issuperset(params.allowed_token_ids):
            raise InputError(
                "allowed_token_ids holds only stop tokens, which min_tokens forbids; allow another token",
                "allowed_token_ids",
            )
        prediction = self._tokenizer.encode(check_text(params.prediction or "", "prediction"), add_special_tokens=False)
        grammar, bans = None, Bans()
        if params.structured_outputs is not None or params.bad_words:
            grammar, bans = self.constraints.make(params, stop_tokens, prefill)
        if params.top_p == 0:  # It keeps only the likeliest token.
            params = replace(params, temperature=0.0, top_p=1.0)
        return Rules(
            params,
            stop_tokens,
            named,
            LogitAdjuster(params, stop_tokens, bans, self._vocab_size),
            grammar,
            sha256(ascii(params.cache_salt).encode()).digest(),
            [token for token in prediction if token < self._vocab_size],
        )
