"""The planner on simulated machines. No clock is read: each step is given the time that the machine would take."""

import random

import numpy as np
import pytest

from outrider.batch import Tree
from outrider.engine.planner import (
    AdaptivePlanner,
    BatchShape,
    CostModel,
    ExplorationSchedule,
    FixedPlanner,
    Plan,
    StepTime,
)
from outrider.interfaces import ExpertUse

CONTEXT = 300
ONE_ROW = BatchShape(1, 1, CONTEXT, CONTEXT)


def machine(knee):
    """Seconds for a pass: bound by memory up to `knee` rows, and by arithmetic beyond."""
    return lambda rows: 0.05 * (1 + (rows / knee) ** 4) ** 0.25


def chain(num_drafts, prob):
    return Tree(list(range(num_drafts + 1)), list(range(-1, num_drafts)), [prob] * (num_drafts + 1))


def simulate(planner, seconds, accepted, *, claimed=None, steps=300, requests=1, draft_seconds=0.0):
    """Each draft of a chain is right with probability `accepted`. Returns the gain and the drafting rate."""
    chance, tokens, elapsed, num_drafted = random.Random(0), 0, 0.0, 0
    for _ in range(steps):
        plain = BatchShape(requests, requests, requests * CONTEXT, requests * CONTEXT)
        budget, rows = planner.budget(plain, [CONTEXT] * requests, 512 - requests), requests
        plan, new_tokens = Plan(), []
        tokens += requests
        if budget:
            num_drafted += 1
            proposals = [chain(budget.max_nodes, claimed or accepted)] * requests
            plan = planner.plan(plain, budget, proposals, 512 - requests)
            for tree in plan.trees:
                drafts, right = len(tree) - 1, 0
                while chance.random() < accepted:
                    right += 1
                rows, tokens = rows + drafts, tokens + min(right, drafts)
                new_tokens.append([*range(1, min(right, drafts) + 1), drafts + 1 if right > drafts else -1])
        took = seconds(rows) * (3 if chance.random() < 0.02 else 1) * chance.lognormvariate(0, 0.03)
        shape = BatchShape(rows, requests, plain.context, rows * CONTEXT)
        planner.observe(plan, new_tokens, StepTime(shape, took, draft_seconds if budget else 0.0, 0.0))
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


def test_a_useless_overconfident_drafter_costs_almost_nothing():
    gain, rate = simulate(AdaptivePlanner(), machine(4), 0, claimed=0.9, draft_seconds=0.01, steps=1500)
    assert gain > 0.97 and 0 < rate < 0.2


def test_an_underconfident_drafter_is_used_to_the_full():
    honest, _ = simulate(AdaptivePlanner(), machine(12), 0.8)
    modest, _ = simulate(AdaptivePlanner(), machine(12), 0.8, claimed=0.2)
    assert modest > 0.9 * honest > 2.5


def test_a_perfect_drafter_that_costs_more_than_it_saves_is_paused():
    gain, rate = simulate(AdaptivePlanner(), machine(1), 0.9, draft_seconds=0.05, steps=1500)
    assert gain > 0.93 and rate < 0.05


def test_drafting_resumes_when_it_saves_time_again():
    planner = AdaptivePlanner()
    simulate(planner, machine(12), 0, claimed=0.7, draft_seconds=0.002, steps=600)
    gain, rate = simulate(planner, machine(12), 0.8, claimed=0.7, draft_seconds=0.002, steps=200)
    assert gain > 2.5 and rate > 0.7


@pytest.mark.parametrize(("requests", "least"), [(1, 1.3), (4, 1.05)])
def test_drafts_are_verified_again_soon_after_a_busy_spell(requests, least):
    gains, options = [], {"requests": requests, "draft_seconds": 0.0005}
    for steps in range(30, 40):
        planner = AdaptivePlanner()
        simulate(planner, lambda rows: 0.005 + 0.007 * rows, 0.4, steps=steps, **options)
        gains.append(simulate(planner, lambda rows: machine(12)(rows) / 4, 0.4, steps=300, **options)[0])
    assert min(gains) > least


