"""The checks of test_kernels.py, on the kernel sets that this machine cannot run."""

from contextlib import closing

import pytest
from support.block_checks import TestBlockTypes  # noqa: F401
from support.emulator import RemoteKernels, build_neon, build_x86_model
from support.kernel_checks import (  # noqa: F401
    TestAttention,
    TestCache,
    TestLinear,
    TestLongContexts,
    TestSampling,
    TestTopTokens,
    repeatable,
)
from support.layer_checks import TestExperts, TestRecurrent, TestRowwise  # noqa: F401

from outrider.ops import kernel_sets
from outrider.ops.cpu import CpuOps

pytestmark = pytest.mark.slow

EMULATED = [name for name in ("neon", "amx", "avx512-vnni", "avx512-bw") if name not in kernel_sets()]


@pytest.fixture(scope="module", params=EMULATED)
def ops(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp(name)
    command = build_neon(folder) if name == "neon" else build_x86_model(name, folder)
    with closing(RemoteKernels(command, folder / "log")) as kernels:
        yield CpuOps(name, kernels)
