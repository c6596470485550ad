"""Devices and their memory: choosing the CPU or a GPU, explaining a GPU's errors, and allocating buffers."""

import logging
import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.util import find_spec

import torch
from torch import Tensor

from outrider.errors import InputError
from outrider.ops.host import spans_numa_nodes
from outrider.ops.threads import num_allowed_cpus

CPU = torch.device("cpu")
LOADING, STARTING = "while the weights loaded", "while the engine started"
USE_CPU = "use device 'cpu' (--device cpu)"

_log = logging.getLogger("outrider")

_BACK_ENDS = ("cpu", "triton", "reference")
_LEAST_CAPABILITY = (8, 0)  # bfloat16 and int8 tensor cores
_NOTHING = nullcontext()
_NO_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_KERNEL_FAILED = ("CUDA error", "Triton Error", "CUBLAS_STATUS")
_USUAL = "lower gpu_memory_utilization, max_num_batched_tokens or max_num_seqs, or stop what else is using it"
_REMEDIES = {
    LOADING: "stop what else is using it, use quantization 'int8', or pick a smaller model",
    "in training": "lower --gpu-memory-utilization, or lower batch_tokens or vocab_size in --recipe and add --restart",
}

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 256 << 20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)


class GpuError(ValueError):
    """The GPU cannot run this model, though the CPU may: it has too little memory, or a kernel fails."""


def named_back_end() -> tuple[str, str]:
    """OUTRIDER_OPS and OUTRIDER_ISA, each empty if unset. Naming a kernel set names the CPU's back end."""
    back_end, kernel_set = os.environ.get("OUTRIDER_OPS", ""), os.environ.get("OUTRIDER_ISA", "").lower()
    if back_end and back_end not in _BACK_ENDS:
        raise ValueError(f"OUTRIDER_OPS={back_end!r} is not supported; use 'cpu', 'triton' or 'reference'")
    if kernel_set and back_end not in ("", "cpu"):
        raise ValueError(f"OUTRIDER_ISA picks a CPU kernel set, but OUTRIDER_OPS is {back_end!r}; unset one of them")
    return "cpu" if kernel_set else back_end, kernel_set


def uses_cpu_ops(device: torch.device) -> bool:
    """False on a GPU, and where Triton's interpreter stands in for one."""
    return device.type == "cpu" and named_back_end()[0] != "triton"


def choose_device(name: str) -> torch.device:
    """The device for the option `device`. A GPU's has an index, so that it means the same on every thread."""
    back_end, kernel_set = named_back_end()
    if back_end == "cpu" and name not in ("auto", "cpu"):
        variable = f"OUTRIDER_ISA={kernel_set!r}" if kernel_set else "OUTRIDER_OPS='cpu'"
        raise ValueError(f"{variable} picks the CPU's kernels, but device is {name!r}; unset it, or use device 'cpu'")
    if name not in ("auto", "cpu"):
        return _gpu(name, back_end)
    if name == "auto" and back_end != "cpu" and torch.cuda.is_available():
        try:
            return _gpu("cuda", back_end)
        except ValueError as error:
            if back_end == "triton":
                raise
            _log.warning("running on the CPU: %s", error)
    if back_end == "triton":
        _check_triton()
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                "OUTRIDER_OPS='triton' needs a GPU, and this run is on the CPU; unset it, "
                "or set TRITON_INTERPRET=1 to run the kernels in Triton's slow interpreter"
            )
    return CPU


