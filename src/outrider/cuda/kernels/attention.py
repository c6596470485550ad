"""Paged attention for prompts, single rows and trees.

A program takes one KV head and a block of one sequence's queries, which share each reading of the cache. The context is
cut into tiles at fixed positions, and split s takes tiles s, s + splits and so on, so the grid needs no context length.
A second kernel joins the splits.

A tree's nodes do not lie at their positions. By default, tiles that hold them are read as they lie, under a mask of
ancestors. In exact mode such a tile is gathered once for each row, with its ancestors where plain decoding would put
them, and the blocks and splits are the same for every batch. A row's bits then depend on nothing but its own text.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.batch import Batch
from outrider.cuda.kernels.jit import INFINITY, dot, launch, narrow, span
from outrider.cuda.kernels.kv import PAGE, cache_arguments, key_at
from outrider.ops.interface import KvHeads

_EXACT_SPLITS = 4
_MOST_SPLITS = 32
_LOG2_E = constexpr(1.4426950408889634)
_NO_SCORE = constexpr(-1e30)  # finite, so that a tile which a row cannot see leaves its sums as they are
_BATCH = ["row_starts", "node_starts", "node_positions", "parents", "floors", "page_starts", "pages", "num_sequences"]


def attend(
    queries: Tensor, batch: Batch, kv: KvHeads, scale: float, window: int, bidirectional: bool, cap: float,
    sinks: Tensor | None, *, exact: bool, num_programs: int,
) -> Tensor:  # fmt: skip
    """`num_programs` is how many it takes to keep the device busy."""
    (num_rows, width), num_kv_heads, num_sequences = queries.shape, len(kv.data), len(batch.floors)
    assert queries.stride(1) == 1
    num_heads, lanes = width // kv.head_dim, max(triton.next_power_of_2(kv.head_dim), 16)
    group = num_heads // num_kv_heads
    # Shared memory bounds the tiles. Without tensor cores, float32 is bound by registers.
    tile = max(min(64, 8192 // lanes) if kv.data.itemsize == 2 else min(32, 2048 // lanes), 16)
    block, splits = tile, _EXACT_SPLITS
    if not exact:
        block = 16 if num_rows * group <= 16 else tile
        busy = max(triton.cdiv(num_rows * group, block), 1) * num_kv_heads
        splits = min(triton.next_power_of_2(max(num_programs // busy, 1)), _MOST_SPLITS)
    sums = queries.new_empty(num_rows, num_heads, splits, kv.head_dim)
    tops, totals = queries.new_empty(num_rows, num_heads, splits), queries.new_empty(num_rows, num_heads, splits)
    launch(
        _attend, (num_rows * group // block + num_sequences if num_sequences else 0, num_kv_heads, splits),
        queries, queries.stride(0), sums, tops, totals, batch.row_starts, batch.node_starts, batch.node_positions,
        batch.parents, batch.floors, batch.page_starts, batch.pages, num_sequences,
        float(scale), window, int(bidirectional), float(cap) or None, *cache_arguments(kv), group, lanes, block, tile,
        exact, num_stages=1 if lanes * kv.data.itemsize > 1024 else 2,
    )  # fmt: skip
    out, joined = queries.new_empty(num_rows, width), min(max(4096 // (splits * lanes), 1), 64)
    launch(
        _join, (triton.cdiv(num_rows * num_heads, joined),),
        sums, tops, totals, sinks, out, batch.row_starts, num_sequences, num_rows,
        num_heads, kv.head_dim, lanes, splits, joined,
    )  # fmt: skip
    return out


@triton.jit
def _find_sequence(row_starts: tensor, num_sequences: tensor, GROUP: constexpr, BLOCK: constexpr) -> tensor:
    """Sequence s has the programs from row_starts[s] * GROUP // BLOCK + s on, which is enough for any of them."""
    low, high = num_sequences * 0, num_sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(row_starts + middle) * GROUP // BLOCK + middle <= tl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def _own_tile(tile: tensor) -> tensor:
    """The first tile from this one on that belongs to the program's split."""
    splits = tl.num_programs(2)
    return tile + (tl.program_id(2) + splits - tile % splits) % splits


