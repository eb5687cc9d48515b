"""Triton's launches: checked, counted, and run by its interpreter."""

import os
import time
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from halograph.kernels import csr
from halograph.kernels.gpu import launch
from standin import NAME, memory
from standin.operators import tensors_in
from standin.streams import machine, queue_work, thread

_interpret, _patch_language = interpreter.InterpretedFunction.run, interpreter._patch_lang
_patches = {}  # Of this launch, by module.


def install():
    interpreter.InterpretedFunction.run, interpreter._patch_lang = _launch, _patch_once
    # The interpreter steps through a segment entry by entry. Short ones give small graphs hubs.
    csr.GPU_HUB_ENTRIES = 4
    # It would work out whether each integer operation overflows, and then not look at the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    if os.environ.get("STANDIN_LARGE_BLOCKS"):  # Its time goes by programs, and not by their size.
        launch._WARP, launch.MOST_ROWS = 2**11, 2**9


def _launch(kernel, *args, **kwargs):
    name, tensors = f"Triton's {kernel.__name__}", tensors_in(args, kwargs)
    if any(tensor.device != torch.device(NAME, thread.card) for tensor in tensors):
        raise ValueError(f"{name}: a pointer cannot be accessed from Triton (cpu tensor?)")
    stream, start = queue_work(thread.card), time.perf_counter()
    machine.counts["kernels"] += 1
    _patches.clear()
    with torch._C.DisableTorchFunction():
        before = [_bytes_of(tensor) for tensor in tensors]
        args, kwargs = tree_map_only(torch.Tensor, memory.on_host, (args, kwargs))
        _interpret(kernel, *args, **kwargs)
        for tensor, old in zip(tensors, before, strict=True):
            memory.use(tensor, stream, _bytes_of(tensor) != old, name)
    machine.seconds_ahead -= time.perf_counter() - start


def _patch_once(function):
    """The interpreter would patch Triton's language anew for each call, in half of its time."""
    if function.__module__ not in _patches:
        _patches[function.__module__] = _patch_language(function)
    return _patches[function.__module__]


def _bytes_of(tensor):
    return memory.on_host(tensor).flatten().view(torch.uint8).numpy().tobytes()
