"""Logit bias, penalties and banned tokens, which the target and the drafters both apply before sampling."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from outrider.config import SamplingParams


class Bans:
    """The token sequences of `bad_words`, which an answer may not complete."""

    def __init__(self, phrases: Iterable[Sequence[int]] = ()) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in phrases:
            self._endings.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._endings}

    def after(self, tokens: Sequence[int], num_generated: int) -> list[int]:
        """The tokens that would complete a banned sequence if they came next."""
        tails = (tuple(tokens[len(tokens) - length :]) for length in self._lengths if length <= num_generated)
        return [token for tail in tails for token in self._endings.get(tail, ())]


def adjusts_logits(params: SamplingParams, num_generated: int) -> bool:
    penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    bans = params.allowed_token_ids or params.bad_words or num_generated < params.min_tokens
    return bool(penalties or params.logit_bias or bans)


def adjusted(
    logits: Tensor,
    params: SamplingParams,
    tokens: Sequence[int],
    num_prompt_tokens: int,
    stop_tokens: Collection[int],
    bans: Bans | None = None,
) -> Tensor:
    """The logits of the token after `tokens`, with bias, penalties and bans applied in vLLM's order."""
    num_generated = len(tokens) - num_prompt_tokens
    if not adjusts_logits(params, num_generated):
        return logits
    logits = logits.clone()
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    if num_generated and (params.presence_penalty or params.frequency_penalty):
        seen, counts = torch.tensor(tokens[num_prompt_tokens:]).unique(return_counts=True)
        logits[seen] -= (counts.float() * params.frequency_penalty + params.presence_penalty).to(logits.device)
    if params.allowed_token_ids:
        allowed = torch.tensor(params.allowed_token_ids, device=logits.device)
        logits = torch.full_like(logits, -torch.inf).index_copy_(0, allowed, logits[allowed])
    if bans is not None and (banned := bans.after(tokens, num_generated)):
        logits[banned] = -torch.inf
    if num_generated < params.min_tokens:
        logits[list(stop_tokens)] = -torch.inf
    return logits
