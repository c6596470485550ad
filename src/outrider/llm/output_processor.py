"""A prompt on its way through the engine, and the assembly of its deltas into a `RequestOutput`."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

import torch
from torch import Tensor

from outrider.config import SamplingParams
from outrider.llm.rules import AnswerStart, Rules
from outrider.outputs import CompletionOutput, OutputDelta, RequestOutput
from outrider.text.image_processor import ImageInputs
from outrider.text.tokenizer import Tokenizer

_ids = count()


@dataclass(eq=False)
class Generation:
    """A checked prompt with its options, and its `n` answers so far. It can be submitted once.

    The engine's thread only reads the inputs. The answers change only on the client's thread, as it applies deltas.
    """

    tokenizer: Tokenizer
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    images: ImageInputs | None
    rules: Rules  # Compiled beforehand, so that the engine never waits for a grammar.
    start: AnswerStart
    escaped_prompt: list[int] = field(default_factory=list)  # It stands in for a prediction.
    known_states: Tensor | None = None  # Hidden states of the prompt's first tokens, which a prefix hit may then skip.
    id: int = field(default_factory=lambda: next(_ids))
    # These are set when it is submitted.
    seed: int = 0
    max_length: int = 0
    arrival: float = 0.0
    streams: bool = False
    client: int = 0

    def __post_init__(self) -> None:
        self.answers = [OutputDelta(generation_id=self.id, index=index) for index in range(self.params.n)]
        self.acceptance_histogram = Counter[int]()  # Streamed steps that verified drafts, by the number accepted.
        self._num_open = self.params.n

    @property
    def finished(self) -> bool:
        return not self._num_open

    @property
    def num_known_states(self) -> int:
        return 0 if self.known_states is None else len(self.known_states)

    def apply(self, delta: OutputDelta) -> OutputDelta | None:
        """Add a delta to its answer, and return the part of it that is new.

        After an interrupted step the engine reports each answer again from its start, so a delta may repeat tokens.
        """
        answer = self.answers[delta.index]
        if answer.finish_reason:
            return None
        if delta.start < len(answer.token_ids):
            delta = replace(
                delta,
                start=len(answer.token_ids),
                token_ids=delta.token_ids[len(answer.token_ids) :],
                pieces=delta.pieces[len(answer.pieces) :],
                logprobs=delta.logprobs[len(answer.logprobs) :],
                steps=delta.steps[len(answer.steps) :],
            )
        if delta.last_step is not None and len(delta.last_step.tokens) > 1:
            self.acceptance_histogram[len(delta.last_step.accepted)] += 1
        answer.extend(delta)
        self._num_open -= delta.finish_reason is not None
        return delta

    def mark_aborted(self) -> None:
        for answer in self.answers:
            answer.finish_reason = answer.finish_reason or "abort"
        self._num_open = 0

    def result(self, request_id: str | None = None) -> RequestOutput:
        """The answers so far, which later deltas do not change. It raises the error of an answer that failed."""
        first, spell = self.answers[0], cache(self.tokenizer.spell)
        for entry in [*(first.prompt_logprobs or []), *(entry for one in self.answers for entry in one.logprobs)]:
            for token, logprob in (entry or {}).items():
                if logprob.decoded_token is None:
                    logprob.decoded_token = spell(token)
        return RequestOutput(
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=first.prompt_logprobs,
            num_cached_tokens=first.num_cached_tokens,
            outputs=[self._output(answer) for answer in self.answers],
            request_id=str(self.id) if request_id is None else request_id,
            finished=self.finished,
        )

    def _output(self, answer: OutputDelta) -> CompletionOutput:
        if answer.error is not None:
            raise copy(answer.error)  # Raising the original would tie its traceback to this object in a cycle.
        scored = self.params.logprobs is not None
        total = sum(entry[token].logprob for entry, token in zip(answer.logprobs, answer.token_ids, strict=False))
        return CompletionOutput(
            index=answer.index,
            text=answer.text,
            token_ids=answer.token_ids.copy(),
            finish_reason=answer.finish_reason,
            stop_reason=answer.stop_reason,
            logprobs=answer.logprobs.copy() if scored else None,
            cumulative_logprob=total if scored else None,
            metrics=answer.metrics,
            steps=answer.steps.copy() if self.params.trace else None,
            hidden_states=self._hidden_states(answer),
        )

    def _hidden_states(self, answer: OutputDelta) -> Tensor | None:
        parts = [part for part in (self.known_states, answer.hidden_states) if part is not None]
        if not parts or answer.finish_reason not in ("stop", "length"):
            return None
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole[: len(self.prompt_token_ids) + len(answer.token_ids) - 1]
