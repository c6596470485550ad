"""Runs the target model on one step's rows. This runner is eager; `GraphRunner` and `PipelineRunner` build on it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.engine.accept import logprobs_of
from outrider.engine.planner import BatchShape, Plan
from outrider.engine.request import Request
from outrider.interfaces import AuxHiddenStates, Model
from outrider.kv_cache import KvCache
from outrider.ops import Ops, TopTokens
from outrider.ops.devices import using

_PROMPT_LOGIT_ROWS = 48  # Prompt rows are scored this many at a time, which bounds the memory of their logits.


@dataclass(slots=True, eq=False)
class ScheduledRequest:
    """One request's part of a step."""

    request: Request
    rows: Tree  # A chunk of known tokens, or the last known token and its drafts.
    num_known: int
    accepted: list[int] = field(default_factory=list)  # The accepted nodes, once the step has run.
    num_new_tokens: int = 0

    @property
    def num_scored(self) -> int:
        """The rows that need logits: the last known token and its drafts, and none of a prompt's other rows."""
        return len(self.rows) - self.num_known + 1 if self.num_known == self.request.num_pending else 0

    @property
    def segment(self) -> Segment:
        request = self.request
        return Segment(
            self.rows, request.num_committed, request.pages, 0, 0, request.images, request.id,
            self.num_known, request.window_pages, request.restores, request.saves,
        )  # fmt: skip

    @property
    def committed_rows(self) -> list[int]:
        return [*range(self.num_known), *self.accepted]


@dataclass(slots=True)
class StepState:
    """A step, from when its requests are scheduled until their rows are committed."""

    work: list[ScheduledRequest]  # Those with a proposal in the plan come first, in the plan's order.
    started: float  # By `time.perf_counter`.
    is_decode_only: bool
    plan: Plan = field(default_factory=Plan)
    shape: BatchShape | None = None  # Of the batch with its drafts. None if it holds a chunk of a prompt.
    grows_on_device: bool = False
    draft_seconds: float = 0.0
    justified_seconds: float = 0.0  # See `Proposal`.

    @property
    def drafted(self) -> list[ScheduledRequest]:
        return self.work[: len(self.plan.proposals)]


class ModelOutput(NamedTuple):
    logits: Tensor  # [scored rows, vocab_size]
    aux: AuxHiddenStates | None
    # A device that samples by itself gives each request's next token after each of its scored rows.
    sampled: Sequence[list[int] | None] | None = None
    top: TopTokens | None = None  # The scored rows' likeliest tokens, copied from a device for the drafter.
    queued_seconds: float = 0.0  # Time spent waiting behind other passes, which is no cost of these rows.
    num_experts: float | None = None  # The distinct experts that the pass ran in an average layer.


class ModelRunner:
    """The engine calls `launch`, `run` and `commit` once for each step, in that order."""

    max_in_flight = 1  # Steps that may be launched before the oldest has been run.

    def __init__(self, model: Model, ops: Ops, cache: KvCache, max_rows: int, aux_layers: tuple[int, ...]) -> None:
        """`aux_layers` are the layers whose hidden states the drafter reads."""
        self.model, self.ops, self.cache = model, ops, cache
        self.counts: dict[str, int] = {}  # How often each of a GPU's fast paths was taken and missed.
        self._aux: AuxHiddenStates | None = None
        if aux_layers:
            self._aux = self._new_aux(aux_layers, max_rows)

    def stepping(self) -> AbstractContextManager[object]:
        """The context in which a whole step runs."""
        return nullcontext() if self.ops.device.type == "cpu" else using(self.ops.device)

    def launch(self, state: StepState) -> None:
        """Start whatever can run ahead of `run`. An eager pass has nothing of the kind."""

    def run(self, state: StepState) -> ModelOutput:
        batch = Batch.build([item.segment for item in state.work], self.cache.device)
        aux = self._aux_for(state.work)
        logits = self._logits(state.work, self.model.forward(batch, self.cache, aux))
        return ModelOutput(logits, aux, num_experts=self.model.experts.take_count() if self.model.experts else None)

    def commit(self, state: StepState) -> None:
        """Move the keys and values of the accepted nodes to their positions."""
        self.cache.commit([(i.request.pages, i.request.num_committed, i.committed_rows) for i in state.work])
        if self.cache.has_window_pages:
            paths = [(i.request.window_pages, i.request.num_committed, i.committed_rows) for i in state.work]
            self.cache.commit_windows(paths)

    def discard(self) -> None:
        """Forget the steps that were launched and will never be run."""

    def _aux_for(self, work: list[ScheduledRequest]) -> AuxHiddenStates | None:
        """The drafter's buffer, or a wider one if a request asks for hidden states of its own."""
        asked = {layer for item in work for layer in item.request.params.hidden_state_layers or ()}
        if not asked:
            return self._aux
        layers = tuple(sorted(asked.union(self._aux.layers if self._aux else ())))
        return self._new_aux(layers, shape_of(work).num_rows)

    def _new_aux(self, layers: tuple[int, ...], num_rows: int) -> AuxHiddenStates:
        shape = num_rows, len(layers), self.model.hidden_size
        return AuxHiddenStates(layers, torch.empty(shape, dtype=torch.float32, device=self.cache.device))

    def _logits(self, work: list[ScheduledRequest], hidden: Tensor) -> Tensor:
        rows: list[int] = []
        start = 0
        for item in work:
            if item.request.lacks_prompt_logprobs:
                self._score_prompt(item.request, hidden[start : start + item.num_known])
            start += len(item.rows)
            rows += range(start - item.num_scored, start)
        if len(rows) < start:
            hidden = hidden[torch.tensor(rows, dtype=torch.int64).to(hidden.device, non_blocking=True)]
        return self.model.logits(hidden)

    def _score_prompt(self, request: Request, hidden: Tensor) -> None:
        assert request.prompt_logprobs is not None and request.params.prompt_logprobs is not None
        offset = request.num_committed + 1  # A row scores the token after it.
        end = min(offset + len(hidden), request.num_prompt_tokens)
        for first in range(len(request.prompt_logprobs), end, _PROMPT_LOGIT_ROWS):
            last = min(first + _PROMPT_LOGIT_ROWS, end)
            logits = self.model.logits(hidden[first - offset : last - offset])
            tokens = request.tokens[first:last]
            request.prompt_logprobs += logprobs_of(self.ops, logits, tokens, request.params.prompt_logprobs)


def shape_of(work: Sequence[ScheduledRequest]) -> BatchShape:
    rows = context = row_context = 0
    for item in work:
        rows += len(item.rows)
        context += item.request.num_committed
        row_context += len(item.rows) * item.request.num_committed
    return BatchShape(rows, len(work), context, row_context)
