"""The planner on simulated machines. No clock is read: each step is charged the time that the machine would take."""

import random

import numpy as np
import pytest

from outrider.batch import Tree
from outrider.engine.planner import AdaptivePlanner, BatchShape, CostModel, ExplorationSchedule

CONTEXT = 300


def machine(knee):
    """Seconds for a pass: bound by memory up to `knee` rows, and by arithmetic beyond."""
    return lambda rows: 0.05 * (1 + (rows / knee) ** 4) ** 0.25


def simulate(planner, seconds, accepted, *, claimed=None, steps=300, requests=1, draft_seconds=0.0):
    """Each draft of a chain is right with probability `accepted`. Returns the gain and the drafting rate."""
    chance, tokens, elapsed, num_drafted = random.Random(0), 0, 0.0, 0
    for _ in range(steps):
        plain = BatchShape(requests, requests, requests * CONTEXT, requests * CONTEXT)
        budget, rows = planner.budget(plain, [CONTEXT] * requests, 512 - requests), requests
        tokens += requests
        if budget:
            num_drafted += 1
            size = 1 + budget.max_nodes
            offer = Tree(list(range(size)), list(range(-1, size - 1)), [claimed or accepted] * size)
            outcomes = []
            for tree in planner.choose([offer] * requests, 512 - requests):
                drafts, right = len(tree) - 1, 0
                while chance.random() < accepted:
                    right += 1
                rows, tokens = rows + drafts, tokens + min(right, drafts)
                outcomes.append((offer, [*range(1, min(right, drafts) + 1), drafts + 1 if right > drafts else -1]))
            planner.score(outcomes)
        took = seconds(rows) * (3 if chance.random() < 0.02 else 1) * chance.lognormvariate(0, 0.03)
        planner.charge(
            BatchShape(rows, requests, plain.context, rows * CONTEXT), took, draft_seconds if budget else 0.0
        )
        elapsed += seconds(rows) + (draft_seconds if budget else 0.0)
    return tokens / elapsed / (requests / seconds(requests)), num_drafted / steps


@pytest.mark.parametrize("knee", [2, 6, 12, 40])
@pytest.mark.parametrize("accepted", [0.4, 0.85])
def test_it_comes_close_to_the_best_fixed_length_on_any_machine(knee, accepted):
    best = max(
        (1 - accepted ** (drafts + 1)) / (1 - accepted) / machine(knee)(1 + drafts) * machine(knee)(1)
        for drafts in range(64)
    )
    gain, _ = simulate(AdaptivePlanner(), machine(knee), accepted, steps=1500)
    assert gain > 0.93 * best


def test_a_drafter_that_boasts_and_never_delivers_costs_almost_nothing():
    gain, rate = simulate(AdaptivePlanner(), machine(4), 0, claimed=0.9, draft_seconds=0.01, steps=1500)
    assert gain > 0.97 and 0 < rate < 0.2


def test_a_modest_drafter_is_used_to_the_full():
    honest, _ = simulate(AdaptivePlanner(), machine(12), 0.8)
    modest, _ = simulate(AdaptivePlanner(), machine(12), 0.8, claimed=0.2)
    assert modest > 0.9 * honest > 2.5


def test_a_perfect_drafter_that_costs_more_than_it_saves_is_paused():
    gain, rate = simulate(AdaptivePlanner(), machine(1), 0.9, draft_seconds=0.05, steps=1500)
    assert gain > 0.95 and rate < 0.05


def test_drafting_resumes_when_it_pays_again():
    planner = AdaptivePlanner()
    simulate(planner, machine(12), 0, claimed=0.7, draft_seconds=0.002, steps=600)
    gain, rate = simulate(planner, machine(12), 0.8, claimed=0.7, draft_seconds=0.002, steps=200)
    assert gain > 2.5 and rate > 0.7


@pytest.mark.parametrize(("requests", "least"), [(1, 1.3), (4, 1.1)])
def test_rows_are_bought_again_soon_after_a_busy_spell(requests, least):
    gains, options = [], {"requests": requests, "draft_seconds": 0.0005}
    for steps in range(30, 40):
        planner = AdaptivePlanner()
        simulate(planner, lambda rows: 0.005 + 0.007 * rows, 0.4, steps=steps, **options)
        gains.append(simulate(planner, lambda rows: machine(12)(rows) / 4, 0.4, steps=300, **options)[0])
    assert min(gains) > least


def test_an_early_interruption_does_not_bend_the_curve():
    """A curve that rises before two rows, and so hardly after, would keep the planner on four."""
    cost = CostModel()
    for rows, delay in [(rows, 1) for rows in (4, 1, 1, 5, 4, 6, 8, 4)] + [(2, 3)]:
        cost.observe(BatchShape(rows, 1, CONTEXT, rows * CONTEXT), delay * machine(2)(rows))
    one, two, _, four = np.mean(
        [cost.seconds(BatchShape(1, 1, CONTEXT, CONTEXT), 3, CONTEXT) for _ in range(50)], axis=0
    )
    assert two / one < four / two * 1.1


def test_a_sale_waits_for_a_buyer_and_reduces_only_the_first_rows():
    sales, costs = ExplorationSchedule(), np.arange(6.0)
    assert sales.reduced(costs).tolist() == costs.tolist()
    for _ in range(100):
        sales.note(0)
    assert np.diff(sales.reduced(costs)).tolist() == [0.25, 0.25, 0.25, 1, 1]
    sales.note(1)
    assert not sales.is_open


def test_a_batch_that_is_bound_by_arithmetic_is_not_slowed():
    gain, _ = simulate(AdaptivePlanner(), machine(6), 0.5, requests=32, draft_seconds=0.003)
    assert gain > 0.97