def _gpu(name: str, back_end: str) -> torch.device:
    if torch.version.cuda is None:
        raise InputError(
            f"device {name!r} needs CUDA, but torch {torch.__version__} was built without it; "
            f"install a CUDA build of torch, or {USE_CPU}",
            "device",
        )
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        suspect = "the driver with nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES, which is {visible!r}"
        raise InputError(f"device {name!r} needs a GPU, but torch finds none; check {suspect}, or {USE_CPU}", "device")
    count, given = torch.cuda.device_count(), name.partition(":")[2]
    index = int(given) if given else torch.cuda.current_device()
    if index >= count:
        choices = "'cuda:0'" if count == 1 else f"'cuda:0' to 'cuda:{count - 1}'"
        raise InputError(
            f"device {name!r} does not exist: torch sees {count} GPU{'s' * (count > 1)}; use {choices}", "device"
        )
    if back_end != "reference":
        if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
            raise InputError(
                f"GPU {index} ({torch.cuda.get_device_name(index)}) is sm_{capability[0]}{capability[1]}, and the "
                f"kernels need sm_80 (Ampere) or later; pick another GPU, or {USE_CPU}",
                "device",
            )
        _check_triton()
    return torch.device("cuda", index)


def _check_triton() -> None:
    if find_spec("triton") is None:
        raise ValueError(f"the GPU kernels need Triton, which is missing; run `pip install triton`, or {USE_CPU}")


def using(device: torch.device, doing: str = "in a step") -> AbstractContextManager[None]:
    """Make `device` the thread's current GPU, where kernels launch, and explain the GPU's errors."""
    return _using_gpu(device, doing) if device.type == "cuda" else _NOTHING


@contextmanager
def _using_gpu(device: torch.device, doing: str) -> Iterator[None]:
    try:
        with torch.cuda.device(device):
            yield
    except (ValueError, OSError, MemoryError):  # These are the input's or the host's.
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise GpuError(f"GPU {device.index} ran out of memory {doing}; {_REMEDIES.get(doing, _USUAL)}") from None
        from_triton = type(error).__module__.partition(".")[0] == "triton"
        if not from_triton and not any(mark in str(error) for mark in _KERNEL_FAILED):
            raise
        remedy = "try another version of Triton or of the driver" + f", or {USE_CPU}" * (
            doing not in (LOADING, STARTING)
        )
        raise GpuError(f"a kernel failed on GPU {device.index} {doing} ({summary_of(error)}); {remedy}") from error


def summary_of(error: Exception) -> str:
    """One line. Triton's messages quote the kernel's source first, while torch's end with advice on debugging."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:200] if isinstance(error, RuntimeError) else text[-200:]}"


def is_out_of_memory(error: Exception) -> bool:
    """Whether a GPU ran out of memory. The driver, cuBLAS and Triton have no error class for it, only a message."""
    return isinstance(error, torch.OutOfMemoryError) or any(mark in str(error) for mark in _NO_MEMORY)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def lazy_zeros(num_bytes: int, *, huge_pages: bool, device: torch.device | None = None) -> Tensor:
    """A zeroed byte tensor. On the CPU its pages take memory only once touched; on a GPU it is allocated at once."""
    if device is not None and device.type != "cpu":
        return torch.zeros(num_bytes, dtype=torch.uint8, device=device)
    alignment = _HUGE_PAGE if huge_pages else 1
    try:
        memory = mmap.mmap(-1, num_bytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"the system refused {num_bytes / 1e9:.1f} GB of memory ({error}); free some, use quantization 'int8' "
            "or a smaller model, or lower kv_cache_memory_bytes"
        ) from None
    with suppress(AttributeError, OSError):  # Linux only
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    return data[-data.data_ptr() % alignment :][:num_bytes]


class Arena:
    """A bump allocator for weights. Matrices lie end to end, so prefetching runs on into the next.

    It takes huge pages, except across NUMA nodes. There a page lies on the node of the thread that first writes it,
    and one huge page would hold the shares of several threads.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._places_pages = spans_numa_nodes(num_allowed_cpus())

    def take(self, num_bytes: int) -> Tensor:
        aligned = num_bytes + -num_bytes % 64
        if aligned > len(self._rest):
            self._rest = lazy_zeros(max(aligned, _ARENA_CHUNK), huge_pages=not self._places_pages)
        taken, self._rest = self._rest[:num_bytes], self._rest[aligned:]
        # Torch gives each thread the same share of a matrix as the matmul does. Packing does not, since it divides each
        # part of a fused matrix by itself, and its threads take work from each other.
        return taken.zero_() if self._places_pages else taken


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
