"""Graphs, on a GPU if there is one. Their simulation must be as strict, or the tests that rest on it prove nothing."""

import gc
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outrider import SamplingParams
from outrider.cuda.graph_runner import TreeSizer
from outrider.cuda.graphs import CudaRecorder, Graphs, HostAccessError, SimulatedRecorder
from outrider.engine.planner import BatchShape, CostModel
from outrider.interfaces import StepCosts
from outrider.ops.reference import ReferenceOps

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_A_GPU = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
HOST_ACCESSES = {
    "item": lambda x, ops: x[0].item(),
    "int": lambda x, ops: int(x[0]),
    "if": lambda x, ops: 1 if x.sum() > 0 else 0,
    "tolist": lambda x, ops: x.tolist(),
    "numpy": lambda x, ops: np.asarray(x),
    "cpu": lambda x, ops: x.cpu(),
    "print": lambda x, ops: f"{x}",
    "equal": lambda x, ops: torch.equal(x, x),
    "slice": lambda x, ops: x[: x[1].long()],
    "nonzero": lambda x, ops: x.nonzero(),
    "where": lambda x, ops: torch.where(x > 0),
    "mask": lambda x, ops: x[x > 0],
    "unique": lambda x, ops: x.unique(),
    "repeat": lambda x, ops: x.repeat_interleave(x.long()),
    "upload": lambda x, ops: x + torch.tensor([1.0, 2.0, 3.0]),
    "list index": lambda x, ops: x[[0, 2]],
    "sample": lambda x, ops: ops.sample(x, SamplingParams(), 0, 0),
}


@pytest.fixture(autouse=True)
def as_in_a_step():
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("name", HOST_ACCESSES)
def test_a_captured_region_may_not_touch_the_host(name):
    x, ops = torch.arange(3.0), ReferenceOps()
    with pytest.raises(HostAccessError):
        SimulatedRecorder(ops).capture(lambda: HOST_ACCESSES[name](x, ops))
    HOST_ACCESSES[name](x, ops)


@ON_A_GPU
@pytest.mark.parametrize("name", ["item", "if", "tolist", "cpu", "nonzero", "mask", "list index"])
def test_a_dry_run_finds_what_would_spoil_a_capture(name):
    x = torch.arange(3.0, device=DEVICE)
    with pytest.raises(RuntimeError, match="synchronizing"):
        CudaRecorder(DEVICE).dry_run(lambda: HOST_ACCESSES[name](x, None))
    HOST_ACCESSES[name](x, None)


def spoil_a_capture_and_go_on():
    x, graphs = torch.zeros(4, device=DEVICE), Graphs(CudaRecorder(DEVICE))

    def spoiled():
        x.add_(torch.ones_like(x))
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    replayed = [graphs.run(*run) for run in [("bad", 1, spoiled)] * 3 + [("good", 1, lambda: x.add_(x * 0 + 1))] * 3]
    torch.randn(4, device=DEVICE)
    torch.cuda.empty_cache()
    return replayed, list(graphs.refused), x.tolist()


@ON_A_GPU
def test_the_gpu_is_still_of_use_after_a_capture_fails():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # or it could fail the other tests
        assert apart.submit(spoil_a_capture_and_go_on).result() == ([False] * 4 + [True] * 2, ["bad"], [6] * 4)


def test_a_failed_capture_does_not_block_the_next(monkeypatch):
    """As in torch 2.11, a pool goes on recording when a capture fails, and a released one cannot be used again."""
    recording, spoiled, handles = set(), set(), count()

    @contextmanager
    def graph(graph, pool, **options):
        if pool in spoiled or recording:
            raise RuntimeError("already recording")
        recording.add(pool)
        spoiled.add(pool)
        yield
        recording.remove(pool)
        spoiled.remove(pool)

    def bad():
        if recording:
            raise RuntimeError("not permitted when stream is capturing")

    fakes = dict.fromkeys(("Stream", "stream", "current_stream"), lambda *args: nullcontext())
    fakes |= dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), lambda *args: 0)
    fakes |= {"graph": graph, "graph_pool_handle": handles.__next__, "CUDAGraph": lambda: SimpleNamespace(replay=int)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda index, pool: recording.remove(pool), raising=False)
    graphs = Graphs(CudaRecorder(torch.device("cuda", 0)))
    assert [graphs.run(*run) for run in [("bad", 1, bad)] * 2 + [("good", 1, int)] * 2] == [False] * 3 + [True]
    assert list(graphs.refused) == ["bad"] and gc.isenabled()


def test_a_replay_reads_new_values_from_the_same_tensors_and_nothing_new_from_python():
    ops, x, out = ReferenceOps(device=DEVICE), torch.ones(1, 2, device=DEVICE), torch.zeros(2, device=DEVICE)
    given = {"x": x, "scale": 2, "weights": ops.pack([torch.eye(2)], "float32")}
    graphs = Graphs.on(ops)

    def region():
        out.copy_(ops.linear(given["x"] * given["scale"], given["weights"])[0])

    assert [graphs.run("pass", 1, region) for _ in range(2)] == [False, True]
    x.fill_(5)
    given.update(x=torch.zeros(1, 2), scale=100, weights=None)
    assert graphs.run("pass", 1, region) and out.tolist() == [10, 10]


def test_a_region_that_reads_on_the_host_runs_eagerly_and_says_so_once(caplog):
    x, graphs = torch.zeros(1, device=DEVICE), Graphs.on(ReferenceOps(device=DEVICE))
    with caplog.at_level(logging.WARNING, "outrider"):
        replayed = [graphs.run("pass", size, lambda: x.fill_(int(x) + 1)) for size in (1, 1, 1, 2)]
    assert not any(replayed) and x == 4 and not len(graphs)
    assert list(graphs.refused) == ["pass"] and len(caplog.records) == 1


def test_a_seeded_cost_curve_is_a_staircase_through_the_measured_times():
    measured, model = {1: 6e-3, 2: 6e-3, 4: 6.1e-3, 32: 6.4e-3, 64: 7e-3, 128: 9e-3, 256: 15e-3}, CostModel()
    model.seed(measured, padded=True)
    seconds = dict(enumerate(model.seconds(BatchShape(1, 1, 0, 0), 299, 0), 1))
    assert [seconds[rows] for rows in measured] == pytest.approx(list(measured.values()), rel=0.1)
    assert seconds[33] == seconds[64] < seconds[65] and seconds[256] < seconds[257] < seconds[300]


def sizes_chosen(accepted, num_steps=600):
    """Rows are free up to 15 drafts and dear beyond, and a pass of the head costs a twentieth of a step."""
    sizer, step_costs, sizes = TreeSizer(8, 63), StepCosts([0.0] * 16 + [1.5] * 48, 1.0, 1.0), []
    sizer.record_time(1, 3, 0.2)
    for _ in range(num_steps):
        sizes.append(size := sizer.choose(step_costs, 1, 0, 63))
        if size is not None:
            path = [(depth, rank) for depth, rank in accepted if depth <= size.depth and rank <= size.num_nodes]
            sizer.record_acceptance(size.depth, size.num_nodes, path)
    return sizes[num_steps // 2 :]


def test_trees_are_as_deep_and_as_large_as_is_worthwhile():
    sizes = sizes_chosen([(1, 1), (2, 3), (3, 9), (4, 40)])
    assert sum(size.depth == 3 and 9 <= size.num_nodes <= 15 for size in sizes) > 0.8 * len(sizes)


def test_a_useless_head_is_paused_but_is_tried_again():
    sizes = sizes_chosen([])
    assert 0 < sum(size is not None for size in sizes) < 0.1 * len(sizes)
