"""The CPU back end: the ops on the C++ kernels, and tapes that replay a pass's kernel calls without Python.

A row's result is the same bits whatever other rows share the call. Arguments follow the fields in csrc/kernels.h. The
kernels trust them, so shapes are asserted here.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, float32, get_num_threads

from outrider.batch import Batch
from outrider.ops.devices import Arena
from outrider.ops.interface import (
    GROUP,
    INTEGER_TYPES,
    WEIGHT_TYPES,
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
from outrider.ops.native import core
from outrider.ops.quantize import balance_of, shared_balance
from outrider.ops.reference import ReferenceOps
from outrider.ops.stored import BLOCK_CODES, BLOCK_TYPES, STORED, StoredTensor, as_stored, dense, row_groups, warn_once

Kernels = Mapping[str, Callable[..., None]]

_TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_WEIGHT_CODES = {name: code for code, name in enumerate(WEIGHT_TYPES)} | BLOCK_CODES
_GROUP_BYTES = {
    "float32": 4 * GROUP,
    "bfloat16": 2 * GROUP,
    "float16": 2 * GROUP,
    "int8": GROUP + 2,
    "int4": GROUP // 2 + 2,
    **{name: block.group_bytes for name, block in BLOCK_TYPES.items()},
}
_DECODED_ROWS = 1024  # of a stored matrix at a time, when it is packed in another type
_OPERAND_CODES = {torch.float32: 0, torch.int64: 5, torch.bool: 6}
_MAP_NAMES = """copy plus minus times over minimum maximum less at_most equal where abs exp sigmoid silu tanh erf gelu
    gelu_tanh sqrt rsqrt softplus expm1 log log1p cos sin pow"""
_ALONG_CODES = {"dot": 0, "greatest": 1, "top_k": 2, "gather": 3, "scatter": 4}
_NO_NORM = (None, 0.0)
_MOST_TAPES = 512

MAP_CODES = {name: code for code, name in enumerate(_MAP_NAMES.split())}
MAX_AXES = 5  # of a tensor that `map` or `along` takes, not counting those of size 1
MAX_ROWS = 64  # the largest pass that is recorded on a tape; with more rows, Python's overhead is negligible


def packed_bytes(num_outputs: int, num_inputs: int, weight_type: str, stored_bits: float = 8.25) -> int:
    """The size of a packed matrix, not counting the outputs that a kernel set adds to fill its last panel."""
    if weight_type == STORED:
        return int(num_outputs * num_inputs * stored_bits / 8)
    return num_outputs * -(-num_inputs // GROUP) * _GROUP_BYTES[weight_type]


class CpuOps:
    device = torch.device("cpu")

    def __init__(self, name: str, kernels: Kernels) -> None:
        self.name = name
        self._kernels = kernels
        self._arena = Arena()
        self._workspace = TapeWorkspace()
        self._empty: Callable[[int, int], Tensor] = _empty
        facts = torch.zeros(3, dtype=torch.int64)
        kernels["describe"](facts)
        self._panel, self._narrow_sums, self._bfloat16_inputs = facts.tolist()

    def for_another_thread(self) -> "CpuOps":
        """The same kernels, to pack a model with while this one records and runs passes."""
        return CpuOps(self.name, self._kernels)

    def twin(self) -> ReferenceOps:
        return ReferenceOps(bool(self._narrow_sums), bool(self._bfloat16_inputs))

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        num_outputs, order = len(parts[0]) if gated else sum(map(len, parts)), None
        if weight_type == STORED:
            groups = row_groups(rows := cast(StoredTensor, torch.cat(list(map(as_stored, parts)))))
            if len(groups) > 1:
                return MixedLinear.of(self.pack, rows, groups, biases, gated)
            weight_type, order, _ = groups[0] if groups else ("float32", None, None)
        weights = self._allocate(1, num_outputs, parts[0].shape[1], weight_type, bool(biases), gated)
        balance = balance_of(parts[-1]) if weight_type in INTEGER_TYPES else None
        self._pack_into(weights, parts, biases, balance)
        return replace(weights, input_scales=None if balance is None else balance.reciprocal(), order=order)

    def pack_experts(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), *, one_input: bool
    ) -> PackedExperts:
        count, num_outputs, num_inputs = parts[0].shape
        if weight_type == STORED:
            types = [_stack_type(part) for part in parts]
            if len(set(types)) > 1:
                halves = [
                    self.pack_experts([part], STORED, biases[i : i + 1], one_input=one_input)
                    for i, part in enumerate(parts)
                ]
                return PackedExperts([half.layers[0] for half in halves], count, one_input)
            weight_type = types[0]
        stack, balances = (
            self._allocate(count, num_outputs, num_inputs, weight_type, bool(biases), len(parts) == 2),
            None,
        )
        if weight_type in INTEGER_TYPES:
            balances = torch.stack([shared_balance(parts[-1])] if one_input else list(map(balance_of, parts[-1])))
        for index in range(count):
            bias = None if stack.bias is None else stack.bias.view(count, -1)[index]
            own = replace(stack, data=stack.data.view(count, -1)[index], bias=bias)
            balance = None if balances is None else balances[0 if one_input else index]
            self._pack_into(own, [part[index] for part in parts], [part[index] for part in biases], balance)
        stack = replace(stack, input_scales=None if balances is None else balances.reciprocal())
        return PackedExperts([stack], count, one_input)

    def _allocate(
        self, count: int, num_outputs: int, num_inputs: int, weight_type: str, has_bias: bool, gated: bool
    ) -> PackedLinear:
        """Zeroed memory for `count` layers, end to end."""
        num_columns = count * -(-num_outputs // (self._panel // (1 + gated))) * self._panel
        data = self._arena.take(packed_bytes(num_columns, num_inputs, weight_type))
        bias = torch.zeros(num_columns, dtype=float32) if has_bias else None
        return PackedLinear(data, bias, weight_type, num_inputs, num_outputs, gated)

    def _pack_into(
        self, weights: PackedLinear, parts: Sequence[Tensor], biases: Sequence[Tensor], balance: Tensor | None
    ) -> None:
        sizes, run = [len(part) for part in parts], self._panel // (1 + weights.gated)
        assert all(part.shape[1] == weights.num_inputs for part in parts)
        assert not weights.gated or sizes == [sizes[0]] * 2
        for index, part in enumerate(parts):
            first = index * run if weights.gated else sum(sizes[:index])
            rows = torch.arange(len(part))
            columns = first + rows // run * self._panel + rows % run
            if weights.bias is not None:
                weights.bias[columns] = biases[index].float()
            if weights.weight_type in BLOCK_TYPES:
                for matrix, places, own in cast(StoredTensor, part).pieces():
                    self._kernels["repack"](
                        matrix.data, BLOCK_CODES[matrix.kind], matrix.data.stride(0), weights.num_inputs,
                        own, columns[places], len(own), weights.data, get_num_threads(),
                    )  # fmt: skip
                continue
            count = run * -(-_DECODED_ROWS // run) if isinstance(part, StoredTensor) else max(len(part), 1)
            for start in range(0, len(part), count):
                values = dense(part[start : start + count])
                source = (values.float() if values.dtype == torch.float64 else values).contiguous()
                self._kernels["pack"](
                    source, _TYPE_CODES[source.dtype], *source.shape, int(columns[start]), run, self._panel, balance,
                    weights.data, _WEIGHT_CODES[weights.weight_type], get_num_threads(),
                )  # fmt: skip

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        num_rows, num_inputs = x.shape
        assert num_inputs == weights.num_inputs and x.dtype is float32 and x.is_contiguous()
        assert add_to is None or add_to.shape == (num_rows, weights.num_outputs)
        if isinstance(weights, MixedLinear):
            y = self._mixed_linear(x, weights, norm)
            return y if add_to is None else self.map("plus", add_to, add_to, y)
        out = self._empty(num_rows, weights.num_outputs) if add_to is None else add_to
        return self._linear_into(out, weights.num_outputs, add_to is not None, x, weights, norm)

    def _linear_into(
        self, out: Tensor, stride: int, accumulate: bool, x: Tensor, weights: PackedLinear, norm: Norm | None
    ) -> Tensor:
        self._kernels["linear"](
            x, *x.shape, *(norm or _NO_NORM), weights.input_scales, weights.order,
            weights.data, _WEIGHT_CODES[weights.weight_type], weights.bias, weights.gated,
            out, weights.num_outputs, stride, accumulate, get_num_threads(),
        )  # fmt: skip
        return out

    def _mixed_linear(self, x: Tensor, weights: MixedLinear, norm: Norm | None) -> Tensor:
        widths = [piece.num_outputs for piece in weights.pieces]
        y = self._empty(len(x), sum(widths))
        for piece, out in zip(weights.pieces, y.split_with_sizes(widths, 1), strict=True):
            self._linear_into(out, y.shape[1], False, x, piece, norm)
        if weights.columns is not None:
            y = self.along("gather", self._empty(*y.shape), y, weights.columns)
        if weights.bias is not None:
            self.map("plus", y, y, weights.bias)
        return self._swiglu(*y.chunk(2, 1)) if weights.gated else y

    def _swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self.map("silu", self._empty(*gate.shape), gate)
        return self.map("times", out, out, up)

    def experts(self, x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None = None) -> Tensor:
        if len(weights.layers) == 2:
            assert shares is None
            gate = self.experts(x, replace(weights, layers=weights.layers[:1]), choices)
            up = self.experts(x, replace(weights, layers=weights.layers[1:]), choices._replace(num_touched=None))
            return self._swiglu(gate, up)
        [stack], chosen, (num_rows, top_k) = weights.layers, choices.experts, choices.experts.shape
        assert x.shape == (num_rows * (1 if weights.one_input else top_k), stack.num_inputs)
        assert x.dtype is float32 and x.is_contiguous() and chosen.dtype is torch.int64
        assert top_k == 1 or chosen.stride(1) == 1
        assert shares is None or (shares.shape == chosen.shape and shares.dtype is float32 and shares.is_contiguous())
        out = self._empty(num_rows * (top_k if shares is None else 1), stack.num_outputs)
        self._kernels["experts"](
            x, num_rows, top_k, weights.one_input, stack.num_inputs,
            chosen, chosen.stride(0), choices.first, weights.num_experts,
            stack.input_scales, stack.data, _WEIGHT_CODES[stack.weight_type], stack.bias, stack.gated,
            shares, out, stack.num_outputs, choices.num_touched, get_num_threads(),
        )  # fmt: skip
        return out

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None, plan: RecurrentPlan) -> Tensor:
        width, num_channels = weights.shape
        assert x.shape[1] == num_channels and x.stride(1) == 1 and x.dtype is float32 and weights.is_contiguous()
        out = self._empty(len(x), num_channels)
        self._kernels["convolve"](
            x, x.stride(0), num_channels, width, weights, bias, *_plan_arguments(plan), out, get_num_threads()
        )
        return out

    def scan(self, inputs: ScanInputs, plan: RecurrentPlan) -> Tensor:
        queries, keys, values, decays, rates, delta_rule = inputs
        (num_rows, num_heads, value_width), (_, num_key_heads, key_width) = values.shape, keys.shape
        assert queries.shape == keys.shape and not num_heads % num_key_heads and decays.shape[2] in (1, key_width)
        assert decays.shape[:2] == rates.shape == (num_rows, num_heads)
        assert all(x.dtype is float32 for x in inputs[:5])
        assert all(x.is_contiguous() for x in (queries[0], keys[0], values[0], decays, rates))
        out = self._empty(num_rows, num_heads * value_width)
        self._kernels["scan"](
            queries, keys, values, queries.stride(0), keys.stride(0), values.stride(0), decays, rates,
            num_heads, num_key_heads, key_width, value_width, decays.shape[2], delta_rule,
            *_plan_arguments(plan), out, get_num_threads(),
        )  # fmt: skip
        return out.view(values.shape)

    def map(self, function: str, out: Tensor, *inputs: Tensor | float) -> Tensor:
        """Fill `out` with one of `MAP_CODES`, computed in float32 from one to three inputs that broadcast to it."""
        shape = out.shape
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
        operands = _operand_arguments(shape, axes, out, *inputs, *[0.0] * (3 - len(inputs)))
        self._kernels["map"](MAP_CODES[function], len(inputs), *operands, get_num_threads())
        return out

    def along(self, function: str, out: Tensor, x: Tensor, other: Tensor | float = 1.0) -> Tensor:
        """Fill `out` with a function along the last axis, which is the only one where its size differs from `x`'s.

        "dot" sums `x * other`, and "greatest" takes the maximum. "top_k" gives the indices of the greatest values.
        "gather" and "scatter" are torch's, with the indices in `other`.
        """
        shape = x.shape
        axes = [*(axis for axis in range(-len(shape), -1) if shape[axis] != 1), -1]
        operands = _operand_arguments(shape, axes, out, x, other)
        self._kernels["along"](_ALONG_CODES[function], out.shape[-1], *operands, get_num_threads())
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        width = x.shape[-1]
        assert norm.gain.shape == (width,) and x.dtype is float32 and x.is_contiguous()
        out = torch.empty_like(x)
        self._kernels["norm"](x, x.numel() // width, width, *norm, out, get_num_threads())
        return out

    def rope_angles(self, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        [num_rows], [count] = positions.shape, frequencies.shape
        out = frequencies.new_empty(num_rows, 2 * count)
        self._kernels["rope_angles"](positions, num_rows, frequencies, count, float(factor), out)
        return out

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None, batch: Batch, kv: KvHeads
    ) -> Tensor:
        num_rows, width = qkv.shape
        cache = _cache_arguments(kv)
        num_heads = width // kv.head_dim - 2 * cache[2]
        gains = (norms[0].gain, norms[1].gain, norms[0].eps) if norms else (None, None, 0.0)
        self._kernels["rope_and_store"](
            qkv, num_rows, num_heads, angles, *gains, batch.slots, *cache, get_num_threads()
        )
        return qkv.narrow(1, 0, num_heads * kv.head_dim)

    def store(self, keys: Tensor, values: Tensor, batch: Batch, kv: KvHeads) -> None:
        cache = _cache_arguments(kv)
        (key_stride, key_step), (value_stride, value_step), shape = keys.stride(), values.stride(), keys.shape
        assert shape == values.shape == (batch.slots.numel(), cache[2] * kv.head_dim) and key_step == value_step == 1
        assert keys.dtype is values.dtype is float32
        self._kernels["store"](keys, values, shape[0], key_stride, value_stride, batch.slots, *cache, get_num_threads())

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
        num_rows, width = queries.shape
        out = self._empty(num_rows, width)
        self._kernels["attend"](
            queries, queries.stride(0), width // kv.head_dim, batch.floors.numel(),
            batch.row_starts, batch.node_starts, batch.node_positions, batch.parents, batch.floors,
            batch.page_starts, batch.pages, float(scale), window, bidirectional, float(cap), sinks,
            *_cache_arguments(kv), out, get_num_threads(),
        )  # fmt: skip
        return out

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs[0]) > MAX_ROWS:
            return run()
        key = key, len(inputs[0]), get_num_threads()
        if key in tapes:
            tapes[key].tape.play(*inputs)
            return inputs[0]
        recording = TapeRecording(inputs, self._workspace)
        try:
            self._empty = self._workspace.empty
            with self.intercepting(recording.run_and_record):
                result = run()
        finally:
            self._empty = _empty
        assert result is inputs[0]
        if len(tapes) >= _MOST_TAPES:
            del tapes[next(iter(tapes))]
        tapes[key] = recording
        return result

    @contextmanager
    def intercepting(self, handler: Callable[..., None]) -> Iterator[None]:
        """Pass each kernel and its arguments to `handler`, instead of running it."""
        kernels = self._kernels
        try:
            self._kernels = {name: partial(handler, kernel) for name, kernel in kernels.items()}
            yield
        finally:
            self._kernels = kernels

    def move_slots(self, moves: Sequence[tuple[int, int]], kv: KvHeads) -> None:
        if moves:
            pairs = torch.tensor(moves, dtype=torch.int32)
            self._kernels["move_slots"](pairs, len(moves), *_cache_arguments(kv), get_num_threads())

    def move_paths(self, moves: Tensor, kv: KvHeads) -> None:
        self.twin().move_paths(moves, kv)

    def sample(self, logits: Tensor, filters: Filters, key: int, position: int) -> int:
        assert logits.dtype is float32 and logits.is_contiguous()
        token, vocab_size = torch.empty(1, dtype=torch.int64), logits.numel()
        self._kernels["sample"](
            logits, vocab_size, float(filters.temperature), min(filters.top_k, vocab_size),
            float(filters.top_p), float(filters.min_p), key, position, token,
        )  # fmt: skip
        return int(token)

    def sample_rows(self, logits: Tensor, filters: RowFilters, keys: Tensor, positions: Tensor) -> Tensor:
        return self.twin().sample_rows(logits, filters, keys, positions)

    def gumbel(self, keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        return self.twin().gumbel(keys, positions, tokens)

    def top_tokens(self, logits: Tensor, count: int) -> TopTokens:
        num_rows, vocab_size = logits.shape
        assert 0 < count <= vocab_size and logits.dtype is float32 and logits.is_contiguous()
        tokens = torch.empty(num_rows, count, dtype=torch.int32)
        top = TopTokens(tokens, logits.new_empty(num_rows, count), logits.new_empty(num_rows))
        self._kernels["top_tokens"](logits, num_rows, vocab_size, count, *top, get_num_threads())
        return top

    def stream(self, data: Tensor) -> None:
        """Read these bytes once, for measuring the memory's bandwidth."""
        checksums = torch.empty(get_num_threads(), dtype=torch.int64)
        self._kernels["stream"](data, data.nbytes, checksums, len(checksums))


