"""Kernel sets that run in another process: under qemu, or on a software model of their instructions."""

import ctypes
import os
import shutil
import struct
import subprocess
from contextlib import suppress
from functools import partial

from torch import Tensor

from support.environment import ROOT, unavailable

SOURCES = ROOT / "tests" / "emulation"
CSRC = ROOT / "csrc"

_FLAGS = ["-std=c++17", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]


def _tool(name, package):
    return shutil.which(name) or unavailable(f"needs {name}, from the Debian package {package}")


def _compile(compiler, *arguments):
    result = subprocess.run([compiler, *_FLAGS, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def _runner_sources(name):
    header = f'-DOUTRIDER_ISA_HEADER="isa/{name.replace("-", "_")}.h"'
    sources = [CSRC / "kernel_set.cpp", CSRC / "team.cpp", SOURCES / "runner.cpp", SOURCES / "scratch.cpp"]
    return [f"-I{CSRC}", header, "-DOUTRIDER_SET=set", *sources]


def build_neon(folder):
    """The command that runs the NEON set, optimised as it ships, on one of the oldest processors that it supports."""
    compiler, qemu = _tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"), _tool("qemu-aarch64", "qemu-user")
    flags = ["-O2", "-ftree-vectorize", "-march=armv8.2-a+dotprod", "-static"]
    _compile(compiler, *flags, *_runner_sources("neon"), "-o", folder / "runner")
    return [qemu, "-cpu", "neoverse-n1", folder / "runner"]


def build_x86_model(name, folder):
    """The command that runs an AVX-512 or AMX set on the model, under sanitizers."""
    compiler, model = _tool("g++", "g++"), SOURCES / "x86_model"
    if "Free Software Foundation" not in subprocess.check_output([compiler, "--version"], text=True):
        unavailable("needs g++ to be GCC")
    _compile(compiler, "-O2", "-c", model / "instructions.cpp", "-o", folder / "instructions.o")
    flags = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{model}"]
    # These shorten the build.
    flags += ["--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"]
    _compile(compiler, *flags, *_runner_sources(name), folder / "instructions.o", "-o", folder / "runner")
    return [folder / "runner"]


class RemoteKernels(dict):
    """Maps a kernel's name to a function that calls it in runner.cpp. A crash fails one call, with the runner's log."""

    def __init__(self, command, log):
        super().__init__()
        self._command, self._log, self._process = command, log, None

    def __missing__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments):
        if self._process is None:
            self._start()
        request = [struct.pack("=16sQ", name.encode(), len(arguments)), *map(_encode, arguments)]
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
        for tensor, sent in zip(arguments, request[1:], strict=True):
            if not isinstance(tensor, Tensor):
                continue
            content = self._process.stdout.read(_span(tensor))
            if len(content) < _span(tensor):
                raise RuntimeError(f"{name} ended the runner with status {self.close()}\n{self._log.read_text()}")
            if not sent.endswith(content):  # An input may share its memory with the output.
                ctypes.memmove(tensor.data_ptr(), content, len(content))

    def _start(self):
        environment = os.environ | {"OMP_WAIT_POLICY": "passive", "ASAN_OPTIONS": "detect_leaks=0"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )

    def close(self):
        process, self._process = self._process, None
        if process is None:
            return None
        process.communicate()
        return process.returncode


def _span(tensor):
    """The bytes from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _encode(argument):
    """The same word as csrc/bindings.cpp makes, and a buffer's size and content."""
    if isinstance(argument, Tensor):
        return struct.pack("=Qq", 0, _span(argument)) + ctypes.string_at(argument.data_ptr(), _span(argument))
    if isinstance(argument, float):
        return struct.pack("=dq", argument, -1)
    return struct.pack("=Qq", (argument or 0) % 2**64, -1)
