"""What the engine asks of models and drafters, and what it shows them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from outrider.batch import Batch, ImageEmbeddings, Tree
from outrider.config import SamplingParams, Shape
from outrider.kv_cache import KvCache
from outrider.ops import PackedLinear, TopTokens
from outrider.penalties import LogitAdjuster


class AuxHiddenStates(NamedTuple):
    """Where a pass copies its residual stream. Id k is the stream entering layer k, or leaving the last."""

    layers: tuple[int, ...]  # ascending
    states: Tensor  # [at least the rows, layers, hidden]


class ExpertUse(NamedTuple):
    """How a mixture of experts' cost depends on its routing: a pass reads each distinct expert that its rows choose."""

    num_experts: int  # in a layer
    top_k: int
    byte_share: float  # of `streamed_bytes`
    num_layers: int
    num_touched: Tensor  # [1] int64, to which each layer adds its distinct experts

    def take_count(self) -> float:
        """The distinct experts in an average layer, summed over the passes since the last call."""
        counter = self.num_touched.numpy()
        count, counter[0] = counter[0], 0
        return float(count) / self.num_layers


class Model(Protocol):
    vocab_size: int
    hidden_size: int
    streamed_bytes: int  # the weights that a pass of one row reads
    experts: ExpertUse | None

    @property
    def embedding_scale(self) -> float:
        """What the model multiplies `embed`'s rows by."""

    @property
    def head(self) -> PackedLinear: ...

    def embed(self, tokens: Tensor) -> Tensor:
        """[rows, hidden]"""

    def forward(self, batch: Batch, cache: KvCache, taps: AuxHiddenStates | None = None) -> Tensor:
        """Run the rows, cache their keys and values, and return the [rows, hidden] states that `logits` takes."""

    def final_norm(self, states: Tensor) -> Tensor:
        """Apply the final norm to [rows, hidden] states that leave the last layer."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size]"""


@runtime_checkable
class VisionModel(Protocol):
    def read_images(
        self, tokens: list[int], inputs: Mapping[str, Any], digest: bytes, pause: Callable[[], None]
    ) -> ImageEmbeddings:
        """Encode a prompt's images. `inputs` is what the model's processor made of them.

        `pause` is called between the encoder's layers, and may run passes of this model.
        """


class GrammarCursor(Protocol):
    """What a grammar says of the token after a request's text and then a path of drafts."""

    def forced(self, path: Sequence[int]) -> int | None:
        """The only token that may follow, if the grammar dictates one."""

    def allowed(self, path: Sequence[int], tokens: Collection[int]) -> list[int]:
        """Those of the tokens that may follow."""

    def goes_on(self, path: Sequence[int]) -> bool:
        """Whether the path fits the grammar and leaves the answer unfinished."""

    def mask(self, path: Sequence[int]) -> Tensor | None:
        """[vocab_size] bool. None if the path itself does not fit."""

    def hint(self, path: Sequence[int]) -> dict[int, float]:
        """Where only a few tokens may follow, a rough chance for each. Otherwise empty."""


class GrammarMatcher(Protocol):
    """Where one answer stands in its grammar."""

    @property
    def error(self) -> str | None:
        """Why the grammar can no longer be followed."""

    @property
    def finished(self) -> bool:
        """Whether the answer is complete, and nothing may follow."""

    @property
    def seconds(self) -> float:
        """The CPU time that the grammar has taken so far, drafts included."""

    @property
    def ahead(self) -> GrammarCursor: ...

    def allows(self, token: int) -> bool:
        """Whether the mask allows this token. It costs far less than the whole mask."""

    def fits(self, token: int) -> bool:
        """Like `allows`, but forced text may be spelled in any tokens."""

    def repeats(self, token: int) -> bool:
        """Whether a token of the mask is forbidden after all, because an item under uniqueItems would repeat."""

    def mask(self) -> Tensor:
        """[vocab_size] bool"""

    def advance(self, token: int) -> None: ...

    def restart(self) -> None: ...

    def close(self) -> None:
        """Free the state of an answer that has ended."""


class RequestView(Protocol):
    """What a drafter may read of a request."""

    id: int
    tokens: list[int]  # the prompt, then the answer so far
    num_prompt_tokens: int
    max_length: int
    params: SamplingParams
    stop_tokens: frozenset[int]
    adjust_logits: LogitAdjuster
    constraint: GrammarMatcher | None  # from `params.structured_outputs`; drafters use only its `ahead`
    noise_key: int  # with a position and a token id, it fixes the sampling noise
    salt: bytes  # nothing may be shared between requests whose salts differ
    prediction: list[int]
    images: ImageEmbeddings | None
    pages: list[int]  # a drafter's own layers use the same slots as the target's
    window_pages: list[int]  # of the target's sliding-window layers, where those have a pool of their own
    page_hashes: list[bytes]  # of the first full pages; none without prefix caching
    num_admissions: int  # when this changes, the request has other pages


