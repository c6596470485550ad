"""Finds the fastest way to run a model that gives what Transformers gives for each sequence alone.

It also finds whether that way gives a row the same bits in any batch.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.transformers_backend import attention
from outrider.models.transformers_backend.attention import AttentionCall, UnsupportedError
from outrider.models.transformers_backend.context import Context
from outrider.models.transformers_backend.layout import (
    NO_RECURRENT_OPS,
    ModelLayout,
    survey_own_cache,
    survey_paged,
    survey_recurrent_ops,
)
from outrider.models.transformers_backend.model import TransformersModel
from outrider.ops.interface import RecurrentSize

Text = tuple[int, ...]

_TOLERANCE = 3e-4  # of a row's logits; rounding gives about 1e-6
_TRIES = 2  # rounding can tip a near tie between two experts, but hardly twice
_MISMATCH = {
    True: "gives other logits in a flat batch",
    False: "gives other logits from its cache than in one pass over the whole text",
}
# Python names the class of an object that the model's code could not use, which tells what the model tried.
_FAILURES = {"'SymbolicMask'": "computes attention in code of its own", "_WatchedCache": "has a cache class of its own"}
WAYS = ("recurrent ops", "mixers", "own cache", "own cache without positions")


@dataclass(frozen=True)
class Verdict:
    """What the probe found. It is plain data, so that it can be remembered. Each reason follows "it" in a sentence."""

    way: str  # one of `WAYS`
    row_by_row: bool
    why_not_paged: str | None  # why the model runs on its own attention
    why_inexact: str | None  # why a row's bits may depend on its batch
    # The fields of the same name in the layout:
    calls: Sequence[Sequence[Any]]
    recurrent_modules: Sequence[str]
    recurrent: Sequence[Sequence[int]]


def cache_shape(layout: ModelLayout, dtype: torch.dtype, keeps_latents: bool = False) -> CacheShape:
    return CacheShape(
        attention.cached_layers(layout.calls, keeps_latents),
        dtype,
        tuple(call.window for call in layout.calls if call.stores),
        layout.recurrent,
        layout.request_bytes if layout.has_opaque_state else None,
        layout.slot_bytes,
    )


class Surveys:
    """The layout for each way of running a model. Finding one takes a few short passes, and proves nothing yet."""

    def __init__(self, model: Any, context: Context, base: ModelLayout, max_positions: int) -> None:
        self._model, self._context, self._base = model, context, base
        self._paged = cache(lambda: survey_paged(model, context, base, max_positions))

    def recalled(self, verdict: Verdict) -> ModelLayout:
        """The layout of an earlier verdict. Only state that the model's own code keeps must be surveyed again."""
        if verdict.way != "recurrent ops":
            return self.layout(verdict.way, verdict.row_by_row)
        calls, recurrent = (
            tuple(map(AttentionCall._make, verdict.calls)),
            tuple(map(RecurrentSize._make, verdict.recurrent)),
        )
        return replace(self._base, calls=calls, recurrent_modules=tuple(verdict.recurrent_modules), recurrent=recurrent)

    def layout(self, way: str, row_by_row: bool = False) -> ModelLayout:
        if way == "recurrent ops":
            return survey_recurrent_ops(self._model, self._context, self._paged())
        if way == "mixers":
            return replace(self._paged(), row_by_row=row_by_row)
        return replace(survey_own_cache(self._model, self._base, way == "own cache"), row_by_row=row_by_row)


def choose_layout(model: Any, context: Context, surveys: Surveys) -> tuple[ModelLayout, Verdict]:
    reasons: dict[str, str] = {}
    for way in WAYS:
        try:
            layout = surveys.layout(way)
            if way == "mixers" and not layout.mixers:
                raise UnsupportedError(reasons["recurrent ops"])
            # Some recurrences take up an earlier state only for a pass of one token.
            for variant in (layout, replace(layout, row_by_row=True))[: 1 + layout.has_opaque_state]:
                for seed in range(_TRIES):
                    context.inexact_ops.clear()
                    agrees, same_bits = _try(model, context, variant, seed)
                    if agrees:
                        why_opaque = reasons.get("mixers", NO_RECURRENT_OPS) if variant.has_opaque_state else None
                        why_inexact = why_opaque or _why_inexact(context, same_bits)
                        found = variant.calls, variant.recurrent_modules, variant.recurrent
                        return variant, Verdict(way, variant.row_by_row, reasons.get("mixers"), why_inexact, *found)
            raise UnsupportedError(_MISMATCH[layout.cache_name is None])
        except UnsupportedError as error:
            reasons[way] = str(error)
        except MemoryError:  # which says nothing about the model, and must not be remembered
            raise
        except Exception as error:  # the model's own code, given what it was not written for
            known = (reason for mark, reason in _FAILURES.items() if mark in str(error))
            reasons[way] = next(known, f"fails on a pass of several tokens ({describe(error)})")
    raise UnsupportedError(reasons[WAYS[-1]])


def _why_inexact(context: Context, same_bits: bool) -> str | None:
    if context.inexact_ops:
        return f"uses an op that we have no kernel for ({', '.join(sorted(context.inexact_ops))})"
    return None if same_bits else "gives a row other bits in another batch"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _try(model: Any, context: Context, layout: ModelLayout, seed: int) -> tuple[bool, bool]:
    """Whether the layout gives Transformers' logits, and whether it gives each row the same bits in other passes."""
    wrapped = TransformersModel(model, context, layout)
    try:
        found = dict(_exercise(wrapped, random.Random(seed)))
        same_bits = context.lowers and all(torch.equal(row, found[text]) for text, row in _decode_again(wrapped, found))
    finally:
        wrapped.detach()
    return _agrees(model, found), same_bits


def _decode_again(model: TransformersModel, found: dict[Text, Tensor]) -> Iterator[tuple[Text, Tensor]]:
    """Run the two longest texts that start differently, each alone: as a prompt, but for the first one's last token."""
    cache = KvCache(model.context.ops, cache_shape(model.layout, torch.float32), 2)
    long = max(found, key=len)
    short = max((text for text in found if text[:2] != long[:2]), key=len)
    for text, start, end in ((short, 0, len(short) - 1), (short, len(short) - 1, len(short)), (long, 0, len(long))):
        segment = Segment(Tree.chain(list(text[start:end])), start, [0, 1], num_known=end - start)
        rows = model.logits(model.forward(Batch.build([segment]), cache))
        yield from ((text[:length], row) for length, row in enumerate(rows, start + 1))


def _agrees(model: Any, found: dict[Text, Tensor]) -> bool:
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


def _exercise(model: TransformersModel, draws: random.Random) -> Iterator[tuple[Text, Tensor]]:
    """Yield each row's text and logits, over prompts in chunks, mixed batches of drafts and partial acceptances."""
    cache = KvCache(model.context.ops, cache_shape(model.layout, torch.float32), 4)
    texts: list[list[int]] = [[], []]
    chain = list(range(-1, 12))
    drafts, accepted = (chain[:5], [0, 1]) if model.layout.has_opaque_state else ([-1, 0, 0, 1, 2], [0, 2, 4])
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
        for owner, (text, (_, kept)) in enumerate(zip(texts, steps, strict=True)):
            cache.settle(owner, len(text), kept)
        cache.commit(
            (segment.pages, segment.num_committed, kept) for segment, (_, kept) in zip(segments, steps, strict=True)
        )
