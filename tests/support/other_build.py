"""A pytest plugin that puts the module named by OUTRIDER_OTHER_MODULE in place of the installed one."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import torch  # noqa: F401  (its OpenMP runtime must be loaded first)


def _openmp_runtimes():
    files = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return {file for file in files if Path(file).name.startswith(("libgomp", "libomp", "libiomp"))}


def pytest_configure():
    before = _openmp_runtimes()
    spec = spec_from_file_location("outrider._native", os.environ["OUTRIDER_OTHER_MODULE"])
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    assert len(before) == 1 and _openmp_runtimes() == before, f"a second OpenMP runtime: {_openmp_runtimes()}"
