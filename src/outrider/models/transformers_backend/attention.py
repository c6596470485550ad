"""Our paged tree attention, as one of Transformers' attention implementations.

A model's calls are told apart by their order in a pass. So layers that run twice, attend twice or borrow another
layer's keys need nothing special.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from outrider.models.transformers_backend.context import ATTRIBUTE, Context
from outrider.ops.interface import MAX_HEAD_WIDTH

PAGED = "outrider"  # it has no mask function, so Transformers builds no masks for it
SURVEY = "outrider_survey"

_HARMLESS = ("position_ids", "cache_position", "s_aux", "sinks")
_FAR = 1 << 20  # a window is found by asking what a row this far along may see


class UnsupportedError(Exception):
    """Why a model cannot run in some way. The text follows "it" in a sentence."""


class AttentionCall(NamedTuple):
    """One call of attention in a pass."""

    num_kv_heads: int
    width: int  # keys and values are padded to the wider of the two
    window: int


@dataclass(frozen=True)
class SymbolicMask:
    """Takes the place of the attention mask in a survey. A model that computes with its mask fails on it."""

    allows: Callable[..., Tensor]
    span: int | None  # the size of its window or chunk, if it states one

    def __getitem__(self, index: tuple[object, ...]) -> "SymbolicMask":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedError("cuts its attention mask")
        return self

    def sees(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.allows(rows.new_zeros(()), rows.new_zeros(()), rows, columns)

    def window(self, claimed: int | None) -> int:
        """The sliding window, or 0 for full attention. `claimed` is what the layer tells its attention function."""
        if self.sees(torch.arange(4), torch.arange(4) + 1).any():
            raise UnsupportedError("attends to later tokens")
        counts = []
        for row in (_FAR, _FAR + 1):
            try:
                seen = self.sees(torch.tensor(row), torch.arange(row + 1))
            except IndexError:  # it also marks the images of this very pass, so it cannot be asked of other rows
                counts.append(claimed or 0 if self.span in (None, claimed) else -1)
                continue
            count = int(seen.sum())
            counts.append(0 if count > row else count if count and seen[-count:].all() else -1)
        if counts[0] < 0 or counts[0] != counts[1]:
            raise UnsupportedError("masks attention by a pattern other than a sliding window")
        return counts[0]


def configs_of(root: nn.Module) -> list[Any]:
    found = (module.__dict__.get("config") for module in root.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def select(configs: list[Any], implementation: str) -> None:
    for config in configs:
        config._attn_implementation_internal = implementation  # the public setter would reach a vision tower too


@contextmanager
def selected(configs: list[Any], implementation: str) -> Iterator[None]:
    before = [config._attn_implementation for config in configs]
    select(configs, implementation)
    try:
        yield
    finally:
        for config, previous in zip(configs, before, strict=True):
            select([config], previous)


def survey(context: Context, configs: list[Any], run: Callable[[], object]) -> tuple[AttentionCall, ...]:
    """List the attention calls that `run` makes, which must pass one sequence with no earlier tokens."""
    seen = context.seen_calls = []
    with selected(configs, SURVEY):
        run()
    window_of = cache(lambda mask, claimed: mask.window(claimed) if mask else 0)
    return tuple(AttentionCall(num_kv_heads, width, window_of(*masking)) for num_kv_heads, width, *masking in seen)


def _survey(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    for name, extra in kwargs.items():
        if isinstance(extra, Tensor) and name not in _HARMLESS:
            raise UnsupportedError(f"hands attention a tensor of its own ({name})")
    if not isinstance(attention_mask, SymbolicMask | None):
        raise UnsupportedError("builds its own attention mask")
    if len(query) != 1 or key.shape[2] != query.shape[2] or key.shape[1] != value.shape[1]:
        raise UnsupportedError("attends to other things than one key and value for each token")
    if (width := max(key.shape[3], value.shape[3])) > MAX_HEAD_WIDTH:
        raise UnsupportedError(f"has attention heads wider than {MAX_HEAD_WIDTH}")
    getattr(module, ATTRIBUTE).seen_calls.append((key.shape[1], width, attention_mask, kwargs.get("sliding_window")))
    scale = kwargs.get("scaling")
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


def _paged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    context = getattr(module, ATTRIBUTE)
    ops, (batch, kv, window) = context.ops, next(context.calls)
    (_, num_heads, num_rows, key_width), value_width, width = query.shape, value.shape[3], kv.head_dim
    ops.store(_rows(key, num_rows, width), _rows(value, num_rows, width), batch, kv)
    if (sinks := s_aux if sinks is None else sinks) is not None:
        sinks = sinks.reshape(num_heads).float().contiguous()
    scale = key_width**-0.5 if scaling is None else scaling
    queries = _rows(query, num_rows, width)
    out = ops.attend(queries, batch, kv, scale, window, False, softcap or 0.0, sinks)
    for block in context.blocks:
        if window in block.windows:
            out[block.rows] = ops.attend(
                queries[block.rows], block.batch, kv, scale, window, True, softcap or 0.0, sinks
            )
    out = out.view(1, num_rows, num_heads, width)
    return out if value_width == width else out[..., :value_width].contiguous(), None


def _rows(heads: Tensor, num_rows: int, width: int) -> Tensor:
    """From [1, heads, rows, any width] to [rows, heads * width]. It is a view if the heads of a row lie together."""
    if (missing := width - heads.shape[3]) or heads.dtype is not torch.float32:
        heads = functional.pad(heads.float(), (0, missing))
    rows = heads.transpose(1, 2).reshape(num_rows, -1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


AttentionInterface.register(PAGED, _paged)
AttentionInterface.register(SURVEY, _survey)
AttentionMaskInterface.register(
    SURVEY, lambda mask_function, local_size=None, **kwargs: SymbolicMask(mask_function, local_size)
)
