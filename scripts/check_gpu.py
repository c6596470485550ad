"""Build Outrider, run its GPU tests and benchmark it, in under 10 minutes and with no network.

    python scripts/check_gpu.py --prepare   # on a connected machine: gathers small wheels in .wheels/
    python scripts/check_gpu.py             # on the GPU machine, which has torch, Triton, Transformers and CMake

Nothing is installed outside build/gpu. The exit status is 1 if a stage fails or runs out of time, and not if a speed
target is missed.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What one stage leaves, the next may use.
SECONDS = {"build": 80, "tests": 220, "engine": 130, "baseline": 40, "readme": 110}
GPU_TESTS = (
    "cuda/test_triton_kernels.py",
    "cuda/test_graphs.py",
    "cuda/test_triton_generation.py",
    "cuda/test_graph_runner.py",
    "cuda/test_cuda_features.py",
)

_LARGE = {"torch", "transformers", "numpy", "pyarrow", "huggingface-hub", "tokenizers", "safetensors"}
_UNSET = ("OUTRIDER_OPS", "OUTRIDER_ISA", "TRITON_INTERPRET")
_BUILD_TOOLS = {"scikit-build-core", "nanobind"}
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")


def prepare(wheels: Path, python: str, machine: str) -> int:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"], "ninja", "pytest-xdist"]
    small = [line for line in wanted if re.split(r"[<>=\[; ]", line)[0] not in _LARGE]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    command = [*_PIP, "download", "--only-binary=:all:", f"--python-version={python}", f"--dest={wheels}", *small]
    for old in wheels.glob("*.whl"):  # two versions of one would stop the installation
        old.unlink()
    status = subprocess.call([*command, *(f"--platform={tag}_{machine}" for tag in tags)])
    sizes = [wheel.stat().st_size for wheel in wheels.glob("*.whl")]
    print(f"{wheels} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB; copy it along with the source")
    return status


def needed(wheels: Path) -> list[Path]:
    """The build tools, and whatever this Python lacks."""
    have = {_canonical(one.name) for one in metadata.distributions() if one.name} - _BUILD_TOOLS
    return [wheel for wheel in sorted(wheels.glob("*.whl")) if _canonical(wheel.name.split("-")[0]) not in have]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def run(command: list[object], deadline: float, environment: dict[str, str]) -> str:
    """Returns "ok", "failed" or "out of time". No child outlives it."""
    process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def commands(stage: str, options: argparse.Namespace) -> list[list[object]]:
    site = options.work / "site"
    if stage == "build":
        install = [*_PIP, "install", "--no-index", "--no-deps", "--no-compile", "--upgrade"]
        wheels = needed(options.wheels)
        found = (
            [f"-Ccmake.define.nanobind_DIR={site}/nanobind/cmake"] if any("nanobind" in w.name for w in wheels) else []
        )
        own = [*install, f"--target={options.work / 'package'}", "--no-build-isolation", *found, ROOT]
        return [[*install, f"--target={site}", *wheels], own] if wheels else [own]
    if stage == "tests":
        files = [ROOT / "tests" / name for name in GPU_TESTS]
        parallel = util.find_spec("xdist") or (site / "xdist").is_dir()
        workers = ["-p", "xdist", "-n", min(os.cpu_count() or 1, 8)] if parallel and not options.tiny else []
        chosen = ["-k", "any_thread"] if options.tiny else []
        return [
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *workers, *chosen, *files]
        ]
    script = ROOT / "scripts" / "benchmark_gpu.py"
    return [[sys.executable, script, stage, options.work / "results.json", *["--tiny"] * options.tiny]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prepare", action="store_true", help="only gather the wheels")
    parser.add_argument("--python", default="3.12", help="with --prepare: the GPU machine's Python (3.12)")
    parser.add_argument("--machine", default="x86_64", help="with --prepare: its processor (x86_64)")
    parser.add_argument("--stages", nargs="+", choices=list(SECONDS), default=list(SECONDS))
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every time limit")
    parser.add_argument("--tiny", action="store_true", help="try the script itself, on the CPU with a tiny model")
    parser.add_argument("--wheels", type=lambda text: Path(text).resolve(), default=ROOT / ".wheels")
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), default=ROOT / "build" / "gpu")
    options = parser.parse_args()
    if options.prepare:
        return prepare(options.wheels, options.python, options.machine)

    started = deadline = time.monotonic()
    if not options.tiny and not shutil.which("nvidia-smi"):
        parser.error("nvidia-smi is not on the PATH, so there seems to be no GPU; --tiny tries the script on the CPU")
    options.work.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "OUTRIDER_CACHE": str(options.work / "cache")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's own plugins could fail, or only slow the start
    environment.setdefault("OMP_NUM_THREADS", "2")
    for name, folders in (("PYTHONPATH", ("package", "site")), ("PATH", ("site/bin",))):
        paths = [*(str(options.work / folder) for folder in folders), os.environ.get(name)]
        environment[name] = os.pathsep.join(filter(None, paths))
    outcomes = {}
    for stage in (stage for stage in SECONDS if stage in options.stages):
        deadline += SECONDS[stage] * options.patience
        print(f"== {stage}, at {time.monotonic() - started:.0f} s, until {deadline - started:.0f} s", flush=True)
        results = (run(command, deadline, environment) for command in commands(stage, options))
        outcomes[stage] = next((result for result in results if result != "ok"), "ok")
        if outcomes.get("build", "ok") != "ok":
            print("Nothing was built. If a package is missing, run --prepare on a connected machine and bring .wheels/")
            break
    summary = ", ".join(f"{stage} {outcome}" for stage, outcome in outcomes.items())
    print(f"== after {time.monotonic() - started:.0f} s: {summary}")
    return int(any(outcome != "ok" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
