"""The operations that models are made of, and the choice of what runs them."""

import logging

import torch

from outrider.ops.cpu import CpuOps, Kernels
from outrider.ops.devices import CPU, is_out_of_memory, named_back_end
from outrider.ops.interface import KvHeads, Norm, Ops, TopTokens, Weights
from outrider.ops.native import core
from outrider.ops.reference import ReferenceOps
from outrider.ops.self_check import find_fault

__all__ = ["KvHeads", "Norm", "Ops", "TopTokens", "Weights", "kernel_sets", "select_ops"]

_log = logging.getLogger("outrider")


def kernel_sets() -> dict[str, Kernels]:
    """The sets that this processor can run, fastest first."""
    return core.kernel_sets()


def select_ops(weight_type: str, device: torch.device | None = None, batch_invariant: bool = False) -> Ops:
    """The device's fastest back end that passes its self-check, unless OUTRIDER_OPS or OUTRIDER_ISA names one.

    Without a device it is for work that stays on the host, such as a probe, which Triton has no part in.
    """
    back_end, forced = named_back_end()
    if back_end == "reference":
        return ReferenceOps() if device in (None, CPU) else ReferenceOps(device=device)
    if device is not None and (back_end == "triton" or device != CPU):
        return _triton_ops(weight_type, device, batch_invariant)
    sets = kernel_sets()
    names = [name for name in sets if forced in ("", name, name.partition("-")[0])]
    if not names:
        raise ValueError(f"OUTRIDER_ISA={forced!r} cannot run on this machine; unset it, or use one of {list(sets)}")
    for name in names:
        ops = CpuOps(name, sets[name])
        fault = find_fault(ops, weight_type)
        if fault is None:
            _warn_if_single_threaded()
            return ops
        _log.warning("the %s kernels failed their self-check (%s), so they are skipped", name, fault)
    raise ValueError(
        f"no kernel set of {names} passed its self-check; unset OUTRIDER_ISA if it is set, "
        "reinstall with another compiler, or set OUTRIDER_OPS=reference"
    )


def _triton_ops(weight_type: str, device: torch.device, batch_invariant: bool) -> Ops:
    from outrider.ops.cuda import TritonOps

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


def _warn_if_single_threaded() -> None:
    if not core.THREADED:
        _log.warning("the kernels were built without OpenMP and use one core; install OpenMP (libomp) and reinstall")
