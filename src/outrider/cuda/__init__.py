"""All that only a GPU needs: Triton kernels, CUDA graphs, and drafting and acceptance on the device."""

import torch

from outrider.cuda.graphs import Graphs
from outrider.cuda.self_check import find_fault_at_size, replays_faithfully
from outrider.ops import Ops, find_fault, select_ops
from outrider.ops.devices import CPU, GpuError, is_out_of_memory, named_back_end, summary_of
from outrider.ops.reference import ReferenceOps


def select_device_ops(
    weight_type: str, device: torch.device, batch_invariant: bool = False, *, uses_graphs: bool = False
) -> Ops:
    """Triton's kernels on a GPU or where OUTRIDER_OPS asks for them, and otherwise the CPU's."""
    back_end, _ = named_back_end()
    if device == CPU and back_end != "triton":
        return select_ops(weight_type)
    if back_end == "reference":
        return ReferenceOps(device=device)
    from outrider.cuda.kernels import TritonOps

    ops = TritonOps(device, batch_invariant)
    if device == CPU:  # the interpreter: no compiler or driver is in doubt
        return ops
    try:
        fault = find_fault(ops, weight_type) or find_fault_at_size(ops, weight_type)
        replay_is_wrong = uses_graphs and not fault and not replays_faithfully(ops, weight_type, Graphs.on(ops))
    except Exception as error:  # Triton builds its launcher at the first call, and that can raise anything
        if is_out_of_memory(error):
            raise
        raise GpuError(
            f"the GPU kernels could not run ({summary_of(error)}); "
            "Triton needs a C compiler, Python's headers and a driver that suits torch's CUDA"
        ) from error
    if fault is not None:
        raise GpuError(f"the GPU kernels failed their self-check ({fault}); try another Triton version")
    if replay_is_wrong:
        raise GpuError("the GPU failed its self-check (a graph's replay); try enforce_eager, or another driver")
    return ops
