"""Starting a worker group: on fresh local interpreters, or on torchrun's waiting ranks.

Under torchrun, rank 0 runs the user's program. The other ranks wait for its jobs, and exit when it does.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from outrider.distributed.process_group import FOREVER, LostRankError, ProcessGroup
from outrider.distributed.worker_group import WorkerGroup, WorkerJob
from outrider.ops.devices import USE_CPU
from outrider.ops.threads import THREAD_VARIABLES

MARK = "TORCHELASTIC_RUN_ID"

_JOBS, _LIFELINE = 0, 1  # Message tags.


def launch(
    entry: Callable[[WorkerGroup, Any], None],
    payload: object,
    size: int,
    *,
    stride: int = 1,
    threads: int | None = None,
) -> WorkerGroup:
    """Start `size - 1` workers that run `entry(worker_group, payload)`, and return at once. Call `connect` next.

    Args:
        stride: The ranks that each member stands for, if it will launch workers of its own.
        threads: For each member. By default they share the caller's.
    """
    if (ranks := joined()) is not None:
        return ranks.launch(entry, payload, size, stride)
    # A file in a private folder, unlike a TCP store, can be reached by no other user or machine.
    folder = tempfile.mkdtemp(prefix="outrider-")
    place = str(Path(folder, "store"))
    worker_group = WorkerGroup(open_store(place), 0, size, stride, folder)
    worker_group.threads = threads or max(torch.get_num_threads() // size, 1)
    environment = {name: value for name, value in os.environ.items() if name != MARK}
    environment |= dict.fromkeys(THREAD_VARIABLES, str(worker_group.threads))
    environment["TMPDIR"] = folder  # a worker that is killed cannot remove the folder of its own workers
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    # In a session of its own, a worker does not hear the terminal's Ctrl-C.
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), str(os.getpid()), folder]
    try:
        for rank in range(1, size):
            Path(folder, f"job-{rank}").write_bytes(pickle.dumps(WorkerJob(entry, payload, rank, size, stride, place)))
            worker_group.processes.append(
                subprocess.Popen([*command, str(rank)], stdin=subprocess.PIPE, env=environment, start_new_session=True)
            )
    except BaseException:
        worker_group.close()
        raise
    return worker_group


def first_gpu(asked: str, device: torch.device, count: int) -> int:
    """This process's GPU, if `count` ranks can have one each. `device` is what the option `asked` gives one process."""
    if joined() is not None:
        own = int(os.environ["LOCAL_RANK"])
        if ":" in asked and device.index != own:
            raise ValueError(
                f"device is {asked!r}, but each of torchrun's ranks takes the GPU of its LOCAL_RANK; "
                "use device 'cuda', and choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        return own
    if device.index + count > (found := torch.cuda.device_count()):
        raise ValueError(
            f"the parallel sizes need {count} GPUs from {device} on, but torch sees {found} in all; "
            f"lower them, span machines with torchrun, or {USE_CPU}"
        )
    return device.index


def open_store(path: str) -> dist.Store:
    store = dist.FileStore(path, -1)
    store.set_timeout(FOREVER)
    return store


def work(folder: str, rank: int) -> bool:
    """Run a local worker's job, and return whether it succeeded."""
    job = pickle.loads(Path(folder, f"job-{rank}").read_bytes())
    worker_group = WorkerGroup(open_store(job.place), rank, job.size, job.stride, folder)
    succeeded = worker_group.work(job)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    return succeeded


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
        ranks.wait_for_jobs()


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
        self.group = ProcessGroup(dist.PrefixStore("ranks", self._store), rank, size, loopback=self._is_one_machine)
        store.set_timeout(FOREVER)
        self._job_ids, self._lock = count(), threading.Lock()

    def launch(self, entry: Callable[[WorkerGroup, Any], None], payload: object, size: int, stride: int) -> WorkerGroup:
        first = self.group.rank
        if first + size * stride > self.group.size:
            raise ValueError(f"torchrun started {self.group.size} ranks, too few for this layout; start more")
        with self._lock:
            place = f"job/{first}/{next(self._job_ids)}"
            for rank in range(1, size):
                self.group.send_object(
                    WorkerJob(entry, payload, rank, size, stride, place), first + rank * stride, _JOBS
                )
        return self._worker_group(place, 0, size, stride)

    def wait_for_jobs(self) -> NoReturn:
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

    def _work(self, job: WorkerJob) -> None:
        worker_group = self._worker_group(job.place, job.rank, job.size, job.stride)
        worker_group.work(job)
        worker_group.close()

    def _worker_group(self, place: str, rank: int, size: int, stride: int) -> WorkerGroup:
        # A connection of its own, since one that waits for a key holds up all its other users.
        store = dist.PrefixStore(place, self._store.clone())  # type: ignore[attr-defined]
        return WorkerGroup(store, rank, size, stride, None, loopback=self._is_one_machine)


@cache
def _ranks() -> _Ranks:
    return _Ranks()


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # threads still wait inside gloo
