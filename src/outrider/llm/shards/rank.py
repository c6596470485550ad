"""What every rank holds and does. The leader runs each command too, so all meet in the same collectives."""

from collections import Counter, deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.config import EngineOptions
from outrider.llm.budget import free_gpu_bytes
from outrider.models.cut import Cut
from outrider.models.split_ops import SplitOps
from outrider.ops import Ops
from outrider.parallel import Crew
from outrider.parallel.group import Transfer
from outrider.protocols import Taps

# The first ones are methods of `Rank`. The others make and drop what commands refer to, and only workers run them.
COMMANDS = (
    *("forward", "start", "finish", "forget", "project", "look_up", "run_head", "commit", "settle", "release"),
    *("load_drafter", "add_cache", "add_images", "drop", "send_report", "stop"),
)
HEAD_METHODS = ("forward", "store_context")  # their last argument is the cache
FRAME_WORDS = 1 << 14  # a longer command follows in a second message
TARGET = 0  # its handle


def cut_of(options: EngineOptions, rank: int, feeds_drafter: bool) -> Cut:
    """The stages run towards rank 0, so that the logits come out where the user is."""
    size, num_stages = options.tensor_parallel_size, options.pipeline_parallel_size
    return Cut(rank % size, size, num_stages - 1 - rank // size, num_stages, feeds_drafter)


class Report(NamedTuple):
    streamed_bytes: int
    free_gpu_bytes: int
    calls: Counter[str]  # since the start, by kind
    sent_bytes: Counter[str]


class _Waiting(NamedTuple):
    model: Any
    batch: Batch
    cache: Cache
    layers: tuple[int, ...]
    incoming: Transfer | None


class Rank:
    """A stage hands on [1 + taps so far, rows, hidden] states, the stream first, and then the seconds so far.

    Attributes:
        team: The ranks of this stage.
        pipe: The ranks with this one's slices in each stage, from the last to the first.
    """

    def __init__(self, crew: Crew, options: EngineOptions, cut: Cut, ops: Ops, num_layers: int) -> None:
        first = crew.rank - cut.rank
        self.team = crew.group(f"stage/{cut.stage}", range(first, first + cut.size), ops.device)
        self.pipe = crew.group(f"pipe/{cut.rank}", range(cut.rank, crew.size, cut.size), ops.device)
        self.team.is_ordered = options.batch_invariant
        self.cut, self.ops = cut, SplitOps(ops, self.team)
        self._crew, self._span = crew, cut.layers(num_layers)
        self._waiting: dict[int, _Waiting] = {}
        self._outgoing = deque[Transfer]()

    def forward(self, model: Any, batch: Batch, cache: Cache, layers: Sequence[int]) -> tuple[Tensor, Tensor, float]:
        """Without a pipeline."""
        return self._run(_Waiting(model, batch, cache, self._tapped(layers), None))

    def start(self, number: int, model: Any, batch: Batch, cache: Cache, layers: Sequence[int]) -> None:
        layers, incoming = self._tapped(layers), None
        if self.cut.stage:
            size = (1 + sum(layer < self._span.start for layer in layers)) * len(batch.tokens) * model.hidden_size
            incoming = self.pipe.receive(self._empty(size + 1), self.pipe.rank + 1)
        self._waiting[number] = _Waiting(model, batch, cache, layers, incoming)
        if self.cut.is_last:
            return
        stream, taps, seconds = self.finish(number)
        message = torch.cat([stream.flatten(), taps.flatten(), stream.new_full((1,), seconds)])
        self._outgoing.append(self.pipe.send(message, self.pipe.rank - 1, kind="stream"))
        if len(self._outgoing) > self.cut.num_stages:
            self._outgoing.popleft().wait()

    def finish(self, number: int) -> tuple[Tensor, Tensor, float]:
        return self._run(self._waiting.pop(number))

    def forget(self, number: int) -> None:
        if (incoming := self._waiting.pop(number).incoming) is not None:
            incoming.wait()

    def project(self, key: int, x: Tensor) -> Tensor:
        logits = self.ops.alone("project", key, x)
        self.team.confirm()
        return logits

    def look_up(self, key: int, tokens: Tensor) -> Tensor:
        return self.ops.alone("look_up", key, tokens)

    def run_head(self, head: Any, method: int, arguments: Sequence[Any]) -> Tensor | None:
        return getattr(type(head), HEAD_METHODS[method])(head, *arguments)

    def commit(self, cache: Cache, paths: Sequence[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        Cache.commit(cache, paths)

    def settle(self, cache: Cache, owner: int, length: int) -> None:
        Cache.settle(cache, owner, length)

    def release(self, cache: Cache, owner: int) -> None:
        Cache.release(cache, owner)

    def report(self, model: Any) -> Report:
        groups, device = (self._crew.world, self.team, self.pipe), self.ops.device
        return Report(
            model.streamed_bytes,
            free_gpu_bytes(device) if device.type == "cuda" else 0,
            sum((group.calls for group in groups), Counter()),
            sum((group.sent_bytes for group in groups), Counter()),
        )

    def _tapped(self, layers: Sequence[int]) -> tuple[int, ...]:
        """Every rank of a stage has the same stream, so only one carries the taps."""
        end = self._span.stop + self.cut.is_last
        return () if self.cut.rank else tuple(layer for layer in layers if layer < end)

    def _run(self, waiting: _Waiting) -> tuple[Tensor, Tensor, float]:
        """The stream, the [taps so far, rows, hidden] states, and the seconds so far."""
        model, batch, cache, layers, incoming = waiting
        shape = len(batch.tokens), model.hidden_size
        states, stream, known, seconds = self._empty(len(layers), *shape), None, 0, 0.0
        if incoming is not None:
            message = incoming.wait()
            given, seconds = message[:-1].view(-1, *shape), float(message[-1])
            stream, known = given[0], len(given) - 1
            states[:known] = given[1:]
        started = perf_counter()
        taps = Taps(layers[known:], states[known:].transpose(0, 1)) if layers[known:] else None
        stream = type(model).forward(model, batch, cache, taps, stream)
        if self.cut.num_stages > 1:  # this also waits for a GPU, so that the seconds are true
            self.team.confirm()
            self.pipe.confirm()
        return stream, states, seconds + perf_counter() - started

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.ops.device)