def _stack_type(stack: Tensor) -> str:
    groups = row_groups(as_stored(stack))
    if len(groups) == 1 and groups[0].order is None:
        return groups[0].weight_type
    warn_once("a layer's experts differ in type or in the order of their inputs, so they are widened to int8")
    return "int8"


def _empty(num_rows: int, width: int) -> Tensor:
    return torch.empty(num_rows, width, dtype=float32)


def _cache_arguments(kv: KvHeads) -> tuple[Tensor, int, int, int, int, int, int]:
    head_stride, page_stride, value_offset, _ = kv.data.stride()
    return kv.data, _TYPE_CODES[kv.data.dtype], len(kv.data), kv.head_dim, head_stride, page_stride, value_offset


def _plan_arguments(plan: RecurrentPlan) -> tuple[Tensor | int, ...]:
    sequences, steps, states, log, state_offset, log_offset = plan
    return sequences, len(sequences), steps, states, states.stride(0), state_offset, log, log.stride(0), log_offset


def _operand_arguments(shape: torch.Size, axes: list[int], *operands: Tensor | float) -> list[object]:
    """The sizes of these axes, and then each operand. The axes are counted from the end."""
    missing = MAX_AXES - len(axes)
    assert missing >= 0
    words: list[object] = [*[1] * missing, *(shape[axis] for axis in axes)]
    for operand in operands:
        if isinstance(operand, Tensor):
            sizes, strides = operand.shape, operand.stride()
            words += operand, _OPERAND_CODES[operand.dtype], 0.0, *[0] * missing
            words += [strides[axis] if -axis <= len(sizes) and sizes[axis] != 1 else 0 for axis in axes]
        else:
            words += None, 0, float(operand), *[0] * MAX_AXES
    return words


