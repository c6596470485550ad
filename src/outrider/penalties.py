"""Logit bias, penalties and banned tokens, which the target and the drafters both apply before sampling."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from outrider.config import SamplingParams


class Bans:
    """The token sequences of `bad_words`, which an answer may not complete. They form a trie, read from their ends."""

    def __init__(self, phrases: Iterable[Sequence[int]] = ()) -> None:
        self._earlier: dict[tuple[int, int], int] = {}  # The next node, by a node and the token before it.
        self._banned: dict[int, list[int]] = {}
        for *start, last in phrases:
            node = 0
            for token in reversed(start):
                node = self._earlier.setdefault((node, token), len(self._earlier) + 1)
            self._banned.setdefault(node, []).append(last)

    def after(self, tokens: Sequence[int], num_generated: int) -> list[int]:
        """The tokens that would complete a banned sequence if they came next."""
        node, banned = 0, [*self._banned.get(0, ())]
        for back in range(1, num_generated + 1):
            if not (node := self._earlier.get((node, tokens[-back]), 0)):
                break
            banned += self._banned.get(node, ())
        return banned


class LogitAdjuster:
    """Applies one set of options. Lists of ids become tensors once, for all the tokens of all the prompts."""

    def __init__(self, params: SamplingParams, stop_tokens: Collection[int], bans: Bans, vocab_size: int) -> None:
        self._params, self._stop_tokens, self._bans, self._vocab_size = params, stop_tokens, bans, vocab_size

    def applies(self, num_generated: int) -> bool:
        params = self._params
        penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        bans = params.allowed_token_ids or params.bad_words or num_generated < params.min_tokens
        return bool(penalties or params.logit_bias or bans)

    def __call__(self, logits: Tensor, tokens: Sequence[int], num_prompt_tokens: int) -> Tensor:
        """The logits of the token after `tokens`, with bias, penalties and bans applied in vLLM's order."""
        params, num_generated, device = self._params, len(tokens) - num_prompt_tokens, logits.device
        if not self.applies(num_generated):
            return logits
        logits = logits + self._bias.to(device) if params.logit_bias else logits.clone()
        if (penalty := params.repetition_penalty) != 1:
            seen = torch.tensor(list(set(tokens)), device=device)
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if num_generated and (params.presence_penalty or params.frequency_penalty):
            seen, counts = torch.tensor(tokens[num_prompt_tokens:]).unique(return_counts=True)
            logits[seen] -= (counts.float() * params.frequency_penalty + params.presence_penalty).to(device)
        if params.allowed_token_ids:
            logits.masked_fill_(self._is_forbidden.to(device), -torch.inf)
        if banned := self._bans.after(tokens, num_generated):
            logits[banned] = -torch.inf
        if num_generated < params.min_tokens:
            logits.masked_fill_(self._is_stop.to(device), -torch.inf)
        return logits

    @cached_property
    def _bias(self) -> Tensor:
        bias, given = torch.zeros(self._vocab_size, dtype=torch.float32), self._params.logit_bias or {}
        bias[list(given)] = bias.new_tensor(list(given.values()))
        return bias

    @cached_property
    def _is_forbidden(self) -> Tensor:
        return ~self._mask(self._params.allowed_token_ids or ())

    @cached_property
    def _is_stop(self) -> Tensor:
        return self._mask(self._stop_tokens)

    def _mask(self, tokens: Iterable[int]) -> Tensor:
        mask = torch.zeros(self._vocab_size, dtype=torch.bool)
        return mask.index_fill_(0, torch.tensor(list(tokens), dtype=torch.int64), True)
