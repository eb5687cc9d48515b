"""Compiling CPU kernels with Numba, once per machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock


def uncounted_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that allocates nothing, and so can do without Numba's reference counts.

    Those cost atomic operations in the inner loop when a helper with a branch takes arrays.
    """
    return kernel(function, _nrt=False)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use, to run without the GIL, and keep the code on disk."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        dispatcher = numba.njit(function, cache=True, **options)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        return numba.njit(function, **options)

    # Numba numbers its cache files without a lock: two workers that compile at once can file
    # one signature's code under the other's. The lock also lets the first compile for all.
    lock = Path(dispatcher.stats.cache_path) / f"{function.__module__}.{function.__name__}.lock"
    compile_alone = dispatcher.compile

    def compile_in_turn(signature: Any) -> Any:
        with FileLock(lock):
            return compile_alone(signature)

    dispatcher.compile = compile_in_turn
    return dispatcher
