"""The engine's state for one answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, ImageEmbeddings
from outrider.config import SamplingParams
from outrider.interfaces import AuxHiddenStates, GrammarMatcher
from outrider.outputs import Logprob, Metrics, Step
from outrider.penalties import Bans

_ids = count()


class HiddenStates:
    """One row for each position from the first, with no gaps. Rows outlive preemption, so each is recorded once."""

    def __init__(self, layers: Sequence[int], known: Tensor | None = None) -> None:
        self.layers = tuple(layers)
        # Each chunk carries its end, so that an interrupt cannot part the rows from their count.
        self._chunks: list[tuple[int, Tensor]] = [] if known is None else [(len(known), known)]

    def __len__(self) -> int:
        return self._chunks[-1][0] if self._chunks else 0

    def record(self, start: int, taps: AuxHiddenStates, rows: Sequence[int]) -> None:
        """Keep these rows of a pass, which hold the positions from `start` on."""
        assert start <= len(self)
        if new := rows[len(self) - start :]:
            self._chunks.append((start + len(rows), select(taps, new, self.layers).cpu()))

    def joined(self, num_rows: int) -> Tensor:
        """[num_rows, layers, hidden]"""
        assert num_rows <= len(self)
        whole = torch.cat([chunk for _, chunk in self._chunks])
        self._chunks = [(len(whole), whole)]
        return whole[:num_rows]


def select(taps: AuxHiddenStates, rows: Sequence[int], layers: tuple[int, ...]) -> Tensor:
    """A copy of some rows and layers, in the order given."""
    states = taps.states.index_select(
        0, torch.tensor(rows, dtype=torch.int64).to(taps.states.device, non_blocking=True)
    )
    return states if layers == taps.layers else states[:, [taps.layers.index(layer) for layer in layers]]


class Listener(Protocol):
    """Follows an answer as text, which the engine itself knows nothing about."""

    def on_token(self, token: int, *, drafted: bool, may_stop: bool) -> str | None:
        """Return the stop string that this token completes, if any. A final stop token is not passed."""

    def on_finish(self) -> None: ...

    def restart(self) -> None:
        """Forget the answer, whose tokens are about to be passed again."""


@dataclass(eq=False, kw_only=True)
class Request:
    tokens: list[int]  # the prompt, then the answer so far
    params: SamplingParams
    max_length: int  # of prompt and answer together
    stop_tokens: frozenset[int]
    noise_key: int
    salt: bytes
    prediction: list[int]
    listener: Listener
    arrival: float  # by time.perf_counter
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # [None] asks for them
    images: ImageEmbeddings | None = None
    bans: Bans = field(default_factory=Bans)
    constraint: GrammarMatcher | None = None
    hidden_states: HiddenStates | None = None

    id: int = field(default_factory=lambda: next(_ids))
    num_prompt_tokens: int = field(init=False)
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    num_admissions: int = 0
    num_committed: int = 0  # tokens whose keys and values are in place
    num_cached_tokens: int | None = None  # the prefix hit at first admission
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None
    error: str | None = None  # what went wrong and the remedy, if the reason is "error"
    retired: bool = False  # the drafter has been told that it ended
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_pending(self) -> int:
        """Known tokens that the model has yet to run."""
        return len(self.tokens) - self.num_committed

    @property
    def is_decoding(self) -> bool:
        return self.num_pending == 1 and self.num_generated > 0

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt_tokens

    @property
    def num_skippable(self) -> int:
        """The most tokens that a prefix hit may cover. Rows that still owe a result must run, as must the last."""
        if self.lacks_prompt_logprobs:
            return 0
        return (
            len(self.tokens) - 1 if self.hidden_states is None else min(len(self.hidden_states), len(self.tokens) - 1)
        )

    def append(self, token: int, drafted: bool) -> None:
        """Add a token to the answer, and end the answer if that token does."""
        may_stop = self.num_generated >= self.params.min_tokens
        self.tokens.append(token)
        if self.constraint is not None and token not in self.stop_tokens:
            self.constraint.advance(token)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token if token in self.params.stop_token_ids else None
        elif (stop := self.listener.on_token(token, drafted=drafted, may_stop=may_stop)) is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif self.constraint is not None and self.constraint.finished and self.num_generated >= self.params.min_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def replay(self) -> None:
        """Bring the text, the log-probabilities and the reason for ending back in line with the tokens."""
        if self.hidden_states is not None:
            # Tokens whose pass left no states are drawn again. Otherwise they could end the answer short of rows.
            del self.tokens[max(len(self.hidden_states) + 1, self.num_prompt_tokens) :]
            del self.page_hashes[len(self.tokens) // PAGE_SIZE :]
        answer = self.tokens[self.num_prompt_tokens :]
        del self.tokens[self.num_prompt_tokens :], self.logprobs[len(answer) :]
        if self.finish_reason != "error":
            self.finish_reason = self.stop_reason = None
        self.listener.restart()
        if self.constraint is not None:
            self.constraint.restart()
        for token in answer:
            self.append(token, drafted=False)
