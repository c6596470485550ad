"""Sets half of a new head's attention to copy: find where the newest tokens stood before, and propose what followed.

A transformer needs many millions of tokens to find this circuit by itself. It is linear, so it can be solved for. A
slot holds a token and the target's states at the token before, and an early state still tells which tokens came last.
So `fc` carries their codes in a few spare directions, keys read those, and queries read the same codes one token on.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.jobs.train.student import INPUT_SCALES
from outrider.models.heads.design import Eagle3Design
from outrider.models.heads.tables import LM_HEAD

ROPE_THETA = 1e8  # so that most of a head's dimensions barely turn, and can match at any distance
_STILL_SHARE = 5 / 8  # those that turn by under a radian in 1,000 positions
_PAIR_SHARE = 0.3  # of them go to the token before the newest, in heads that match two tokens
_SHARPNESS = 13.0  # the attention score of a perfect match
_BOOST = 20.0  # logits before the final norm, for a token that all the copying heads find
_ROWS_FOR_EACH_TOKEN, _MOST_ROWS, _MOST_READ = 3, 12_000, 60_000


class Examples(NamedTuple):
    states: Tensor  # [rows, taps, hidden]
    tokens: Tensor  # [rows, 2]: the token at each state, and the one before


def gather_examples(texts: Iterable[tuple[Tensor, Tensor]]) -> Examples:
    """From each text's tokens and states. Rare tokens are the ones worth copying, so common ones get no more rows."""
    seen, states, pairs, num_read = Counter[int](), [], [], 0
    for tokens, own in texts:
        rows = []
        for row, token in enumerate(tokens[1 : len(own)].tolist(), 1):  # a first token's states are huge
            seen[token] += 1
            if seen[token] <= _ROWS_FOR_EACH_TOKEN:
                rows.append(row)
        index = torch.tensor(rows, dtype=torch.int64)
        states.append(own[index].float())
        pairs.append(torch.stack([tokens[index], tokens[index - 1]], dim=1))
        num_read += len(own)
        if sum(map(len, pairs)) >= _MOST_ROWS or num_read >= _MOST_READ:
            break
    return Examples(torch.cat(states), torch.cat(pairs))


def set_to_copy(
    weights: dict[str, Tensor],
    design: Eagle3Design,
    examples: Examples,
    token_ids: Tensor,
    embed: Callable[[Tensor], Tensor],
    generator: torch.Generator,
) -> None:
    """Rewrite `fc` and the first half of the attention heads in place. `token_ids` are the LM head's rows."""
    decoder, width = design.decoder, design.decoder.hidden_size
    size = min(int(decoder.head_dim * _STILL_SHARE), width // 8) // 2 * 2
    if not (count := decoder.num_kv_heads // 2) or not size:
        return
    states = _unit(examples.states) if design.tap_norms else examples.states
    inputs = states.flatten(1) * weights[INPUT_SCALES]
    early, (newest, before) = inputs[:, :width], (_unit(embed(column)) for column in examples.tokens.T)
    paired = int(size * _PAIR_SHARE)
    from_state, code = _shared_directions(early, newest, size)
    before_from_state, before_code = _shared_directions(early, before, paired)
    ahead = _ridge(early, newest @ before_code)  # what the next slot's state will say of this one's token

    # The directions in which the last tap varies least.
    spare = torch.linalg.eigh(inputs[:, -width:].T @ inputs[:, -width:]).eigenvectors[:, : size + 2 * paired]
    fc = weights["fc.weight"]
    fc -= spare @ (spare.T @ fc)
    fc[:, :width] += spare @ torch.cat([from_state, before_from_state, ahead], dim=1).T
    reads = (spare.T * (inputs @ fc.T).square().mean(1).sqrt().median()).split([size, paired, paired])

    attention, group = f"{design.prefixes[0]}.self_attn", decoder.num_heads // decoder.num_kv_heads
    queries = weights[f"{attention}.q_proj.weight"].unflatten(0, (-1, group, decoder.head_dim))
    keys, values = (weights[f"{attention}.{name}_proj.weight"].unflatten(0, (-1, decoder.head_dim)) for name in "kv")
    out = weights[f"{attention}.o_proj.weight"].unflatten(1, (-1, group, decoder.head_dim))
    half, gain = decoder.head_dim // 2, (_SHARPNESS * decoder.head_dim**0.5 / size) ** 0.5
    still = torch.stack([torch.arange(half - 1, -1, -1), torch.arange(2 * half - 1, half - 1, -1)], 1).flatten()[:size]
    embeddings, table = _unit(embed(token_ids)), weights[LM_HEAD] * weights["norm.weight"]
    table = table - table.mean(0)
    whiten = _whitener(table)
    for head in range(count):
        query, key = torch.zeros(2, size, 2 * width)
        query[:, :width], key[:, width:] = code.T, reads[0]
        if head % 2 == 0 and paired:
            query[-paired:] = 0
            key[-paired:, width:], query[-paired:, width:] = reads[1:]
        queries[head], keys[head], values[head] = 0, 0, 0
        queries[head, :, still], keys[head, still] = gain * query, gain * key
        # A random code of the slot's token, which `out` turns into that token's logit.
        directions = whiten @ torch.randn(width, decoder.head_dim, generator=generator) / width**0.5
        value = _ridge(embeddings, table @ directions)
        scale = value.norm(dim=0).mean().clamp_min(1e-9)
        values[head, :, :width] = value.T / scale
        out[:, head] = (directions * scale * _BOOST / (count * group * decoder.head_dim))[:, None]


def _unit(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:])


def _whitener(x: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(x.T @ x / len(x))
    floor = 0.05 * variances.median().abs() + 1e-3 * variances.mean() + 1e-12
    return directions / (variances.abs() + floor).sqrt()


def _ridge(x: Tensor, y: Tensor) -> Tensor:
    whiten = _whitener(x)
    return whiten @ (whiten.T @ (x.T @ y)) / len(x)


def _shared_directions(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Canonical correlation: the projections of each that agree best, after the first, which is their means."""
    whiten_a, whiten_b = _whitener(a), _whitener(b)
    left, _, right = torch.linalg.svd(whiten_a.T @ (a.T @ b) @ whiten_b)
    return whiten_a @ left[:, 1 : count + 1], whiten_b @ right[1 : count + 1].T
