"""Host memory that a card's kernels reach in place. It is unpinned when its tensor dies.

torch's own pinned memory would not do: it rounds sizes up to powers of two, keeps what is freed,
and belongs to one process.
"""

import math
import mmap
import os
import socket
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import devices, group, shared_memory
from halograph.homes.choice import free_on_host
from halograph.homes.pieces import Pieces
from halograph.runtime.context import current_runtime

_ANY_CARD, _READ_ONLY = 1 | 2, 8  # cudaHostRegister's flags: portable and mapped, and read-only.


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """Zeros of this worker's own, or None if CUDA or the system refuses."""
    size = math.prod(shape) * dtype.itemsize
    if size > free_on_host():  # The system would not refuse, but kill.
        return None
    try:
        mapping = mmap.mmap(-1, max(size, dtype.itemsize), mmap.MAP_PRIVATE)
    except OSError:
        return None
    with suppress(OSError):  # Large pages are pinned sooner.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    pinned = _pinned(np.frombuffer(mapping, np.uint8))
    return None if pinned is None else pinned[:size].view(dtype).view(*shape)


def pinned_once(array: Pieces) -> Tensor | None:
    """Collective: one copy for each machine, to read only. If any worker is refused, all get None.

    For a map of a file, that is the system's cache of the file, if CUDA will pin it.
    """
    files, tensor = current_runtime().pinned_files, None
    if array.mapped is not None and array.mapped.ctypes.data % 16 == 0:  # As `Tiered` needs.
        tensor = files.get(array.mapped.ctypes.data)
        tensor = _pinned(array.mapped, _READ_ONLY) if tensor is None else tensor
        if tensor is not None:
            files[tensor.data_ptr()] = tensor
    if group.all_reduce_any(tensor is None):
        tensor = None if (copy := _shared_copy(array)) is None else _pinned(copy)
    return None if group.all_reduce_any(tensor is None) else tensor


def _shared_copy(array: Pieces) -> np.ndarray | None:
    """Collective: a machine's first worker fills a file in memory, and the others map it.

    The file has no name, so that it cannot outlive a job that is killed.
    """
    host = socket.gethostname()
    writer, offer, copy = group.all_gather_json(host).index(host), None, None
    with ExitStack() as until_mapped:
        with suppress(OSError):
            if writer == group.rank():
                file = until_mapped.enter_context(_file_in_memory())
                os.posix_fallocate(file.fileno(), 0, array.nbytes)
                for piece in array.read():
                    file.write(np.ascontiguousarray(piece, array.dtype).data)
                file.flush()
                path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
                offer = [str(path), _identity(path)]
        offer = group.all_gather_json(offer)[writer]
        with suppress(OSError):
            # Containers may share a host name, but not their processes.
            if offer is not None and _identity(Path(offer[0])) == offer[1]:
                copy = np.asarray(np.memmap(offer[0], array.dtype, "r+", shape=array.shape))
        group.barrier()
    return copy


def _file_in_memory() -> IO[bytes]:
    """By choice not in /dev/shm, which is small in most containers."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("halograph"), "wb")
    return tempfile.TemporaryFile(dir=shared_memory.FOLDER)


def _identity(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_dev, status.st_ino, status.st_mtime_ns]


def _pinned(array: np.ndarray, flags: int = 0) -> Tensor | None:
    """`array` must share no page with another that is pinned."""
    device, register = group.device(), torch.cuda.cudart().cudaHostRegister
    # CUDA would report a refusal again at the thread's next kernel, and torch cannot clear that.
    with ThreadPoolExecutor(1, "halograph-pin", devices.make_current, (device,)) as thread:
        status = thread.submit(register, array.ctypes.data, array.nbytes, _ANY_CARD | flags)
    if int(status.result()) != 0:
        return None
    held = array.view()  # Only the tensor's memory holds this, so the two die together.
    weakref.finalize(held, _unpin, array, device, os.getpid()).atexit = False
    with warnings.catch_warnings(action="ignore"):  # It may be read-only.
        return torch.from_numpy(held)


def _unpin(array: np.ndarray, device: torch.device, process: int) -> None:
    if os.getpid() == process:  # A forked child has no CUDA.
        torch.cuda.synchronize(device)  # A kernel may still be reading it.
        torch.cuda.cudart().cudaHostUnregister(array.ctypes.data)
