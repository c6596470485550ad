"""How many threads an engine uses, and running its work on that many.

The kernels and torch both read OpenMP's count, which each thread has for itself. `torch.set_num_threads` also changes
the count of threads that start later, and restarts another pool, so an engine sets OpenMP's count directly.
"""

import ctypes
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outrider.ops.host import cpu_quota

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_log = logging.getLogger("outrider")

_runtime = ctypes.PyDLL(torch._C.__file__)  # A symbol is also looked for in the libraries that this one links.
_set_mkl_threads = getattr(_runtime, "MKL_Set_Num_Threads_Local", None)  # Only torch for x86 has MKL.


def num_allowed_cpus() -> int:
    """The size of the affinity mask. The system's own answer is 1 once OMP_PROC_BIND has bound this thread."""
    return _runtime.omp_get_num_procs()


def num_usable_cpus() -> int:
    allowed = num_allowed_cpus()
    return min(allowed, cpu_quota() or allowed)


def default_threads() -> int:
    """Torch's count if the user has set it, and otherwise no more than the affinity mask and the quota allow."""
    count, usable = torch.get_num_threads(), num_usable_cpus()
    return count if count <= usable or any(map(os.environ.get, THREAD_VARIABLES)) or _was_set(count) else usable


def _was_set(count: int) -> bool:
    """Whether torch's count comes from `torch.set_num_threads`, which torch does not say."""
    if _set_mkl_threads is None:
        return count != torch.get_num_interop_threads()  # Both start as the number of the machine's cores.
    found = []

    def ask() -> None:
        torch.get_num_threads()  # At a thread's first call, torch gives MKL any count that has been set.
        found.append(_set_mkl_threads(0))

    (thread := threading.Thread(target=ask)).start()
    thread.join()
    return found[0] > 0


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give this thread's kernels and torch ops so many threads, and leave every other thread's count alone."""
    if (before := torch.get_num_threads()) == count:
        yield
        return
    mkl_before = _set_mkl_threads(count) if _set_mkl_threads else 0
    try:
        _runtime.omp_set_num_threads(count)
        yield
    finally:
        _runtime.omp_set_num_threads(before)
        if _set_mkl_threads:
            _set_mkl_threads(mkl_before)


class EngineThreads:
    """The threads of one engine, which `num_processes` divide. Without `asked`, one process follows torch's setting."""

    def __init__(self, asked: int | None, num_processes: int = 1) -> None:
        self._initial, self._num_processes = asked or default_threads(), num_processes
        self._follows_torch = asked is None and num_processes == 1
        self._given_torchs = {torch.get_num_threads(): self._initial}

    @property
    def total(self) -> int:
        if not self._follows_torch:
            return self._initial
        if (count := torch.get_num_threads()) not in self._given_torchs:
            self._given_torchs[count] = count if _was_set(count) else self._initial
        return self._given_torchs[count]

    @property
    def share(self) -> int:
        """Those of each process."""
        return max(self.total // self._num_processes, 1)


def warn_of_threads(asked: int, num_processes: int, *, on_one_machine: bool) -> None:
    if asked < num_processes:
        _log.warning("threads is %d, but each of the %d processes needs one", asked, num_processes)
    elif on_one_machine and asked > (usable := num_usable_cpus()):
        _log.warning("threads is %d, but this process has CPUs for %d; more only slow each other down", asked, usable)
