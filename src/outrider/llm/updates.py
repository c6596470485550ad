"""What an answer gains from step to step, copied out so that another thread may read it."""

from dataclasses import dataclass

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
