"""A container's limits, a Mac's memory and NUMA nodes, on files laid out as the system's are."""

import mmap
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from outrider.ops import devices, host
from outrider.ops.threads import using_threads

GB = 10**9
V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def lay_out(mount, group, files, root="/"):
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{group}\n")
        (tmp_path / "mountinfo").write_text(
            f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:3 {root} {tmp_path}/groups rw shared:4 - {mount}\n"
        )
        for name, text in files.items():
            (path := tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    monkeypatch.delenv(host.MEMORY_VARIABLE, raising=False)
    return lay_out


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ((V2, "0::/", {"cpu.max": "400000 100000"}), 4),
        ((V2, "0::/", {"cpu.max": "max 100000"}), None),
        ((V2, "0::/", {"cpu.max": "125000 50000"}), 2),
        ((V2, "0::/", {"cpu.max": "20000 100000"}), 1),
        ((V2, "0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}), 3),
        ((V2, "0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000", "c/cpu.max": "1 1"}), 2),
        ((V1, "4:cpu,cpuacct:/a/b", v1("a/b", -1) | v1("a", 600000)), 6),
        ((V1, "4:cpu,cpuacct:/", v1(".", -1)), None),
        ((V1, "4:cpu,cpuacct:/docker/id/job", v1("job", 500000) | v1(".", 700000), "/docker/id"), 5),
        ((V1, "4:cpu,cpuacct:/elsewhere", v1(".", 700000), "/docker/id"), 7),
        (("cgroup cgroup rw,cpuset", "4:cpu:/", v1(".", 100000)), None),
    ],
)
def test_the_quota_is_the_least_of_the_groups_above_the_process(container, layout, expected):
    assert host.cpu_quota() is None  # There are no files yet, as on macOS.
    container(*layout)
    assert host.cpu_quota() == expected


@pytest.fixture
def busy(container, monkeypatch):
    memory = SimpleNamespace(total=8 * GB, available=2 * GB, wired=GB)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="linux"))


@pytest.mark.parametrize(
    "layout",
    [
        (V2, "0::/a/b", {"a/b/memory.max": "max", "a/memory.max": GB, "a/memory.stat": "anon 7\nfile 99"}),
        ("cgroup cgroup rw,memory", "4:memory:/a", {"a/memory.limit_in_bytes": GB, "a/memory.stat": "total_rss 7"}),
    ],
)
def test_a_containers_limit_bounds_the_memory(container, busy, layout):
    container(*layout)
    assert host.available_memory() == GB - 7


def test_a_mac_has_all_but_its_wired_memory_and_the_user_may_say_otherwise(busy, monkeypatch):
    assert host.available_memory() == 2 * GB
    host.sys.platform = "darwin"
    assert host.available_memory() == 7 * GB
    monkeypatch.setenv("OUTRIDER_MEMORY", "12g")
    assert host.available_memory() == 12 * GB
    monkeypatch.setenv("OUTRIDER_MEMORY", "plenty")
    with pytest.raises(ValueError, match=r"OUTRIDER_MEMORY .* a size such as"):
        host.available_memory()


def page_faults():
    """Those of each thread so far."""
    tasks = Path("/proc/self/task").iterdir()
    return {int(task.name): int((task / "stat").read_text().rpartition(")")[2].split()[7]) for task in tasks}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_across_numa_nodes_each_thread_first_touches_its_share_of_a_matrix(tmp_path, monkeypatch):
    for name in ("node0/cpu0", "node0/cpu1", "node0/cpulist", "node1/cpu2", "node1/cpu3"):
        os.makedirs(tmp_path / name)
    monkeypatch.setattr(host, "_NODES", tmp_path)
    assert not host.spans_numa_nodes(2)
    monkeypatch.setattr(devices, "num_allowed_cpus", lambda: 3)
    with using_threads(2):
        torch.zeros(1 << 20)  # This starts the second thread.
        before = page_faults()
        devices.Arena().take(4000 * mmap.PAGESIZE)
        faults = {thread: count - before.get(thread, 0) for thread, count in page_faults().items()}
    assert faults.pop(threading.get_native_id()) == pytest.approx(2000, rel=0.1)
    assert max(faults.values()) == pytest.approx(2000, rel=0.1)
