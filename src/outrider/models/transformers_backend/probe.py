"""Finds the fastest way to run a model that gives what Transformers gives for each sequence alone."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.transformers_backend.attention import UnsupportedError
from outrider.models.transformers_backend.context import Context
from outrider.models.transformers_backend.layout import ModelLayout, survey_own_cache, survey_paged
from outrider.models.transformers_backend.model import TransformersModel
from outrider.models.transformers_backend.recurrent_state import MOST_SCANNED_ROWS

_TOLERANCE = 3e-4  # of a row's logits; rounding gives about 1e-6
_TRIES = 2  # rounding can tip a near tie between two experts, but hardly twice
_MISMATCH = {
    True: "gives other logits in a flat batch",
    False: "gives other logits from its cache than in one pass over the whole text",
}
# Python names the class of an object that the model's code could not use, which tells what the model tried.
_FAILURES = {"'SymbolicMask'": "computes attention in code of its own", "_WatchedCache": "has a cache class of its own"}


@dataclass(frozen=True)
class ProbeResult:
    layout: ModelLayout
    why_not_paged: str | None


def cache_shape(layout: ModelLayout, dtype: torch.dtype) -> CacheShape:
    layers = tuple((call.num_kv_heads, call.width) for call in layout.calls)
    return CacheShape(layers, dtype, layout.stateful, layout.request_bytes, layout.slot_bytes)


def choose_layout(model: Any, context: Context, base: ModelLayout, max_positions: int) -> ProbeResult:
    surveys: list[Callable[[], ModelLayout]] = [
        lambda: survey_paged(model, context, base, max_positions),
        lambda: survey_own_cache(model, base, takes_positions=True),
        lambda: survey_own_cache(model, base, takes_positions=False),
    ]
    reasons: list[str] = []
    for survey in surveys:
        try:
            layout = survey()
            # Some recurrences take up an earlier state only for a pass of one token.
            for variant in (layout, replace(layout, row_by_row=True))[: 1 + layout.stateful]:
                if any(_agrees(model, context, variant, seed) for seed in range(_TRIES)):
                    return ProbeResult(variant, next(iter(reasons), None))
            raise UnsupportedError(_MISMATCH[layout.cache_name is None])
        except UnsupportedError as error:
            reasons.append(str(error))
        except Exception as error:  # the model's own code, given what it was not written for
            known = (reason for mark, reason in _FAILURES.items() if mark in str(error))
            reasons.append(next(known, f"fails on a pass of several tokens ({describe(error)})"))
    raise UnsupportedError(reasons[-1])


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _agrees(model: Any, context: Context, layout: ModelLayout, seed: int) -> bool:
    wrapped = TransformersModel(model, context, layout)
    try:
        found = dict(_exercise(wrapped, random.Random(seed)))
    finally:
        wrapped.detach()
    while found:
        text = max(found, key=len)
        expected = model(input_ids=torch.tensor([text]), use_cache=True).logits[0]
        if not expected.isfinite().all():
            raise UnsupportedError("gives logits that are not finite on made-up weights, so it cannot be checked")
        for length, row in enumerate(expected, 1):
            logits = found.pop(text[:length], None)
            if logits is not None and not torch.dist(logits, row) <= _TOLERANCE * (row - row.mean()).norm():
                return False
    return True


def _exercise(model: TransformersModel, draws: random.Random) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yield each row's text and logits, over prompts in chunks, mixed batches of drafts and partial acceptances."""
    cache = KvCache(model.context.ops, cache_shape(model.layout, torch.float32), 4)
    texts: list[list[int]] = [[], []]
    chain = list(range(-1, MOST_SCANNED_ROWS))
    drafts, accepted = (chain[:5], [0, 1]) if model.layout.stateful else ([-1, 0, 0, 1, 2], [0, 2, 4])
    for steps in (
        [(chain[:6], range(6)), (chain[:2], range(2))],
        [(drafts, accepted), (chain, range(len(chain)))],
        [(chain[:1], range(1)), (chain[:1], range(1))],
    ):
        segments = []
        for owner, (parents, _) in enumerate(steps):
            tokens = [draws.randrange(4, min(model.vocab_size, 200)) for _ in parents]
            segments.append(
                Segment(Tree(tokens, parents, []), len(texts[owner]), [2 * owner, 2 * owner + 1], owner=owner)
            )
        rows = iter(model.logits(model.forward(Batch.build(segments), cache)))
        for (tree, *_), text, (_, kept) in zip(segments, texts, steps, strict=True):
            paths = {-1: tuple(text)}
            for node, parent in enumerate(tree.parents):
                paths[node] = (*paths[parent], tree.tokens[node])
                yield paths[node], next(rows)
            text += [tree.tokens[node] for node in kept]
        cache.commit(
            (segment.pages, segment.num_committed, kept) for segment, (_, kept) in zip(segments, steps, strict=True)
        )
