"""A dot product per entry: the gradient of a sparse product for its values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.csr import Csr, Spans, sum_dtype
from halograph.kernels.jit import kernel
from halograph.kernels.product import AHEAD
from halograph.kernels.simd import load, multiply, prefetch, total


def reference(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    dtype = sum_dtype(right.dtype)
    return (left.to(dtype)[csr.entry_rows()] * right.to(dtype)[csr.columns]).sum(1)


def dots(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    """[entries]: left[i] . right[j] for each entry (i, j)."""
    assert (left.size(0), right.size(0)) == csr.shape
    assert left.size(1) == right.size(1)
    left, right = left.contiguous(), right.contiguous()
    out = torch.zeros(len(csr.columns), dtype=sum_dtype(right.dtype), device=right.device)
    _dot_spans(csr.rows, csr.columns, left, right, out)
    if csr.hubs is not None:
        _dot_spans(csr.hubs.segments, csr.columns, left[csr.hubs.segment_rows], right, out)
    return out


def _dot_spans(spans: Spans, columns: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    spans.run(_dots_on_cpu, right, columns, left, right, out)


@kernel
def _dots_on_cpu(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    column: int,
    lanes: Any,
    columns: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(columns) - 1
    for row in range(first, stop):
        own = load(left, row, column, lanes)
        for entry in range(starts[row], stops[row]):
            prefetch(right, columns[min(entry + AHEAD, last)], column, lanes)
            out[entry] += total(multiply(own, load(right, columns[entry], column, lanes)))
