"""The reference back end: each op, and the sampling noise, in plain torch.

Every kernel is tested against it. Unlike the kernels, it is not batch-invariant.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from outrider.batch import PAGE_SIZE, Batch
from outrider.ops import recurrent
from outrider.ops.int8_cache import Int8Pages, rounded_queries
from outrider.ops.interface import (
    FLOAT_TYPES,
    GROUP,
    Choices,
    Filters,
    KvHeads,
    MixedLinear,
    Norm,
    PackedExperts,
    PackedLinear,
    RecurrentPlan,
    RowFilters,
    ScanInputs,
    Tapes,
    TopTokens,
)
from outrider.ops.quantize import balance_of, block_grid, int4_grid, int8_grid, shared_balance
from outrider.ops.stored import BLOCK_TYPES, STORED, StoredTensor, as_stored, dense, row_groups

_LOW = 2**32 - 1

_HALF_MAX = 65504


def signed(key: int) -> int:
    """The int64 with the bits of this unsigned key."""
    return (key + 2**63) % 2**64 - 2**63


def exponential(keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """A float64 Exp(1) draw for each of [rows, k] tokens, hashed from key, position and token as in csrc/noise.h."""
    state = keys + (positions.long() + 1) * signed(0x9E3779B97F4A7C15)
    state = _fold(state, 30) * signed(0xBF58476D1CE4E5B9)
    state = _fold(_fold(state, 27) * signed(0x94D049BB133111EB), 31)[:, None]
    bits = _mix(_mix(tokens.long() ^ state) + (state >> 32))
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _fold(x: Tensor, shift: int) -> Tensor:
    return x ^ (x >> shift & (1 << 64 - shift) - 1)


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW
    x = (x ^ x >> 16) * 0x85EBCA6B & _LOW
    x = (x ^ x >> 13) * 0xC2B2AE35 & _LOW
    return x ^ x >> 16


class ReferenceOps:
    """The ops in plain torch. `narrow_sums` and `bfloat16_inputs` make them round as a given kernel set does."""

    name = "reference"
    device = torch.device("cpu")

    def __init__(self, narrow_sums: bool = False, bfloat16_inputs: bool = False, device: torch.device = device) -> None:
        self.device = device
        self._narrow_sums = narrow_sums
        self._bfloat16_inputs = bfloat16_inputs

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        return self._pack(None, parts, weight_type, biases, gated)

    def _pack(
        self, balance: Tensor | None, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor], gated: bool
    ) -> PackedLinear:
        scales = order = None
        if weight_type == STORED:
            groups = row_groups(rows := cast(StoredTensor, torch.cat(list(map(as_stored, parts)))))
            if len(groups) > 1:
                return MixedLinear.of(self.pack, rows, groups, biases, gated)
            weight_type, order, _ = groups[0] if groups else ("float32", None, None)
        data = torch.cat([dense(part).to(self.device) for part in parts]).float()
        num_outputs, num_inputs = data.shape
        if weight_type in BLOCK_TYPES:
            data = data if order is None else data[:, order]
        elif weight_type in FLOAT_TYPES:
            data = data.to(FLOAT_TYPES[weight_type]).float()
        else:
            balance = (balance_of(parts[-1]) if balance is None else balance).to(self.device)
            data, scales = data * balance, balance.reciprocal()
            data = _dequantized(
                *(int4_grid(data) if weight_type == "int4" else int8_grid(data, False, self._narrow_sums))
            )
        bias = torch.cat([part.to(self.device) for part in biases]).float() if biases else None
        return PackedLinear(
            data, bias, weight_type, num_inputs, num_outputs // (1 + gated), gated, input_scales=scales, order=order
        )

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        if norm is not None:
            x = _rms_norm(x, norm)
        if weights.input_scales is not None:
            narrow = self._narrow_sums and weights.weight_type == "int8"
            x = _dequantized(*int8_grid(x * weights.input_scales, True, narrow)) / GROUP
        elif weights.weight_type == "bfloat16" and self._bfloat16_inputs:
            x = x.bfloat16().float()
        elif weights.weight_type in BLOCK_TYPES:
            x = block_grid(x if weights.order is None else x[:, weights.order])
        if isinstance(weights, MixedLinear):
            y = torch.cat([self.linear(x, piece) for piece in weights.pieces], 1)
            y = y if weights.columns is None else y[:, weights.columns]
            y = y if weights.bias is None else y + weights.bias
        else:
            y = torch.nn.functional.linear(x, weights.data, weights.bias)
        if weights.gated:
            gate, up = y.chunk(2, dim=-1)
            y = silu(gate) * up
        return y if add_to is None else y + add_to

    def pack_experts(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), *, one_input: bool
    ) -> PackedExperts:
        pack = partial(self._pack, shared_balance(parts[-1]) if one_input else None)
        return pack_each_expert(pack, parts, weight_type, biases, one_input)

    def experts(self, x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None = None) -> Tensor:
        return run_each_expert(self.linear, x, weights, choices, shares)

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None, plan: RecurrentPlan) -> Tensor:
        return recurrent.convolve(x, weights, bias, plan)

    def scan(self, inputs: ScanInputs, plan: RecurrentPlan) -> Tensor:
        return recurrent.scan(inputs, plan)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _rms_norm(x, norm)

    def rope_angles(self, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * factor

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None, batch: Batch, kv: KvHeads
    ) -> Tensor:
        heads, num_kv_heads = qkv.unflatten(1, (-1, kv.head_dim)), len(kv.data)
        queries, keys, values = heads.split_with_sizes([heads.shape[1] - 2 * num_kv_heads, *[num_kv_heads] * 2], 1)
        if norms is not None:
            queries, keys = _rms_norm(queries, norms[0]), _rms_norm(keys, norms[1])
        self.store(_rotate(keys, angles).flatten(1), values.flatten(1), batch, kv)
        return _rotate(queries, angles).flatten(1)

    def store(self, keys: Tensor, values: Tensor, batch: Batch, kv: KvHeads) -> None:
        pages, offsets = batch.slots.long() // PAGE_SIZE, batch.slots.long() % PAGE_SIZE
        if kv.data.dtype == torch.int8:
            heads = keys.unflatten(1, (-1, kv.head_dim)), values.unflatten(1, (-1, kv.head_dim))
            Int8Pages.of(kv).store((pages, offsets), *heads, self._narrow_sums)
            return
        for cached, new in zip(self._slots(kv), (keys, values), strict=True):
            fitting = new.clamp(-_HALF_MAX, _HALF_MAX) if cached.dtype == torch.float16 else new
            cached[pages, offsets] = fitting.to(cached.dtype).unflatten(1, (-1, kv.head_dim))

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        kv: KvHeads,
        scale: float,
        window: int,
        bidirectional: bool = False,
        cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        grouped = queries.unflatten(1, (len(kv.data), -1, kv.head_dim))
        if kv.data.dtype == torch.int8:
            grouped = rounded_queries(grouped, self._narrow_sums)
        parents, out = batch.parents.tolist(), list[Tensor]()
        for sequence, (start, end) in enumerate(pairwise(batch.node_starts.tolist())):
            if start == end:
                continue
            num_committed, num_nodes = int(batch.node_positions[start]), end - start
            paths = {-1: list(range(num_committed))}
            for node in range(num_nodes):
                paths[node] = [*paths[parents[start + node]], num_committed + node]
            for node in range(num_nodes - (int(batch.row_starts[sequence + 1]) - len(out)), num_nodes):
                first = max(int(batch.floors[sequence]), len(paths[node]) - window if window else 0)
                path = paths[num_nodes - 1 if bidirectional else node]
                seen = torch.tensor(path[first:] or path[-1:], device=queries.device)
                where = batch.pages[batch.page_starts[sequence] + seen // PAGE_SIZE].long(), seen % PAGE_SIZE
                keys, values = self._read(kv, where)
                scores = torch.einsum("hgd,thd->hgt", grouped[len(out)] * scale, keys)
                weights = _softmax(cap * (scores / cap).tanh() if cap else scores, sinks)
                out.append(torch.einsum("hgt,thd->hgd", weights, values).flatten())
        return pad(torch.stack(out), (0, 0, 0, len(queries) - len(out))) if out else torch.zeros_like(queries)

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        return run()

    def move_slots(self, moves: Sequence[tuple[int, int]], kv: KvHeads) -> None:
        for cached in self._slots(kv):
            for source, target in moves:
                cached[divmod(target, PAGE_SIZE)] = cached[divmod(source, PAGE_SIZE)]

    def move_paths(self, moves: Tensor, kv: KvHeads) -> None:
        pages, offsets = moves.long() // PAGE_SIZE, moves.long() % PAGE_SIZE
        for cached in self._slots(kv):
            for step in range(moves.shape[1]):
                cached[pages[:, step, 1], offsets[:, step, 1]] = cached[pages[:, step, 0], offsets[:, step, 0]]

    def sample(self, logits: Tensor, filters: Filters, key: int, position: int) -> int:
        logits = logits.masked_fill(logits.isnan(), -torch.inf)
        if not logits.max().isfinite():
            return -1
        if filters.temperature == 0:
            return int(logits.argmax())
        weights = ((logits.double() - logits.max()) / filters.temperature).exp()
        weights[weights < filters.min_p] = 0
        if 0 < filters.top_k < len(weights):
            weights[logits < logits.topk(filters.top_k).values[-1]] = 0
        if filters.top_p < 1:
            ordered = weights.sort(descending=True).values
            weights[weights < ordered[ordered.cumsum(0) - ordered < filters.top_p * ordered.sum()][-1]] = 0
        keys, positions = torch.tensor([[signed(key)], [position]], device=logits.device)
        tokens = torch.arange(len(weights), device=logits.device)[None]
        return int((weights / exponential(keys, positions, tokens)[0]).argmax())

    def sample_rows(self, logits: Tensor, filters: RowFilters, keys: Tensor, positions: Tensor) -> Tensor:
        logits = logits.masked_fill(logits.isnan(), -torch.inf)
        temperature, top_k, top_p, min_p = (column[:, None] for column in filters)
        top, vocab_size = logits.amax(1, keepdim=True), logits.shape[1]
        weights = ((logits.double() - top) / temperature).exp()
        ordered, order = logits.sort(dim=1, descending=True)
        kth = ordered.gather(1, torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long() - 1)
        weights = weights.masked_fill((weights < min_p) | (logits < kth), 0)
        ordered = weights.gather(1, order)
        kept = (ordered.cumsum(1) - ordered < top_p * ordered.sum(1, keepdim=True)) | (top_p >= 1) | (ordered == 1)
        weights = weights.masked_fill(weights < ordered.masked_fill(~kept, 1).amin(1, keepdim=True), 0)
        draws = exponential(keys, positions, torch.arange(vocab_size, device=logits.device)[None])
        tokens = torch.where(temperature == 0, logits, weights / draws).argmax(1)
        return tokens.masked_fill(~top[:, 0].isfinite(), -1).int()

    def gumbel(self, keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        return -exponential(keys, positions, tokens).log().float()

    def top_tokens(self, logits: Tensor, count: int) -> TopTokens:
        logits = logits.masked_fill(logits.isnan(), -torch.inf)
        values, tokens = logits.sort(dim=1, descending=True, stable=True)
        tokens = tokens.masked_fill(values.isneginf(), -1)
        normalizers = logits.logsumexp(1)
        return TopTokens(tokens[:, :count].int(), values[:, :count] - normalizers[:, None], normalizers)

    def _read(self, kv: KvHeads, where: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        if kv.data.dtype == torch.int8:
            return Int8Pages.of(kv).read(where, kv.head_dim)
        keys, values = self._slots(kv)
        return keys[where].float(), values[where].float()

    def _slots(self, kv: KvHeads) -> tuple[Tensor, ...]:
        """Views of shape [pages, PAGE_SIZE, heads, ...]: the keys and the values, and in int8 their scales too."""
        if kv.data.dtype == torch.int8:
            return Int8Pages.of(kv)
        keys = kv.data[:, :, 0].unflatten(2, (-1, PAGE_SIZE)).permute(1, 3, 0, 2)
        values = kv.data[:, :, 1].unflatten(2, (PAGE_SIZE, -1)).permute(1, 2, 0, 3)
        return keys[..., : kv.head_dim], values[..., : kv.head_dim]


def pack_each_expert(
    pack: Callable[..., PackedLinear],
    parts: Sequence[Tensor],
    weight_type: str,
    biases: Sequence[Tensor],
    one_input: bool,
) -> PackedExperts:
    layers = [
        pack([part[index] for part in parts], weight_type, [bias[index] for bias in biases], len(parts) == 2)
        for index in range(len(parts[0]))
    ]
    return PackedExperts(layers, len(layers), one_input)


def run_each_expert(
    linear: Callable[..., Tensor], x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None
) -> Tensor:
    """`Ops.experts` by one matmul for each expert that was chosen."""
    (num_rows, top_k), num_outputs = choices.experts.shape, weights.layers[0].num_outputs
    ids, order = (choices.experts.flatten() - choices.first).sort(stable=True)
    used, counts = ids.unique_consecutive(return_counts=True)
    y = x.new_zeros(num_rows * top_k, num_outputs)
    for expert, own in zip(used.tolist(), order.split_with_sizes(counts.tolist()), strict=True):
        if 0 <= expert < weights.num_experts:
            y[own] = linear(x[own // top_k if weights.one_input else own], weights.layers[expert])
            if choices.num_touched is not None:
                choices.num_touched.add_(1)
    return y if shares is None else (y.view(num_rows, top_k, num_outputs) * shares[..., None]).sum(1)


def _dequantized(integers: Tensor, steps: Tensor) -> Tensor:
    return (integers * steps).flatten(1)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(2)
    return torch.cat([scores, sinks.view(*scores.shape[:2], 1)], 2).softmax(2)[..., :-1]


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=2)
    first, second = heads.chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
