"""Running a CPU kernel on all of this worker's threads.

Kernels are serial and release the GIL, and plain Python threads take parts from one queue.
Unlike Numba's own threading this survives a fork, can be entered from several threads, leaves
torch's thread count alone and compiles in a third of the time.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Parts are small enough to even out the threads, and large enough to dwarf a Python call.
_PARTS_PER_THREAD = 16
_LEAST_WORK = 500_000

_HALF_VIEWS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous CPU tensor's memory, in the form that `simd` reads."""
    assert tensor.is_contiguous()
    return tensor.detach().view(_HALF_VIEWS.get(tensor.dtype, tensor.dtype)).numpy()


def count_parts(work: int) -> int:
    """How many parts to cut a job into that touches about `work` numbers."""
    threads = torch.get_num_threads()
    return 1 if threads == 1 else max(1, min(threads * _PARTS_PER_THREAD, work // _LEAST_WORK))


def run_parts(parts: int, run: Callable[[int], Any]) -> None:
    """Call `run(part)` once for each part."""
    queue = iter(range(parts))

    def drain() -> None:
        for part in queue:
            run(part)

    helpers = [_pool().submit(drain) for _ in range(min(torch.get_num_threads(), parts) - 1)]
    try:
        drain()
    finally:
        wait(helpers)  # They write to buffers that the caller is about to release.
    for helper in helpers:
        helper.result()


def run_rows(kernel: Callable[..., None], rows: int, work: int, *args: Any) -> None:
    """Call `kernel(first, stop, *args)` on even ranges of rows."""
    parts = count_parts(work)
    run_parts(parts, lambda part: kernel(rows * part // parts, rows * (part + 1) // parts, *args))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="halograph")


os.register_at_fork(after_in_child=_pool.cache_clear)
