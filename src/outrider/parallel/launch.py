"""Starting a crew: fresh local interpreters, or torchrun's waiting ranks."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from outrider.parallel import torchrun
from outrider.parallel.crew import Crew, Job
from outrider.parallel.group import FOREVER

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def launch(
    entry: Callable[[Crew, Any], None], payload: object, size: int, *, stride: int = 1, threads: int | None = None
) -> Crew:
    """Start `size - 1` workers that run `entry(crew, payload)`, and return at once. Call `connect` next.

    Args:
        stride: The ranks that each member stands for, if it will launch workers of its own.
        threads: For each member. By default they share the caller's.
    """
    if (ranks := torchrun.joined()) is not None:
        return ranks.launch(entry, payload, size, stride)
    # A file in a private folder, unlike a TCP store, can be reached by no other user or machine.
    folder = tempfile.mkdtemp(prefix="outrider-")
    place = str(Path(folder, "store"))
    crew = Crew(open_store(place), 0, size, stride, folder)
    crew.threads = threads or max(torch.get_num_threads() // size, 1)
    environment = {name: value for name, value in os.environ.items() if name != torchrun.MARK}
    environment |= dict.fromkeys(_THREAD_VARIABLES, str(crew.threads))
    environment["TMPDIR"] = folder  # a worker that is killed cannot remove the folder of its own workers
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    # In a session of its own, a worker does not hear the terminal's Ctrl-C.
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(os.getpid()), folder]
    try:
        for rank in range(1, size):
            Path(folder, f"job-{rank}").write_bytes(pickle.dumps(Job(entry, payload, rank, size, stride, place)))
            crew.processes.append(
                subprocess.Popen([*command, str(rank)], stdin=subprocess.PIPE, env=environment, start_new_session=True)
            )
    except BaseException:
        crew.close()
        raise
    return crew


def first_gpu(asked: str, device: torch.device, count: int) -> int:
    """This process's GPU, if `count` ranks can have one each. `device` is what the option `asked` gives one process."""
    if torchrun.joined() is not None:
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
            "lower them, span machines with torchrun, or use device 'cpu'"
        )
    return device.index


def open_store(path: str) -> dist.Store:
    store = dist.FileStore(path, -1)
    store.set_timeout(FOREVER)
    return store


def work(folder: str, rank: int) -> bool:
    """A local worker's life."""
    job = pickle.loads(Path(folder, f"job-{rank}").read_bytes())
    crew = Crew(open_store(job.place), rank, job.size, job.stride, folder)
    succeeded = crew.work(job)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    return succeeded
