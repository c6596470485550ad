"""`Ops`, the interface that every back end implements, and its data types. Activations are contiguous float32."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.ops.stored import STORED, RowGroup

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
INTEGER_TYPES = ("int8", "int4")
WEIGHT_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES)  # in the order of the kernels' codes
MAX_HEAD_WIDTH = 512
MAX_LATENT_WIDTH = 576  # the CPU takes heads this wide, for latent attention
STATE_COLUMNS = 32  # a scan's state is [heads, value_width / this, key_width, this]
GROUP = 64  # the quantisation group size: this many inputs share one scale

Tapes = dict[Hashable, Any]


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """A linear layer, in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    weight_type: str
    num_inputs: int
    num_outputs: int
    gated: bool
    input_scales: Tensor | None = field(default=None, kw_only=True)  # if quantised: they undo `quantize.balance_of`
    order: Tensor | None = field(default=None, kw_only=True)  # int32: the input that each stored column takes


@dataclass(frozen=True, slots=True)
class MixedLinear(PackedLinear):
    """A layer whose rows are stored in several types. Its `data` only gives the size, and its `bias` is not packed."""

    pieces: tuple[PackedLinear, ...]  # with no bias and no gate
    columns: Tensor | None  # where each row's result lies among the pieces' joined results, if not in order

    @classmethod
    def of(
        cls,
        pack: Callable[..., PackedLinear],
        rows: Tensor,
        groups: Sequence[RowGroup],
        biases: Sequence[Tensor],
        gated: bool,
    ) -> "MixedLinear":
        pieces = tuple(pack([rows.index_select(0, group.places)], STORED) for group in groups)
        columns = torch.cat([group.places for group in groups]).argsort()
        size = torch.empty(sum(piece.data.nbytes for piece in pieces), dtype=torch.uint8, device="meta")
        bias = torch.cat(list(biases)).float() if biases else None
        in_order = torch.equal(columns, torch.arange(len(rows)))
        return cls(
            size, bias, STORED, rows.shape[1], len(rows) // (1 + gated), gated, pieces, None if in_order else columns
        )


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of linear layers of one shape, of which each row chooses a few."""

    layers: Sequence[PackedLinear]  # on the CPU, each holds all experts end to end; a gate of another type has its own
    num_experts: int
    one_input: bool  # whether a row gives all its experts the same input, or each its own

    @property
    def num_bytes(self) -> int:
        return sum(layer.data.nbytes for layer in self.layers)


class Choices(NamedTuple):
    """Which experts each row goes through."""

    experts: Tensor  # [rows, top_k] int64
    first: int = 0  # the number of the stack's first expert; one that the stack lacks gives zeros
    num_touched: Tensor | None = None  # [1] int64 on the CPU, to which the number of distinct experts is added


class RecurrentStep(NamedTuple):
    """One token's effect on a state. csrc/kernels.h explains the fields."""

    row: int
    log_row: int
    source: int
    target: int
    saved_slot: int


class RecurrentPlan(NamedTuple):
    """What a pass does to one recurrent layer. `RecurrentCache` makes it."""

    sequences: Tensor  # [sequences, 4] int32 on the CPU: slot, first step, end step, temporary buffers
    steps: Tensor  # [steps, 5] int32 on the CPU, each a `RecurrentStep`
    states: Tensor  # [slots, all layers' states]
    log: Tensor  # [rows, all layers' entries]
    state_offset: int
    log_offset: int


class ScanInputs(NamedTuple):
    """Each row makes a head's state `decay * state + key ⊗ update`, and gives `query @ state`.

    The update is `rate * value`. Under the delta rule, `key @ (decay * state)` is first subtracted from the value.
    """

    queries: Tensor  # [rows, key heads, key_width]; the rows of these three need not be contiguous
    keys: Tensor
    values: Tensor  # [rows, heads, value_width]
    decays: Tensor  # [rows, heads, 1 or key_width]
    rates: Tensor  # [rows, heads]
    delta_rule: bool


class RecurrentSize(NamedTuple):
    """The floats that one recurrent layer keeps for a sequence, and logs for a draft."""

    state: int
    log: int


def convolution_size(num_channels: int, width: int) -> RecurrentSize:
    return RecurrentSize(num_channels * (width - 1), num_channels)


def scan_size(inputs: ScanInputs) -> RecurrentSize:
    (_, num_heads, value_width), key_width = inputs.values.shape, inputs.keys.shape[2]
    logged = sum(tensor.shape[1:].numel() for tensor in (inputs.keys, inputs.values, inputs.decays))
    return RecurrentSize(num_heads * key_width * (value_width + -value_width % STATE_COLUMNS), logged)


class Norm(NamedTuple):
    """An RMS norm."""

    gain: Tensor
    eps: float


class KvHeads(NamedTuple):
    """The cached keys and values of some heads: one layer's, or all layers' together.

    `data` is [heads, pages, 2, PAGE_SIZE * width], width being `head_dim` rounded up to 16. A page holds its keys as
    [width, slot], then its values as [slot, width]. The Triton kernels keep both as [slot, width], and need
    `data` contiguous; the others follow the strides of its first three axes.

    int8, which only the CPU has, pads the width to whole groups and adds scales: see csrc/kv_cache.h.
    """

    data: Tensor
    head_dim: int


