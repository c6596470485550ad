"""Compiles what TritonOps launches for real models' shapes, with no GPU, and prints a JSON line for each kernel.

Run it without TRITON_INTERPRET, with compute capabilities as its arguments.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.batch import PAGE_SIZE, Batch, Tree
from outrider.cuda.kernels import TritonOps
from outrider.ops import _exercise
from outrider.ops.cpu import packed_bytes
from outrider.ops.interface import FLOAT_TYPES, KvHeads, Norm, PackedLinear, RowFilters

RUN = JITFunction.run
META = torch.device("meta")
DEFAULT, EXACT = TritonOps(META, False), TritonOps(META, True)
DEFAULT._num_programs = 264  # an H100's


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def linear(ops, weight_type, num_rows, num_inputs, num_outputs, *, gated):
    """A gated layer has a norm and a bias, and any other a residual."""
    num_columns = num_outputs * (1 + gated)
    shape = (
        (num_columns, num_inputs)
        if weight_type in FLOAT_TYPES
        else (packed_bytes(num_columns, num_inputs, weight_type),)
    )
    data, bias = empty(*shape, dtype=FLOAT_TYPES.get(weight_type, torch.int8)), empty(num_columns) if gated else None
    extras = (Norm(empty(num_inputs), 1e-5), None) if gated else (None, empty(num_rows, num_outputs))
    scales = None if weight_type in FLOAT_TYPES else empty(num_inputs)
    weights = PackedLinear(data, bias, weight_type, num_inputs, num_outputs, gated, input_scales=scales)
    ops.linear(empty(num_rows, num_inputs), weights, *extras)


def cache(num_rows, head_dim=128, dtype=torch.float16):
    batch = Batch.build([(Tree.chain([0] * num_rows), 0, range(num_rows))], META)
    return batch, KvHeads(empty(8, 1000, 2, PAGE_SIZE * (head_dim + -head_dim % 16), dtype=dtype), head_dim)


def attend(ops, num_rows, head_dim=128, dtype=torch.float16, **options):
    ops.attend(empty(num_rows, 32 * head_dim), *cache(num_rows, head_dim, dtype), 0.1, 0, **options)


def llama_8b(num_rows):
    for ops, weight_type in (DEFAULT, "bfloat16"), (EXACT, "bfloat16"), (DEFAULT, "int8"):
        linear(ops, weight_type, num_rows, 4096, 14336, gated=True)
        linear(ops, weight_type, num_rows, 14336, 4096, gated=False)
    batch, kv = cache(num_rows)
    DEFAULT.rope_and_store(empty(num_rows, 6144), DEFAULT.rope_angles(batch.positions, empty(64), 1), None, batch, kv)
    attend(DEFAULT, num_rows)
    attend(EXACT, num_rows)
    DEFAULT.move_paths(empty(1, num_rows, 2, dtype=torch.int32), kv)
    logits, keys, reals = empty(num_rows, 128256), empty(num_rows, dtype=torch.int64), empty(num_rows)
    DEFAULT.sample_rows(logits, RowFilters(reals, batch.tokens, reals, reals), keys, batch.positions)
    DEFAULT.gumbel(keys, batch.positions, DEFAULT.top_tokens(logits, 8).tokens)


def others():
    linear(EXACT, "float16", 3, 4096, 128256, gated=False)
    linear(DEFAULT, "float32", 3, 576, 1536, gated=True)
    linear(DEFAULT, "int4", 8, 4096, 14336, gated=True)
    linear(DEFAULT, "int8", 512, 4096, 14336, gated=True)
    batch, kv = cache(3, 80, torch.float32)
    DEFAULT.rope_and_store(empty(3, 48 * 80), empty(3, 80), (Norm(empty(80), 1e-6),) * 2, batch, kv)
    DEFAULT.store(empty(3, 640), empty(3, 640), batch, kv)
    attend(DEFAULT, 64, 512, cap=50.0, sinks=empty(32))
    attend(EXACT, 3, 256)
    attend(EXACT, 3, 24, torch.float32)


def self_check():
    """Every start on a GPU depends on these small shapes."""
    with patch.object(torch.Tensor, "__int__", lambda token: 0):
        _exercise(DEFAULT, "bfloat16")


def pretend(capability, note):
    """Send every launch down Triton's own path as far as the compiled kernel, and hand that to `note`."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    JITFunction.run = lambda kernel, *args, **options: note(kernel, RUN(kernel, *args, **options | {"warmup": True}))


def describe(kernel, compiled):
    ptx, layouts = compiled.asm["ptx"], compiled.asm["ttgir"]
    return {
        "kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
        "capability": compiled.metadata.target.arch,
        "shared": compiled.metadata.shared,
        "binary": len(compiled.asm["cubin"]),
        "products": sorted(set(re.findall(r"mma(?:_async)?\.sync\.aligned\.\S*\.(f16|bf16|tf32|s8)\b", ptx))),
        "dot_layouts": re.findall(r"(?:tt\.dot|warp_group_dot) .* -> (tensor<.*>)", layouts),
        "row_sum_layouts": re.findall(r"addf.*\n.*\n *}\) : \((tensor<\d+x\d+xf32.*?)\) ->", layouts),
        "rough_angles": "cos.approx" in ptx,
    }


def main():
    workloads = {f"{num_rows} rows": partial(llama_8b, num_rows) for num_rows in (1, 64, 3, 48)}
    workloads |= {"others": others, "self-check": self_check}
    seen = set()

    def note(workload, kernel, compiled):
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps(describe(kernel, compiled) | {"workload": workload}))

    for capability in sys.argv[1:]:
        for workload, launch_all in workloads.items():
            pretend(int(capability), partial(note, workload))
            launch_all()


if __name__ == "__main__":
    main()
