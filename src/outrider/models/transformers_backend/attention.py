"""Our paged tree attention, as one of Transformers' attention implementations.

A model's calls are told apart by their order in a pass. So layers that run twice, attend twice or borrow another
layer's keys need nothing special, and a call that is handed the very keys of an earlier one reads that one's cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from outrider.models.transformers_backend import latent_attention
from outrider.models.transformers_backend.context import ATTRIBUTE, Context, PassInputs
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
    layer: int  # of the cache
    stores: bool  # False if an earlier call has stored the same keys and values
    latent_width: int  # if not 0, the keys and values are MLA's expansion of a latent this wide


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


def survey(context: Context, root: nn.Module, run: Callable[[], object]) -> tuple[AttentionCall, ...]:
    """List the attention calls that `run` makes, which must pass one sequence with no earlier tokens."""
    seen, expansions = list[Any](), list[tuple[Tensor, Tensor, int]]()
    context.seen_calls = seen
    with selected(configs_of(root), SURVEY), ExitStack() as undo:
        for module in root.modules():
            if width := latent_attention.latent_width(module):
                module.__dict__["expand_kv"] = partial(_note_expansion, module, width, expansions)
                undo.callback(module.__dict__.pop, "expand_kv")
        run()
    context.seen_calls = []
    window_of = cache(lambda mask, claimed: mask.window(claimed) if mask else 0)
    layers: dict[tuple[int, int, int], int] = {}
    latent_widths, calls = {(id(key), id(value)): width for key, value, width in expansions}, []
    for key, value, *masking in seen:
        identity = id(key), id(value), window_of(*masking)
        stores, width = identity not in layers, max(key.shape[3], value.shape[3])
        layer, latent_width = layers.setdefault(identity, len(layers)), latent_widths.pop(identity[:2], 0)
        calls.append(AttentionCall(key.shape[1], width, identity[2], layer, stores, latent_width))
    # An expansion that does not go straight to attention is needed as it is, and all such modules are packed alike.
    return tuple(call._replace(latent_width=0) if latent_widths else call for call in calls)


def _note_expansion(module: Any, width: int, expansions: list[Any], *args: Tensor) -> Any:
    key, value = type(module).expand_kv(module, *args)
    expansions.append((key, value, width))
    return key, value


def cached_layers(calls: Sequence[AttentionCall], keeps_latents: bool) -> tuple[tuple[int, int], ...]:
    """The KV heads and their width, for each layer of the cache."""
    return tuple(
        (1, call.latent_width) if keeps_latents and call.latent_width else (call.num_kv_heads, call.width)
        for call in calls
        if call.stores
    )


def bound(calls: Sequence[AttentionCall], given: PassInputs, first_layer: int = 0) -> Iterator[Any]:
    """The value of `Context.calls` for a pass."""
    for call in calls:
        layer = first_layer + call.layer
        in_window_pages = given.cache.in_window_pages[layer]
        yield given.window_batch if in_window_pages else given.batch, given.cache.layers[layer], call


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
    if max(key.shape[3], value.shape[3]) > MAX_HEAD_WIDTH:
        raise UnsupportedError(f"has attention heads wider than {MAX_HEAD_WIDTH}")
    getattr(module, ATTRIBUTE).seen_calls.append((key, value, attention_mask, kwargs.get("sliding_window")))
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
    ops, (batch, kv, call) = context.ops, next(context.calls)
    (_, num_heads, num_rows, key_width), value_width, width = query.shape, value.shape[3], kv.head_dim
    if call.stores:
        ops.store(_rows(key, num_rows, width), _rows(value, num_rows, width), batch, kv)
    if (sinks := s_aux if sinks is None else sinks) is not None:
        sinks = sinks.reshape(num_heads).float().contiguous()
    scale, latent = key_width**-0.5 if scaling is None else scaling, module.__dict__.get(latent_attention.ATTRIBUTE)
    queries = _rows(query if latent is None else latent.queries(query), num_rows, width)
    out = ops.attend(queries, batch, kv, scale, call.window, False, softcap or 0.0, sinks)
    for block in context.blocks:
        if call.window in block.windows:
            own = block.window_batch if call.window else block.batch
            out[block.rows] = ops.attend(queries[block.rows], own, kv, scale, call.window, True, softcap or 0.0, sinks)
    out = out.view(1, num_rows, num_heads, width)
    if latent is not None:
        return latent.outputs(out), None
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
