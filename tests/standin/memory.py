"""Device tensors. Each is a plain `torch.Tensor` on CPU memory that is labelled as the card's."""

import ctypes
import weakref

import torch

from standin.streams import Uses, current_stream, machine

UNSET = 255  # Each byte of new memory: NaN or -1, so that reading it shows.
_CPU, _EXTENSION = 1, 12  # DLPack's kinds of device.
_DEVICE_FIELD = 8  # In a DLTensor, it follows the address.

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Pool:
    """As torch's caching allocator, it stays as large as it ever was. Graphs have their own."""

    def __init__(self):
        self.in_use = self.size = 0
        self.allocations, self.graphs = weakref.WeakSet(), weakref.WeakSet()


class Allocator:
    def __init__(self):
        self.common, self.of_graphs = Pool(), weakref.WeakSet()
        self.fraction = 1.0  # Of the card, which this process may take.
        self.allocated = self.most_allocated = self.most_reserved = 0

    @property
    def reserved(self):
        return self.common.size + sum(pool.size for pool in self.of_graphs)

    def make_room(self, size, pool):
        """Only outside a capture can it give back what is cached."""
        growth, limit = pool.in_use + size - pool.size, self.fraction * machine.card_bytes
        needed = self.reserved + growth
        if needed > limit and (growth > 0 or pool is self.common):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB."
            )

    def take(self, size, pool):
        if pool is not self.common:
            self.of_graphs.add(pool)
        pool.in_use, self.allocated = pool.in_use + size, self.allocated + size
        self.most_allocated = max(self.most_allocated, self.allocated)
        if pool.in_use > pool.size:
            pool.size = pool.in_use
            self.most_reserved = max(self.most_reserved, self.reserved)

    def give_back(self, size, pool):
        pool.in_use, self.allocated = pool.in_use - size, self.allocated - size

    def empty_cache(self):
        machine.refuse_in_capture("empty_cache")
        self.common.size = self.common.in_use

    def reset_peaks(self):
        self.most_allocated, self.most_reserved = self.allocated, self.reserved


allocator = Allocator()


class Allocation:
    """It hangs on a storage, and dies with it."""

    def __init__(self, numbers, stream):
        self.numbers, self.size, self.uses = numbers, numbers.nbytes(), Uses(stream)
        self.pool = stream.capture and stream.capture.pool  # A graph's, if any.
        self._allocator = allocator  # The module's names may be gone first, at exit.
        if self.pool:
            self.capture_number = stream.capture.number
            self.pool.allocations.add(self)
        with machine.lock:
            allocator.take(self.size, self.pool or allocator.common)

    def __del__(self):
        with machine.lock:
            self._allocator.give_back(self.size, self.pool or self._allocator.common)
            if not self.pool:  # Only a later replay can get a graph's memory.
                self.uses.free()


def to_card(new, card, is_unset=False):
    """A host tensor that nothing else holds becomes this card's."""
    numbers, stream = new.untyped_storage(), current_stream(card)
    with machine.lock:
        pool = stream.capture.pool if stream.capture else allocator.common
        allocator.make_room(numbers.nbytes(), pool)
    if is_unset or stream.capture:
        numbers.fill_(UNSET)
    tensor = _relabelled(new, _EXTENSION, card)
    tensor.untyped_storage().allocation = Allocation(numbers, stream)
    return tensor


def on_host(tensor):
    """The same memory, as a host tensor."""
    if tensor.is_cpu:
        return tensor
    twin = _relabelled(tensor, _CPU, 0)
    torch._C._set_conj(twin, tensor.is_conj())  # DLPack has no place for these.
    torch._C._set_neg(twin, tensor.is_neg())
    return twin


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)  # Pickling makes views without.


def span_of(tensor):
    """The first of its storage's bytes that it takes, and the one after its last."""
    first, size = tensor.storage_offset(), tensor.element_size()
    if tensor.is_contiguous():
        return first * size, first * size + tensor.nbytes
    last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (last + 1) * size


def use(tensor, stream, writes, by):
    """Note that the stream's latest work reads or writes this tensor."""
    if tensor.numel() and (allocation := allocation_of(tensor)):
        allocation.uses.add(stream, *span_of(tensor), writes, by)


def record_stream(tensor, stream):
    allocation_of(tensor).uses.recorded.add(stream)


def _relabelled(tensor, kind, index):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + _DEVICE_FIELD)
    device[:] = kind, index
    return torch._C._from_dlpack(capsule)