class TapeWorkspace:
    """Reusable buffers for the results of recorded calls. A buffer is lent again once its last result is dropped."""

    def __init__(self) -> None:
        self.buffers: dict[int, Tensor] = {}  # by address
        self._lent = weakref.WeakValueDictionary[int, np.ndarray]()

    def empty(self, num_rows: int, width: int) -> Tensor:
        if num_rows > MAX_ROWS:
            return _empty(num_rows, width)
        free = (buffer for address, buffer in self.buffers.items() if address not in self._lent)
        if (buffer := next((buffer for buffer in free if buffer.shape[1] == width), None)) is None:
            buffer = _empty(MAX_ROWS, width)
            self.buffers[buffer.data_ptr()] = buffer
        loan = self._lent[buffer.data_ptr()] = buffer.numpy()[:num_rows]  # it lives as long as any view of the tensor
        return torch.from_numpy(loan)


class TapeRecording:
    """A tape of kernel calls, which replays them from C++, and the memory that those calls point into.

    A tape stores raw addresses. Those of `inputs` are replaced at each replay, and all others are kept alive here.
    """

    def __init__(self, inputs: Sequence[Tensor], workspace: TapeWorkspace) -> None:
        self.tape, self._workspace = core.Tape(), workspace
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs if tensor.numel()}
        self._held: dict[int, Tensor] = {}  # by the address of their storage

    def run_and_record(self, kernel: Callable[..., None], *arguments: object) -> None:
        for tensor in arguments:
            if isinstance(tensor, Tensor) and id(tensor) not in self._inputs:
                address = tensor.untyped_storage().data_ptr()
                assert address not in self._input_addresses, "a view of an input would not follow it at a replay"
                # Holding a loan would keep it from being reused, so hold the workspace's buffer itself.
                self._held[address] = self._workspace.buffers.get(address, tensor)
        kernel(*arguments)
        self.tape.append(kernel, arguments, [self._inputs.get(id(argument), -1) for argument in arguments], [])
