"""The leader's side. Its model, drafters and caches are ordinary ones, whose methods also tell the workers."""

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

_MOST_UNCONFIRMED = 16  # messages to one worker


class ShardLeader:
    def __init__(self, worker_group: WorkerGroup, rank: ShardRank) -> None:
        self.worker_group, self.rank = worker_group, rank
        self._everyone, self._tp_group = range(1, worker_group.size), range(1, rank.shard.size)
        self._sent = {worker: deque[Transfer]() for worker in self._everyone}
        self._handles: dict[int, int] = {}  # by the object's id
        self._dropped = deque[int]()  # the garbage collector can run in the middle of a command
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
        if (
            not self.worker_group.processes and self._failure is None and not self.worker_group.is_closed
        ):  # torchrun's live on
            with suppress(LostRankError), self._talking():
                self._send(self._everyone, "stop")
                for transfers in self._sent.values():
                    transfers[-1].wait()
        self.worker_group.close()

    def adopt_model(self, model: Any, handle: int = TARGET) -> None:
        self._remember(model, handle)
        model.forward = partial(self._forward, weakref.ref(model))

    def load_drafter(self, name: str, weight_type: str, load: Callable[[], Any]) -> Any:
        """The leader loads its part first, so that a drafter that it refuses leaves the workers as they were."""
        handle = next(self._new_handles)
        with self._lock, self.rank.ops.loading(handle):
            drafter = load()
        with self._talking():
            self._send(self._everyone, "load_drafter", handle, shard_rank.Pickled((name, weight_type)))
            self.worker_group.meet()
        if hasattr(drafter, "vocab_size"):
            self.adopt_model(drafter, handle)
            return drafter
        self._remember(drafter, handle)
        for index, method in enumerate(HEAD_METHODS):
            if hasattr(drafter, method):
                setattr(drafter, method, partial(self._run_head, weakref.ref(drafter), index))
        return drafter

    def reports(self, model: Model) -> list[RankStats]:
        """One for each rank."""
        with self._talking():
            own = self.rank.report(model)
            self._send(self._everyone, "send_report")
            return [own, *(self.worker_group.world.receive_object(worker, idle=False) for worker in self._everyone)]

    def start(self, model: Model, batch: Batch, cache: KvCache, taps: AuxHiddenStates | None) -> int:
        number = next(self._pass_numbers) % 2**31
        self._adopt_cache(cache, model)
        self._call(self._everyone, "start", number, model, batch, cache, taps.layers if taps else ())
        return number

    def finish(self, number: int, taps: AuxHiddenStates | None) -> tuple[Tensor, float]:
        return _delivered(self._call(self._tp_group, "finish", number), taps)

    def forget(self, number: int) -> None:
        with suppress(LostRankError):
            self._call(self._tp_group, "forget", number)

    def _forward(
        self, model: Callable[[], Any], batch: Batch, cache: KvCache, taps: AuxHiddenStates | None = None
    ) -> Tensor:
        if self.rank.shard.num_stages > 1:
            with held_interrupts():
                return self.finish(self.start(model(), batch, cache, taps), taps)[0]
        self._adopt_cache(cache, model())
        result = self._call(self._tp_group, "forward", model(), batch, cache, taps.layers if taps else ())
        return _delivered(result, taps)[0]

    def _run_head(
        self, head: Callable[[], Any], method: int, *given: Any, cache: KvCache | None = None
    ) -> Tensor | None:
        arguments = given if cache is None else (*given, cache)
        self._adopt_cache(arguments[-1], head())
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
            self._call(self._everyone, "commit", cache(), moving)

    def _settle(self, cache: Callable[[], Any], owner: int, length: int) -> None:
        self._call(self._everyone, "settle", cache(), owner, length)

    def _release(self, cache: Callable[[], Any], owner: int) -> None:
        with suppress(LostRankError):  # a request can still end
            self._call(self._everyone, "release", cache(), owner)

    def _adopt_cache(self, cache: Any, user: object) -> None:
        """Workers make their own when a cache is first used, so any code may make one in the usual way."""
        if id(cache) in self._handles:
            return
        with self._talking():
            handle = self._remember(cache, next(self._new_handles))
            size = shard_rank.Pickled((cache.num_pages, cache.shape.dtype))
            self._send(self._everyone, "add_cache", handle, self._handles[id(user)], size)
            cache.commit = partial(self._commit, weakref.ref(cache))
            if cache.shape.stateful:
                cache.settle = partial(self._settle, weakref.ref(cache))
                cache.release = partial(self._release, weakref.ref(cache))

    def _handle_of(self, value: object) -> int:
        if not isinstance(value, ImageEmbeddings):
            return self._handles[id(value)]
        if id(value.positions) not in self._handles:  # a tuple cannot be watched for its end
            handle = self._remember(value.positions, next(self._new_handles))
            self._send(
                self._everyone, "add_images", handle, shard_rank.Pickled(tree_map_only(Tensor, Tensor.cpu, value))
            )
        return self._handles[id(value.positions)]

    def _remember(self, value: object, handle: int) -> int:
        self._handles[id(value)] = handle
        weakref.finalize(value, _forget, self._handles, id(value), self._dropped).atexit = False
        return handle

    def _call(self, workers: range, name: str, *arguments: object) -> Any:
        """Run a method of `ShardRank` here and on these workers."""
        with self._talking(), torch.inference_mode():
            while self._dropped:
                self._send(self._everyone, "drop", self._dropped.popleft())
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
    def _talking(self) -> Iterator[None]:
        """Ranks that part ways inside a command cannot meet again. So Ctrl-C waits, and any error ends the workers."""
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


def _delivered(result: tuple[Tensor, Tensor, float], taps: AuxHiddenStates | None) -> tuple[Tensor, float]:
    hidden, states, seconds = result
    if taps is not None:
        with torch.inference_mode():
            taps.states[: len(hidden)] = states.transpose(0, 1)
    return hidden, seconds


def _forget(handles: dict[int, int], key: int, dropped: deque[int]) -> None:
    dropped.append(handles.pop(key))


def _weakly(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Without a cycle, an LLM that is dropped ends its workers at once."""
    weak: Any = weakref.WeakMethod(method)
    return lambda *arguments: weak()(*arguments)
