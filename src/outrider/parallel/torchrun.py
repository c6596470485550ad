"""Under torchrun, rank 0 runs the user's program. The other ranks wait for its jobs, and exit when it does."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from outrider.parallel.crew import Crew, Job
from outrider.parallel.group import FOREVER, Group, LostRankError

MARK = "TORCHELASTIC_RUN_ID"

_JOBS, _LIFELINE = 0, 1  # tags


def join_torchrun(size: int) -> None:
    """Join torchrun's ranks, for a layout of `size` processes. On any rank but 0, the first call never returns.

    It does nothing without torchrun, for one process, or once joined.
    """
    if size == 1 or not _under_torchrun() or joined() is not None:
        return
    if (num_ranks := int(os.environ["WORLD_SIZE"])) != size:
        raise ValueError(
            f"torchrun started {num_ranks} ranks, but tensor_parallel_size, pipeline_parallel_size and "
            f"data_parallel_size multiply to {size}; make the two equal"
        )
    if (ranks := _ranks()).group.rank:
        ranks.stand_by()


def joined() -> "_Ranks | None":
    return _ranks() if _ranks.cache_info().currsize else None


def _under_torchrun() -> bool:
    return MARK in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


class _Ranks:
    def __init__(self) -> None:
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"outrider/{attempt}", store)
        self._is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        self.group = Group(dist.PrefixStore("ranks", self._store), rank, size, loopback=self._is_one_machine)
        store.set_timeout(FOREVER)
        self._job_ids, self._lock = count(), threading.Lock()

    def launch(self, entry: Callable[[Crew, Any], None], payload: object, size: int, stride: int) -> Crew:
        first = self.group.rank
        if first + size * stride > self.group.size:
            raise ValueError(f"torchrun started {self.group.size} ranks, too few for this layout; start more")
        with self._lock:
            place = f"job/{first}/{next(self._job_ids)}"
            for rank in range(1, size):
                self.group.send_object(Job(entry, payload, rank, size, stride, place), first + rank * stride, _JOBS)
        return self._crew(place, 0, size, stride)

    def stand_by(self) -> NoReturn:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=self._take_jobs, daemon=True).start()
        # Python runs no signal handler while it waits in gloo, and torchrun stops its ranks with this signal.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(LostRankError):  # nothing is ever sent, so this ends as rank 0 does
            self.group.receive(torch.zeros(1), 0, _LIFELINE).wait(idle=True)
        _exit(0)

    def _take_jobs(self) -> None:
        with suppress(LostRankError):
            while True:
                job = self.group.receive_object(None, _JOBS)
                threading.Thread(target=self._work, args=(job,), daemon=True).start()

    def _work(self, job: Job) -> None:
        crew = self._crew(job.place, job.rank, job.size, job.stride)
        crew.work(job)
        crew.close()

    def _crew(self, place: str, rank: int, size: int, stride: int) -> Crew:
        # A connection of its own, since one that waits for a key holds up all its other users.
        store = dist.PrefixStore(place, self._store.clone())  # type: ignore[attr-defined]
        return Crew(store, rank, size, stride, None, loopback=self._is_one_machine)


@cache
def _ranks() -> _Ranks:
    return _Ranks()


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # threads still wait inside gloo
