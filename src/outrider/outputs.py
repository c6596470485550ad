"""What a request returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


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
    finish_reason: str  # "stop" or "length"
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
