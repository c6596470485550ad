"""The leader of a sharded engine, which has the other ranks repeat each operation on their own shards.

The engine gets an ordinary model, drafters and caches. Their methods are replaced by ones that first send the call to
the workers as a command, in which a handle stands for each such object.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from outrider.batch import PAGE_SIZE, Batch, ImageEmbeddings
from outrider.distributed import shard_rank
from outrider.distributed.process_group import LostRankError, Transfer
from outrider.distributed.shard_rank import COMMANDS, FRAME_WORDS, HEAD_METHODS, TARGET, RankStats, ShardRank
from outrider.distributed.worker_group import WorkerGroup
from outrider.interfaces import AuxHiddenStates, Model
from outrider.interrupts import held_interrupts
from outrider.kv_cache import KvCache

_MOST_UNCONFIRMED = 16  # The most messages to one worker that may be unacknowledged.


class ShardLeader:
    def __init__(self, worker_group: WorkerGroup, rank: ShardRank) -> None:
        self.worker_group, self.rank = worker_group, rank
        self._all_workers, self._tp_group = range(1, worker_group.size), range(1, rank.shard.size)
        self._sent = {worker: deque[Transfer]() for worker in self._all_workers}
        self._handles: dict[int, int] = {}  # by the object's id
        self._dropped = deque[int]()  # Handles to free. They wait here, since objects can die in mid-command.
        self._new_handles, self._pass_numbers = count(TARGET + 1), count()
        self._lock = threading.RLock()  # several engines may share the workers
        self._failure: str | None = None
        rank.ops.dispatch = _weakly(self._summon)

    def failure(self) -> str | None:
        try:
            self.worker_group.check()
        except (LostRankError, ValueError) as error:
            return self._failure or _stopped(error)
        return self._failure

    def check(self) -> None:
        if self._failure is not None or self.worker_group.is_closed:
            raise LostRankError(self.failure())

    def close(self) -> None:
        # Local workers are killed. torchrun's ranks outlive this engine, so they are told to stop.
        if not self.worker_group.processes and self._failure is None and not self.worker_group.is_closed:
            with suppress(LostRankError), self._in_command():
                self._send(self._all_workers, "stop")
                for transfers in self._sent.values():
                    transfers[-1].wait()
        self.worker_group.close()

    def attach_model(self, model: Any, handle: int = TARGET) -> None:
        self._register(model, handle)
        model.forward = partial(self._forward, weakref.ref(model))

    def load_drafter(self, name: str, weight_type: str, load: Callable[[], Any]) -> Any:
        """The leader loads its part first, so that a drafter that it refuses leaves the workers as they were."""
        handle = next(self._new_handles)
        with self._lock, self.rank.ops.loading(handle):
            drafter = load()
        with self._in_command():
            self._send(self._all_workers, "load_drafter", handle, shard_rank.Pickled((name, weight_type)))
            self.worker_group.barrier()
        if hasattr(drafter, "vocab_size"):
            self.attach_model(drafter, handle)
            return drafter
        self._register(drafter, handle)
        for index, method in enumerate(HEAD_METHODS):
            if hasattr(drafter, method):
                setattr(drafter, method, partial(self._run_head, weakref.ref(drafter), index))
        return drafter

    def rank_stats(self, model: Model) -> list[RankStats]:
        """One for each rank."""
        with self._in_command():
            own = self.rank.stats(model)
            self._send(self._all_workers, "send_stats")
            return [own, *(self.worker_group.world.receive_object(worker, idle=False) for worker in self._all_workers)]

    def start(self, model: Model, batch: Batch, cache: KvCache, aux: AuxHiddenStates | None) -> int:
        number = next(self._pass_numbers) % 2**31
        self._attach_cache(cache, model)
        self._call(self._all_workers, "start", number, model, batch, cache, aux.layers if aux else ())
        return number

    def finish(self, number: int, aux: AuxHiddenStates | None) -> tuple[Tensor, float]:
        return _copy_aux(self._call(self._tp_group, "finish", number), aux)

    def forget(self, number: int) -> None:
        with suppress(LostRankError):
            self._call(self._tp_group, "forget", number)

    def _forward(
        self, model: Callable[[], Any], batch: Batch, cache: KvCache, aux: AuxHiddenStates | None = None
    ) -> Tensor:
        if self.rank.shard.num_stages > 1:
            with held_interrupts():
                return self.finish(self.start(model(), batch, cache, aux), aux)[0]
        self._attach_cache(cache, model())
        result = self._call(self._tp_group, "forward", model(), batch, cache, aux.layers if aux else ())
        return _copy_aux(result, aux)[0]

    def _run_head(
        self, head: Callable[[], Any], method: int, *given: Any, cache: KvCache | None = None
    ) -> Tensor | None:
        arguments = given if cache is None else (*given, cache)
        self._attach_cache(arguments[-1], head())
        return self._call(self._tp_group, "run_head", head(), method, arguments)

    def _summon(self, name: str, key: int, x: Tensor) -> Tensor:
        return self._call(self._tp_group, name, key, x)

    def _commit(self, cache: Callable[[], Any], paths: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        moving = [
            (pages[start // PAGE_SIZE :], start % PAGE_SIZE, list(rows))
            for pages, start, rows in paths
            if any(row != depth for depth, row in enumerate(rows))
        ]
        if moving:
            self._call(self._all_workers, "commit", cache(), moving)

    def _settle(self, cache: Callable[[], Any], owner: int, length: int, accepted: Sequence[int]) -> None:
        self._call(self._all_workers, "settle", cache(), owner, length, accepted)

    def _release(self, cache: Callable[[], Any], owner: int) -> None:
        with suppress(LostRankError):  # Aborting a request must work even after a worker has died.
            self._call(self._all_workers, "release", cache(), owner)

    def _attach_cache(self, cache: Any, user: object) -> None:
        """At a cache's first use, have the workers make their shards of it. So its creator need not know of them."""
        if id(cache) in self._handles:
            return
        with self._in_command():
            handle = self._register(cache, next(self._new_handles))
            size = shard_rank.Pickled((cache.num_pages, cache.shape.dtype))
            self._send(self._all_workers, "add_cache", handle, self._handles[id(user)], size)
            cache.commit = partial(self._commit, weakref.ref(cache))
            if cache.shape.has_state:
                cache.settle = partial(self._settle, weakref.ref(cache))
                cache.release = partial(self._release, weakref.ref(cache))

    def _handle_of(self, value: object) -> int:
        if not isinstance(value, ImageEmbeddings):
            return self._handles[id(value)]
        if id(value.positions) not in self._handles:  # A tuple has no weak references, so a tensor stands for it.
            handle = self._register(value.positions, next(self._new_handles))
            self._send(
                self._all_workers, "add_images", handle, shard_rank.Pickled(tree_map_only(Tensor, Tensor.cpu, value))
            )
        return self._handles[id(value.positions)]

    def _register(self, value: object, handle: int) -> int:
        self._handles[id(value)] = handle
        weakref.finalize(value, _forget, self._handles, id(value), self._dropped).atexit = False
        return handle

    def _call(self, workers: range, name: str, *arguments: object) -> Any:
        """Run a method of `ShardRank` here and on these workers."""
        with self._in_command(), torch.inference_mode():
            while self._dropped:
                self._send(self._all_workers, "drop", self._dropped.popleft())
            transfers = self._send(workers, name, *arguments)
            ops = self.rank.ops
            summon, ops.dispatch = ops.dispatch, None
            try:
                result = getattr(self.rank, name)(*arguments)
            finally:
                ops.dispatch = summon
            for transfer in transfers:
                transfer.wait()
            return result

    def _send(self, workers: range, name: str, *arguments: object) -> list[Transfer]:
        """Returns the transfers of the float tensors, which only the last stage is ever sent."""
        if not workers:
            return []
        words, apart = shard_rank.encode_command([COMMANDS.index(name), *arguments], self._handle_of)
        frames = [words] if len(words) <= FRAME_WORDS else [words[:FRAME_WORDS], words[FRAME_WORDS:]]
        for worker in workers:
            sent = self._sent[worker]
            while len(sent) >= _MOST_UNCONFIRMED:
                sent.popleft().wait()
            sent.extend([self.worker_group.world.send(frame, worker, kind="command") for frame in frames])
        return [self.rank.tp_group.send(tensor, worker, kind="rows") for worker in workers for tensor in apart]

    @contextmanager
    def _in_command(self) -> Iterator[None]:
        """A command that stops half way leaves the ranks out of step. So Ctrl-C waits, and any error ends them all."""
        with self._lock, held_interrupts():
            self.check()
            try:
                yield
            except BaseException as error:
                self._failure = self._failure or _stopped(error)
                self.worker_group.close()
                if isinstance(error, LostRankError):
                    raise LostRankError(self._failure) from None
                raise


def _stopped(error: BaseException) -> str:
    cause = str(error) if isinstance(error, LostRankError | ValueError) else f"a step failed half way ({error!r})"
    return f"the engine has stopped, because {cause}; start it again"


def _copy_aux(result: tuple[Tensor, Tensor, float], aux: AuxHiddenStates | None) -> tuple[Tensor, float]:
    hidden, states, seconds = result
    if aux is not None:
        with torch.inference_mode():
            aux.states[: len(hidden)] = states.transpose(0, 1)
    return hidden, seconds


def _forget(handles: dict[int, int], key: int, dropped: deque[int]) -> None:
    dropped.append(handles.pop(key))


def _weakly(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Call a method without keeping its object alive, so that dropping an LLM ends its workers at once."""
    weak: Any = weakref.WeakMethod(method)
    return lambda *arguments: weak()(*arguments)
