"""A drafter's probabilities for the next token: reading them from logits, and limiting them to a grammar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outrider.interfaces import GrammarCursor, RequestView
from outrider.ops import Ops
from outrider.ops.native import core
from outrider.penalties import adjusted, adjusts_logits

# A drafter's probabilities for its likeliest next tokens. What they leave of 1 is its chance that all are wrong.
DraftProbs = dict[int, float]

HINT = -1  # the grammar's number among the drafters
NUM_UNFILTERED = 24  # candidates to ask of a matching drafter, since most may be forbidden

_LEAST_LEFT = 0.02  # of an opinion's mass: below this, what is left is noise and is not scaled up to certainty

SAMPLED_CANDIDATES = 32  # noise seldom lifts a token from further down
NEARLY_GREEDY = 1e-3


@dataclass(eq=False, slots=True)
class DraftNode:
    """A path of tokens after the last known one. The root's path is empty."""

    path: list[int]
    parent: "DraftNode | None" = None
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    opinions: dict[int, DraftProbs] = field(default_factory=dict)  # of what comes next, by the drafter's number
    ranked: list[tuple[float, int]] | None = None  # the opinions pooled: (probability, token), likeliest first

    def child(self, token: int) -> "DraftNode":
        if token not in self.children:
            self.children[token] = DraftNode([*self.path, token], self)
        return self.children[token]


def cursor_of(request: RequestView) -> GrammarCursor | None:
    if request.params.structured_outputs is None or request.constraint is None:
        return None
    return request.constraint.ahead


def within(opinion: DraftProbs, ahead: GrammarCursor, path: list[int], count: int) -> DraftProbs:
    """The likeliest tokens that the grammar allows, which share out the chances of those that it forbids."""
    allowed = ahead.allowed(path, opinion)
    forbidden = sum(opinion.values()) - sum(opinion[token] for token in allowed)
    left = max(1 - forbidden, _LEAST_LEFT)
    return {token: min(opinion[token] / left, 1.0) for token in allowed[:count]}


class DraftProbsReader:
    def __init__(self, ops: Ops, vocab_size: int, *, exact: bool = False) -> None:
        """With `exact`, the first choice is what the target would sample from these same logits, however unlikely."""
        self._ops, self._vocab_size, self._exact = ops, vocab_size, exact

    def read(
        self, logits: Tensor, token_ids: Tensor | None, request: RequestView, paths: Sequence[list[int]], count: int
    ) -> list[DraftProbs]:
        """One for each row of `logits`, whose columns are `token_ids` and which follows the drafts in its path."""
        params, known = request.params, request.tokens
        if token_ids is None:
            logits = logits[:, : self._vocab_size].contiguous()
        if adjusts_logits(params, len(known) - request.num_prompt_tokens):
            rows = zip(self._spread(logits, token_ids), paths, strict=True)
            history = request.num_prompt_tokens, request.stop_tokens, request.bans if params.bad_words else None
            logits, token_ids = torch.stack([adjusted(row, params, known + path, *history) for row, path in rows]), None
        logits = _masked(logits, token_ids, request, paths)
        sampled = params.temperature > NEARLY_GREEDY
        wanted = min(max(count, SAMPLED_CANDIDATES) if sampled else count, logits.shape[1])
        top = self._ops.top_tokens(logits / params.temperature if sampled else logits, wanted)
        tokens = top.tokens if token_ids is None else torch.where(top.tokens < 0, -1, token_ids[top.tokens])
        opinions = []
        for row, (ids, logprobs) in enumerate(zip(tokens.tolist(), top.logprobs.tolist(), strict=True)):
            position = len(known) + len(paths[row])
            # A comparison with NaN is false, so a row that overflowed gives no opinion.
            opinion = {t: math.exp(value) for t, value in zip(ids, logprobs, strict=True) if t >= 0 and value < 1}
            if sampled and opinion:
                opinion = _with_noise(opinion, request, position, count)
            if self._exact and opinion and params.temperature:
                opinion = _led_by(self._ops.sample(logits[row], params, request.noise_key, position), opinion)
            opinions.append(opinion)
        return opinions

    def _spread(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        whole[:, slice(logits.shape[1]) if token_ids is None else token_ids] = logits
        return whole


def _masked(logits: Tensor, token_ids: Tensor | None, request: RequestView, paths: Sequence[list[int]]) -> Tensor:
    if (ahead := cursor_of(request)) is None:
        return logits
    logits = logits.clone()
    for row, path in zip(logits, paths, strict=True):
        # A block drafter does not know its paths, and repeats the last token in their place.
        if set(path) != {request.tokens[-1]} and (mask := ahead.mask(path)) is not None:
            mask = mask.to(row.device)
            row.masked_fill_(~(mask[: len(row)] if token_ids is None else mask[token_ids]), -torch.inf)
    return logits


def _with_noise(probs: DraftProbs, request: RequestView, position: int, count: int) -> DraftProbs:
    """The target takes the highest logit + temperature * noise, and the noise is known. Only its logits are not."""
    params = request.params
    kept, total, least = list[int](), 0.0, max(params.min_p * max(probs.values()), 1e-30)
    for token, prob in probs.items():
        if prob < least or total >= params.top_p or 0 < params.top_k <= len(kept):
            total = 1.0
            break
        kept.append(token)
        total += prob
    noise = core.gumbel_noise(request.noise_key, position, kept)
    scores = sorted(((math.log(probs[t]) + luck, t) for t, luck in zip(kept, noise, strict=True)), reverse=True)
    shares = {token: math.exp(params.temperature * (score - scores[0][0])) for score, token in scores[:count]}
    scale = min(total, 1.0) / sum(shares.values())
    return {token: share * scale for token, share in shares.items()}


def _led_by(winner: int, opinion: DraftProbs) -> DraftProbs:
    if winner < 0 or winner == next(iter(opinion)):
        return opinion
    return {winner: 0.6} | {token: 0.4 * prob for token, prob in opinion.items() if token != winner}
