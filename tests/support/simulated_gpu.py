"""A "cuda:0" that computes on the CPU, but holds torch's rules for tensors on two devices.

Every tensor is really a CPU tensor. Those on the GPU have a mark on their storage, which views share.
"""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from outrider.models.transformers_backend.packing import WeightPlaceholder
from support.environment import use_back_end

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

_CROSSING = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_MARK = "on_simulated_gpu"


def _on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), _MARK)


def _mark(result):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if not tensor.is_meta:
                setattr(tensor.untyped_storage(), _MARK, True)
    return result


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, int) for tensor in _tensors(item)]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)] if isinstance(value, dict) else []


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Rules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if WeightPlaceholder in types and torch._C._is_torch_function_enabled():
            with self:  # so that what it does in place of the call is held to the rules too
                return WeightPlaceholder.__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return _moved(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        if name == "pin_memory":
            return args[0]
        if (device := kwargs.get("device")) is not None:
            result = func(*args, **kwargs | {"device": CPU if _is_gpu(device) else device})
            if name in ("as_tensor", "asarray") and _is_gpu(device) != _on_gpu(result):
                result = result.clone()
            return _mark(result) if _is_gpu(device) else result
        tensors = _tensors([*args, *kwargs.values()])
        there = [_on_gpu(tensor) for tensor in tensors]
        if not any(there):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} was given a CPU generator for a tensor on cuda:0")
        if name in _CROSSING:
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
            return _mark(func(*args)) if there[0] else func(*args)
        stays = not there[0] and name.endswith("_") and not name.endswith("__")
        if stays or any(tensor.ndim and not placed for tensor, placed in zip(tensors, there, strict=True)):
            raise RuntimeError(f"{name} found tensors on two devices, cuda:0 and cpu")
        return _mark(func(*args, **kwargs))


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if not _on_gpu(tensor):
        return getter(tensor)
    facts = {"device": GPU, "is_cuda": True, "is_cpu": False}
    return facts[name] if name in facts else _mark(getter(tensor))


def _moved(name, tensor, *args, **kwargs):
    here, copy = _on_gpu(tensor), kwargs.pop("copy", False)
    if name in ("cpu", "cuda"):
        there, dtype = name == "cuda", None
    elif args and isinstance(args[0], Tensor):
        there, dtype = _on_gpu(args[0]), args[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        there = here if device is None else _is_gpu(device)
    result = tensor.to(dtype=dtype, copy=copy or here != there)
    return _mark(result) if there else result


def _check_indexing(tensor, index, value=None):
    """A GPU tensor takes indices from either side. Values cross only into plain slices, which is a copy."""
    if not _on_gpu(tensor) and any(part.ndim and _on_gpu(part) for part in _tensors(index)):
        raise RuntimeError("a tensor on cpu was given indices on cuda:0")
    parts = index if isinstance(index, tuple) else (index,)
    scatters = any(isinstance(part, list | range) or getattr(part, "ndim", 0) for part in parts)
    if scatters and isinstance(value, Tensor) and value.ndim and _on_gpu(value) != _on_gpu(tensor):
        raise RuntimeError("index_put_ found tensors on two devices, cuda:0 and cpu")


class _Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 0.01


@contextmanager
def simulated_gpu(total_bytes=2**33, capability=(9, 0)):
    """With the reference ops. Yields the GPU's state, whose `free_bytes` a test may change."""
    state = SimpleNamespace(free_bytes=total_bytes, peak_bytes=0)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": None,
        "device": nullcontext(),
        "get_device_capability": capability,
        "get_device_name": "Simulated GPU",
        "get_device_properties": SimpleNamespace(total_memory=total_bytes),
        "memory_allocated": 0,
        "max_memory_reserved": 0,
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats", "set_device")),
    }
    run = threading.Thread.run

    def run_under_the_rules(thread):
        with _Rules():
            run(thread)

    with pytest.MonkeyPatch.context() as patch, _Rules():
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
        patch.setattr(torch.cuda, "mem_get_info", lambda device=None: (state.free_bytes, total_bytes))
        patch.setattr(torch.cuda, "max_memory_allocated", lambda device=None: state.peak_bytes)
        patch.setattr(torch.cuda, "Event", _Event)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(threading.Thread, "run", run_under_the_rules)
        use_back_end(patch, "reference")
        patch.delenv("OUTRIDER_ISA", raising=False)
        yield state
