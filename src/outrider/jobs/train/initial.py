"""A head's shape and first weights."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.jobs.train.copying import ROPE_THETA, gather_examples, set_to_copy
from outrider.jobs.train.recipe import Recipe
from outrider.jobs.train.store import Sample
from outrider.jobs.train.student import INPUT_SCALES, Student
from outrider.llm.runner import Runner
from outrider.models.draft_source import HeadSource
from outrider.models.heads.design import Eagle3Design
from outrider.models.heads.eagle_format import eagle3_design
from outrider.models.heads.tables import EMBEDDING, LM_HEAD, target_table
from outrider.models.spec import ModelSpec

_PROMPT_WEIGHT = 0.1  # of a prompt's token against an answer's, in choosing the vocabulary
_CONFIDENCE = 0.6  # of a new head's logits against the target's


def new_design(recipe: Recipe, target: ModelSpec) -> Eagle3Design:
    """For a recipe with its sizes filled in."""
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
        return eagle3_design(config, (), target)
    except ValueError as error:
        raise ValueError(str(error).replace("config.json", "--recipe")) from None


def choose_vocabulary(samples: Sequence[Sample], size: int, vocab_size: int) -> Tensor | None:
    """The commonest tokens, ascending. Ties go to lower ids, which most tokenizers give to commoner tokens."""
    if size >= vocab_size:
        return None
    counts = np.zeros(vocab_size)
    for sample in samples:
        np.add.at(counts, sample.tokens, np.where(sample.mask, 1, _PROMPT_WEIGHT))
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def new_weights(
    design: Eagle3Design,
    recipe: Recipe,
    runner: Runner,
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
    table = target_table(runner.checkpoint, runner.spec, LM_HEAD)
    weights[LM_HEAD] = (table if token_ids is None else table[token_ids]).to(torch.float32, copy=True)
    if recipe.lm_head == "random":
        weights[LM_HEAD] = torch.randn(weights[LM_HEAD].shape, generator=generator) / width**0.5
    else:
        with torch.no_grad():
            last = states[:, -1].contiguous()
            normed = runner.engine.model.final_norm(last.to(runner.device)).float().cpu()
        signs = torch.where((normed * last).sum(0) < 0, -1, 1)
        weights["norm.weight"] = _CONFIDENCE * signs * normed.square().mean(0).sqrt()
    if recipe.attention_init == "copy":

        @torch.no_grad()
        def embed(tokens: Tensor) -> Tensor:
            return runner.engine.model.embed(tokens.to(runner.device)).float().cpu()

        rows = torch.arange(len(weights[LM_HEAD])) if token_ids is None else token_ids
        set_to_copy(weights, design, gather_examples(texts), rows, embed, generator)
    return weights


def stored_weights(source: HeadSource, design: Eagle3Design, runner: Runner, states: Tensor) -> dict[str, Tensor]:
    names = [*design.shapes, *source.own_tables()]
    weights = {name: source.checkpoint.load(name).to(torch.float32, copy=True) for name in names}
    if LM_HEAD not in weights:
        weights[LM_HEAD] = target_table(runner.checkpoint, runner.spec, LM_HEAD).to(torch.float32, copy=True)
    if design.fuses_taps:
        weights[INPUT_SCALES] = _input_scales(design, states)
        weights["fc.weight"] /= weights[INPUT_SCALES]
    return weights


def make_student(
    design: Eagle3Design, weights: dict[str, Tensor], token_ids: Tensor | None, recipe: Recipe, runner: Runner
) -> Student:
    # The gains before fc add nothing to it, and their gradient would cost a product of its size.
    frozen = {INPUT_SCALES, EMBEDDING, "input_norm.weight", *(f"{name}.weight" for name in design.tap_norms)}
    frozen |= {LM_HEAD} if recipe.lm_head == "frozen" else set()
    placed = {name: weight.to(runner.device).requires_grad_(name not in frozen) for name, weight in weights.items()}
    return Student(design, placed, token_ids, runner.engine.model)


def _input_scales(design: Eagle3Design, states: Tensor) -> Tensor:
    if design.tap_norms or design.norm_before_fc:
        return torch.ones(states[0].numel())
    sizes = states.square().mean(0).sqrt()
    # A floor, because int8 rounds a huge weight's neighbours away.
    return sizes.maximum(sizes.median(1, keepdim=True).values / 2).clamp_min(1e-6).reciprocal().flatten()
