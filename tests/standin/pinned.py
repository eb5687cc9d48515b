"""Pinned host memory, which is known by its addresses."""

import os
import weakref
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.utils._device

from standin.streams import machine, thread

SUCCESS, INVALID_VALUE, ALREADY_REGISTERED, NOT_REGISTERED = 0, 1, 712, 713
_READ_ONLY = 8  # A flag of cudaHostRegister.
_FACTORIES = "arange empty empty_like full full_like ones ones_like tensor zeros zeros_like"

_regions, _registered = weakref.WeakSet(), {}


class Region:
    """It hangs on a storage or stands in the register, and dies with that."""

    def __init__(self, start, size):
        self.start, self.stop = start, start + size
        machine.contexts.add(thread.card)
        with machine.lock:
            _regions.add(self)


def install():
    machine.pins = os.environ.get("STANDIN_PINS", "all")
    torch.utils._device._device_constructors()  # It remembers torch's own, for a default device.
    # A Python backend can give torch no pinned memory.
    for name in _FACTORIES.split():
        setattr(torch, name, _pinning(getattr(torch, name)))
    torch.Tensor.is_pinned = lambda tensor: region_of(tensor) is not None
    torch.Tensor.pin_memory = lambda tensor: tensor if tensor.is_pinned() else pin(tensor.clone())


def pin(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    storage = tensor.untyped_storage()
    storage.region = Region(storage.data_ptr(), storage.nbytes())
    return tensor


def region_of(tensor):
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    with machine.lock:
        return next(
            (each for each in _regions if each.start <= tensor.data_ptr() < each.stop), None
        )


def cudart():
    return SimpleNamespace(
        cudaError=SimpleNamespace(success=SUCCESS),
        cudaHostRegister=lambda *args: _noted(_register(*args)),
        cudaHostUnregister=lambda address: _noted(_unregister(address)),
    )


def check_error(res):
    if res != SUCCESS:
        raise RuntimeError(f"CUDA error ({res})")


def _pinning(make):
    @wraps(make)
    def factory(*args, pin_memory=False, **options):
        return pin(make(*args, **options)) if pin_memory else make(*args, **options)

    torch.jit._builtins._register_builtin(factory, f"aten::{make.__name__}")
    return factory


def _register(address, size, flags):
    machine.refuse_in_capture("cudaHostRegister")
    is_read_only = bool(flags & _READ_ONLY)
    if machine.pins == "none" or (is_read_only and machine.pins == "writable"):
        return INVALID_VALUE
    if not size or not (is_read_only or _is_writable(address)):
        return INVALID_VALUE
    with machine.lock:
        if any(each.start < address + size and address < each.stop for each in _regions):
            return ALREADY_REGISTERED
        _registered[address], machine.registered[address] = Region(address, size), size
    return SUCCESS


def _unregister(address):
    if address not in _registered:
        return NOT_REGISTERED
    del _registered[address], machine.registered[address]
    return SUCCESS


def _noted(code):
    """CUDA keeps a thread's last error, and torch raises it after that thread's next kernel."""
    thread.last_error = code or thread.last_error
    return code


def _is_writable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights = line.split()[:2]
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= address < stop:
            return "w" in rights
    return False
