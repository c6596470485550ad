"""One prompt's answers, from requests in the engine to text and results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from outrider.config import SamplingParams
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.outputs import CompletionOutput, Logprob, RequestOutput, Step
from outrider.text.image_processor import ImageInputs
from outrider.text.tokenizer import IncrementalDetokenizer, Tokenizer


class Piece(NamedTuple):
    """Text that is safe to show."""

    text: str
    drafted: bool  # whether the token that released it was an accepted draft


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A token's text in the middle of a text."""
    # Some decoders strip the space from a text's first token, so decode it after itself.
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    return twice[len(once) :] if twice.startswith(once) and "\ufffd" not in once else once


class Answer:
    """Listens to one request."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, ended: Callable[[], None]):
        self._new_stream = partial(
            IncrementalDetokenizer,
            tokenizer,
            prompt,
            stop=params.stop,
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )
        self._ended = ended
        self.restart()

    def restart(self) -> None:
        self.stream = self._new_stream()
        self.pieces: list[Piece] = []
        self.finished = False

    def on_token(self, token: int, *, drafted: bool, may_stop: bool) -> str | None:
        stop = self.stream.push(token, check_stop=may_stop)
        self._collect(drafted)
        return stop

    def on_finish(self) -> None:
        self.stream.finish()
        self._collect(drafted=False)
        self.end()

    def end(self) -> None:
        """All of the text is in `pieces`."""
        self.finished = True
        self._ended()

    def _collect(self, drafted: bool) -> None:
        if text := self.stream.take():
            self.pieces.append(Piece(text, drafted))


class Generation:
    """A checked prompt and its options. `Runner.run` fills in its requests, one for each choice."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
        pictures: ImageInputs | None = None,
    ) -> None:
        self.pictures = pictures
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.params = params
        self.known_states: Tensor | None = None  # of the prompt's first tokens, which a prefix hit may then skip
        self.requests: list[Request] = []
        self.answers: list[Answer] = []
        self._tokenizer = tokenizer
        self._num_taken = 0

    @property
    def finished(self) -> bool:
        return len(self.answers) == self.params.n and all(answer.finished for answer in self.answers)

    def take_pieces(self) -> list[Piece]:
        """What the first answer has gained since the last call."""
        pieces = self.answers[0].pieces[self._num_taken :] if self.answers else []
        self._num_taken += len(pieces)
        return pieces

    def result(self) -> RequestOutput:
        first, spelling = self.requests[0], cache(partial(spell, self._tokenizer))
        for entry in [*(first.prompt_logprobs or []), *(e for request in self.requests for e in request.logprobs)]:
            for token, logprob in (entry or {}).items():
                logprob.decoded_token = spelling(token)
        return RequestOutput(
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=first.prompt_logprobs,
            num_cached_tokens=first.num_cached_tokens or 0,
            outputs=[self._output(index) for index in range(len(self.requests))],
        )

    def _output(self, index: int) -> CompletionOutput:
        request = self.requests[index]
        if request.finish_reason == "error":
            raise ValueError(request.error)
        assert request.finish_reason is not None
        tokens = request.tokens[request.num_prompt_tokens :]
        states = request.hidden_states
        scored = self.params.logprobs is not None
        total = sum(entry[token].logprob for entry, token in zip(request.logprobs, tokens, strict=False))
        return CompletionOutput(
            index=index,
            text="".join([piece.text for piece in self.answers[index].pieces]),
            token_ids=tokens,
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
            logprobs=request.logprobs if scored else None,
            cumulative_logprob=total if scored else None,
            metrics=request.metrics,
            steps=request.steps if self.params.trace else None,
            hidden_states=None if states is None else states.joined(len(request.tokens) - 1),
        )


@dataclass(slots=True)
class Update:
    """What one answer has gained since its last update."""

    index: int
    pieces: list[Piece]
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]]
    steps: list[Step]
    finish_reason: str | None
    stop_reason: int | str | None

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])


class EngineStats(NamedTuple):
    """An engine's counts."""

    num_running: int = 0
    num_waiting: int = 0
    num_pages: int = 0
    num_held_pages: int = 0
    num_touched_pages: int = 0
    num_preemptions: int = 0
    paths: Mapping[str, int] = {}  # how often a GPU's steps went each way

    @classmethod
    def sum(cls, statuses: Sequence["EngineStats"]) -> "EngineStats":
        paths = Counter[str]()
        for status in statuses:
            paths.update(status.paths)
        totals = [sum(column) for column in zip(*(status[:-1] for status in statuses), strict=True)]
        return cls._make([*totals, paths])

    @classmethod
    def of(cls, engine: Engine) -> "EngineStats":
        scheduler, pool = engine.scheduler, engine.scheduler.pool
        return cls(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=pool.num_pages,
            num_held_pages=pool.num_pages - pool.num_available,
            num_touched_pages=pool.num_touched,
            num_preemptions=scheduler.num_preemptions,
            paths=dict(engine.counts),
        )


class Follower:
    """Follows one request. Use it between steps."""

    def __init__(self, index: int, request: Request, answer: Answer) -> None:
        self.request = request
        self._index, self._answer = index, answer
        self._num_pieces = self._num_tokens = self._num_steps = 0

    def take(self) -> Update:
        request = self.request
        update = Update(
            self._index,
            self._answer.pieces[self._num_pieces :],
            request.tokens[request.num_prompt_tokens + self._num_tokens :],
            request.logprobs[self._num_tokens :],
            request.steps[self._num_steps :],
            request.finish_reason,
            request.stop_reason,
        )
        self._num_pieces += len(update.pieces)
        self._num_tokens += len(update.token_ids)
        self._num_steps += len(update.steps)
        return update
