"""The pytest plugin of test_sanitizers.py's run, and tests that show that the run can fail."""

import ctypes
import multiprocessing
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch

_GUARD = 1 << 16
_guarded = []  # never unmapped, since the poison would pass to the next owner of the address


def pytest_configure():
    spec = spec_from_file_location("outrider._native", os.environ["OUTRIDER_SANITIZED_MODULE"])
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from outrider import kv_cache
    from outrider.ops import devices

    # AddressSanitizer knows the ends only of what malloc gave, and weights and caches come from mmap.
    def guarded_zeros(num_bytes, **options):
        _guarded.append(whole := devices.lazy_zeros(_GUARD + num_bytes + _GUARD, **options))
        for guard in (whole[:_GUARD], whole[-_GUARD:]):
            ctypes.CDLL(None).__asan_poison_memory_region(ctypes.c_void_p(guard.data_ptr()), ctypes.c_size_t(_GUARD))
        return whole[_GUARD:-_GUARD]

    kv_cache.lazy_zeros = guarded_zeros
    devices.Arena.take = lambda self, num_bytes: torch.zeros(num_bytes, dtype=torch.uint8)


def report_of(capfd, kernel, *arguments):
    """What a kernel call writes as it ends its process."""
    from outrider.ops import kernel_sets

    process = multiprocessing.get_context("fork").Process(target=kernel_sets()["portable"][kernel], args=arguments)
    process.start()
    process.join()
    assert process.exitcode != 0
    return capfd.readouterr().err


@pytest.mark.parametrize("kind", ["tensor", "weights", "cache"])
def test_a_read_past_the_end_is_caught(capfd, kind):
    from outrider.kv_cache import CacheShape, KvCache
    from outrider.ops import select_ops

    ops = select_ops("float32")
    data = {
        "tensor": torch.zeros(64),
        "weights": ops.pack([torch.zeros(64, 64)], "float32").data,
        "cache": KvCache(ops, CacheShape(((1, 64),), torch.float32), 2).layers[0].data,
    }[kind]
    report = report_of(capfd, "stream", data, data.nbytes + 256, torch.zeros(1, dtype=torch.int64), 1)
    assert "ERROR: AddressSanitizer" in report


def test_undefined_behaviour_is_caught(capfd):
    assert "runtime error: division by zero" in report_of(capfd, "stream", None, 0, None, 0)
