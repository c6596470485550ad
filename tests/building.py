"""What the tests that run the build share."""

import os
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPTS = sysconfig.get_path("scripts")


def build_tools_path():
    """A PATH that has the test extra's CMake and Ninja, even if the environment is not activated."""
    return os.pathsep.join([SCRIPTS, os.environ["PATH"]])
