"""What a measurement ran on: the processor, its memory's bandwidth, and the memory that the engine took."""

import platform
import re
import resource
import statistics
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from outrider import __version__
from outrider.jobs.bench import FORMAT_VERSION
from outrider.llm.budget import available_memory
from outrider.llm.runner import Runner
from outrider.ops.cpu import CpuOps
from outrider.ops.devices import synchronize
from outrider.ops.memory import lazy_zeros

_LEAST_BUFFER, _MOST_BUFFER = 512 << 20, 4 << 30
_CACHES_PER_BUFFER = 8
_READS_PER_SAMPLE = 3
_GPU_BUFFER = 2 << 30
_COPIES = 16  # in one timing, so that the wait for the device is a small part of it


class Machine:
    """Made once the weights are loaded, and sampled between timed runs, so that it meets the same conditions."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._peak_before = _peak_rss()
        # A GPU's buffers all exist by now, and those for measuring its bandwidth do not.
        self._gpu_peak = torch.cuda.max_memory_reserved(runner.device) if runner.device.type == "cuda" else None
        self._speeds: list[float] = []
        size = _buffer_bytes() if isinstance(runner.engine.ops, CpuOps) else 0
        # Written, because untouched pages are all one page of zeros, which stays in the cache.
        self._buffer = lazy_zeros(size, huge_pages=True).fill_(1) if size else torch.empty(0)

    def sample(self) -> None:
        ops = self._runner.engine.ops
        if ops.device.type == "cuda":
            self._speeds += gpu_bandwidths(ops.device)
        if isinstance(ops, CpuOps) and self._buffer.nbytes:
            for _ in range(_READS_PER_SAMPLE):
                started = perf_counter()
                ops.stream(self._buffer)
                self._speeds.append(self._buffer.nbytes / (perf_counter() - started))

    @property
    def bandwidth(self) -> float | None:
        """In bytes a second."""
        return statistics.median(self._speeds) if self._speeds else None

    def report(self, kind: str) -> dict[str, Any]:
        """The fields that every report starts with."""
        runner, on_gpu = self._runner, self._runner.device.type == "cuda"
        return {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "outrider_version": __version__,
            "model": runner.options.model,
            "weight_type": runner.weight_type,
            "cpu": _cpu_name(),
            "gpu": torch.cuda.get_device_name(runner.device) if on_gpu else None,
            "threads": torch.get_num_threads(),
            "kernels": runner.engine.ops.name,
            "memory_bytes_per_second": self.bandwidth,
            "peak_rss_bytes": max(self._peak_before, _peak_rss() - self._buffer.nbytes),
            "peak_gpu_bytes": self._gpu_peak,
        }


def gpu_bandwidths(device: torch.device) -> list[float]:
    """Bytes a second, read and written, in a few rounds of large copies. Empty if there is no room for them."""
    size = min(_GPU_BUFFER, torch.cuda.mem_get_info(device)[0] // 2)
    if 4 * size < _GPU_BUFFER:
        return []
    source, target = torch.ones(2, size // 8, dtype=torch.float32, device=device)
    speeds = []
    for _ in range(1 + _READS_PER_SAMPLE):
        synchronize(device)
        started = perf_counter()
        for _ in range(_COPIES):
            target.copy_(source)
        synchronize(device)
        speeds.append(2 * _COPIES * source.nbytes / (perf_counter() - started))
    return speeds[1:]


def _buffer_bytes() -> int:
    """Far larger than the last-level cache, or 0 if there is no room for that."""
    cache = 0
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            cache = max(cache, int(path.read_text().strip().removesuffix("K")) << 10)
    wanted = min(max(_CACHES_PER_BUFFER * cache, _LEAST_BUFFER), _MOST_BUFFER)
    size = min(wanted, available_memory() // 2 >> 20 << 20)
    return size if 2 * size >= wanted else 0


def _peak_rss() -> int:
    # On Linux, getrusage also counts the parent's memory from before exec.
    if found := _search("/proc/self/status", r"VmHWM:\s*(\d+) kB"):
        return int(found) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cpu_name() -> str:
    if sys.platform == "darwin":
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return _search("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()


def _search(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text(errors="replace")):
            return match[1].strip()
    return None
