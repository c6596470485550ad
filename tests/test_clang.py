"""Builds the module with Clang, the compiler of every Mac, and runs a few tests of the kernels on it."""

import os
import shutil
import subprocess
import sys

import pytest
from support.environment import ROOT, build_tools_path, unavailable

# A compiler that fuses or reorders arithmetic on its own would fail the tests of bits.
CHOSEN = "self_check or threads_change_no_bit or same_bits_among or parallel_region"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the installed module is Clang's"),
    pytest.mark.skipif(not os.environ.get("OUTRIDER_TEST_ALL"), reason="compiles; set OUTRIDER_TEST_ALL=1"),
]


def run(*command, **environment):
    environment = os.environ | {"PATH": build_tools_path()} | environment
    result = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_clang_build_shares_torchs_threads_and_keeps_the_bits(tmp_path):
    import nanobind

    if not shutil.which("clang++"):
        unavailable("needs clang++")
    # With no build type only the kernels are optimised, which shortens the build.
    options = {
        "CMAKE_CXX_COMPILER": "clang++",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
        "OUTRIDER_KERNEL_SETS": "portable",
    }
    run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *(f"-D{name}={value}" for name, value in options.items()))
    run("cmake", "--build", tmp_path)
    [module] = tmp_path.glob("_native*.so")
    output = run(
        *(sys.executable, "-m", "pytest", "-p", "support.other_build", "-p", "no:cacheprovider", "--verbose"),
        *("-k", CHOSEN, "ops/test_kernels.py", "ops/test_tapes.py"),
        OUTRIDER_OTHER_MODULE=str(module),
        PYTEST_ADDOPTS="",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert "test_threads_change_no_bit[portable] PASSED" in output and "SKIPPED" not in output
