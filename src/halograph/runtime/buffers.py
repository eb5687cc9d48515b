"""Tensors whose memory, if they are large and on a CPU, comes from the worker's pool."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from halograph.runtime.context import current_runtime

LEAST_BYTES = 2**20


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. A GPU's allocator has a pool of its own."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < LEAST_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    storage = torch.from_numpy(current_runtime().pool.lease(size)).untyped_storage()
    # Not a view, which autograd would forbid a caller to change in place.
    return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(tuple(shape))


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def adopt(array: np.ndarray, device: torch.device) -> Tensor:
    """A long-lived array as a tensor. Under a budget, one that can go to disk."""
    tensor, on_disk = torch.from_numpy(array), current_runtime().budget.is_active
    return empty_like(tensor).copy_(tensor) if on_disk else tensor.to(device)


def release() -> None:
    """Give the pool's idle memory back to the system."""
    current_runtime().pool.release()
