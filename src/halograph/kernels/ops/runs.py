"""The runs of equal keys in a sorted list, in sizes that do not depend on the keys."""

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.registry import Operation, Variant


@Operation
def find_runs(ordered: Tensor, order: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """From what `sort` gives for n keys below `limit`, which itself is padding. All are int64:

    - [min(n, limit)]: the distinct keys, and then -1;
    - [min(n, limit) + 1]: the bounds of their runs, which are empty for -1;
    - [n]: the run of each key before the sort, or -1 for padding.
    """
    size, is_padding = min(len(ordered), limit), ordered == limit
    runs = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0).masked_fill_(is_padding, size)
    return (
        order.new_full((size + 1,), -1).scatter_(0, runs, ordered.long())[:size],
        torch.searchsorted(runs, torch.arange(size + 1, device=runs.device)),
        torch.empty_like(runs).scatter_(0, order, runs.masked_fill(is_padding, -1)),
    )


def _variant(ordered: Tensor, order: Tensor, limit: int) -> Variant:
    return ordered.device, torch.float32, 1, ordered.dtype


@find_runs.example(_variant, cases=[(torch.int32,)])
def _example(sample: Sample, dtype: torch.dtype) -> tuple[Tensor, Tensor, int]:
    keys = torch.arange(40, dtype=dtype, device=sample.device).square() % 23
    return *keys.clamp(max=16).sort(stable=True), 16
