"""What an answer gains from step to step, copied out so that another thread may read it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.engine.loop import Engine
from outrider.engine.request import Request
from outrider.llm.generation import Answer, Piece
from outrider.results import Logprob, Step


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


class Status(NamedTuple):
    """An engine's counts."""

    num_running: int = 0
    num_waiting: int = 0
    num_pages: int = 0
    num_held_pages: int = 0
    num_touched_pages: int = 0
    num_preemptions: int = 0
    paths: Mapping[str, int] = {}  # how often a GPU's steps went each way

    @classmethod
    def sum(cls, statuses: Sequence["Status"]) -> "Status":
        paths = Counter[str]()
        for status in statuses:
            paths.update(status.paths)
        totals = [sum(column) for column in zip(*(status[:-1] for status in statuses), strict=True)]
        return cls._make([*totals, paths])

    @classmethod
    def of(cls, engine: Engine) -> "Status":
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