def test_an_interruption_hardly_changes_the_predicted_time():
    model = CostModel()
    for rows, delay in [(rows, 1) for rows in (1, 2, 4, 8) * 10] + [(4, 10)]:
        model.observe(BatchShape(rows, 1, CONTEXT, rows * CONTEXT), delay * machine(6)(rows))
    assert np.mean([model.seconds(ONE_ROW, 3, CONTEXT)[3] for _ in range(50)]) < 1.2 * machine(6)(4)


def test_exploration_lasts_until_a_draft_is_verified_and_lowers_only_the_first_rows():
    schedule, costs = ExplorationSchedule(), np.arange(6.0)
    assert schedule.adjust(costs).tolist() == costs.tolist()
    for _ in range(100):
        schedule.observe(0)
    assert np.diff(schedule.adjust(costs)).tolist() == [0.25, 0.25, 0.25, 1, 1]
    schedule.observe(1)
    assert not schedule.is_active


def test_a_batch_that_is_bound_by_arithmetic_is_not_slowed():
    gain, _ = simulate(AdaptivePlanner(), machine(6), 0.5, requests=32, draft_seconds=0.003)
    assert gain > 0.97


def test_padded_warm_up_times_make_a_staircase_whose_steps_are_filled():
    planner = AdaptivePlanner()
    planner.seed({1: 0.010, 8: 0.011, 16: 0.020, 64: 0.080}, padded=True)
    budget = planner.budget(ONE_ROW, [CONTEXT], 63)
    times = budget.costs.relative_times
    assert times[7] == pytest.approx(times[1], rel=0.01) and times[8] > 1.5 * times[7]
    assert planner.plan(ONE_ROW, budget, [chain(63, 0.7)], 63).num_drafts == 7


def test_a_plan_does_not_depend_on_other_plans_in_flight():
    planner, wide = AdaptivePlanner(), BatchShape(8, 8, 8 * CONTEXT, 8 * CONTEXT)
    budget = planner.budget(ONE_ROW, [CONTEXT], 63)
    alone = planner.plan(ONE_ROW, budget, [chain(20, 0.8)], 63)
    other = planner.plan(wide, planner.budget(wide, [CONTEXT] * 8, 4), [chain(20, 0.8)] * 8, 4)
    assert planner.plan(ONE_ROW, budget, [chain(20, 0.8)], 63) == alone
    assert other.num_drafts <= 4 < alone.num_drafts


@pytest.mark.parametrize(("tokens", "justified", "paused"), [(0, 0, True), (0, 0.05, False), (3, 0, False)])
def test_drafts_grown_on_a_gpu_and_justified_time_keep_the_drafter_running(tokens, justified, paused):
    planner = AdaptivePlanner()
    for _ in range(10):
        if (budget := planner.budget(ONE_ROW, [CONTEXT], 3)) is None:
            break
        empty = planner.plan(ONE_ROW, budget, [chain(0, 1.0)], 3)
        planner.observe(empty.add_drafts(4, tokens), [[]], StepTime(None, 0.05, 0.05, justified))
        assert empty.num_drafts == 0
    assert (budget is None) == paused


def test_a_fixed_shape_is_cut_to_the_free_rows():
    planner, shape = FixedPlanner(((0,), (0, 0), (0, 0, 0))), BatchShape(3, 3, 0, 0)
    plan = planner.plan(shape, planner.budget(shape, [0] * 3, 4), [chain(3, 0.1)] * 3, 4)
    assert [len(tree) - 1 for tree in plan.trees] == [3, 1, 0]


def test_a_tree_is_priced_by_the_experts_that_it_touches():
    def touched(rows):
        return 64 * (1 - (1 - 4 / 64) ** rows**0.6)

    def seconds(num_experts):
        return 0.01 * (0.3 + 0.7 * num_experts / 4)

    model = CostModel(ExpertUse(64, 4, 0.7, 1, None))
    for rows in [1, 2, 1, 3] * 40:
        model.observe(BatchShape(rows, 1, 0, 0), seconds(touched(rows)), touched(rows))
    times = np.median([model.seconds(BatchShape(1, 1, 0, 0), 5, 0) for _ in range(50)], axis=0)
    assert times[5] / times[0] == pytest.approx(seconds(touched(6)) / seconds(4), rel=0.1)  # a size that it never ran
