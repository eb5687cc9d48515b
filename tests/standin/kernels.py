"""Triton's launches: checked, counted, and run by its interpreter."""

import operator
import os
import threading
import time
from dataclasses import replace
from functools import cache, partial, wraps
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from halograph.kernels import csr
from halograph.kernels.gpu import launch
from standin import NAME, memory
from standin.graphs import Address
from standin.operators import mapped, tensors_in
from standin.streams import land_copies, machine, queue_work, thread

_interpret, _patch_language = interpreter.InterpretedFunction.run, interpreter._patch_lang
_patched = set()  # Modules.
_one_at_a_time = threading.RLock()  # The interpreter keeps a program's number in a global.
_launch_now = SimpleNamespace(arrays=[], pinned=[])


class _Array:
    """A kernel's argument, by its addresses."""

    def __init__(self, twin):
        first, stop = memory.span_of(twin)
        self.start, self.stop = twin.data_ptr(), twin.data_ptr() + stop - first
        self.is_written = False


def install():
    interpreter.InterpretedFunction.run = _launch
    # The interpreter steps through a segment entry by entry. Short ones give small graphs hubs.
    csr.GPU_HUB_ENTRIES = 4
    if os.environ.get("STANDIN_LARGE_BLOCKS"):  # Its time goes by programs, and not by their size.
        launch._WARP, launch.MOST_ROWS = 2**11, 2**9
    # It would copy the arguments to the host and back, even those that may only be read.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    builder = interpreter.interpreter_builder
    builder.create_masked_load = _watched(builder.create_masked_load, 0, 1, writes=False)
    builder.create_masked_store = _watched(builder.create_masked_store, 0, 2, writes=True)
    builder.create_atomic_rmw = _watched(builder.create_atomic_rmw, 1, 3, writes=True)
    builder.create_atomic_cas = _watched(builder.create_atomic_cas, 0, None, writes=True)
    _speed_up(builder)


def _speed_up(builder):
    # It would work out whether each integer operation overflows, and then not look at the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = _patch_once
    _once_for_each(tl.tensor, lambda _, kind: kind.name)
    _once_for_each(tl.block_type, lambda of, shape: (of.name, *map(operator.index, shape)))
    of_scalar = cache(interpreter._get_np_dtype)  # It would make its table anew for each call.
    interpreter._get_np_dtype = lambda kind: (
        np.dtype(np.uint64) if kind.scalar.is_ptr() else of_scalar(kind.scalar)
    )


def _once_for_each(kind, key_of):
    """Half of the interpreter's time would go into describing the same few types again."""
    build, known = kind.__init__, {}

    def init(self, first, second):
        if (key := key_of(first, second)) not in known:
            build(self, first, second)
            known[key] = {name: value for name, value in vars(self).items() if name != "handle"}
        vars(self).update(known[key])
        if kind is tl.tensor:
            self.handle = first

    kind.__init__ = init


def _patch_once(function):
    """The interpreter would patch Triton's language for each call, and undo it after a launch."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


def _launch(kernel, *args, **kwargs):
    name, card = f"Triton's {kernel.__name__}", torch.device(NAME, thread.card)
    with torch._C.DisableTorchFunction():
        tensors = tensors_in(args, kwargs)
        if any(t.device != card and t.numel() and not t.is_pinned() for t in tensors):
            raise ValueError(f"{name}: a pointer cannot be accessed from Triton (cpu tensor?)")
        stream, are_pinned = queue_work(thread.card), [tensor.is_cpu for tensor in tensors]
        if stream.capture:
            recorded = mapped(partial(Address, by=name), (args, kwargs))
            stream.capture.work.append(partial(_replay, kernel, recorded, are_pinned))
            return
        machine.counts["kernels"] += 1
        written = _run(kernel, mapped(memory.on_host, (args, kwargs)), are_pinned)
        for tensor, writes in zip(tensors, written, strict=True):
            memory.use(tensor, stream, writes, name)


def _replay(kernel, recorded, are_pinned, stream):
    written = _run(kernel, mapped(Address.on_host, recorded, Address), are_pinned)
    for address, writes in zip(tensors_in(recorded, kind=Address), written, strict=True):
        address.use(stream, writes)


def _run(kernel, arguments, are_pinned):
    """Returns whether it wrote to each of the tensors."""
    (args, kwargs), twins, start = arguments, tensors_in(arguments), time.perf_counter()
    arrays = [_Array(twin) for twin in twins]
    for twin in np.flatnonzero(are_pinned):
        land_copies(into=twins[twin])
    with _one_at_a_time:
        _launch_now.arrays = arrays
        _launch_now.pinned = [arrays[number] for number in np.flatnonzero(are_pinned)]
        _interpret(kernel, *args, **kwargs)
    machine.seconds_ahead -= time.perf_counter() - start
    return [array.is_written for array in arrays]


def _watched(access, pointers_at, mask_at, writes):
    """Notes which arguments a kernel writes to, and how much of pinned memory it moves."""

    @wraps(access)
    def watched(*args, **kwargs):
        if writes or _launch_now.pinned:
            pointers = args[pointers_at]
            live = pointers.data if mask_at is None else pointers.data[args[mask_at].data]
            _note(live, max(1, pointers.get_element_ty().primitive_bitwidth // 8), writes)
        return access(*args, **kwargs)

    return watched


def _note(addresses, size, writes):
    if not addresses.size:
        return
    if writes:
        for end in (int(addresses.min()), int(addresses.max())):
            hit = [array for array in _launch_now.arrays if array.start <= end < array.stop]
            if not hit:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            for array in hit:
                array.is_written = True
    inside = [(each.start <= addresses) & (addresses < each.stop) for each in _launch_now.pinned]
    if count := int(np.any(inside, axis=0).sum()):
        machine.counts["pinned_bytes_written" if writes else "pinned_bytes_read"] += count * size
