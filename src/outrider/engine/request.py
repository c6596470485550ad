"""The engine's state for one answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, ImageEmbeddings, Tree
from outrider.config import SamplingParams
from outrider.engine.reasoning_budget import ReasoningBudget
from outrider.interfaces import AuxHiddenStates, GrammarMatcher
from outrider.outputs import Logprob, Metrics, OutputDelta, Piece, Step
from outrider.penalties import LogitAdjuster

_ids = count()


class Detokenizer(Protocol):
    """Turns an answer's tokens into text. The engine needs it because a stop string can end an answer in mid-tree."""

    def push(self, token: int, *, check_stop: bool) -> str | None:
        """Return the stop string that this token completes, if any."""

    def take(self) -> str:
        """The new text that is safe to show."""

    def finish(self) -> None:
        """Release the text that was held back."""


class HiddenStates:
    """The states that a request asked for, with a row for each position. Rows outlive preemption."""

    def __init__(self, layers: Sequence[int], num_known: int = 0) -> None:
        """The client already has the first `num_known` rows, so they are not recorded."""
        self.layers, self._num_known = tuple(layers), num_known
        # Each chunk is stored with its end, so that an interrupt cannot separate the rows from their count.
        self._chunks: list[tuple[int, Tensor]] = []

    def __len__(self) -> int:
        return self._chunks[-1][0] if self._chunks else self._num_known

    def record(self, start: int, aux: AuxHiddenStates, rows: Sequence[int]) -> None:
        """Keep these rows of a pass, which hold the positions from `start` on."""
        assert start <= len(self)
        if new := rows[len(self) - start :]:
            self._chunks.append((start + len(rows), select_states(aux, new, self.layers).cpu()))

    def recorded(self) -> Tensor | None:
        """[rows, layers, hidden], after the known rows."""
        return torch.cat([chunk for _, chunk in self._chunks]) if self._chunks else None


def select_states(aux: AuxHiddenStates, rows: Sequence[int], layers: tuple[int, ...]) -> Tensor:
    """A copy of some rows and layers, in the order given."""
    states = aux.states.index_select(0, torch.tensor(rows, dtype=torch.int64).to(aux.states.device, non_blocking=True))
    return states if layers == aux.layers else states[:, [aux.layers.index(layer) for layer in layers]]


