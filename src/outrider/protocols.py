"""What the engine asks of models and drafters, and what it shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from outrider.batch import Batch, Tree
from outrider.cache import Cache
from outrider.config import SamplingParams, Shape
from outrider.ops import Norm, Weights


class Taps(NamedTuple):
    """Where a pass copies its residual stream. Id k is the stream entering layer k, or leaving the last."""

    layers: tuple[int, ...]  # ascending
    states: Tensor  # [at least the rows, layers, hidden]


class Model(Protocol):
    vocab_size: int
    norm: Norm  # the final one
    head: Weights

    def embed(self, tokens: Tensor) -> Tensor:
        """[rows, hidden]"""

    def forward(self, batch: Batch, cache: Cache, taps: Taps | None = None) -> Tensor:
        """Run the rows, cache their keys and values, and return [rows, hidden] states from before the final norm."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size]"""


class RequestView(Protocol):
    """What a drafter may read of a request."""

    id: int
    tokens: list[int]  # the prompt, then the answer so far
    num_prompt_tokens: int
    params: SamplingParams
    noise_key: int  # with a position and a token id, it fixes the sampling noise
    salt: bytes  # nothing may be shared between requests whose salts differ
    prediction: list[int]


@dataclass(frozen=True, slots=True)
class Budget:
    """How much to draft for each request. The engine trims whatever it cannot use."""

    max_nodes: int  # not counting the root
    min_prob: float = 0.0  # a node less likely than this to be accepted cannot pay for its row
    shape: Shape | None = None  # draft these rank paths, as far as there are candidates, however unlikely


@dataclass(frozen=True, slots=True)
class Committed:
    """The verified trees of one pass. Each request's `tokens` already ends with its new tokens."""

    requests: Sequence[RequestView]
    trees: Sequence[Tree]
    num_new_tokens: Sequence[int]
    logits: Tensor  # [nodes of all the trees, vocab_size], rejected nodes included


class Drafter(Protocol):
    """A drafter may be paused for any number of steps, so it catches up from each request's tokens."""

    def propose(self, requests: Sequence[RequestView], budget: Budget, cache: Cache) -> list[Tree]: ...

    def observe(self, done: Committed, cache: Cache) -> None:
        """Called after the pass that follows each `propose`."""

    def release(self, request: RequestView) -> None:
        """Called once when a request ends, whether or not it was ever drafted for."""

    def wait_until_ready(self) -> None:
        """Return when work started in the background is done."""
