"""A drafter's probabilities for the next token, as read from its logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.interfaces import GrammarCursor, RequestView
from outrider.ops import Ops
from outrider.ops.native import core

# A drafter's probabilities for its likeliest next tokens. The remainder of 1 is the probability that all are wrong.
DraftProbs = dict[int, float]
DraftPath = tuple[int, ...]  # A node, named by its drafts after the last known token. The root's path is empty.

SAMPLED_CANDIDATES = 32  # The sampling noise seldom lifts a token from further down.
NEARLY_GREEDY = 1e-3  # a temperature


def cursor_of(request: RequestView) -> GrammarCursor | None:
    if request.params.structured_outputs is None or request.constraint is None:
        return None
    return request.constraint.ahead


class DraftProbsReader:
    """Turns a drafter's logits into probabilities of acceptance, under the request's penalties, grammar and noise."""

    def __init__(self, ops: Ops, vocab_size: int, *, exact: bool = False) -> None:
        """With `exact`, the first choice is what the target would sample from these same logits, however unlikely."""
        self._ops, self._vocab_size, self._exact = ops, vocab_size, exact

    def read(
        self, logits: Tensor, token_ids: Tensor | None, request: RequestView, paths: Sequence[DraftPath], count: int
    ) -> list[DraftProbs]:
        """Row i of `logits` predicts the token after `paths[i]`. `token_ids` names the columns of a pruned LM head."""
        params, known = request.params, request.tokens
        if token_ids is None:
            logits = logits[:, : self._vocab_size].contiguous()
        if request.adjust_logits.applies(len(known) - request.num_prompt_tokens):
            rows = zip(self._to_full_vocab(logits, token_ids), paths, strict=True)
            adjust, start = request.adjust_logits, request.num_prompt_tokens
            logits = torch.stack([adjust(row, [*known, *path], start) for row, path in rows])
            token_ids = None
        logits = _masked(logits, token_ids, request, paths)
        sampled = params.temperature > NEARLY_GREEDY
        wanted = min(max(count, SAMPLED_CANDIDATES) if sampled else count, logits.shape[1])
        top = self._ops.top_tokens(logits / params.temperature if sampled else logits, wanted)
        tokens = top.tokens if token_ids is None else torch.where(top.tokens < 0, -1, token_ids[top.tokens])
        results = []
        for row, (ids, logprobs) in enumerate(zip(tokens.tolist(), top.logprobs.tolist(), strict=True)):
            position = len(known) + len(paths[row])
            # A comparison with NaN is false, so a row that overflowed gives no candidates.
            probs = {t: math.exp(value) for t, value in zip(ids, logprobs, strict=True) if t >= 0 and value < 1}
            if sampled and probs:
                probs = with_noise(probs, request, position, count)
            if self._exact and probs and params.temperature:
                first = self._ops.sample(logits[row], params, request.noise_key, position)
                if first >= 0 and first != next(iter(probs)):
                    probs = {first: 0.6} | {token: 0.4 * prob for token, prob in probs.items() if token != first}
            results.append(probs)
        return results

    def _to_full_vocab(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        whole[:, slice(logits.shape[1]) if token_ids is None else token_ids] = logits
        return whole


def _masked(logits: Tensor, token_ids: Tensor | None, request: RequestView, paths: Sequence[DraftPath]) -> Tensor:
    if (cursor := cursor_of(request)) is None:
        return logits
    logits = logits.clone()
    for row, path in zip(logits, paths, strict=True):
        # A block drafter does not know its paths, and repeats the last token in their place.
        if set(path) != {request.tokens[-1]} and (mask := cursor.mask(path)) is not None:
            mask = mask.to(row.device)
            row.masked_fill_(~(mask[: len(row)] if token_ids is None else mask[token_ids]), -torch.inf)
    return logits


def with_noise(probs: DraftProbs, request: RequestView, position: int, count: int) -> DraftProbs:
    """Rerank by the request's Gumbel noise. The target samples with the same noise, so only its logits are unknown."""
    params = request.params
    kept, total, min_prob = list[int](), 0.0, max(params.min_p * max(probs.values()), 1e-30)
    for token, prob in probs.items():
        if prob < min_prob or total >= params.top_p or 0 < params.top_k <= len(kept):
            total = 1.0
            break
        kept.append(token)
        total += prob
    noise = core.gumbel_noise(request.noise_key, position, kept)
    scores = sorted(((math.log(probs[t]) + value, t) for t, value in zip(kept, noise, strict=True)), reverse=True)
    shares = {token: math.exp(params.temperature * (score - scores[0][0])) for score, token in scores[:count]}
    scale = min(total, 1.0) / sum(shares.values())
    return {token: share * scale for token, share in shares.items()}
