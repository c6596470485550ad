"""When a learned drafter gets a pass, on made-up times. No clock is read."""

import pytest

from outrider.ops.native import core

PLAIN_SECONDS, TOKENS_PER_SECOND = 0.1, 20


def simulate(controller, gains, pass_seconds, steps=2000, backlog=0):
    """Passes a step and the share of time that they take, if a step's k-th pass adds `gains[k]` tokens."""
    passes = seconds = 0
    for _ in range(steps):
        controller.start_step(PLAIN_SECONDS, TOKENS_PER_SECOND, 1)
        for pass_index, gain in enumerate(gains):
            mass, rows = 0.5**pass_index, 0 if pass_index else backlog
            if not controller.allows(pass_index, mass, 1, rows, 32):
                break
            if rows:
                controller.record_backlog(rows, rows * pass_seconds / 12)
            controller.record_pass(pass_index, mass, gain, 1, pass_seconds)
            passes, seconds = passes + 1, seconds + pass_seconds * (1 + rows / 12)
    return passes / steps, seconds / steps / PLAIN_SECONDS


@pytest.mark.parametrize(("pass_seconds", "depth"), [(0.002, 4), (0.007, 3), (0.014, 2), (0.03, 1)])
def test_a_cheaper_drafter_goes_deeper(pass_seconds, depth):
    passes, _ = simulate(controller := core.DepthController(0.1), [0.8, 0.4, 0.2, 0.1], pass_seconds)
    assert depth <= passes < depth + 0.6 and controller.is_useful


def test_a_useless_drafter_is_paused_and_resumes_when_it_helps():
    passes, share = simulate(controller := core.DepthController(0.1), [0.0, 0.0], 0.01)
    assert 0 < share < 0.02 and passes < 0.2 and not controller.is_useful
    passes, _ = simulate(controller, [0.8], 0.01, steps=300)
    assert passes > 0.7 and controller.is_useful


def test_a_first_step_that_knows_nothing_of_the_machine_leaves_no_mark():
    controller = core.DepthController(0.3)
    controller.start_step(100.0, 1.5, 1)
    assert simulate(controller, [0.8], 0.01, steps=20)[0] == 1


def test_little_is_staked_on_catching_up_however_good_the_drafter_looks():
    def allows(backlog):
        controller = core.DepthController(0.1)
        controller.start_step(PLAIN_SECONDS, TOKENS_PER_SECOND, 1)
        return controller.allows(0, 5.0, 1, backlog, 32)

    assert allows(500) and not allows(2000)


def test_a_drafter_larger_than_its_target_does_not_even_read_the_prompt():
    controller = core.DepthController(4.0)
    assert not controller.is_useful and simulate(controller, [0.9], 0.4, backlog=300) == (0, 0)
    _, share = simulate(controller, [0.9], 0.4, steps=50_000, backlog=300)
    assert 0 < share < 0.015


def test_a_first_pass_that_compiled_kernels_is_forgiven():
    controller = core.DepthController(0.1)
    controller.start_step(PLAIN_SECONDS, TOKENS_PER_SECOND, 1)
    controller.record_backlog(100, 30.0)
    controller.record_pass(0, 1.0, 0.8, 1, 30.0)
    assert simulate(controller, [0.8], 0.01, steps=200)[0] > 0.9
