"""Measuring the machine: its processor and memory bandwidth, and the time of a pass by its number of rows."""

import platform
import re
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from outrider import __version__
from outrider.batch import Batch, Segment, Tree, pages_for
from outrider.jobs.bench.dataset import ARTICLE
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.memory import available_memory
from outrider.ops.cpu import CpuOps
from outrider.ops.devices import lazy_zeros, synchronize, using

FORMAT_VERSION = 1  # Of the reports.

_MIN_BUFFER, _MAX_BUFFER = 512 << 20, 4 << 30
_CACHES_PER_BUFFER = 8
_READS_PER_SAMPLE = 3
_GPU_BUFFER = 2 << 30
_COPIES = 16  # in one timing, so that the wait for the device is a small part of it

ROW_COUNTS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
NUM_CONTEXT_TOKENS = 500

_LENGTH = NUM_CONTEXT_TOKENS + max(ROW_COUNTS)
_NUM_ROUNDS = 15


class Machine:
    """Measures memory bandwidth and peak memory, and describes the hardware for a report.

    Make it once the weights are loaded. Call `sample` between timed runs, so that both meet the same conditions.
    """

    def __init__(self, llm: LLMEngine) -> None:
        self._llm = llm
        self._peak_before = _peak_rss()
        # Read the GPU's peak now, after the engine has allocated its buffers and before `sample` allocates any.
        self._gpu_peak = torch.cuda.max_memory_reserved(llm.device) if llm.device.type == "cuda" else None
        self._speeds: list[float] = []
        size = _buffer_bytes() if isinstance(llm.engine.ops, CpuOps) else 0
        # The buffer is filled, because untouched pages all map to one page of zeros, which stays in the cache.
        self._buffer = lazy_zeros(size, huge_pages=True).fill_(1) if size else torch.empty(0)

    def sample(self) -> None:
        ops = self._llm.engine.ops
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
        llm, on_gpu = self._llm, self._llm.device.type == "cuda"
        return {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "outrider_version": __version__,
            "model": llm.options.model,
            "weight_type": llm.weights_name,
            "cpu": _cpu_name(),
            "gpu": torch.cuda.get_device_name(llm.device) if on_gpu else None,
            "threads": torch.get_num_threads(),
            "kernels": llm.engine.ops.name,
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
    """The size of the bandwidth buffer: far larger than the last-level cache, or 0 if there is no room for that."""
    cache = 0
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            cache = max(cache, int(path.read_text().strip().removesuffix("K")) << 10)
    wanted = min(max(_CACHES_PER_BUFFER * cache, _MIN_BUFFER), _MAX_BUFFER)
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


def check_row_costs(llm: LLMEngine) -> None:
    if llm.max_model_len < _LENGTH:
        raise ValueError(
            f"--row-costs needs a context of {_LENGTH} tokens, but max_model_len is {llm.max_model_len}; "
            "raise it, or use a model with more positions"
        )


def measure_row_costs(
    llm: LLMEngine, progress: Callable[[int, int], None], row_counts: Sequence[int] = ROW_COUNTS
) -> dict[str, Any]:
    """Time a pass at each row count. Every round times all counts and ratios are medians, so that drift cancels."""
    machine, pool = Machine(llm), llm.engine.scheduler.pool
    tokens = list(islice(cycle(llm.tokenizer.encode(ARTICLE)), NUM_CONTEXT_TOKENS + max(row_counts)))
    context, drafts = tokens[:NUM_CONTEXT_TOKENS], tokens[NUM_CONTEXT_TOKENS:]
    trees = [Tree(drafts[:rows], [(node - 1) // 2 for node in range(rows)], [1.0] * rows) for rows in row_counts]
    cache, num_passes = llm.engine.cache, (_NUM_ROUNDS + 1) * (len(trees) + 1)
    # A recurrent state takes in each pass's first token for good, so there the context grows by one each time.
    starts = count(len(context), int(cache.shape.has_state))
    num_pages, windows = pages_for(len(tokens) + num_passes * cache.shape.has_state), llm.engine.scheduler.windows
    pages = [pool.take() for _ in range(num_pages)]
    window_pages = [windows.pool.take() for _ in range(num_pages)] if windows else []
    blank = Segment(trees[0], 0, pages, owner=-1, num_known=1, window_pages=window_pages)

    def time_pass(tree: Tree) -> float:
        return _time_pass(llm, blank._replace(tree=tree, num_committed=next(starts)))

    rounds: list[dict[int, float]] = []
    try:
        progress(0, _NUM_ROUNDS)
        _prefill(llm, context, blank)
        for round_index in range(_NUM_ROUNDS + 1):
            machine.sample()
            time_pass(trees[0])  # sampling empties the caches, which would slow the first size alone
            rounds.append({len(tree): time_pass(tree) for tree in trees[:: -1 if round_index % 2 else 1]})
            progress(round_index, _NUM_ROUNDS)
    finally:
        pool.release(pages)
        cache.release(blank.owner)
        if windows is not None:
            windows.pool.release(window_pages)
    return machine.report("row_costs") | {"num_context_tokens": len(context), "passes": summarise_rounds(rounds[1:])}


def summarise_rounds(rounds: list[dict[int, float]]) -> list[dict[str, float]]:
    """Give the median time and ratio of each row count, from each round's seconds by row count."""
    return [
        {
            "rows": rows,
            "seconds": statistics.median(seconds[rows] for seconds in rounds),
            "ratio": statistics.median(seconds[rows] / seconds[1] for seconds in rounds),
        }
        for rows in sorted(rounds[0])
    ]


@torch.inference_mode()
def _prefill(llm: LLMEngine, tokens: list[int], blank: Segment) -> None:
    engine, chunk = llm.engine, llm.options.max_num_batched_tokens
    with using(llm.device):
        for start in range(0, len(tokens), chunk):
            rows = Tree.chain(tokens[start : start + chunk])
            batch = Batch.build([blank._replace(tree=rows, num_committed=start, num_known=len(rows))], llm.device)
            engine.model.forward(batch, engine.cache)


@torch.inference_mode()
def _time_pass(llm: LLMEngine, segment: Segment) -> float:
    """Time one pass as a step would run it, which on a GPU means padded and in a CUDA graph."""
    engine, tree = llm.engine, segment.tree
    verifier = getattr(engine.runner, "verifier", None)
    with using(llm.device):
        if verifier is not None and verifier.captures and len(tree) <= verifier.buckets[-1]:
            from outrider.cuda.verifier import VerifierInput

            verifier.load([VerifierInput(segment, len(tree))])
            return _seconds(llm, verifier.run)
        batch = Batch.build([segment], llm.device)
        return _seconds(llm, lambda: engine.model.logits(engine.model.forward(batch, engine.cache)))


def _seconds(llm: LLMEngine, run: Callable[[], object]) -> float:
    synchronize(llm.device)
    started = perf_counter()
    run()
    synchronize(llm.device)
    return perf_counter() - started
