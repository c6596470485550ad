"""A short proof that a kernel set works on this machine, with this compiler."""

from typing import Protocol

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Tree
from outrider.config import SamplingParams
from outrider.ops.interface import KvHeads, Norm, Ops, as_pages


class Twinned(Ops, Protocol):
    def twin(self) -> Ops:
        """The reference, set to round and to lay out pages as these kernels do."""


def find_fault(ops: Twinned, weight_type: str) -> str | None:
    """The first op whose result is not its twin's, or depends on the number of rows when it should not."""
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
    weights = ops.pack([random(40, 128) / 8, random(40, 128) / 8], weight_type, gated=True)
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
