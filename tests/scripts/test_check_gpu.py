"""scripts/check_gpu.py in its tiny mode, since a mistake in it would otherwise show only on a GPU."""

import json
import os
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from support.environment import ROOT

SCRIPT = ROOT / "scripts" / "check_gpu.py"
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

pytestmark = pytest.mark.slow


def test_the_benchmark_judges_every_target(tmp_path):
    flags = ["--tiny", "--stages", "engine", "baseline", "readme", "--patience", "10", "--work", tmp_path]
    done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert done.returncode == 0 and "engine ok, baseline ok, readme ok" in done.stdout, done.stdout + done.stderr
    assert all(f"target {bound}:" in done.stdout for bound in ("at most 1.20", "at most 1.60", "at least 1.00"))
    results = json.loads((tmp_path / "results.json").read_text())
    assert (
        results["passes"][-1]["rows"] == 128 and results["eagle3_rows"] > 12 and "transformers_step_seconds" in results
    )
    assert results["readme"]["first"]["speed"].startswith("24 tokens, ")


def test_the_timed_command_is_the_readmes():
    benchmark = runpy.run_path(str(SCRIPT.with_name("benchmark_gpu.py")))
    prompt, *flags = benchmark["README_ARGUMENTS"]
    command = f'outrider generate {benchmark["README_MODEL"]} "{prompt}" {" ".join(flags)}\n'
    assert command in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_limits_add_up_to_under_ten_minutes_and_the_gpu_tests_exist():
    assert sum(script.SECONDS.values()) < 10 * 60
    assert all((ROOT / "tests" / name).is_file() for name in script.GPU_TESTS)


def test_a_stage_that_fails_or_overruns_says_so_and_leaves_no_process(tmp_path):
    assert (
        script.run(["sh", "-c", f"sleep 600 & echo $! > {tmp_path}/pid; exit 3"], time.monotonic() + 600, os.environ)
        == "failed"
    )
    with pytest.raises(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        for _ in range(1000):
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.01)
    assert script.run(["sleep", 600], time.monotonic(), os.environ) == "out of time"


def test_only_missing_wheels_and_the_build_tools_are_installed(tmp_path):
    for name in ("pytest", "not_installed", "scikit_build_core"):
        (tmp_path / f"{name}-1.0-py3-none-any.whl").touch()
    assert [wheel.name.split("-")[0] for wheel in script.needed(tmp_path)] == ["not_installed", "scikit_build_core"]
