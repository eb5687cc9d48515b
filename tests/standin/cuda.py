"""The backend's registration, and the stand-in's answers for `torch.cuda`.

A machine has two cards, or as many as CUDA_VISIBLE_DEVICES lists.
"""

import os
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from standin import NAME, graphs, memory, pinned, streams
from standin.memory import allocator
from standin.streams import card_of, machine, thread

_HostGenerator = torch.Generator
_SYNC_DEBUG_MODES = ["default", "warn", "error"]
_data, _generator = torch.Tensor.data, _HostGenerator()


def visible_cards():
    return [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if card]


def get_device_properties(device=None):
    card = visible_cards()[card_of(device)]
    bus = {"pci_domain_id": 0xFFFF, "pci_bus_id": int(card), "pci_device_id": 0}
    sizes = {"total_memory": machine.card_bytes, "multi_processor_count": 2}
    return SimpleNamespace(name="Stand-in", uuid=f"card-{card}", **sizes, **bus)


def synchronize(device=None):
    for stream in list(machine.streams):
        stream.synchronize()


def set_per_process_memory_fraction(fraction, device=None):
    allocator.fraction = fraction


def set_sync_debug_mode(debug_mode):
    is_named = isinstance(debug_mode, str)
    machine.sync_debug_mode = debug_mode if is_named else _SYNC_DEBUG_MODES[debug_mode]


ANSWERS = {
    "CUDAGraph": graphs.CUDAGraph,
    "Event": streams.Event,
    "Stream": streams.Stream,
    "check_error": pinned.check_error,
    "cudart": pinned.cudart,
    "current_device": lambda: thread.card,
    "current_stream": streams.current_stream,
    "device_count": lambda: len(visible_cards()),
    "empty_cache": allocator.empty_cache,
    "get_device_name": lambda device=None: get_device_properties(device).name,
    "get_device_properties": get_device_properties,
    "get_per_process_memory_fraction": lambda device=None: allocator.fraction,
    "get_rng_state": lambda device=None: _generator.get_state(),
    "get_sync_debug_mode": lambda: _SYNC_DEBUG_MODES.index(machine.sync_debug_mode),
    "graph": graphs.graph,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_available": lambda: bool(visible_cards()),
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: streams.current_stream().capture is not None,
    "manual_seed_all": lambda seed: _generator.manual_seed(seed + 1),
    "max_memory_allocated": lambda device=None: allocator.most_allocated,
    "max_memory_reserved": lambda device=None: allocator.most_reserved,
    "mem_get_info": lambda device=None: (
        machine.card_bytes - allocator.reserved,
        machine.card_bytes,
    ),
    "memory_allocated": lambda device=None: allocator.allocated,
    "memory_reserved": lambda device=None: allocator.reserved,
    "reset_peak_memory_stats": lambda device=None: allocator.reset_peaks(),
    "set_device": streams.set_device,
    "set_per_process_memory_fraction": set_per_process_memory_fraction,
    "set_rng_state": lambda new_state, device=None: _generator.set_state(new_state),
    "set_sync_debug_mode": set_sync_debug_mode,
    "stream": streams.on_stream,
    "synchronize": synchronize,
}


@contextmanager
def _on_card(device):
    earlier, thread.card = thread.card, card_of(device)
    try:
        yield
    finally:
        thread.card = earlier


def install():
    for_torch = {
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "device": _on_card,
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "is_initialized": lambda: True,
    }
    backend = ModuleType(f"torch.{NAME}")
    vars(backend).update(ANSWERS, **for_torch)
    _setup_privateuseone_for_python_backend(NAME, backend)
    vars(torch.cuda).update(ANSWERS)
    # A Python backend can give torch no generator and no allocator.
    torch.Generator = _Generator
    torch.Tensor.record_stream = memory.record_stream
    torch.UntypedStorage.clone = lambda storage: _copied(storage, storage.device)
    torch.serialization.register_package(0, lambda _: None, _restored)
    torch.autograd._engine_run_backward = _run_backward
    # As for CUDA, a parameter stays the same object when its module moves.
    torch._has_compatible_shallow_copy_type = lambda *_: True
    torch.Tensor.data = property(_data.__get__, _set_data)
    torch.Tensor.__setitem__ = _set_item


@contextmanager
def drawing(is_random):
    """A card draws from a generator of its own."""
    if not is_random:
        yield
        return
    of_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


class _Generator(_HostGenerator):
    def __new__(cls, device="cpu"):
        return _HostGenerator()


def _set_item(tensor, index, value):
    """For CUDA a number becomes a host tensor, whose copy waits unless it fills a slice."""
    if isinstance(value, int | float) and tensor.device.type == NAME:
        value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
    return torch._C.TensorBase.__setitem__(tensor, index, value)


def _set_data(tensor, new):
    if tensor.is_cpu == new.is_cpu:
        return _data.__set__(tensor, new)
    with torch._C.DisableTorchFunction():  # A lazy parameter refuses most functions.
        moved = new.detach().requires_grad_(tensor.requires_grad)
        return torch._C._swap_tensor_impl(tensor, moved)


def _run_backward(outputs, *args, **kwargs):
    """As for CUDA, autograd has a thread for each card. A Python backend gets one for card 0,
    which knows only the default stream."""
    graphs.check_leaves(outputs)
    is_usual = thread.card == 0 and streams.current_stream().is_default
    with torch.autograd.set_multithreading_enabled(is_usual):
        return torch.autograd.graph._engine_run_backward(outputs, *args, **kwargs)


def _restored(storage, location):
    return _copied(storage, location) if location.startswith(NAME) else None


def _copied(storage, device):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device, copy=True).untyped_storage()
