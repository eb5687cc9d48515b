"""Copying scattered rows of an array, or adding them up."""

import math

import numpy as np

from halograph.kernels.cpu.simd import prefetch_item
from halograph.kernels.jit import uncounted_kernel

_AHEAD_LINES = 48  # Of the cache.


def gather(array: np.ndarray, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """out[:] = array[rows], for contiguous arrays and int64 `rows`, which are not checked."""
    size = array.itemsize * math.prod(array.shape[1:])
    if size % 4 or not out.size:
        return np.take(array, rows, axis=0, out=out, mode="clip")  # "raise" would buffer a copy.
    _gather(array.reshape(-1).view(np.uint32), rows, out.reshape(-1).view(np.uint32), size // 4)
    return out


@uncounted_kernel
def _gather(words: np.ndarray, rows: np.ndarray, out: np.ndarray, width: int) -> None:
    last, ahead = len(rows) - 1, 1 + _AHEAD_LINES * 16 // (width + 15)
    if width == 1:
        for at in range(len(rows)):
            prefetch_item(words, rows[np.uint64(min(at + ahead, last))])
            out[at] = words[np.uint64(rows[at])]
        return
    for at in range(len(rows)):
        coming = rows[np.uint64(min(at + ahead, last))] * width
        for column in range(0, width, 16):
            prefetch_item(words, coming + column)
        source, target = words[rows[at] * width :], out[at * width :]
        for column in range(width):
            target[column] = source[column]


@uncounted_kernel
def sum_runs(array: np.ndarray, rows: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """out[i] = array[rows[bounds[i] : bounds[i + 1]]].sum(0), where no run is empty."""
    for run in range(len(out)):
        target, source = out[run], array[rows[bounds[run]]]
        for column in range(len(target)):
            target[column] = source[column]
        for at in range(bounds[run] + 1, bounds[run + 1]):
            source = array[rows[at]]
            for column in range(len(target)):
                target[column] += source[column]
