"""Zeroed memory that the operating system supplies only as it is touched, and takes back when its tensors go."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 256 << 20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)


def lazy_zeros(num_bytes: int, *, huge_pages: bool, device: torch.device | None = None) -> Tensor:
    """A GPU's memory is all taken at once."""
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
    """Lays matrices end to end on huge pages, so that one's prefetches run on into the next."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        aligned = num_bytes + -num_bytes % 64
        if aligned > len(self._rest):
            self._rest = lazy_zeros(max(aligned, _ARENA_CHUNK), huge_pages=True)
        taken, self._rest = self._rest[:num_bytes], self._rest[aligned:]
        return taken
