"""The ops on Triton kernels. Importing this package imports Triton.

Experts run one matmul at a time, and recurrent layers on their torch twins. Those, `pack`, `sample` and `move_slots`
need the host; the others can be captured in a CUDA graph. On the CPU the kernels run in Triton's interpreter.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction

from outrider.batch import PAGE_SIZE, Batch
from outrider.cuda.kernels import attention, matmul, quantized, sampling
from outrider.cuda.kernels import kv as pages
from outrider.cuda.kernels.jit import INTERPRETED
from outrider.cuda.kernels.matmul import normalize
from outrider.ops import recurrent
from outrider.ops.interface import (
    FLOAT_TYPES,
    Choices,
    Filters,
    KvHeads,
    Norm,
    PackedExperts,
    PackedLinear,
    RecurrentPlan,
    RowFilters,
    ScanInputs,
    Tapes,
    TopTokens,
)
from outrider.ops.quantize import balance_of
from outrider.ops.reference import ReferenceOps, pack_each_expert, run_each_expert, signed
from outrider.ops.stored import dense

__all__ = ["TritonOps"]


class TritonOps:
    """With `batch_invariant`, a row's result is the same bits whatever other rows share the call."""

    name = "triton"

    def __init__(self, device: torch.device, batch_invariant: bool) -> None:
        # Triton's own functions, such as `sum`, chose between the compiler and the interpreter when it was imported.
        if device.type == "cpu" and (not INTERPRETED or isinstance(tl.sum, JITFunction)):
            raise ValueError(
                "the Triton kernels run on the CPU only in Triton's interpreter, but Triton was loaded without it; "
                "set TRITON_INTERPRET=1 before starting Python"
            )
        if device.type == "cuda" and INTERPRETED:
            raise ValueError(
                "TRITON_INTERPRET is set, so every kernel would copy its tensors to the host and run there; "
                "unset it, or use device 'cpu'"
            )
        self.device, self.batch_invariant = device, batch_invariant
        self._num_programs = 4
        if device.type == "cuda":
            self._num_programs = 2 * torch.cuda.get_device_properties(device).multi_processor_count

    def twin(self) -> ReferenceOps:
        return _Twin(bfloat16_inputs=True)

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        num_inputs, sizes = parts[0].shape[1], [len(part) for part in parts]
        assert all(part.shape[1] == num_inputs for part in parts) and (not gated or sizes == [sizes[0]] * 2)
        parts, scales = list(map(dense, parts)), None
        if weight_type not in FLOAT_TYPES:
            balance = balance_of(parts[-1]).to(self.device)
            data = quantized.pack([part.detach() for part in parts], weight_type, balance)
            scales = balance.reciprocal()
        else:
            data = torch.empty(sum(sizes), num_inputs, dtype=FLOAT_TYPES[weight_type], device=self.device)
            for rows, part in zip(data.split(sizes), parts, strict=True):
                rows.copy_(part.detach())
            if self._uses_library(weight_type):
                matmul.adds_in_place(data.device, data.dtype)  # asked now, since a graph's capture cannot wait for it
        bias = torch.cat([part.detach().to(self.device, torch.float32) for part in biases]) if biases else None
        return PackedLinear(data, bias, weight_type, num_inputs, sum(sizes) // (1 + gated), gated, input_scales=scales)

    def _uses_library(self, weight_type: str) -> bool:
        """Never for float32, which a setting of the whole process could turn into TF32."""
        return not self.batch_invariant and weight_type in ("bfloat16", "float16")

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        assert x.shape[1:] == (weights.num_inputs,) and x.dtype is torch.float32
        assert norm is None or norm.gain.shape == (weights.num_inputs,)
        assert add_to is None or add_to.shape == (len(x), weights.num_outputs)
        x, add_to = x.contiguous(), None if add_to is None else add_to.contiguous()
        if weights.weight_type not in FLOAT_TYPES:
            return quantized.linear(x, weights, norm, add_to)
        multiply = matmul.library if self._uses_library(weights.weight_type) else matmul.fixed_tiles
        return multiply(normalize(x, norm, weights.data.dtype), weights, add_to)

    def pack_experts(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), *, one_input: bool
    ) -> PackedExperts:
        return pack_each_expert(self.pack, parts, weight_type, biases, one_input)

    def experts(self, x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None = None) -> Tensor:
        return run_each_expert(self.linear, x, weights, choices, shares)

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None, plan: RecurrentPlan) -> Tensor:
        return recurrent.convolve(x, weights, bias, plan)

    def scan(self, inputs: ScanInputs, plan: RecurrentPlan) -> Tensor:
        return recurrent.scan(inputs, plan)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        assert norm.gain.shape == x.shape[-1:] and x.dtype is torch.float32
        return normalize(x.contiguous().view(-1, x.shape[-1]), norm, torch.float32).view(x.shape)

    def rope_angles(self, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        return pages.rope_angles(positions, frequencies, factor)

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None, batch: Batch, kv: KvHeads
    ) -> Tensor:
        return pages.rope_and_store(qkv, angles, norms, batch.slots, kv)

    def store(self, keys: Tensor, values: Tensor, batch: Batch, kv: KvHeads) -> None:
        pages.store(keys, values, batch.slots, kv)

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
        return attention.attend(
            queries, batch, kv, scale, window, bidirectional, cap, sinks,
            exact=self.batch_invariant, num_programs=self._num_programs,
        )  # fmt: skip

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        return run()

    def move_slots(self, moves: Sequence[tuple[int, int]], kv: KvHeads) -> None:
        if moves:
            self.move_paths(torch.tensor([moves], dtype=torch.int32, device=self.device), kv)

    def move_paths(self, moves: Tensor, kv: KvHeads) -> None:
        pages.move_paths(moves, kv)

    def sample(self, logits: Tensor, filters: Filters, key: int, position: int) -> int:
        reals = torch.tensor([[filters.temperature], [filters.top_p], [filters.min_p]], dtype=torch.float32)
        integers = torch.tensor([[min(filters.top_k, logits.numel())], [signed(key)], [position]])
        (temperature, top_p, min_p), (top_k, keys, positions) = reals.to(self.device), integers.to(self.device)
        rows = RowFilters(temperature, top_k.int(), top_p, min_p)
        return int(self.sample_rows(logits.reshape(1, -1), rows, keys, positions.int()))

    def sample_rows(self, logits: Tensor, filters: RowFilters, keys: Tensor, positions: Tensor) -> Tensor:
        return sampling.sample_rows(logits, filters, keys, positions)

    def gumbel(self, keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        return sampling.gumbel(keys, positions, tokens)

    def top_tokens(self, logits: Tensor, count: int) -> TopTokens:
        return sampling.top_tokens(logits, count)


class _Twin(ReferenceOps):
    def _slots(self, kv: KvHeads) -> tuple[Tensor, ...]:
        keys, values = kv.data.unflatten(3, (PAGE_SIZE, -1))[..., : kv.head_dim].permute(2, 1, 3, 0, 4)
        return keys, values
