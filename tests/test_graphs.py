"""The stand-in for CUDA graphs must be as strict as they are, or the tests that rest on it prove nothing."""

import logging

import numpy as np
import pytest
import torch

from outrider import SamplingParams
from outrider.engine.cost import CostModel, Load
from outrider.engine.sizer import Sizer
from outrider.graphs import Graphs
from outrider.graphs.stand_in import HostAccessError, StandIn
from outrider.ops.reference import ReferenceOps
from outrider.protocols import Market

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
        StandIn(ops).capture(lambda: HOST_ACCESSES[name](x, ops))
    HOST_ACCESSES[name](x, ops)


def test_a_replay_reads_new_values_from_the_same_tensors_and_nothing_new_from_python():
    ops, x, out = ReferenceOps(), torch.ones(1, 2), torch.zeros(2)
    given = {"x": x, "scale": 2, "weights": ops.pack([torch.eye(2)], "float32")}
    graphs = Graphs.on(ops)

    def region():
        out.copy_(ops.linear(given["x"] * given["scale"], given["weights"])[0])

    assert [graphs.run("pass", 1, region) for _ in range(2)] == [False, True]
    x.fill_(5)
    given.update(x=torch.zeros(1, 2), scale=100, weights=None)
    assert graphs.run("pass", 1, region) and out.tolist() == [10, 10]


def test_a_region_that_reads_on_the_host_runs_eagerly_and_says_so_once(caplog):
    x, graphs = torch.zeros(1), Graphs.on(ReferenceOps())
    with caplog.at_level(logging.WARNING, "outrider"):
        replayed = [graphs.run("pass", size, lambda: x.fill_(int(x) + 1)) for size in (1, 1, 1, 2)]
    assert not any(replayed) and x == 4 and not len(graphs)
    assert list(graphs.refused) == ["pass"] and len(caplog.records) == 1


def test_a_seeded_cost_curve_is_a_staircase_through_the_measured_times():
    measured, model = {1: 6e-3, 2: 6e-3, 4: 6.1e-3, 32: 6.4e-3, 64: 7e-3, 128: 9e-3, 256: 15e-3}, CostModel()
    model.seed(measured, padded=True)
    seconds = dict(enumerate(model.seconds(Load(1, 1, 0, 0), 299, 0), 1))
    assert [seconds[rows] for rows in measured] == pytest.approx(list(measured.values()), rel=0.1)
    assert seconds[33] == seconds[64] < seconds[65] and seconds[256] < seconds[257] < seconds[300]


def sizes_chosen(accepted, num_steps=600):
    """Rows are free up to 15 drafts and dear beyond, and a pass of the head costs a twentieth of a step."""
    sizer, market, sizes = Sizer(8, 63), Market([0.0] * 16 + [1.5] * 48, 1.0, 1.0), []
    sizer.charge(1, 3, 0.2)
    for _ in range(num_steps):
        sizes.append(size := sizer.choose(market, 1, 0, 63))
        if size is not None:
            path = [(depth, rank) for depth, rank in accepted if depth <= size.depth and rank <= size.num_nodes]
            sizer.score(size.depth, size.num_nodes, path)
    return sizes[num_steps // 2 :]


def test_trees_are_as_deep_and_as_large_as_pays():
    sizes = sizes_chosen([(1, 1), (2, 3), (3, 9), (4, 40)])
    assert sum(size.depth == 3 and 9 <= size.num_nodes <= 15 for size in sizes) > 0.8 * len(sizes)


def test_a_useless_head_rests_but_is_tried_again():
    sizes = sizes_chosen([])
    assert 0 < sum(size is not None for size in sizes) < 0.1 * len(sizes)
