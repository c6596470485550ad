"""The processes that work on one job. Rank 0, the leader, is the one that started the others."""

import json
import logging
import math
import os
import secrets
import shutil
import signal
import subprocess
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from time import monotonic, sleep
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from outrider.distributed.process_group import CPU, FOREVER, LostRankError, ProcessGroup

_log = logging.getLogger("outrider")

_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.25
_DYING_SECONDS = 2.0  # from a process's sockets closing to its status being known
_DEFAULT_TIMEOUT = "600"
_PASSWORD_BYTES = 16


class WorkerJob(NamedTuple):
    """What a worker is told."""

    entry: Callable[["WorkerGroup", Any], None]  # a function of one of our modules
    payload: Any
    rank: int
    size: int
    stride: int
    place: str  # the store's file, or under torchrun its prefix


class WorkerGroup:
    """Connects the ranks, makes their process groups, and reports a worker's failure on the leader.

    Attributes:
        world: All ranks, for CPU tensors and objects. It exists once `connect` has returned.
        processes: On the leader, the local workers, from rank 1 on.
        threads: This rank's share of the threads. A worker has been set to it, and the leader has not.
    """

    world: ProcessGroup

    def __init__(
        self, store: dist.Store, rank: int, size: int, stride: int, folder: str | None, *, loopback: bool = True
    ) -> None:
        self.rank, self.size, self.threads = rank, size, torch.get_num_threads()
        self.processes: list[subprocess.Popen[bytes]] = []
        self._store, self._stride, self._is_local = store, stride, folder is not None
        self._timeout = FOREVER if rank else _timeout()  # a worker ends with its leader, so it needs no limit
        self._loopback = loopback
        self._groups: list[ProcessGroup] = []
        self._failure: Exception | None = None
        self._num_barriers = 0
        self._closed = threading.Event()
        self._ending = threading.RLock()  # Guards the store, which hangs if its file is removed in mid-call.
        self._owner = os.getpid()
        self._end = weakref.finalize(self, _end, self._owner, self._closed, self.processes, None if rank else folder)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def connect(self) -> None:
        """On the leader, wait until the workers have started. A worker is connected before its entry runs."""
        if not self.rank:
            for rank in range(1, self.size):
                for key in (f"password/0/{rank}", f"password/{rank}/0"):
                    self._store.set(key, secrets.token_hex(_PASSWORD_BYTES))
        self.barrier()
        self.world = self.group("world", range(self.size))
        for other in [0] if self.rank else range(1, self.size):
            self._authenticate(other)

    def barrier(self) -> None:
        """The leader waits, with no time limit, until every worker has come here. Ctrl-C and a death end the wait."""
        self._num_barriers += 1
        keys = [f"barrier/{self._num_barriers}/{rank}" for rank in range(1, self.size)]
        if self.rank:
            self._store.set(keys[self.rank - 1], "")
            return
        while keys and not self._holds(keys):
            self.check()
            sleep(_POLL_SECONDS)

    def group(self, name: str, ranks: Sequence[int], device: torch.device = CPU) -> ProcessGroup:
        """Make a process group. Exactly those ranks must call this, and make their groups in the same order."""
        if not self.rank:
            self.check()
        explain = weakref.WeakMethod(self._explain)  # Weak, so that dropping the group ends its workers at once.
        group = ProcessGroup(
            dist.PrefixStore(name, self._store),
            list(ranks).index(self.rank),
            len(ranks),
            device=device,
            loopback=self._loopback,
            timeout=self._timeout,
            explain=lambda error: (explain() or LostRankError)(error),
        )
        self._groups.append(group)
        return group

    def device(self, asked: str) -> str:
        """This rank's device, given the `device` option. Local ranks take consecutive GPUs from the one named."""
        if asked == "cpu" or not torch.cuda.is_available():
            return asked
        if not self._is_local:
            return f"cuda:{os.environ['LOCAL_RANK']}"
        return f"cuda:{int(asked.partition(':')[2] or 0) + self.rank * self._stride}"

    def failure_of(self, rank: int) -> Exception | None:
        """Why a worker has ended, if it has. One that refused its input gives that ValueError."""
        status = self.processes[rank - 1].poll() if self.processes else None
        with self._ending, suppress(RuntimeError):  # torchrun's store may be gone
            if self._holds([f"error/{rank}"]):
                kind, message = json.loads(self._store.get(f"error/{rank}"))
                if kind == "ValueError":
                    return ValueError(message)
                return LostRankError(f"worker {rank} of {self.size} processes failed ({kind}: {message})")
        if not status:
            return None
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status}" + " (is memory short?)" * (-status == signal.SIGKILL)
        return LostRankError(f"worker {rank} of {self.size} processes {how}")

    def check(self) -> None:
        """Raise the first failure that was seen of any worker."""
        if self._failure is None and not self._closed.is_set():
            self._failure = next(filter(None, map(self.failure_of, range(1, self.size))), None)
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)
        if self._closed.is_set():
            raise LostRankError("the workers have been stopped")

    def stop_all_on_failure(self) -> None:
        """From now on, one local worker's death ends them all, even while the leader is idle."""
        if self.processes:
            arguments = weakref.ref(self), self._closed, self.processes
            threading.Thread(target=_watch, args=arguments, name="outrider-watch", daemon=True).start()

    def close(self) -> None:
        """Kill the local workers and wait for them. Under torchrun, they leave the job as its groups close."""
        with self._ending:
            self._stop()
            self._end()

    def work(self, job: WorkerJob) -> bool:
        """Run a worker's job, and tell the leader if it fails. Losing another rank is that rank's failure."""
        try:
            self.connect()
            job.entry(self, job.payload)
        except LostRankError:
            pass
        except BaseException as error:
            kind = "ValueError" if isinstance(error, ValueError) else type(error).__name__
            if kind != "ValueError" or not self._is_local:
                _log.error("worker %d failed:\n%s", self.rank, traceback.format_exc().rstrip())
            self._store.set(f"error/{self.rank}", json.dumps([kind, str(error)]))
            return False
        return True

    def _authenticate(self, other: int) -> None:
        """Exchange passwords, since any local user can reach a loopback port, and pickles will come through it."""
        own, expected = (
            torch.tensor(list(self._store.get(f"password/{source}/{to}")), dtype=torch.uint8)
            for source, to in ((self.rank, other), (other, self.rank))
        )
        sent = self.world.send(own, other, kind="password")
        given = self.world.receive(torch.zeros_like(expected), other).wait()
        sent.wait()
        if not torch.equal(given, expected):
            raise ConnectionError(f"another process has connected in place of rank {other}; start again")

    def _holds(self, keys: list[str]) -> bool:
        with self._ending:
            return self._end.alive and self._store.check(keys)

    def _stop(self) -> None:
        """End the workers and their groups, but keep the store, which the leader's thread may be using."""
        with self._ending:
            _end(self._owner, self._closed, self.processes, None)
            for group in self._groups:
                group.close()

    def _explain(self, error: Exception) -> Exception:
        if "Timed out" in str(error):  # gloo has no exception type for it.
            return LostRankError(
                f"a worker did not answer for {self._timeout.total_seconds():g} s; "
                "if steps do take that long, raise OUTRIDER_WORKER_TIMEOUT"
            )
        deadline = monotonic() + _DYING_SECONDS
        while not self.rank and monotonic() < deadline:
            try:
                self.check()
            except (LostRankError, ValueError) as failure:
                return failure
            sleep(_POLL_SECONDS)
        return LostRankError(f"the connection to a worker was lost ({' '.join(str(error).split())[:200]})")


def _timeout() -> timedelta:
    given = os.environ.get("OUTRIDER_WORKER_TIMEOUT") or _DEFAULT_TIMEOUT
    with suppress(ValueError):
        if math.isfinite(seconds := float(given)) and seconds >= 1:
            return timedelta(seconds=min(seconds, FOREVER.total_seconds()))
    raise ValueError(f"OUTRIDER_WORKER_TIMEOUT must be a number of seconds, 1 or more, not {given!r}")


def _watch(
    worker_group: "weakref.ref[WorkerGroup]", closed: threading.Event, processes: Sequence[subprocess.Popen[bytes]]
) -> None:
    while not closed.wait(_WATCH_SECONDS):
        if any(process.poll() is not None for process in processes) and not closed.is_set():
            if (alive := worker_group()) is not None:
                alive._failure = alive._failure or alive._explain(RuntimeError("it has left"))
                alive._stop()
            return


def _end(owner: int, closed: threading.Event, processes: Sequence[subprocess.Popen[bytes]], folder: str | None) -> None:
    closed.set()  # first, since a watcher that calls into torch while Python exits aborts the process
    if os.getpid() != owner:  # a fork of the leader
        return
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
        if process.stdin is not None:
            with suppress(OSError):
                process.stdin.close()
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
