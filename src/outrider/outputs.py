"""What a request returns: the public results, and the deltas from which they are assembled."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["CompletionOutput", "Logprob", "Metrics", "RequestOutput", "Step"]  # The rest is private.


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model itself, before temperature, penalties and filters."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None = None


@dataclass(slots=True)
class Step:
    """One verified tree. Node 0 is the last known token, with parent -1; `accepted` lists the drafts that were kept."""

    tokens: list[int]
    parents: list[int]
    accepted: list[int]


@dataclass(slots=True)
class Metrics:
    """Counts and wall-clock times for one answer."""

    num_steps: int = 0  # target passes after the first token
    num_draft_tokens: int = 0  # drafts that the target checked
    num_accepted_tokens: int = 0  # drafts that became part of the answer
    first_token_seconds: float = 0.0  # from the call's entry
    decode_seconds: float = 0.0  # from the first token to the last


@dataclass(kw_only=True)
class CompletionOutput:
    """One answer. `token_ids` includes a final stop token, and `text` does not."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length". `AsyncLLM` also gives "abort", and None before the end
    stop_reason: int | str | None  # the entry of `stop` or `stop_token_ids` that ended it
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    metrics: Metrics
    steps: list[Step] | None  # with `trace`
    # With `hidden_state_layers`: float32 [tokens, layers, hidden], for the prompt and the answer but its last token.
    hidden_states: "Tensor | None" = field(default=None, repr=False, compare=False)


@dataclass(kw_only=True)
class RequestOutput:
    """The answers to one prompt."""

    prompt: str | None  # None for token ids and conversations
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    request_id: str = field(default="", compare=False)
    finished: bool = True  # false in all but the last of the outputs that `AsyncLLM` yields


class Piece(NamedTuple):
    """Text that is safe to show: it splits no character, and holds no part of a stop string."""

    text: str
    drafted: bool  # Whether the token that completed it was an accepted draft.


@dataclass(slots=True, kw_only=True)
class OutputDelta:
    """What one answer has gained since its previous delta. The sum of an answer's deltas is a delta too."""

    generation_id: int
    index: int  # Among the generation's choices.
    start: int = 0  # The number of the answer's tokens before these.
    token_ids: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # With `trace`.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # In the first delta of the first choice.
    # These describe the answer as it now stands.
    last_step: Step | None = None
    last_step_seconds: float = 0.0
    metrics: Metrics = field(default_factory=Metrics)
    # The steps that checked drafts, by the number of drafts that they accepted.
    acceptance_histogram: dict[int, int] = field(default_factory=dict)
    queue_seconds: float = 0.0
    num_cached_tokens: int = 0
    finish_reason: str | None = None  # "stop", "length" or "error".
    stop_reason: int | str | None = None
    error: Exception | None = None
    hidden_states: "Tensor | None" = None  # In the last delta, without the rows that the client already had.

    @classmethod
    def failures(cls, generation_id: int, count: int, error: Exception) -> list["OutputDelta"]:
        """The last deltas of a generation that could not start."""
        return [cls(generation_id=generation_id, index=i, finish_reason="error", error=error) for i in range(count)]

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])

    def extend(self, later: "OutputDelta") -> None:
        self.token_ids += later.token_ids
        self.pieces += later.pieces
        self.logprobs += later.logprobs
        self.steps += later.steps
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.metrics, self.queue_seconds = later.metrics, later.queue_seconds
        self.acceptance_histogram = later.acceptance_histogram
        self.num_cached_tokens, self.hidden_states = later.num_cached_tokens, later.hidden_states
        self.finish_reason, self.stop_reason, self.error = later.finish_reason, later.stop_reason, later.error


# Takes one client's share of a step's deltas. It is called on the engine's thread, so it must not wait.
Deliver = Callable[[list[OutputDelta]], None]


class EngineStats(NamedTuple):
    num_running: int = 0
    num_waiting: int = 0
    num_pages: int = 0
    num_held_pages: int = 0
    num_touched_pages: int = 0
    num_preemptions: int = 0
    gpu_counts: Mapping[str, int] = {}  # See `ModelRunner.counts`.

    @classmethod
    def sum(cls, each: Sequence["EngineStats"]) -> "EngineStats":
        gpu_counts = Counter[str]()
        for stats in each:
            gpu_counts.update(stats.gpu_counts)
        totals = [sum(column) for column in zip(*(stats[:-1] for stats in each), strict=True)]
        return cls._make([*totals, gpu_counts])
