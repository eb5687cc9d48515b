"""Merging the parts of a softmax. For each head, and each entry (i, j):

    total  = exp(log_sums[i]) + exp(partial_logs[j])
    out[i] = (exp(log_sums[i]) * out[i] + exp(partial_logs[j]) * partial[j]) / total

and `log_sums[i]` becomes the log of `total`. Results are [rows, heads x c], and their log-sums of
exponentials [rows, heads]. Those are minus infinity where a row has no entries.
"""

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import Csr, sum_dtype
from halograph.kernels.registry import Operation, Variant
from halograph.runtime.context import current_runtime


@Operation
def merge_softmax(
    csr: Csr, partial: Tensor, partial_logs: Tensor, out: Tensor, log_sums: Tensor
) -> None:
    def by_row(of_entries: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(of_entries, reduce, offsets=csr.indptr, unsafe=True)

    logs, shape = partial_logs.index_select(0, csr.columns), (log_sums.size(1), -1)
    top = log_sums.maximum(by_row(logs, "max")).clamp_(min=torch.finfo(out.dtype).min)
    own, weights = (log_sums - top).exp_(), logs.sub_(top[csr.entry_rows()]).exp_()
    sums = by_row(weights, "sum").add_(own)  # At least one, unless the row has no entries.
    others = partial.index_select(0, csr.columns).unflatten(1, shape).mul_(weights[..., None])
    heads = out.unflatten(1, shape).mul_(own[..., None]).add_(by_row(others, "sum"))
    heads.div_(sums.clamp(min=1)[..., None])
    torch.add(top, sums.log_(), out=log_sums)


def merge(csr: Csr, partial: Tensor, partial_logs: Tensor, out: Tensor, log_sums: Tensor) -> None:
    """Changes `out` and `log_sums` in place."""
    assert (len(out), len(partial)) == csr.shape
    if len(csr.columns):
        with current_runtime().timeline.span("sparse", out.device):
            merge_softmax(csr, partial, partial_logs, out, log_sums)


def _variant(csr: Csr, partial: Tensor, logs: Tensor, *_: Tensor) -> Variant:
    return partial.device, partial.dtype, partial.size(1) // logs.size(1), logs.size(1)


@merge_softmax.example(_variant, cases=[(2,)])
def _example(sample: Sample, heads: int) -> tuple[object, ...]:
    csr = Csr(np.array([0, 0, 1, 4, 5]), np.array([2, 0, 1, 3, 3]), 4, sample.device)
    dtype = sum_dtype(sample.dtype)
    results = sample.noise(8, heads * sample.width, dtype=dtype)
    logs = sample.noise(8, heads, dtype=dtype)
    logs[5].fill_(-torch.inf)
    return csr, results[:4], logs[:4], results[4:], logs[4:]
