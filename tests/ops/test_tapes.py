"""A tape stores raw addresses, so everything that it points at must stay alive."""

import weakref
from functools import partial

import pytest
import torch

from outrider.ops import Norm, kernel_sets
from outrider.ops.cpu import MAX_ROWS, CpuOps
from outrider.ops.native import core

WIDTH = 64


@pytest.fixture
def ops():
    return CpuOps("portable", kernel_sets()["portable"])


@pytest.fixture
def layer(ops):
    return ops.pack([torch.randn(WIDTH, WIDTH)], "float32")


@pytest.mark.parametrize("source", ["norm", "rope_angles", "a temporary"])
def test_a_tape_keeps_alive_what_it_points_at(ops, layer, source):
    norm, frequencies = Norm(torch.randn(WIDTH), 1e-6), torch.rand(WIDTH // 2)
    tapes, made = {}, []

    def run(x, positions):
        rows = {
            "norm": lambda: ops.norm(x, norm),
            "rope_angles": lambda: ops.rope_angles(positions, frequencies, 1.0),
            "a temporary": lambda: torch.ones(3, WIDTH),
        }[source]()
        made.append(weakref.ref(rows))
        return ops.linear(rows, layer, add_to=x)

    for start in range(3):
        x, positions = torch.randn(3, WIDTH), torch.arange(start, start + 3, dtype=torch.int32)
        before = x.clone()
        result = ops.replay(tapes, "key", lambda: run(x, positions), (x, positions))  # noqa: B023
        assert made[0]() is not None
        assert torch.equal(result, run(before, positions))
    assert len(made) == 4  # one recording and three plain runs
    tapes.clear()
    assert made[0]() is None


def test_a_view_of_an_input_is_refused(ops, layer):
    x, other, tapes = torch.randn(3, WIDTH), torch.randn(6, WIDTH), {}
    with pytest.raises(AssertionError, match="view of an input"):
        ops.replay(tapes, "key", lambda: ops.linear(other[3:], layer, add_to=x), (x, other))
    assert not tapes


def test_a_result_too_large_for_the_workspace_gets_memory_of_its_own(ops, layer):
    x, tall = torch.randn(3, WIDTH), torch.randn(MAX_ROWS + 1, WIDTH)
    expected = x + ops.linear(ops.linear(tall, layer)[-3:], layer)
    result = ops.replay({}, "key", lambda: ops.linear(ops.linear(tall, layer)[-3:], layer, add_to=x), (x,))
    torch.testing.assert_close(result, expected)


def test_layers_share_the_workspace(ops, layer):
    x, addresses = torch.randn(3, WIDTH), set()

    def run():
        for _ in range(10):
            addresses.add((inner := ops.linear(x, layer)).data_ptr())
            ops.linear(inner, layer, add_to=x)
        return x

    ops.replay({}, "key", run, (x,))
    assert len(addresses) <= 2


def test_a_replay_opens_one_parallel_region_and_gives_the_same_bits(ops, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    wide, start, tapes, results, regions = (
        ops.pack([torch.randn(512, 512) / 30], "float32"),
        torch.randn(3, 512),
        {},
        [],
        [],
    )

    def run(x):
        for _ in range(10):
            ops.linear(ops.linear(x, wide), wide, add_to=x)
        return x

    for x in (start.clone(), start.clone()):
        before = core.num_regions()
        results.append(ops.replay(tapes, "key", partial(run, x), (x,)))
        regions.append(core.num_regions() - before)
    assert regions == [20, 1] and torch.equal(*results)
