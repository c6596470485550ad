"""Data parallelism as the caller's process sees it. It checks prompts and collects deltas, and holds no weights."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import torch

from outrider.config import EngineOptions
from outrider.distributed.dp_messages import Fault, Loading, LoadWeights, Opened, Peer, RankPeer, Ready, ThreadPeer
from outrider.distributed.dp_replica import Replica, ReplicaOptions, run_replica
from outrider.distributed.dp_router import Router, Submitted
from outrider.distributed.launcher import first_gpu, joined, launch
from outrider.models.loader import Progress
from outrider.outputs import Deliver, EngineStats, OutputDelta

_log = logging.getLogger("outrider")

_JOIN_SECONDS = 10
_POLL_SECONDS = 0.25  # The longest that `poll` waits, so that its caller can stop.


class DPClient:
    """Takes the place of an `EngineLoop`. Each replica runs its own loop, so this has nothing to step."""

    def __init__(self, options: EngineOptions, device: torch.device, open_engine: Callable[..., Any]) -> None:
        """Launch the replicas without waiting for them. Each will call `open_engine` to make its `LLMEngine`."""
        self._count, self._warnings = options.data_parallel_size, set[str]()
        self.manager = ReplicaManager(options, device, open_engine)
        self.close = weakref.finalize(self, self.manager.close)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Every replica gives the same warnings, which are shown once. A failed start leaves no process."""

        def is_new(record: logging.LogRecord) -> bool:
            seen = (text := record.getMessage()) in self._warnings
            self._warnings.add(text)
            return not seen

        _log.addFilter(is_new)
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            _log.removeFilter(is_new)

    def connect(self) -> int:
        """Wait until every replica has planned its memory. Returns the shortest `max_model_len` among them."""
        self.router = self.manager.connect()
        return min(opened.max_model_len for opened in self._gather(Opened))

    def load(self, progress: Progress) -> int:
        """Wait until every replica has loaded its weights. Returns the shortest `max_model_len`, which may be less."""
        for connection in self.router.connections:
            connection.send(LoadWeights())
        return min(ready.max_model_len for ready in self._gather(Ready, progress))

    def submit(self, generation: Submitted, deliver: Deliver) -> None:
        self.router.submit(generation, deliver)

    def abort(self, generation: Submitted) -> None:
        self.router.abort(generation.id)

    def poll(self, mailbox: SimpleQueue[list[OutputDelta]]) -> list[OutputDelta]:
        """A client's next deltas, or none after a short wait. Those that came before a failure are still returned."""
        if mailbox.empty():
            self.check()
        with suppress(Empty):
            return mailbox.get(timeout=_POLL_SECONDS)
        return []

    def serve(self) -> None:
        """Wait until `stop` is called, or raise if the replicas fail first."""
        self.router.stopped.wait()
        self.check()

    def stop(self) -> None:
        self.router.stopped.set()

    def stats(self) -> EngineStats:
        return self.router.stats()

    def stalled_seconds(self) -> float:
        return self.router.stalled_seconds()

    def failure(self) -> str | None:
        return None if (fault := self.router.failure) is None else fault.text

    def check(self) -> None:
        if (fault := self.router.failure) is not None:
            raise fault.error()

    def _gather(self, kind: type, progress: Progress = lambda done, total: None) -> list[Any]:
        """Wait until every replica has sent this kind of message."""
        found, layers = list[Any](), dict[int, int]()
        while len(found) < self._count:
            index, message = self.router.startup.get()
            if isinstance(message, Fault):
                raise message.error()
            if isinstance(message, Loading):
                layers[index] = message.done
                progress(sum(layers.values()), self._count * message.total)
            elif isinstance(message, kind):
                found.append(message)
        return found


class ReplicaManager:
    """Starts and ends the replicas' processes."""

    def __init__(self, options: EngineOptions, device: torch.device, open_engine: Callable[..., Any]) -> None:
        count, size = options.data_parallel_size, options.num_ranks
        # torchrun has no rank to spare for the client, which then shares rank 0 with the first replica.
        self._is_apart = joined() is None
        gpu = first_gpu(options.device, device, count * size) if device.type == "cuda" else None
        self._options = ReplicaOptions(options, gpu, int(self._is_apart), open_engine)
        threads = max(torch.get_num_threads() // count, 1)
        self.worker_group = launch(run_replica, self._options, count + self._is_apart, stride=size, threads=threads)
        self._owner = os.getpid()
        self._router: Router | None = None
        self._threads: list[threading.Thread] = []

    def connect(self) -> Router:
        self.worker_group.connect()
        peers: list[Peer] = [RankPeer(self.worker_group.world, rank) for rank in range(1, self.worker_group.size)]
        if not self._is_apart:
            peers.insert(0, own := ThreadPeer())
            serve = partial(Replica(ThreadPeer(own)).serve, partial(self._options.open, 0))
            self._threads.append(thread := threading.Thread(target=serve, name="outrider-replica", daemon=True))
            thread.start()
        self._router = Router(peers, self.close)
        self._threads += [thread for connection in self._router.connections for thread in connection.threads]
        return self._router

    def close(self) -> None:
        if os.getpid() != self._owner:  # This is a fork.
            return
        if self._router is not None:
            self._router.close()
        if self._is_apart:
            self.worker_group.close()
        # A thread that comes back from torch while the interpreter ends would abort the process.
        deadline = monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))
        self.worker_group.close()
