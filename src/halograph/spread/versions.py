"""Telling whether a tensor has changed, also through `.data`, which torch counts apart."""

from typing import NamedTuple

import torch
from torch import Tensor


class Version(NamedTuple):
    own: int  # What autograd sees.
    of_memory: int


class _Counters(NamedTuple):
    """Empty tensors that share versions with those in one piece of memory, which keeps them."""

    of_first: Tensor  # With the tensor whose `.data` was taken first.
    start: int  # Its version then.
    of_data: Tensor


@torch.inference_mode(False)
def data_of(tensor: Tensor) -> Tensor:
    """`tensor.data`: autograd misses a change through it, but `version_of` does not."""
    memory = tensor.untyped_storage()
    if not hasattr(memory, "counters"):
        of_first, of_data = tensor.detach(), tensor.new_empty(0)
        of_first.data = of_data
        memory.counters = _Counters(of_first, tensor._version, of_data)  # type: ignore[attr-defined]
    data = memory.counters.of_data.detach()  # type: ignore[attr-defined]
    data.data = tensor
    return data


def version_of(tensor: Tensor) -> Version:
    counters: _Counters | None = getattr(tensor.untyped_storage(), "counters", None)
    if counters is None:
        return Version(tensor._version, 0)
    others = counters.of_first._version - counters.start + counters.of_data._version
    return Version(tensor._version, others)
