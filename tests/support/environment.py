"""What tests need of the checkout and the machine."""

import os
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sysconfig.get_path("scripts")


def build_tools_path():
    """A PATH that has the test extra's CMake and Ninja, even if the environment is not activated."""
    return os.pathsep.join([SCRIPTS, os.environ["PATH"]])


def unavailable(reason):
    """Skip, except in CI, where everything must run."""
    if os.environ.get("OUTRIDER_TEST_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def use_back_end(patch, name):
    """Set OUTRIDER_OPS. Only the CPU back end has kernel sets, so one that the test run has chosen is dropped."""
    patch.setenv("OUTRIDER_OPS", name)
    if name != "cpu":
        patch.delenv("OUTRIDER_ISA", raising=False)