@triton.jit
def _absorb(
    state: tensor, source: tensor, cap: tensor, offsets: tensor, wanted: tensor, seen: tensor,
    HEAD_DIM: constexpr, WIDTH: constexpr,
) -> tensor:  # fmt: skip
    """Add a tile to the running softmax. Only the `wanted` offsets are read, since any other may hold NaN."""
    sums, top, total = state
    query, scale, cache, num_pages, pages = source
    lanes = tl.arange(0, query.shape[1])[None, :]
    page = tl.load(pages + offsets // PAGE, wanted, 0)
    where = key_at(cache, num_pages, tl.program_id(1), page, offsets, WIDTH)[:, None] + lanes
    inside = wanted[:, None] & (lanes < HEAD_DIM)
    keys, values = tl.load(where, inside, 0.0), tl.load(where + PAGE * WIDTH, inside, 0.0)
    scores = dot(query, tl.trans(keys), tl.full(seen.shape, 0, tl.float32))
    if cap is not None:
        scores = (cap - 2 * cap / (1 + tl.exp(scores * (2 * scale / cap)))) * _LOG2_E
    else:
        scores *= scale * _LOG2_E
    scores = tl.where(seen, scores, -INFINITY)
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    sums = dot(weights.to(values.dtype), values, sums * fade[:, None])
    return sums, new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def _path_offsets(
    parents: tensor, node: tensor, position: tensor, committed: tensor, first: tensor, places: tensor
) -> tensor:
    """Where a node's path has these positions, of which `first` is the least."""
    offsets = places
    for climbed in span(0, position + 1 - tl.maximum(first, committed)):
        offsets = tl.where(places == position - climbed, committed + node, offsets)
        node = tl.load(parents + node)
    return offsets


@triton.jit
def _on_paths(parents: tensor, nodes: tensor, depth: tensor, first: tensor, TILE: constexpr) -> tensor:
    """[nodes, TILE]: whether each node from `first` on is committed (below 0), an ancestor, or the node itself."""
    tl.static_assert(TILE <= 64)
    bits, lanes = tl.full(nodes.shape, 0, tl.int64), tl.arange(0, TILE)[None, :]
    for _ in span(0, depth + 1):
        lane = nodes - first
        bits |= ((lane >= 0) & (lane < TILE)).to(tl.int64) << (lane & 63)
        nodes = tl.load(parents + nodes, nodes >= 0, -1)
    return (first + lanes < 0) | (bits[:, None] >> lanes & 1 != 0)


@triton.jit(do_not_specialize=[*_BATCH, "window", "bidirectional", "num_pages"])
def _attend(
    queries: tensor, query_stride: tensor, all_sums: tensor, tops: tensor, totals: tensor, row_starts: tensor,
    node_starts: tensor, node_positions: tensor, parents: tensor, floors: tensor, page_starts: tensor, pages: tensor,
    num_sequences: tensor, scale: tensor, window: tensor, bidirectional: tensor, cap: tensor, cache: tensor,
    num_pages: tensor, HEAD_DIM: constexpr, WIDTH: constexpr, GROUP: constexpr, LANES: constexpr, BLOCK: constexpr,
    TILE: constexpr, EXACT: constexpr,
) -> None:  # fmt: skip
    sequence = _find_sequence(row_starts, num_sequences, GROUP, BLOCK)
    first_row = tl.load(row_starts + sequence)
    num_rows = tl.load(row_starts + sequence + 1) - first_row
    first = (tl.program_id(0) - first_row * GROUP // BLOCK - sequence) * BLOCK
    if first >= num_rows * GROUP:
        return
    first_node = tl.load(node_starts + sequence)
    num_nodes = tl.load(node_starts + sequence + 1) - first_node
    node_positions, parents = node_positions + first_node, parents + first_node
    committed, num_earlier = tl.load(node_positions), num_nodes - num_rows

    # Spare places in the block repeat its last row. Each query sees the positions begins..ends-1 of its path.
    index, lanes = first + tl.arange(0, BLOCK), tl.arange(0, LANES)[None, :]
    rows, heads = tl.minimum(index // GROUP, num_rows - 1), tl.program_id(1) * GROUP + index % GROUP
    nodes, last_node = num_earlier + rows, num_earlier + tl.minimum((first + BLOCK - 1) // GROUP, num_rows - 1)
    positions = tl.load(node_positions + nodes)
    ends = tl.where(bidirectional != 0, committed + num_nodes, positions + 1)
    begins = tl.maximum(tl.load(floors + sequence), tl.where(window > 0, positions + 1 - window, 0))
    begins = tl.minimum(begins, ends - 1)
    begin, end = tl.min(begins), tl.max(ends)
    rows = (first_row + rows).to(tl.int64)
    query = tl.load(queries + (rows * query_stride + heads * HEAD_DIM)[:, None] + lanes, lanes < HEAD_DIM, 0.0)
    source = narrow(query, cache.dtype.element_ty), scale, cache, num_pages, pages + tl.load(page_starts + sequence)
    total = tl.full((BLOCK,), 0, tl.float32)
    state = tl.full((BLOCK, LANES), 0, tl.float32), total + _NO_SCORE, total

    # Parents come first, so a node whose depth equals its number has every earlier node as an ancestor.
    is_chain = tl.load(node_positions + last_node) == committed + last_node
    num_in_place, splits = tl.where(is_chain, end + TILE - 1, committed) // TILE, tl.num_programs(2)
    for tile in span(_own_tile(begin // TILE), num_in_place, splits):
        offsets = tile * TILE + tl.arange(0, TILE)
        seen = (offsets[None, :] >= begins[:, None]) & (offsets[None, :] < ends[:, None])
        state = _absorb(state, source, cap, offsets, (offsets >= begin) & (offsets < end), seen, HEAD_DIM, WIDTH)

    stop = end if EXACT else committed + last_node + 1
    for tile in span(_own_tile(tl.maximum(begin // TILE, num_in_place)), (stop + TILE - 1) // TILE, splits):
        places = tile * TILE + tl.arange(0, TILE)
        if EXACT:
            visible = (places[None, :] >= begins[:, None]) & (places[None, :] < ends[:, None])
            for node in span(num_earlier + first // GROUP, last_node + 1, num_stages=1):
                position = tl.load(node_positions + node)
                path = _path_offsets(parents, node, position, committed, tile * TILE, places)
                wanted = (places <= position) & (places >= tl.min(tl.where(nodes == node, begins, end)))
                own = visible & (nodes == node)[:, None]
                state = _absorb(state, source, cap, path, wanted, own, HEAD_DIM, WIDTH)
        else:
            others = places - committed
            at = tl.where(others < 0, places, tl.load(node_positions + others, (others >= 0) & (places < stop), 0))
            visible = _on_paths(parents, nodes, end - 1 - committed, tile * TILE - committed, TILE)
            visible &= at[None, :] >= begins[:, None]
            state = _absorb(state, source, cap, places, tl.max(visible.to(tl.int32), 0) > 0, visible, HEAD_DIM, WIDTH)

    sums, top, total = state
    where, live = (rows * tl.num_programs(1) * GROUP + heads) * splits + tl.program_id(2), index < num_rows * GROUP
    tl.store(tops + where, top, live)
    tl.store(totals + where, total, live)
    tl.store(all_sums + where[:, None] * HEAD_DIM + lanes, sums, (live & (total != 0))[:, None] & (lanes < HEAD_DIM))


@triton.jit(do_not_specialize=["row_starts", "num_sequences", "num_rows"])
def _join(
    all_sums: tensor, tops: tensor, totals: tensor, sinks: tensor, out: tensor, row_starts: tensor,
    num_sequences: tensor, num_rows: tensor, HEADS: constexpr, HEAD_DIM: constexpr, LANES: constexpr,
    SPLITS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    index, lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, LANES)
    live = (index < tl.load(row_starts + num_sequences) * HEADS)[:, None]
    where = index[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    top, total = tl.load(tops + where, live, 0.0), tl.load(totals + where, live, 0.0)
    filled = (total != 0)[:, :, None] & (lanes < HEAD_DIM)[None, None, :]
    sums = tl.load(all_sums + where[:, :, None] * HEAD_DIM + lanes[None, None, :], filled, 0.0)
    highest = tl.max(top, 1)
    fade = tl.exp2(top - highest[:, None])
    divisor = tl.sum(total * fade, 1)
    if sinks is not None:
        divisor += tl.exp2(tl.load(sinks + index % HEADS) * _LOG2_E - highest)
    result = tl.where(live, tl.sum(sums * fade[:, :, None], 1) / divisor[:, None], 0.0)
    inside = (index < num_rows * HEADS)[:, None] & (lanes < HEAD_DIM)[None, :]
    tl.store(out + index[:, None] * HEAD_DIM + lanes[None, :], result, inside)
