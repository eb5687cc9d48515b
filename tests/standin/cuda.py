"""The backend's registration, and the stand-in's answers for `torch.cuda`.

A machine has two cards, or as many as CUDA_VISIBLE_DEVICES lists.
"""

import os
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from standin import NAME, memory, streams
from standin.memory import CARD_BYTES, Allocation
from standin.streams import card_of, machine, thread

_HostGenerator, _host_empty = torch.Generator, torch.empty
_data, _generator = torch.Tensor.data, _HostGenerator()


def visible_cards():
    return [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if card]


def get_device_properties(device=None):
    card = visible_cards()[card_of(device)]
    bus = {"pci_domain_id": 0xFFFF, "pci_bus_id": int(card), "pci_device_id": 0}
    return SimpleNamespace(name="Stand-in", uuid=f"card-{card}", total_memory=CARD_BYTES, **bus)


def synchronize(device=None):
    for stream in list(machine.streams):
        stream.synchronize()


def set_per_process_memory_fraction(fraction, device=None):
    Allocation.most_bytes = fraction * CARD_BYTES


def set_sync_debug_mode(debug_mode):
    machine.sync_debug_mode = debug_mode


ANSWERS = {
    "Event": streams.Event,
    "Stream": streams.Stream,
    "current_device": lambda: thread.card,
    "current_stream": streams.current_stream,
    "device_count": lambda: len(visible_cards()),
    "empty_cache": lambda: None,
    "get_device_name": lambda device=None: get_device_properties(device).name,
    "get_device_properties": get_device_properties,
    "get_rng_state": lambda device=None: _generator.get_state(),
    "is_available": lambda: bool(visible_cards()),
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "manual_seed_all": lambda seed: _generator.manual_seed(seed + 1),
    "mem_get_info": lambda device=None: (CARD_BYTES - Allocation.bytes_in_use, CARD_BYTES),
    "memory_reserved": lambda device=None: Allocation.bytes_in_use,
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
    # A Python backend can give torch no generator, no pinned memory and no allocator.
    torch.Generator, torch.empty = _Generator, _empty
    torch.Tensor.record_stream = memory.record_stream
    torch.UntypedStorage.clone = lambda storage: _copied(storage, storage.device)
    torch.serialization.register_package(0, lambda _: None, _restored)
    torch.autograd._engine_run_backward = _run_backward
    # As for CUDA, a parameter stays the same object when its module moves.
    torch._has_compatible_shallow_copy_type = lambda *_: True
    torch.Tensor.data = property(_data.__get__, _set_data)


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


def _empty(*size, pin_memory=False, **options):
    tensor = _host_empty(*size, **options)
    if pin_memory:
        if not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        machine.contexts.add(thread.card)
    return tensor


def _set_data(tensor, new):
    if tensor.is_cpu == new.is_cpu:
        return _data.__set__(tensor, new)
    with torch._C.DisableTorchFunction():  # A lazy parameter refuses most functions.
        moved = new.detach().requires_grad_(tensor.requires_grad)
        return torch._C._swap_tensor_impl(tensor, moved)


def _run_backward(*args, **kwargs):
    """As for CUDA, autograd has a thread for each card. A Python backend gets one for card 0."""
    with torch.autograd.set_multithreading_enabled(thread.card == 0):
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _restored(storage, location):
    return _copied(storage, location) if location.startswith(NAME) else None


def _copied(storage, device):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device, copy=True).untyped_storage()
