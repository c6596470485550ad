"""Choosing a token with the noise of csrc/noise.h, and ranking the likeliest tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.cuda.kernels.jit import INFINITY, launch, span
from outrider.ops.interface import RowFilters, TopTokens

_MAX_LANES = 8192
_STEPS_BEFORE_BISECTING = constexpr(4)

_PIECE = 2048
_LAST_ID = constexpr(2**31 - 1)
_NOTHING = constexpr(-0x7F800001 << 32)  # minus infinity, below any token


def sample_rows(logits: Tensor, filters: RowFilters, keys: Tensor, positions: Tensor) -> Tensor:
    """Gumbel-max sampling without a sort, one program for each row.

    If the best-scoring token fails top-p, so does every less likely one, and the row is tried again without them.
    """
    num_rows, vocab_size = logits.shape
    columns = [column.contiguous() for column in (*filters, keys, positions)]
    assert logits.stride(1) == 1 and keys.dtype is torch.int64 and all(len(column) == num_rows for column in columns)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    lanes = min(triton.next_power_of_2(vocab_size), _MAX_LANES)
    warps = max(lanes // 512, 1)
    launch(_sample, (num_rows,), logits, logits.stride(0), *columns, tokens, vocab_size, lanes, num_warps=warps)
    return tokens


def gumbel(keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    assert keys.dtype is torch.int64 and len(keys) == len(positions) == len(tokens)
    out = tokens.new_empty(tokens.shape, dtype=torch.float32)
    launch(
        _gumbel, (triton.cdiv(out.numel(), 256),),
        keys.contiguous(), positions.contiguous(), tokens.contiguous(), out, tokens.shape[1], out.numel(), 256,
    )  # fmt: skip
    return out


@triton.jit
def load_logits(logits: tensor, tokens: tensor, VOCAB: constexpr) -> tensor:
    """NaN becomes minus infinity, and minus zero becomes zero."""
    values = tl.load(logits + tokens, tokens < VOCAB, -INFINITY)
    return tl.where(values == values, tl.where(values == 0, 0.0, values), -INFINITY)


@triton.jit
def to_rank(values: tensor) -> tensor:
    """An int64 of 32 bits that sorts as the float does."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def from_rank(rank: tensor) -> tensor:
    bits = rank.to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _seed(key: tensor, position: tensor) -> tensor:
    z = key.to(tl.uint64, bitcast=True) + (position + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _exponential(seed: tensor, tokens: tensor) -> tensor:
    """-log(1 - u), to float32's precision at both ends of u's range."""
    bits = _mix(_mix(tokens.to(tl.uint32) ^ seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = tl.where(uniform < 0.5, 1 - uniform, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32)
    return tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / (1 - rest)))


@triton.jit(do_not_specialize=["keys", "positions", "tokens", "count", "size"])
def _gumbel(
    keys: tensor, positions: tensor, tokens: tensor, out: tensor, count: tensor, size: tensor, BLOCK: constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    seed = _seed(tl.load(keys + index // count, inside, 0), tl.load(positions + index // count, inside, 0))
    tl.store(out + index, -tl.log(_exponential(seed, tl.load(tokens + index, inside, 0))), inside)


@triton.jit
def _first_best(scores: tensor, tokens: tensor, VOCAB: constexpr) -> tensor:
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB))


@triton.jit
def _kth_largest(logits: tensor, lane_tops: tensor, k: tensor, VOCAB: constexpr, LANES: constexpr) -> tensor:
    # The k-th of the lanes' maxima is found without reading memory, and is seldom more than a few tokens too low.
    highest = to_rank(tl.max(lane_tops))
    low, high = to_rank(tl.full((), -INFINITY, tl.float32)), highest
    while low < high:
        middle = high - (high - low) // 2
        enough = tl.sum((lane_tops >= from_rank(middle)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    high, num_probes = highest, k * 0
    while low < high:
        probe = tl.where(num_probes < _STEPS_BEFORE_BISECTING, low + 1, high - (high - low) // 2)
        counts, least = tl.full((LANES,), 0, tl.int32), tl.full((LANES,), INFINITY, tl.float32)
        for first in range(0, VOCAB, LANES):
            values = load_logits(logits, first + tl.arange(0, LANES), VOCAB)
            reached = values >= from_rank(probe)
            counts += reached.to(tl.int32)
            least = tl.minimum(least, tl.where(reached, values, INFINITY))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.maximum(to_rank(tl.min(least)), probe), low)
        high = tl.where(count > k, high, tl.where(count == k, low, probe - 1))
        num_probes += 1
    return from_rank(low)


@triton.jit
def _weights(values: tensor, shape: tensor) -> tensor:
    """Unnormalised probabilities: the greatest is 1, and those that top-k or min-p removes are 0."""
    top, inverse, cut, min_p = shape
    weights = tl.exp((values - top) * inverse)
    return tl.where((values >= cut) & (weights >= min_p), weights, 0.0)


@triton.jit
def _race(logits: tensor, shape: tensor, seed: tensor, beaten: tensor, VOCAB: constexpr, LANES: constexpr) -> tensor:
    """The token with the greatest weight over its draw, among those with a logit above `beaten`."""
    best, winners = tl.full((LANES,), 0, tl.float32), tl.arange(0, LANES)
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        values = load_logits(logits, tokens, VOCAB)
        scores = tl.where(values > beaten, _weights(values, shape) / _exponential(seed, tokens), 0.0)
        best, winners = tl.maximum(best, scores), tl.where(scores > best, tokens, winners)
    return _first_best(best, winners, VOCAB)


@triton.jit
def _is_in_tail(
    logits: tensor, shape: tensor, logit: tensor, top_p: tensor, VOCAB: constexpr, LANES: constexpr
) -> tensor:
    """Whether the likelier tokens already amount to `top_p`."""
    likelier, total = tl.full((LANES,), 0, tl.float32), tl.full((LANES,), 0, tl.float32)
    for first in range(0, VOCAB, LANES):
        values = load_logits(logits, first + tl.arange(0, LANES), VOCAB)
        weights = _weights(values, shape)
        likelier, total = likelier + tl.where(values > logit, weights, 0.0), total + weights
    amount = tl.sum(likelier)
    return (amount > 0) & (amount >= top_p * tl.sum(total))


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "keys", "positions"])
def _sample(
    logits: tensor, stride: tensor, temperatures: tensor, top_ks: tensor, top_ps: tensor, min_ps: tensor, keys: tensor,
    positions: tensor, out: tensor, VOCAB: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    lane_tops, winners = tl.full((LANES,), -INFINITY, tl.float32), tl.arange(0, LANES)
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        values = load_logits(logits, tokens, VOCAB)
        lane_tops, winners = tl.maximum(lane_tops, values), tl.where(values > lane_tops, tokens, winners)
    top, temperature = tl.max(lane_tops), tl.load(temperatures + row)
    token = tl.where(tl.abs(top) < INFINITY, _first_best(lane_tops, winners, VOCAB), -1)
    if (token >= 0) & (temperature > 0):
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        cut, beaten = tl.full((), -INFINITY, tl.float32), tl.full((), -INFINITY, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            cut = _kth_largest(logits, lane_tops, top_k, VOCAB, LANES)
        shape = top, tl.minimum(1 / temperature, 1e30), cut, tl.maximum(tl.load(min_ps + row), 1e-30)
        seed, undecided = _seed(tl.load(keys + row), tl.load(positions + row)), token >= 0
        while undecided:
            token = _race(logits, shape, seed, beaten, VOCAB, LANES)
            beaten = tl.load(logits + token)
            undecided = (top_p < 1) & (beaten < top)
            if undecided:
                undecided = _is_in_tail(logits, shape, beaten, top_p, VOCAB, LANES)
    tl.store(out + row, token)


def top_tokens(logits: Tensor, count: int) -> TopTokens:
    """Each piece of a row is ranked by its own program, and the pieces' lists are then merged.

    A token is one int64, with its logit in the high half and its reversed id in the low, so ties go to the lower id.
    """
    num_rows, vocab_size = logits.shape
    assert 0 < count <= vocab_size and logits.stride(1) == 1
    piece = min(triton.next_power_of_2(vocab_size), _PIECE)
    num_pieces, length = triton.cdiv(vocab_size, piece), min(count, piece)
    lists = logits.new_empty(num_rows, num_pieces, length, dtype=torch.int64)
    totals = logits.new_empty(num_rows, num_pieces)
    launch(_rank, (num_rows, num_pieces), logits, logits.stride(0), lists, totals, length, vocab_size, piece)
    tokens = logits.new_empty(num_rows, count, dtype=torch.int32)
    top = TopTokens(tokens, logits.new_empty(num_rows, count), logits.new_empty(num_rows))
    lanes = triton.next_power_of_2(num_pieces)
    launch(_merge, (num_rows,), lists, totals, *top, length, count, num_pieces, lanes, num_warps=1)
    return top


@triton.jit
def _shift(top: tensor) -> tensor:
    return tl.where(tl.abs(top) < INFINITY, top, 0.0)


@triton.jit(do_not_specialize=["length"])
def _rank(
    logits: tensor, stride: tensor, lists: tensor, totals: tensor, length: tensor, VOCAB: constexpr, PIECE: constexpr
) -> None:
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    piece = row * tl.num_programs(1) + tl.program_id(1)
    values = load_logits(logits + row * stride, tokens, VOCAB)
    tl.store(totals + piece, tl.sum(tl.exp(values - _shift(tl.max(values)))))
    entries = to_rank(values) << 32 | (_LAST_ID - tokens)
    for place in span(0, length):
        best = tl.max(entries)
        tl.store(lists + piece * length + place, best)
        entries = tl.where(entries == best, _NOTHING, entries)


@triton.jit(do_not_specialize=["length", "count"])
def _merge(
    lists: tensor, totals: tensor, tokens: tensor, logprobs: tensor, normalizers: tensor, length: tensor,
    count: tensor, PIECES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    row, real = tl.program_id(0).to(tl.int64), tl.arange(0, LANES) < PIECES
    pieces, taken = row * PIECES + tl.arange(0, LANES), tl.full((LANES,), 0, tl.int32)
    tops = from_rank(tl.load(lists + pieces * length, real, _NOTHING) >> 32)
    shift = _shift(tl.max(tops))
    normalizer = shift + tl.log(tl.sum(tl.load(totals + pieces, real, 0.0) * tl.exp(tops - shift)))
    tl.store(normalizers + row, normalizer)
    for place in span(0, count):
        heads = tl.load(lists + pieces * length + taken, real & (taken < length), _NOTHING)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        logit = from_rank(best >> 32)
        tl.store(tokens + row * count + place, tl.where(logit > -INFINITY, _LAST_ID - best.to(tl.int32), -1))
        tl.store(logprobs + row * count + place, logit - normalizer)