@dataclass(eq=False, kw_only=True)
class Request:
    """A prompt with `n` choices becomes `n` requests. `RequestView` describes the fields that drafters read."""

    generation_id: int
    index: int  # Among the generation's choices.
    client: int  # Shared by the requests of one call. The scheduler is fair among clients.
    streams: bool  # Whether every step gives a delta, or only the last.
    tokens: list[int]  # The prompt, then the answer so far.
    params: SamplingParams
    max_length: int  # Of prompt and answer together.
    stop_tokens: frozenset[int]
    named_stop_tokens: frozenset[int]  # Those of `stop_token_ids`.
    adjust_logits: LogitAdjuster
    noise_key: int
    salt: bytes
    prediction: list[int]
    new_detokenizer: Callable[[], Detokenizer]
    arrival: float  # By `time.perf_counter`.
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # Starts as [None] if they are wanted.
    images: ImageEmbeddings | None = None
    reasoning: ReasoningBudget | None = None
    constraint: GrammarMatcher | None = None
    hidden_states: HiddenStates | None = None

    id: int = field(default_factory=lambda: next(_ids))
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # These three are for its next `Segment`.
    restores: int = -1
    saves: tuple[tuple[int, int], ...] = ()
    page_hashes: list[bytes] = field(default_factory=list)
    num_admissions: int = 0
    num_uncached: int | None = None  # The scheduler's estimate, from before the first admission.
    grammar_seconds: float = 0.0  # What its grammar took in its last step.
    last_turn: int = 0  # The latest step in which it had a share of the time for slow grammars.
    has_preempted: bool = False  # Whether another request has had to make room for this one in the batch.
    num_committed: int = 0  # Tokens whose keys and values are in the cache.
    num_cached_tokens: int | None = None  # The length of the prefix hit at the first admission.
    queue_seconds: float | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error".
    stop_reason: int | str | None = None
    error: ValueError | None = None
    retired: bool = False  # Whether the drafter has been told that it ended.
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)
        self._detokenizer = self.new_detokenizer()
        self._last_step: Step | None = None
        self._last_step_seconds = self._grammar_total = 0.0
        self._acceptance_histogram = Counter[int]()
        self._reported = 0, 0, 0  # The tokens, pieces and steps that deltas have held.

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
    def wants_drafts(self) -> bool:
        return self.params.speculate and self.is_decoding

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt_tokens

    @property
    def num_skippable(self) -> int:
        """The most tokens that a prefix hit may cover. The last must run, as must any that owe scores or states."""
        if self.lacks_prompt_logprobs:
            return 0
        return (
            len(self.tokens) - 1 if self.hidden_states is None else min(len(self.hidden_states), len(self.tokens) - 1)
        )

    def append(self, token: int, drafted: bool) -> None:
        """Add a token to the answer, and end the answer if that token does."""
        may_stop = self.num_generated >= self.params.min_tokens
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
            self.stop_reason = token if token in self.named_stop_tokens else None
            return
        if self.constraint is not None:
            self.constraint.advance(token)
        if self.reasoning is not None:
            self.reasoning.advance(token)
        stop = self._detokenizer.push(token, check_stop=may_stop)
        self._take_text(drafted)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif self.constraint is not None and self.constraint.finished and self.num_generated >= self.params.min_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def record_step(self, tree: Tree, accepted: list[int], is_first: bool) -> None:
        metrics, elapsed = self.metrics, perf_counter() - self.arrival
        if self.constraint is not None:
            self.grammar_seconds, self._grammar_total = (
                self.constraint.seconds - self._grammar_total,
                self.constraint.seconds,
            )
        if is_first:
            metrics.first_token_seconds = elapsed
            return
        self._last_step = Step(tree.tokens, tree.parents, accepted)
        self._last_step_seconds = elapsed - metrics.first_token_seconds - metrics.decode_seconds
        metrics.decode_seconds = elapsed - metrics.first_token_seconds
        metrics.num_steps += 1
        metrics.num_draft_tokens += len(tree) - 1
        metrics.num_accepted_tokens += len(accepted)
        if len(tree) > 1:
            self._acceptance_histogram[len(accepted)] += 1
        if self.params.trace:
            self.steps.append(self._last_step)

    def close(self) -> None:
        """Release the text that was held back, and free the grammar's state."""
        self._detokenizer.finish()
        self._take_text(drafted=False)
        if self.constraint is not None:
            self.constraint.close()

    def take_delta(self) -> OutputDelta | None:
        """What the answer has gained since its last delta, if there is anything to report yet."""
        start, num_pieces, num_steps = self._reported
        has_news = self.finish_reason or (self.streams and self.num_generated > start)
        if not has_news or self.finish_reason == "abort":
            return None
        self._reported = self.num_generated, len(self.pieces), len(self.steps)
        return OutputDelta(
            generation_id=self.generation_id,
            index=self.index,
            start=start,
            token_ids=self.tokens[self.num_prompt_tokens + start :],
            pieces=self.pieces[num_pieces:],
            logprobs=self.logprobs[start:],
            steps=self.steps[num_steps:],
            last_step=self._last_step,
            last_step_seconds=self._last_step_seconds,
            metrics=copy(self.metrics),
            acceptance_histogram=dict(self._acceptance_histogram),
            queue_seconds=self.queue_seconds or 0.0,
            num_cached_tokens=self.num_cached_tokens or 0,
            prompt_logprobs=None if start else self.prompt_logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            error=self.error,
            hidden_states=self.hidden_states.recorded() if self.finish_reason and self.hidden_states else None,
        )

    def forget_deltas(self) -> None:
        """Make the next delta start at the first token."""
        self._reported = 0, 0, 0

    def replay(self) -> None:
        """After an interrupt, rebuild the text, the grammar's state and the reason for ending from the tokens."""
        if self.finish_reason == "abort":
            return
        if self.hidden_states is not None:
            # Tokens whose pass left no states are sampled again. Otherwise the answer could end with rows missing.
            del self.tokens[max(len(self.hidden_states) + 1, self.num_prompt_tokens) :]
            del self.page_hashes[len(self.tokens) // PAGE_SIZE :]
        answer = self.tokens[self.num_prompt_tokens :]
        del self.tokens[self.num_prompt_tokens :], self.logprobs[len(answer) :]
        if self.finish_reason != "error":
            self.finish_reason = self.stop_reason = None
        self._detokenizer, self.pieces = self.new_detokenizer(), []
        if self.constraint is not None:
            self.constraint.restart()
        if self.reasoning is not None:
            self.reasoning.restart()
        for token in answer:
            self.append(token, drafted=False)

    def _take_text(self, drafted: bool) -> None:
        if text := self._detokenizer.take():
            self.pieces.append(Piece(text, drafted))
