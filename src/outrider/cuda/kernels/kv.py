"""Writing to the paged cache: RoPE, new rows, and accepted paths. Here a page's keys are [slot, width] too."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.batch import PAGE_SIZE
from outrider.cuda.kernels.jit import launch, narrow, span
from outrider.cuda.kernels.matmul import norm_arguments
from outrider.ops.interface import KvHeads, Norm

PAGE = constexpr(PAGE_SIZE)
_HEADS = 16  # in one program


def cache_arguments(kv: KvHeads) -> tuple[Tensor, int, int, int]:
    """The data, its pages, and a head's true and stored widths."""
    assert kv.data.is_contiguous()
    return kv.data, kv.data.shape[1], kv.head_dim, kv.data.shape[3] // PAGE_SIZE


def rope_angles(positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    [num_rows], [count] = positions.shape, frequencies.shape
    out = frequencies.new_empty(num_rows, 2 * count)
    launch(
        _angles, (triton.cdiv(out.numel(), 512),),
        positions.contiguous(), frequencies, float(factor), out, num_rows, count, 256,
    )  # fmt: skip
    return out


def rope_and_store(qkv: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None, slots: Tensor, kv: KvHeads) -> Tensor:
    (num_rows, width), num_kv_heads = qkv.shape, len(kv.data)
    num_heads = width // kv.head_dim - 2 * num_kv_heads
    assert angles.shape == (num_rows, kv.head_dim) and len(slots) == num_rows
    queries = qkv.new_empty(num_rows, num_heads * kv.head_dim)
    query_norm, key_norm = norms or (None, None)
    launch(
        _rope_and_store, (triton.cdiv(qkv.numel(), _HEADS * kv.head_dim),),
        qkv.contiguous(), angles.contiguous(), *norm_arguments(query_norm), *norm_arguments(key_norm),
        queries if num_heads else None, slots, num_rows, *cache_arguments(kv), num_heads, num_kv_heads,
        _HEADS, triton.next_power_of_2(kv.head_dim // 2),
    )  # fmt: skip
    return queries


def store(keys: Tensor, values: Tensor, slots: Tensor, kv: KvHeads) -> None:
    num_rows, num_heads = len(slots), len(kv.data)
    assert keys.shape == values.shape == (num_rows, num_heads * kv.head_dim) and keys.stride(1) == values.stride(1) == 1
    launch(
        _store, (triton.cdiv(num_rows * num_heads, _HEADS),),
        keys, keys.stride(0), values, values.stride(0), slots, num_rows, *cache_arguments(kv), num_heads,
        _HEADS, triton.next_power_of_2(kv.head_dim),
    )  # fmt: skip


def move_paths(moves: Tensor, kv: KvHeads) -> None:
    assert moves.dtype is torch.int32 and moves.shape[2] == 2
    if moves.numel():
        launch(
            _move, (len(moves), triton.cdiv(len(kv.data), _HEADS)),
            moves.contiguous(), moves.shape[1], len(kv.data), *cache_arguments(kv),
            _HEADS, triton.next_power_of_2(kv.head_dim),
        )  # fmt: skip


@triton.jit
def key_at(cache: tensor, num_pages: tensor, head: tensor, page: tensor, offset: tensor, WIDTH: constexpr) -> tensor:
    """The value lies PAGE * WIDTH further on."""
    return cache + ((head.to(tl.int64) * num_pages + page) * (2 * PAGE) + offset % PAGE) * WIDTH


@triton.jit(do_not_specialize=["positions", "num_rows"])
def _angles(
    positions: tensor, frequencies: tensor, factor: tensor, out: tensor, num_rows: tensor,
    COUNT: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, inside = index // COUNT, index < num_rows * COUNT
    angles = tl.load(positions + rows, inside, 0).to(tl.float32) * tl.load(frequencies + index % COUNT)
    tl.store(out + rows * COUNT + index, tl.cos(angles) * factor, inside)
    tl.store(out + rows * COUNT + COUNT + index, tl.sin(angles) * factor, inside)


@triton.jit(do_not_specialize=["slots", "num_rows", "num_pages"])
def _rope_and_store(
    qkv: tensor, angles: tensor, query_gain: tensor, query_eps: tensor, key_gain: tensor, key_eps: tensor,
    queries: tensor, slots: tensor, num_rows: tensor, cache: tensor, num_pages: tensor, HEAD_DIM: constexpr,
    WIDTH: constexpr, HEADS: constexpr, KV_HEADS: constexpr, BLOCK: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    rows, heads = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    low = tl.arange(0, LANES)[None, :]
    high, real = low + HEAD_DIM // 2, low < HEAD_DIM // 2
    inside = (rows < num_rows) & real
    first = tl.load(qkv + index * HEAD_DIM + low, inside, 0.0)
    second = tl.load(qkv + index * HEAD_DIM + high, inside, 0.0)
    x, y = first, second
    if key_gain is not None:
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / HEAD_DIM + tl.where(is_query, query_eps, key_eps))
        x = x * factor * tl.where(is_query, tl.load(query_gain + low, real), tl.load(key_gain + low, real))
        y = y * factor * tl.where(is_query, tl.load(query_gain + high, real), tl.load(key_gain + high, real))
    cos = tl.load(angles + rows * HEAD_DIM + low, inside, 0.0)
    sin = tl.load(angles + rows * HEAD_DIM + high, inside, 0.0)
    first = tl.where(is_value, first, x * cos - y * sin)
    second = tl.where(is_value, second, y * cos + x * sin)
    if queries is not None:
        tl.store(queries + (rows * HEADS + heads) * HEAD_DIM + low, first, inside & is_query)
        tl.store(queries + (rows * HEADS + heads) * HEAD_DIM + high, second, inside & is_query)
    slot = tl.load(slots + rows, rows < num_rows, 0)
    cached = key_at(cache, num_pages, (heads - HEADS) % KV_HEADS, slot // PAGE, slot, WIDTH)
    cached += is_value.to(tl.int32) * (PAGE * WIDTH)
    tl.store(cached + low, narrow(first, cache.dtype.element_ty), inside & (heads >= HEADS))
    tl.store(cached + high, narrow(second, cache.dtype.element_ty), inside & (heads >= HEADS))


@triton.jit(do_not_specialize=["slots", "num_rows", "num_pages"])
def _store(
    keys: tensor, key_stride: tensor, values: tensor, value_stride: tensor, slots: tensor, num_rows: tensor,
    cache: tensor, num_pages: tensor, HEAD_DIM: constexpr, WIDTH: constexpr, KV_HEADS: constexpr,
    BLOCK: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    index, lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, LANES)[None, :]
    rows, heads = index // KV_HEADS, index % KV_HEADS
    inside = (rows < num_rows) & (lanes < HEAD_DIM)
    slot = tl.load(slots + rows, rows < num_rows, 0)
    cached = key_at(cache, num_pages, heads, slot // PAGE, slot, WIDTH) + lanes
    key = tl.load(keys + rows * key_stride + heads * HEAD_DIM + lanes, inside, 0.0)
    value = tl.load(values + rows * value_stride + heads * HEAD_DIM + lanes, inside, 0.0)
    tl.store(cached, narrow(key, cache.dtype.element_ty), inside)
    tl.store(cached + PAGE * WIDTH, narrow(value, cache.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["moves", "depth", "num_heads", "num_pages"])
def _move(
    moves: tensor, depth: tensor, num_heads: tensor, cache: tensor, num_pages: tensor,
    HEAD_DIM: constexpr, WIDTH: constexpr, BLOCK: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    heads, lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, LANES)[None, :]
    inside = (heads < num_heads) & (lanes < HEAD_DIM)
    for step in span(0, depth):
        pair = moves + 2 * (tl.program_id(0) * depth + step)
        source, target = tl.load(pair), tl.load(pair + 1)
        if source != target:
            old = key_at(cache, num_pages, heads, source // PAGE, source, WIDTH) + lanes
            new = key_at(cache, num_pages, heads, target // PAGE, target, WIDTH) + lanes
            key, value = tl.load(old, inside), tl.load(old + PAGE * WIDTH, inside)
            tl.store(new, key, inside)
            tl.store(new + PAGE * WIDTH, value, inside)
            tl.debug_barrier()  # the next move may touch the same slots