@dataclass(frozen=True, slots=True)
class StepCosts:
    """What drafts and time cost in this step. The unit is the tokens that the same time would usually yield."""

    row_costs: list[float]  # Of verifying 0, 1, ... drafts in the whole batch.
    tokens_per_second: float
    plain_seconds: float  # Of the step without drafts.
    relative_times: Sequence[float] = ()  # Of the step with 0, 1, ... drafts, against a plain step.

    def best_count(self, probs: Iterable[float]) -> tuple[int, float]:
        """How many drafts to verify, given their probabilities in descending order, and their gain net of cost."""
        best_count, best, tokens = 0, 0.0, 0.0
        for count, (prob, cost) in enumerate(zip(probs, self.row_costs[1:], strict=False), 1):
            tokens += prob
            if tokens - cost > best:
                best_count, best = count, tokens - cost
        return best_count, best


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """How much to draft for each request. The engine trims whatever it cannot use."""

    min_probs: Sequence[float]  # For each draft that is wanted, the least probability of acceptance worth its row.
    shape: Shape | None = None  # A fixed tree to fill, however unlikely its nodes are.
    costs: StepCosts | None = None  # None with a fixed tree.
    chains: bool = False  # Whether only one path of each tree can be verified.

    @property
    def max_nodes(self) -> int:
        return len(self.min_probs)


class Proposal(NamedTuple):
    trees: list[Tree]  # One for each request.
    # Drafting time that the drafter has already weighed against its gain, so that the planner need not.
    justified_seconds: float = 0.0
    grows_on_device: bool = False  # Whether the drafter's `grower` should add nodes to these trees.


class TargetStates(NamedTuple):
    """The target's states at the rows that one request has just committed: a prompt chunk, or an accepted path."""

    request: RequestView
    start: int  # The position of the first.
    states: Tensor  # [rows, taps, hidden]
    will_draft: bool  # Whether the request is in mid-answer, and not in its prompt or at its end.


class StepResult(NamedTuple):
    """What a drafter sees of a finished step. Each request's `tokens` already ends with its new tokens."""

    requests: Sequence[RequestView]  # Those that it proposed trees for, so none while it is paused.
    trees: Sequence[Tree]  # As they were verified.
    num_new_tokens: Sequence[int]
    logits: Tensor  # [nodes of all the trees, vocab_size], rejected nodes included.
    top: TopTokens | None = None  # Those rows' likeliest tokens on the host, if the logits are on a device.
    states: Sequence[TargetStates] = ()  # For every request that speculates, if the drafter has `taps`.


class DeviceTreeGrower(Protocol):
    """Grows trees on the device, where the target's pass reads them. The host learns of them with the result."""

    nodes: Tensor  # [requests, nodes, 3] int32: token, parent and position. Any prefix is a tree
    max_depth: int
    buckets: list[int]  # the numbers of requests that have graphs

    def reach(self, request: RequestView) -> int:
        """How deep the request's tree can grow in this step."""

    def grow(self, requests: Sequence[RequestView], seeds: Sequence[Tree], depths: Sequence[int]) -> None:
        """Queue the work that fills `nodes`. The first places are the seed's, and hold nothing of use."""

    def dummy_run(self, num_requests: int, sampled: bool) -> None:
        """Grow the deepest trees on the null page."""


class Drafter:
    """The planner may pause a drafter for any number of steps, so it catches up from each request's tokens."""

    taps: tuple[int, ...] = ()  # The target's layers whose hidden states it reads.
    scratch_slots: int = 0  # After each request's last token, reserved for `propose` as far as pages allow.
    num_top_tokens: int = 0  # Of each row, that `observe` wants when the logits lie on a device.
    grower: DeviceTreeGrower | None = None

    def attach(self, target_cache: KvCache) -> None:
        """Called once, before the first step, for a drafter that reads the target's keys and values."""

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        raise NotImplementedError

    def observe(self, done: StepResult) -> None:
        """Called after every step, whether or not it had drafts."""

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        """How many pages of a prefix hit to take. The target runs the others again, for the sake of its states."""
        return len(pages)

    def release(self, request: RequestView) -> None:
        """Called once when a request ends, whether or not it was ever drafted for."""

    def wait_until_ready(self) -> None:
        """Return when work started in the background is done."""

    def measured_costs(self) -> Any:
        """What it has timed, for `engine.saved_costs`."""

    def restore_costs(self, costs: Any) -> None:
        """Start from what `measured_costs` gave in an earlier run."""
