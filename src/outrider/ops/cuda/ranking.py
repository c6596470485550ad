"""The likeliest tokens: each piece of a row is ranked by its own program, and the pieces' lists are then merged.

A token is one int64, with its logit above and its id, reversed, below. So ties go to the lower id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from outrider.ops.cuda.launch import INFINITY, launch, span
from outrider.ops.cuda.sampling import from_rank, load_logits, to_rank
from outrider.ops.interface import TopTokens

_PIECE = 2048
_LAST_ID = constexpr(2**31 - 1)
_NOTHING = constexpr(-0x7F800001 << 32)  # minus infinity, below any token


def top_tokens(logits: Tensor, count: int) -> TopTokens:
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
