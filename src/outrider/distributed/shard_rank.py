"""The commands that every rank of a sharded engine runs, and their encoding as one int32 tensor.

The leader runs each command too, so that all ranks enter the same collectives in the same order.
"""

import pickle
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.config import EngineOptions
from outrider.distributed.process_group import Transfer
from outrider.distributed.worker_group import WorkerGroup
from outrider.interfaces import AuxHiddenStates
from outrider.kv_cache import KvCache
from outrider.models.sharding import ShardedOps, ShardSpec
from outrider.ops import Ops
from outrider.ops.devices import free_gpu_bytes

# The first ones are methods of `ShardRank`. The others make and drop what commands refer to, and only workers run them.
COMMANDS = (
    *("forward", "start", "finish", "forget", "project", "look_up", "run_head", "commit", "settle", "release"),
    *("load_drafter", "add_cache", "add_images", "drop", "send_stats", "stop"),
)
HEAD_METHODS = ("forward", "store_context")  # their last argument is the cache
FRAME_WORDS = 1 << 14  # a longer command follows in a second message
TARGET = 0  # The handle of the target model.

_INT, _LIST, _TOKENS, _ROWS, _BATCH, _HANDLE, _PICKLED = range(7)
_NO_IMAGES = -1


def shard_of(options: EngineOptions, rank: int, feeds_drafter: bool) -> ShardSpec:
    """A rank's shard. Rank 0 is in the last stage, so that the logits come out in the user's process."""
    size, num_stages = options.tensor_parallel_size, options.pipeline_parallel_size
    return ShardSpec(rank % size, size, num_stages - 1 - rank // size, num_stages, feeds_drafter)


class RankStats(NamedTuple):
    streamed_bytes: int
    free_gpu_bytes: int
    calls: Counter[str]  # since the start, by kind
    sent_bytes: Counter[str]


class _PendingPass(NamedTuple):
    model: Any
    batch: Batch
    cache: KvCache
    layers: tuple[int, ...]
    incoming: Transfer | None


class ShardRank:
    """One rank's state. Each stage sends the next the residual stream, the auxiliary states so far, and its time.

    Attributes:
        tp_group: The ranks of this stage.
        pp_group: The ranks with this one's slices in each stage, from the last to the first.
    """

    def __init__(
        self, worker_group: WorkerGroup, options: EngineOptions, shard: ShardSpec, ops: Ops, num_layers: int
    ) -> None:
        first = worker_group.rank - shard.rank
        self.tp_group = worker_group.group(f"stage/{shard.stage}", range(first, first + shard.size), ops.device)
        self.pp_group = worker_group.group(
            f"pipe/{shard.rank}", range(shard.rank, worker_group.size, shard.size), ops.device
        )
        self.tp_group.is_ordered = options.batch_invariant
        self.shard, self.ops = shard, ShardedOps(ops, self.tp_group)
        self._worker_group, self._span = worker_group, shard.layers(num_layers)
        self._waiting: dict[int, _PendingPass] = {}
        self._outgoing = deque[Transfer]()

    def forward(self, model: Any, batch: Batch, cache: KvCache, layers: Sequence[int]) -> tuple[Tensor, Tensor, float]:
        """Run a whole pass, where there is only one stage."""
        return self._run(_PendingPass(model, batch, cache, self._own_aux_layers(layers), None))

    def start(self, number: int, model: Any, batch: Batch, cache: KvCache, layers: Sequence[int]) -> None:
        layers, incoming = self._own_aux_layers(layers), None
        if self.shard.stage:
            size = (1 + sum(layer < self._span.start for layer in layers)) * len(batch.tokens) * model.hidden_size
            incoming = self.pp_group.receive(self._empty(size + 1), self.pp_group.rank + 1)
        self._waiting[number] = _PendingPass(model, batch, cache, layers, incoming)
        if self.shard.is_last:
            return
        stream, aux, seconds = self.finish(number)
        message = torch.cat([stream.flatten(), aux.flatten(), stream.new_full((1,), seconds)])
        self._outgoing.append(self.pp_group.send(message, self.pp_group.rank - 1, kind="stream"))
        if len(self._outgoing) > self.shard.num_stages:
            self._outgoing.popleft().wait()

    def finish(self, number: int) -> tuple[Tensor, Tensor, float]:
        return self._run(self._waiting.pop(number))

    def forget(self, number: int) -> None:
        if (incoming := self._waiting.pop(number).incoming) is not None:
            incoming.wait()

    def project(self, key: int, x: Tensor) -> Tensor:
        logits = self.ops.run_local("project", key, x)
        self.tp_group.confirm()
        return logits

    def look_up(self, key: int, tokens: Tensor) -> Tensor:
        return self.ops.run_local("look_up", key, tokens)

    def run_head(self, head: Any, method: int, arguments: Sequence[Any]) -> Tensor | None:
        return getattr(type(head), HEAD_METHODS[method])(head, *arguments)

    def commit(self, cache: KvCache, paths: Sequence[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        KvCache.commit(cache, paths)

    def settle(self, cache: KvCache, owner: int, length: int, accepted: Sequence[int]) -> None:
        KvCache.settle(cache, owner, length, accepted)

    def release(self, cache: KvCache, owner: int) -> None:
        KvCache.release(cache, owner)

    def stats(self, model: Any) -> RankStats:
        groups, device = (self._worker_group.world, self.tp_group, self.pp_group), self.ops.device
        return RankStats(
            model.streamed_bytes,
            free_gpu_bytes(device) if device.type == "cuda" else 0,
            sum((group.calls for group in groups), Counter()),
            sum((group.sent_bytes for group in groups), Counter()),
        )

    def _own_aux_layers(self, layers: Sequence[int]) -> tuple[int, ...]:
        """The layers to copy states from. Every rank of a stage has the same stream, so only its first copies any."""
        end = self._span.stop + self.shard.is_last
        return () if self.shard.rank else tuple(layer for layer in layers if layer < end)

    def _run(self, waiting: _PendingPass) -> tuple[Tensor, Tensor, float]:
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
        aux = AuxHiddenStates(layers[known:], states[known:].transpose(0, 1)) if layers[known:] else None
        stream = type(model).forward(model, batch, cache, aux, stream)
        if self.shard.num_stages > 1:  # this also waits for a GPU, so that the seconds are true
            self.tp_group.confirm()
            self.pp_group.confirm()
        return stream, states, seconds + perf_counter() - started

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.ops.device)


class Pickled(NamedTuple):
    """Marks an argument that is sent pickled. That is slow, so it is only for rare commands."""

    value: Any


def encode_command(values: Sequence[object], handle_of: Callable[[Any], int]) -> tuple[Tensor, list[Tensor]]:
    """Return the command's words, led by their count, and its float tensors, which are sent separately."""
    words, apart = array("i", [0]), list[Tensor]()

    def put(value: object) -> None:
        if isinstance(value, int):
            words.extend((_INT, value))
        elif isinstance(value, Batch):
            words.extend((_BATCH, *map(len, value.tensors)))
            words.frombytes(torch.cat(value.tensors).cpu().numpy().tobytes())
            for segment in value.segments:
                words.extend((segment.owner, _NO_IMAGES if segment.images is None else handle_of(segment.images)))
                words.extend((segment.num_known, segment.restores, len(segment.saves), *chain(*segment.saves)))
        elif isinstance(value, Pickled):
            data = pickle.dumps(value.value)
            words.extend((_PICKLED, -(-len(data) // 4)))
            words.frombytes(data + bytes(-len(data) % 4))
        elif isinstance(value, Tensor) and value.is_floating_point():
            words.extend((_ROWS, value.ndim, *value.shape))
            apart.append(value.contiguous())
        elif isinstance(value, Tensor):
            words.extend((_TOKENS, len(value), *value.tolist()))
        elif isinstance(value, list | tuple):
            words.extend((_LIST, len(value)))
            for item in value:
                put(item)
        else:
            words.extend((_HANDLE, handle_of(value)))

    put(values)
    words[0] = len(words)
    return torch.frombuffer(words, dtype=torch.int32), apart


def decode_command(
    message: Tensor, device: torch.device, object_of: Callable[[int], Any], receive: Callable[[Tensor], Tensor]
) -> list[Any]:
    """`receive` fills each float tensor."""
    words = iter(message[1:].tolist())

    def counted() -> list[int]:
        return list(islice(words, next(words)))

    def get() -> Any:
        kind = next(words)
        if kind == _INT:
            return next(words)
        if kind == _BATCH:
            return _batch(words, device, object_of)
        if kind == _PICKLED:
            return Pickled(pickle.loads(array("i", counted()).tobytes()))
        if kind == _HANDLE:
            return object_of(next(words))
        if kind == _ROWS:
            return receive(torch.empty(counted(), dtype=torch.float32, device=device))
        if kind == _TOKENS:
            return torch.tensor(counted(), dtype=torch.int32, device=device)
        return [get() for _ in range(next(words))]

    return get()


def _batch(words: Iterator[int], device: torch.device, object_of: Callable[[int], Any]) -> Batch:
    sizes = list(islice(words, len(Batch._fields) - 1))
    flat = array("i", islice(words, sum(sizes)))
    rest = iter(flat)
    lists: Any = Batch._make([*(list(islice(rest, size)) for size in sizes), []])
    starts = map(pairwise, (lists.row_starts, lists.node_starts, lists.page_starts))
    segments = []
    for floor, rows, nodes, pages in zip(lists.floors, *starts, strict=True):
        tokens, parents = lists.tokens[slice(*rows)], lists.parents[slice(*nodes)]
        earlier, owner, shown = len(parents) - len(tokens), next(words), next(words)
        tree = Tree([0] * earlier + tokens, parents, [])  # nothing reads the tokens of earlier nodes
        images = None if shown == _NO_IMAGES else object_of(shown)
        committed = lists.node_positions[nodes[0]]
        segment = Segment(tree, committed, lists.pages[slice(*pages)], earlier, floor, images, owner, next(words))
        restores, saves = next(words), [(next(words), next(words)) for _ in range(next(words))]
        segments.append(segment._replace(restores=restores, saves=saves))
    return Batch._make([*torch.frombuffer(flat, dtype=torch.int32).to(device).split_with_sizes(sizes), segments])
