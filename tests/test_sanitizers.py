"""Builds the module with AddressSanitizer and UBSan, and runs the tests of the C++ on it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.environment import ROOT, build_tools_path, unavailable

from outrider.ops import kernel_sets
from outrider.ops.interface import WEIGHT_TYPES

# avx-vnni has the vectors of avx2 and the product of avx512-vnni, so beside both it would only lengthen the build.
# avx512-bf16 is the code of avx512-vnni with one more matmul, so the kernel tests leave that set out beside it.
COVERED_BY = {"avx-vnni": "avx512-vnni", "avx512-vnni": "avx512-bf16"}
SETS = [name for name in kernel_sets() if COVERED_BY.get(name) not in kernel_sets()]
FASTEST = next(iter(kernel_sets()))  # ops/test_kernels.py runs on every set; whole generations are too slow for that
TESTS = [
    "support/sanitized.py",
    "ops/test_kernels.py",
    "drafters/test_lookup.py",
    *(f"engine/test_exactness.py::test_each_kernel_set_and_weight_type[{FASTEST}-{name}]" for name in WEIGHT_TYPES),
    f"engine/test_exactness.py::test_a_sliding_window_follows_depth_and_not_slot[{FASTEST}-8]",
    "engine/test_exactness.py::test_the_largest_tree_over_a_long_context",
    "engine/test_exactness.py::test_the_number_of_threads_changes_no_bit",
    "drafters/test_learned_drafters.py::test_lookup_lets_one_pass_of_a_draft_model_advance_several_levels",
    "drafters/test_learned_drafters.py::test_padded_vocabularies_work_either_way",
]
STATISTICAL = "test_samples_fit_the_exact_distribution"  # slow, and it reaches no new code

pytestmark = pytest.mark.slow


def run(*command, **environment):
    result = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = result.stdout.decode(errors="replace")
    if result.returncode:
        pytest.fail(output, pytrace=False)
    return output.strip()


def runtime(name):
    path = Path(run("g++", f"-print-file-name={name}"))
    return str(path) if path.is_absolute() else unavailable(f"needs GCC's {name}")


def build(folder):
    import nanobind

    options = {
        "CMAKE_CXX_COMPILER": "g++",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
        "OUTRIDER_SANITIZE": "ON",
        "OUTRIDER_KERNEL_SETS": ";".join(SETS),
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *defines, PATH=build_tools_path())
    run("cmake", "--build", folder, PATH=build_tools_path())
    [module] = folder.glob("_native*.so")
    return module


def run_tests(module, folder):
    return run(
        *(sys.executable, "-m", "pytest", "-p", "support.sanitized", "-p", "no:cacheprovider", f"--basetemp={folder}"),
        "--capture=sys",  # a report goes straight to the descriptor, and would die with the process if captured
        *("--verbose", "-k", f"not {STATISTICAL}", *TESTS),
        OUTRIDER_SANITIZED_MODULE=str(module),
        # Python does not link the C++ library, and AddressSanitizer must find it at the start to follow exceptions.
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:handle_abort=1:malloc_context_size=2",
        UBSAN_OPTIONS="print_stacktrace=1",
        OMP_WAIT_POLICY="passive",
        PYTEST_ADDOPTS="",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime as Linux does")
@pytest.mark.skipif(not os.environ.get("OUTRIDER_TEST_ALL"), reason="compiles for minutes; set OUTRIDER_TEST_ALL=1")
def test_the_kernels_and_the_lookup_drafters_pass_under_sanitizers(tmp_path):
    output = run_tests(build(tmp_path / "build"), tmp_path / "tests")
    for name in SETS:
        assert f"test_threads_change_no_bit[{name}] PASSED" in output
