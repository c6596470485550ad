"""What the sdist and the installed package hold, and what the build says when it lacks a tool."""

import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from support.environment import ROOT, SCRIPTS, build_tools_path

import outrider

pytestmark = pytest.mark.slow


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so")]
    return {path.relative_to(folder).as_posix() for path in paths}


def run_backend(hook, folder, settings=None, **environment):
    """Calls the build as pip does."""
    code = f"from scikit_build_core import build; build.{hook}({str(folder)!r}, {settings!r})"
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def complaint_of(result):
    assert result.returncode != 0
    return " ".join((result.stdout + result.stderr).split())


def test_the_sdist_has_all_the_source_and_nothing_built_or_trained(tmp_path):
    result = run_backend("build_sdist", tmp_path)
    assert result.returncode == 0, result.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {f"{top}/{name}" for top in ("csrc", "src") for name in files_in(ROOT / top)} <= names
    assert {name.partition("/")[0] for name in names} == {
        *("csrc", "docs", "scripts", "src", "tests"),
        *(".gitignore", "CMakeLists.txt", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"),
    }
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


def test_without_a_compiler_the_build_says_how_to_get_one(tmp_path):
    complaint = complaint_of(run_backend("build_wheel", tmp_path, PATH=SCRIPTS, CXX="g++"))
    assert "Outrider needs a C++ compiler" in complaint and "apt install g++" in complaint


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Python_INCLUDE_DIR", "/nowhere", "Outrider needs the headers of Python"),
        ("CMAKE_SYSTEM_NAME", "Windows", "cannot be built with MSVC, MinGW or Cygwin"),
        ("OUTRIDER_KERNEL_SETS", "avx3", "OUTRIDER_KERNEL_SETS names avx3"),
    ],
)
def test_other_obstacles_are_named(tmp_path, name, value, message):
    result = run_backend("build_wheel", tmp_path, {f"cmake.define.{name}": value}, PATH=build_tools_path())
    assert message in complaint_of(result)


class TestInstalled:
    """In CI and under cibuildwheel, `outrider` comes from a wheel."""

    def test_it_has_every_file_of_the_source_and_no_other(self):
        assert files_in(Path(outrider.__file__).parent) == files_in(ROOT / "src" / "outrider")

    def test_the_version_is_the_projects(self):
        assert outrider.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc; on macOS a second runtime aborts the process")
    def test_the_kernels_bring_no_second_openmp_runtime(self):
        code = (
            "import torch\n"
            "runtimes = lambda: {line.split()[-1] for line in open('/proc/self/maps') if '/libgomp' in line}\n"
            "before = runtimes()\n"
            "import outrider._native\n"
            "assert before and runtimes() == before, runtimes()"
        )
        subprocess.run([sys.executable, "-c", code], check=True)
