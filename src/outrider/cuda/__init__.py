"""All that only a GPU needs: Triton kernels, CUDA graphs, and drafting and acceptance on the device."""

import torch

from outrider.ops import Ops, find_fault, select_ops
from outrider.ops.devices import CPU, is_out_of_memory, named_back_end
from outrider.ops.reference import ReferenceOps


def select_device_ops(weight_type: str, device: torch.device, batch_invariant: bool = False) -> Ops:
    """Triton's kernels on a GPU or where OUTRIDER_OPS asks for them, and otherwise the CPU's."""
    back_end, _ = named_back_end()
    if device == CPU and back_end != "triton":
        return select_ops(weight_type)
    return ReferenceOps(device=device) if back_end == "reference" else _triton_ops(weight_type, device, batch_invariant)


def _triton_ops(weight_type: str, device: torch.device, batch_invariant: bool) -> Ops:
    from outrider.cuda.kernels import TritonOps

    ops = TritonOps(device, batch_invariant)
    if device == CPU:  # the interpreter: no compiler or driver is in doubt
        return ops
    try:
        fault = find_fault(ops, weight_type)
    except Exception as error:  # Triton builds its launcher at the first call, and that can raise anything
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"the GPU kernels could not run ({type(error).__name__}: {' '.join(str(error).split())[-200:]}); Triton "
            "needs a C compiler, Python's headers and a driver that suits torch's CUDA. Mend that, or use device 'cpu'"
        ) from error
    if fault is not None:
        raise ValueError(
            f"the GPU kernels failed their self-check ({fault}); try another Triton version, or use device 'cpu'"
        )
    return ops
