"""The operations that models are made of: choosing a CPU kernel set, and the self-check that it must pass."""

import logging
from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Tree
from outrider.config import SamplingParams
from outrider.ops.cpu import CpuOps, Kernels
from outrider.ops.devices import named_back_end
from outrider.ops.interface import KvHeads, Norm, Ops, PackedLinear, TopTokens, as_pages
from outrider.ops.native import core
from outrider.ops.reference import ReferenceOps
from outrider.ops.stored import STORED, StoredMatrix, StoredTensor, affine_blocks

__all__ = ["KvHeads", "Norm", "Ops", "PackedLinear", "TopTokens", "kernel_sets", "select_ops"]

_log = logging.getLogger("outrider")


def kernel_sets() -> dict[str, Kernels]:
    """The C++ kernel sets, one for each instruction set, that this processor can run, fastest first."""
    return core.kernel_sets()


def select_ops(weight_type: str) -> Ops:
    """The CPU's fastest kernel set that passes its self-check, unless OUTRIDER_OPS or OUTRIDER_ISA names one."""
    back_end, forced = named_back_end()
    if back_end == "reference":
        return ReferenceOps()
    sets = kernel_sets()
    names = [name for name in sets if forced in ("", name, name.partition("-")[0])]
    if not names:
        raise ValueError(f"OUTRIDER_ISA={forced!r} cannot run on this machine; unset it, or use one of {list(sets)}")
    for name in names:
        ops = CpuOps(name, sets[name])
        fault = find_fault(ops, weight_type)
        if fault is None:
            return ops
        _log.warning("the %s kernels failed their self-check (%s), so they are skipped", name, fault)
    raise ValueError(
        f"no kernel set of {names} passed its self-check; unset OUTRIDER_ISA if it is set, "
        "reinstall with another compiler, or set OUTRIDER_OPS=reference"
    )


class KernelOps(Ops, Protocol):
    def twin(self) -> Ops:
        """The reference implementation, set to round as these kernels do."""


def find_fault(ops: KernelOps, weight_type: str) -> str | None:
    """The self-check: the name of the first op that differs from the reference or is not batch-invariant, or None."""
    expected, results = _exercise(ops.twin(), weight_type), _exercise(ops, weight_type)
    for name, result in results.items():
        tolerance = 0.01 if result.is_floating_point() else 0
        if not (result.cpu() - expected[name]).float().norm() <= tolerance * expected[name].float().norm():
            return name
    if getattr(ops, "batch_invariant", True) and not torch.equal(results["linear"][-1:], results["linear of one row"]):
        return "row invariance"
    return None


def _exercise(ops: Ops, weight_type: str) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(ops.device)

    x, norm = random(19, 128), Norm(random(128), 1e-6)
    halves = [random(40, 128) / 8, random(40, 128) / 8]
    if weight_type == STORED:
        blocks = affine_blocks(
            (torch.cat(halves) * 20 + 8).clamp(0, 15).char(), random(80, 4) / 20, torch.full((80, 4), 8)
        )
        halves = list(StoredTensor.of(StoredMatrix("affine4", 80, 128, lambda: blocks)).chunk(2))
    weights = ops.pack(halves, weight_type, gated=True)
    batch = Batch.build([(Tree([0] * 4, [-1, 0, 0, 2], []), 14, [1, 0])], ops.device)
    pages = random(1, 2, 2, PAGE_SIZE * 64).to(torch.float32 if weight_type == "float32" else torch.float16)
    kv = KvHeads(as_pages(ops, pages.new_empty(pages.numel()), 2, PAGE_SIZE * 64).copy_(pages), 64)
    angles = ops.rope_angles(batch.positions, random(32), 1.0)
    queries = ops.rope_and_store(random(4, 4 * 64), angles, None, batch, kv)
    logits, filters = random(1, 100), SamplingParams(top_p=0.9)
    attended, top = ops.attend(queries, batch, kv, 0.125, 0), ops.top_tokens(logits, 4)
    ops.store(random(4, 64), random(4, 64), batch, kv)
    capped = ops.attend(queries, batch, kv, 0.125, 0, False, 2.0, random(2))
    ops.move_slots([(0, 31), (1, 0)], kv)
    return {
        "linear": ops.linear(x, weights, norm),
        "linear of one row": ops.linear(x[-1:], weights, norm),
        "attention": attended,
        "attention with a cap and sinks": capped,
        "norm": ops.norm(x, norm),
        "moving slots": kv.data,
        "sampling": torch.tensor([ops.sample(logits[0], filters, 1, position) for position in range(3)]),
        "top tokens": top.tokens,
        "top logprobs": top.logprobs,
    }
