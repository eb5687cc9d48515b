"""Device tensors. Each is a plain `torch.Tensor` on CPU memory that is labelled as the card's."""

import ctypes

import torch

from standin.streams import Uses, current_stream, machine

CARD_BYTES = 2**32
_CPU, _EXTENSION = 1, 12  # DLPack's kinds of device.
_DEVICE_FIELD = 8  # In a DLTensor, it follows the address.

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Allocation:
    """It hangs on a storage, and dies with it."""

    bytes_in_use, most_bytes = 0, CARD_BYTES

    def __init__(self, size, card):
        self.size, self.uses = size, Uses(current_stream(card))
        with machine.lock:
            Allocation.bytes_in_use += size

    def __del__(self):
        with machine.lock:
            type(self).bytes_in_use -= self.size
            self.uses.free()


def make_room(size):
    if Allocation.bytes_in_use + size > Allocation.most_bytes:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB."
        )


def to_card(new, card):
    """A host tensor that nothing else holds becomes this card's."""
    make_room(new.untyped_storage().nbytes())
    tensor = _relabelled(new, _EXTENSION, card)
    storage = tensor.untyped_storage()
    storage.allocation = Allocation(storage.nbytes(), card)
    return tensor


def on_host(tensor):
    """The same memory, as a host tensor."""
    twin = _relabelled(tensor, _CPU, 0)
    torch._C._set_conj(twin, tensor.is_conj())  # DLPack has no place for these.
    torch._C._set_neg(twin, tensor.is_neg())
    return twin


def use(tensor, stream, writes, by):
    """Note that the stream's latest work reads or writes this tensor."""
    if tensor.numel() and hasattr(tensor.untyped_storage(), "allocation"):  # Pickling makes views.
        first = tensor.storage_offset()
        last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        size, uses = tensor.element_size(), tensor.untyped_storage().allocation.uses
        uses.add(stream, first * size, (last + 1) * size, writes, by)


def record_stream(tensor, stream):
    tensor.untyped_storage().allocation.uses.recorded.add(stream)


def _relabelled(tensor, kind, index):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + _DEVICE_FIELD)
    device[:] = kind, index
    return torch.from_dlpack(capsule)