class Filters(Protocol):
    """The part of `SamplingParams` that shapes the distribution."""

    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...


class RowFilters(NamedTuple):
    """`Filters` for each row."""

    temperature: Tensor  # [rows] float32
    top_k: Tensor  # [rows] int32
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32


class TopTokens(NamedTuple):
    tokens: Tensor  # [rows, count] int32, likeliest first
    logprobs: Tensor  # [rows, count]
    normalizers: Tensor  # [rows]: a logit minus this is a log-probability


class Ops(Protocol):
    name: str
    device: torch.device  # where all arguments and results are; only `pack` takes tensors from any device

    def pack(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), gated: bool = False
    ) -> PackedLinear:
        """Join [outputs, inputs] matrices into one layer. If `gated`, they are SwiGLU's gate and up matrices.

        `weight_type` is one of `WEIGHT_TYPES`. On the CPU it may be `STORED`, and each row then keeps the type it has.
        """

    def linear(
        self, x: Tensor, weights: PackedLinear, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """Apply `norm`, then the layer, then add `add_to`, whose memory the result may reuse."""

    def pack_experts(
        self, parts: Sequence[Tensor], weight_type: str, biases: Sequence[Tensor] = (), *, one_input: bool
    ) -> PackedExperts:
        """Pack one [experts, outputs, inputs] stack, or two that are SwiGLU's gate and up matrices."""

    def experts(self, x: Tensor, weights: PackedExperts, choices: Choices, shares: Tensor | None = None) -> Tensor:
        """[rows * top_k, outputs], or with [rows, top_k] `shares` each row's weighted sum.

        `x` has a row for each row of the choices, or for each choice, as the weights' `one_input` says.
        """

    def convolve(self, x: Tensor, weights: Tensor, bias: Tensor | None, plan: RecurrentPlan) -> Tensor:
        """A causal convolution of each channel of [rows, channels] along its path, by [width, channels] weights."""

    def scan(self, inputs: ScanInputs, plan: RecurrentPlan) -> Tensor:
        """[rows, heads, value_width]: the gated delta rule or Mamba-2, along each row's path."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """RMS norm over the last axis."""

    def rope_angles(self, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
        """[rows, head_dim]: the cosines, then the sines, times `factor`."""

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None, batch: Batch, kv: KvHeads
    ) -> Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return the queries. May overwrite `qkv`."""

    def store(self, keys: Tensor, values: Tensor, batch: Batch, kv: KvHeads) -> None:
        """Cache [rows, heads * head_dim] keys and values as they are. Their rows need not be contiguous."""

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
        """Each row sees its sequence's committed tokens, its ancestors and itself: the last `window`, if not 0.

        With `bidirectional`, each sequence's nodes are a chain, and a row also sees those after it. A `cap` turns each
        score into cap * tanh(score / cap). `sinks` gives each head one more score, which has no value.
        """

    def replay(self, tapes: Tapes, key: Hashable, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Call `run`, or replay the ops that it called when `tapes` last saw this key.

        `run` may use only these ops, and returns `inputs[0]` with something added to it. What it does must depend only
        on the key and on the values in `inputs`, which it must pass to the ops whole and not as views. The recording
        keeps every other tensor that it uses alive.
        """

    def move_slots(self, moves: Sequence[tuple[int, int]], kv: KvHeads) -> None:
        """Copy each (from, to) pair of slots, in order."""

    def move_paths(self, moves: Tensor, kv: KvHeads) -> None:
        """Copy [sequences, depth, 2] int32 (from, to) pairs of slots, in order within each sequence.

        A pair of equal slots does nothing. No other pair may touch a slot that another sequence moves.
        """

    def sample(self, logits: Tensor, filters: Filters, key: int, position: int) -> int:
        """The argmax of filtered logits / temperature plus Gumbel noise hashed from (key, position, token).

        Returns -1 if the logits hold no finite maximum.
        """

    def sample_rows(self, logits: Tensor, filters: RowFilters, keys: Tensor, positions: Tensor) -> Tensor:
        """[rows] int32: what `sample` gives for each row. `keys` are int64, made by `reference.signed`."""

    def gumbel(self, keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        """[rows, k] float32: the noise that `sample_rows` adds to these tokens' logits / temperature."""

    def top_tokens(self, logits: Tensor, count: int) -> TopTokens:
        """Each row's `count` likeliest tokens. Ties go to the lower id; `count` may not exceed the vocabulary."""


def slot_size(head_dim: int, dtype: torch.dtype) -> int:
    """The elements that one key or one value takes in a page."""
    return -(-head_dim // GROUP) * (GROUP + 4) if dtype == torch.int8 else head_dim + -head_dim % 16


def as_pages(ops: Ops, memory: Tensor, num_pages: int, page_size: int) -> Tensor:
    """Flat memory as `KvHeads.data`, in the order that these ops read best."""
    if ops.name == "triton":
        return memory.view(-1, num_pages, 2, page_size)
    # Keys apart from values, so that each of attention's two sweeps reads one straight line.
    return memory.view(-1, 2, num_pages, page_size).transpose(1, 2)
