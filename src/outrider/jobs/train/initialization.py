"""A new head's shape, vocabulary and initial weights, and the weights of a head to fine-tune."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.jobs.train.corpus import Sample
from outrider.jobs.train.recipe import Recipe
from outrider.jobs.train.student import INPUT_SCALES, Student
from outrider.llm.llm_engine import LLMEngine
from outrider.models.heads.formats import eagle3_config
from outrider.models.heads.head_config import Eagle3Config
from outrider.models.heads.head_source import EMBEDDING, LM_HEAD, target_table
from outrider.models.sources import HeadSource
from outrider.models.spec import ModelSpec
from outrider.ops.stored import dense

ROPE_THETA = 1e8  # With this base most dimensions barely rotate, so they can match tokens at any distance.
_STILL_SHARE = 5 / 8  # The share of dimensions that rotate by under a radian in 1,000 positions.
_PAIR_SHARE = 0.3  # In heads that match two tokens, the share of those dimensions that the older token gets.
_SHARPNESS = 13.0  # the attention score of a perfect match
_BOOST = 20.0  # logits before the final norm, for a token that all the copying heads find
_ROWS_FOR_EACH_TOKEN, _MOST_ROWS, _MOST_READ = 3, 12_000, 60_000

_PROMPT_WEIGHT = 0.1  # In choosing the vocabulary, a prompt's token counts this much of an answer's.
_CONFIDENCE = 0.6  # A new head's logits start at this fraction of the target's scale.


class Examples(NamedTuple):
    states: Tensor  # [rows, taps, hidden]
    tokens: Tensor  # [rows, 2]: the token at each state, and the one before


def gather_examples(texts: Iterable[tuple[Tensor, Tensor]]) -> Examples:
    """Collect states to solve `set_to_copy` on. Each token gets only a few rows, as rare ones matter most."""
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
    design: Eagle3Config,
    examples: Examples,
    token_ids: Tensor,
    embed: Callable[[Tensor], Tensor],
    generator: torch.Generator,
) -> None:
    """Rewrite `fc` and half of the attention heads in place as induction heads. `token_ids` are the LM head's rows.

    An induction head finds where the newest tokens occurred before, and proposes what followed them. A transformer
    needs many millions of tokens to learn this, but the circuit is linear, so it can be solved for. A slot holds a
    token and the target's states at the token before, and an early layer's state still identifies the last tokens. So
    `fc` writes codes for those into a few unused directions, keys read them, and queries read the same codes one token
    later.
    """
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


def new_design(recipe: Recipe, target: ModelSpec) -> Eagle3Config:
    """The config of a new head, from a recipe whose sizes are filled in."""
    depth, width = target.num_layers, target.hidden_size
    if not target.has_taps:
        raise ValueError("this model's layers have no stream for a head to read; use --method lookup")
    taps = recipe.taps or sorted({min(2, depth), max(depth // 2, 1), depth})
    if taps[-1] > depth:
        raise ValueError(f"--recipe: taps has layer {taps[-1]}, but this model's ids run from 0 to {depth}; lower it")
    if width % (recipe.num_heads or 1):
        raise ValueError(f"--recipe: {recipe.num_heads} heads do not divide the width {width}; change num_heads")
    config = {
        "speculators_model_type": "eagle3",
        "hidden_size": width,
        "intermediate_size": recipe.mlp_width,
        "num_attention_heads": recipe.num_heads,
        "num_key_value_heads": recipe.num_kv_heads,
        "head_dim": recipe.head_dim,
        "max_position_embeddings": target.max_positions,
        "eagle_aux_hidden_state_layer_ids": list(taps),
        **({"rope_theta": ROPE_THETA} if recipe.attention_init == "copy" else {}),
        **dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), recipe.normed),
        **({"layer_types": ["sliding_attention"], "sliding_window": recipe.window} if recipe.window else {}),
    }
    try:
        return eagle3_config(config, (), target)
    except ValueError as error:
        raise ValueError(f"--recipe describes a head that cannot be built ({error})") from None


def choose_vocabulary(samples: Sequence[Sample], size: int, vocab_size: int) -> Tensor | None:
    """The commonest tokens, ascending. Ties go to lower ids, which most tokenizers give to commoner tokens."""
    if size >= vocab_size:
        return None
    counts = np.zeros(vocab_size)
    for sample in samples:
        np.add.at(counts, sample.tokens, np.where(sample.mask, 1, _PROMPT_WEIGHT))
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def new_weights(
    design: Eagle3Config,
    recipe: Recipe,
    llm: LLMEngine,
    token_ids: Tensor | None,
    states: Tensor,
    texts: Iterable[tuple[Tensor, Tensor]],
    seed: int,
) -> dict[str, Tensor]:
    """`states` is some of the target's, [rows, taps, hidden]. `texts` gives tokens with their states, as needed."""
    generator, decoder = torch.Generator().manual_seed(seed % 2**63), design.decoder
    width, attention = decoder.hidden_size, f"{design.prefixes[0]}.self_attn"
    weights = {
        name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 if len(shape) == 2 else torch.ones(shape)
        for name, shape in design.shapes.items()
    }
    weights[INPUT_SCALES] = _input_scales(design, states)
    if recipe.fc_init == "identity":
        weights["fc.weight"].mul_(0.2)[:, -width:] += torch.eye(width)
    if recipe.attention_init != "random":
        # The newest token reaches the stream only through attention. With queries like keys, a row attends to itself.
        keys = weights[f"{attention}.k_proj.weight"].unflatten(0, (decoder.num_kv_heads, -1))
        queries = keys.repeat_interleave(decoder.num_heads // decoder.num_kv_heads, 0)
        weights[f"{attention}.q_proj.weight"] = queries.flatten(0, 1)
    table = target_table(llm.checkpoint, llm.spec, LM_HEAD)
    weights[LM_HEAD] = (table if token_ids is None else table[token_ids]).to(torch.float32, copy=True)
    if recipe.lm_head == "random":
        weights[LM_HEAD] = torch.randn(weights[LM_HEAD].shape, generator=generator) / width**0.5
    else:
        with torch.no_grad():
            last = states[:, -1].contiguous()
            normed = llm.engine.model.final_norm(last.to(llm.device)).float().cpu()
        signs = torch.where((normed * last).sum(0) < 0, -1, 1)
        weights["norm.weight"] = _CONFIDENCE * signs * normed.square().mean(0).sqrt()
    if recipe.attention_init == "copy":

        @torch.no_grad()
        def embed(tokens: Tensor) -> Tensor:
            return llm.engine.model.embed(tokens.to(llm.device)).float().cpu()

        rows = torch.arange(len(weights[LM_HEAD])) if token_ids is None else token_ids
        set_to_copy(weights, design, gather_examples(texts), rows, embed, generator)
    return weights


def stored_weights(source: HeadSource, design: Eagle3Config, llm: LLMEngine, states: Tensor) -> dict[str, Tensor]:
    names = [*design.shapes, *source.own_tables()]
    weights = {name: dense(source.checkpoint.load(name)).to(torch.float32, copy=True) for name in names}
    if LM_HEAD not in weights:
        weights[LM_HEAD] = target_table(llm.checkpoint, llm.spec, LM_HEAD).to(torch.float32, copy=True)
    if design.fuses_taps:
        weights[INPUT_SCALES] = _input_scales(design, states)
        weights["fc.weight"] /= weights[INPUT_SCALES]
    return weights


def make_student(
    design: Eagle3Config, weights: dict[str, Tensor], token_ids: Tensor | None, recipe: Recipe, llm: LLMEngine
) -> Student:
    # The norm gains before fc are frozen: fc can learn the same scaling, and their gradient costs a large matmul.
    frozen = {INPUT_SCALES, EMBEDDING, "input_norm.weight", *(f"{name}.weight" for name in design.tap_norms)}
    frozen |= {LM_HEAD} if recipe.lm_head == "frozen" else set()
    placed = {name: weight.to(llm.device).requires_grad_(name not in frozen) for name, weight in weights.items()}
    return Student(design, placed, token_ids, llm.engine.model)


def _input_scales(design: Eagle3Config, states: Tensor) -> Tensor:
    if design.tap_norms or design.norm_before_fc:
        return torch.ones(states[0].numel())
    sizes = states.square().mean(0).sqrt()
    # Small sizes get a floor. They would give huge weights, beside which int8 rounds the others to zero.
    return sizes.maximum(sizes.median(1, keepdim=True).values / 2).clamp_min(1e-6).reciprocal().flatten()
