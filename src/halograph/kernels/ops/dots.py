"""A dot product per entry (SDDMM), which is the gradient of a sparse product for its values.

out[entry] = left[i] . right[j]    for each entry (i, j)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import Csr, sum_dtype
from halograph.kernels.registry import Operation
from halograph.runtime.context import current_runtime

_PIECE = 2**24  # Numbers that the reference gathers at a time.


@Operation
def sddmm(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    dtype, step = sum_dtype(right.dtype), _PIECE // max(1, right.size(1))
    left = F.pad(left, (0, 0, 0, 1))  # The row of padding.
    pieces = zip(csr.entry_rows().split(step), csr.columns.split(step), strict=True)
    return torch.cat([(left[i].to(dtype) * right[j].to(dtype)).sum(1) for i, j in pieces])


def dots(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    """[rows, width] and [columns, width] to [entries]."""
    assert (left.size(0), right.size(0)) == csr.shape
    assert left.size(1) == right.size(1)
    dtype = torch.promote_types(left.dtype, right.dtype)
    arguments = (csr, left.to(dtype).contiguous(), right.to(dtype).contiguous())
    route = sddmm.choose(*arguments)
    with current_runtime().timeline.span("sparse", right.device):
        return route(*arguments)


@sddmm.driver
def _by_kernel(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    out = torch.zeros(len(csr.columns), dtype=sum_dtype(right.dtype), device=right.device)
    for spans in csr.all_spans:
        own = left if spans.rows is None else left[spans.rows]
        sddmm.form(right.device).dot_spans(spans, own, right, out)
    return out


@sddmm.example(lambda csr, left, right: (right.device, right.dtype, right.size(1)))
def _example(sample: Sample) -> tuple[object, ...]:
    return sample.matrix, sample.rows(), sample.rows()
