"""Normally distributed rows, each a function of a key and its own number."""

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.draws.hashing import mix
from halograph.kernels.jit import kernel
from halograph.runtime import threads


def normal_rows(numbers: np.ndarray, width: int, key: int, dtype: torch.dtype) -> Tensor:
    """[numbers, width], on the CPU."""
    return uniform_rows(numbers, width, key, dtype).erfinv_().mul_(2**0.5)


def uniform_rows(numbers: np.ndarray, width: int, key: int, dtype: torch.dtype) -> Tensor:
    """[numbers, width] between -1 and 1, on the CPU."""
    out = torch.empty((len(numbers), width), dtype=dtype, device="cpu")
    threads.run_rows(_uniform, len(numbers), out.numel(), numbers, key, out.numpy())
    return out


@kernel
def _uniform(first: int, stop: int, numbers: np.ndarray, key: int, out: np.ndarray) -> None:
    """Between -1 and 1, and never at either, even in 32 bits."""
    for row in range(first, stop):
        own = mix(key, numbers[row])
        for column in range(out.shape[1]):
            out[row, column] = (np.int32(mix(own, column) >> np.uint64(40)) + 0.5) * 2.0**-23 - 1
