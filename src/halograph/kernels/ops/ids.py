"""Checking a table's ids on its card, without making the host wait for the answer."""

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.registry import Operation


@Operation
def checked_ids(ids: Tensor, least: int, count: int, halted: Tensor, culprit: Tensor) -> Tensor:
    """A copy of the int64 `ids` [n], with -1 for those outside `least` to `count` - 1.

    If there are such, `halted` [1] is set, and `culprit` [1] becomes one of them. That may lie in
    pinned host memory.
    """
    is_bad = (ids < least) | (ids >= count)
    if is_bad.any():
        halted.fill_(True)
        culprit.copy_(ids[is_bad][:1])
    return ids.masked_fill(is_bad, -1)


@checked_ids.example(lambda ids, *_: (ids.device, ids.dtype, 1))
def _example(sample: Sample) -> tuple[object, ...]:
    ids = torch.arange(-3, 40, device=sample.device)
    return ids, -1, 32, ids.new_zeros(1, dtype=torch.bool), ids.new_zeros(1)
