"""What the machine lets this process use: a container's limits on CPU and memory, and the NUMA nodes."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from outrider.config import checks

MEMORY_VARIABLE = "OUTRIDER_MEMORY"

_PROCESS = Path("/proc/self")
_NODES = Path("/sys/devices/system/node")


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in v1 and v2. A limit in any of them binds."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:  # Only Linux has them.
        return
    entries = (line.split(":", 2) for line in groups)
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for line in mounts:
        _, _, _, root, folder, *_, kind, _, flags = line.split(" ")
        name = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in flags.split(",") else None
        if name is not None and name in paths:
            # A container may see the host's name for its group, while only that group is mounted.
            own = paths[name].relative_to(root) if paths[name].is_relative_to(root) else Path()
            yield from (folder / group for group in (own, *own.parents))


def cpu_quota() -> int | None:
    """The whole CPUs that a cgroup's quota pays for. It rounds down, since one throttled thread stalls the others."""
    quotas = []
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # It is the other version, or the quota is "max".
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas += [max(quota // period, 1)] * (quota > 0)
    return min(quotas, default=None)


def available_memory() -> int:
    """What the system can give without swapping, or what a container's limit leaves, unless the user has said."""
    if given := os.environ.get(MEMORY_VARIABLE):
        return checks.size(MEMORY_VARIABLE, given)
    memory = psutil.virtual_memory()
    # macOS makes room by compressing other programs' pages, which psutil does not count as available.
    available = memory.total - memory.wired if sys.platform == "darwin" else memory.available
    for group in _control_groups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # It is the other version, or the limit is "max".
                counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                available = min(available, int((group / limit).read_text()) - int(counters[used]))
    return max(available, 0)


def spans_numa_nodes(num_cpus: int) -> bool:
    """Whether so many CPUs are more than any one NUMA node has."""
    sizes = [len(list(node.glob("cpu[0-9]*"))) for node in _NODES.glob("node[0-9]*")]
    return 0 < max(sizes, default=0) < num_cpus
