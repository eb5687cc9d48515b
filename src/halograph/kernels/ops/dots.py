"""A dot product per entry: the gradient of a sparse product for its values."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import load, multiply, prefetch, total
from halograph.kernels.csr import Csr, Spans, sample_matrix, sum_dtype
from halograph.kernels.ops.product import AHEAD
from halograph.runtime.context import current_runtime

_PIECE = 2**24  # Numbers that the reference gathers at a time.


def reference(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    dtype, step = sum_dtype(right.dtype), _PIECE // max(1, right.size(1))
    pieces = zip(csr.entry_rows().split(step), csr.columns.split(step), strict=True)
    return torch.cat([(left[i].to(dtype) * right[j].to(dtype)).sum(1) for i, j in pieces])


def dots(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    """[entries]: left[i] . right[j] for each entry (i, j)."""
    assert (left.size(0), right.size(0)) == csr.shape
    assert left.size(1) == right.size(1)
    dtype = torch.promote_types(left.dtype, right.dtype)
    left, right = left.to(dtype), right.to(dtype)
    ours = choice.on_numba(right.device) or _triton_works(right.size(1), dtype, right.device)
    with current_runtime().timeline.span("sparse", right.device):
        return (_by_kernel if ours else reference)(csr, left.contiguous(), right.contiguous())


@cache
def _triton_works(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    csr = sample_matrix(device)
    x = choice.noise(torch.empty(0, dtype=dtype, device=device), csr.shape[0], width)
    return choice.prefer_triton(
        "dots", device, lambda: _by_kernel(csr, x, x.flip(0)), lambda: reference(csr, x, x.flip(0))
    )


def _by_kernel(csr: Csr, left: Tensor, right: Tensor) -> Tensor:
    out = torch.zeros(len(csr.columns), dtype=sum_dtype(right.dtype), device=right.device)
    _dot_spans(csr.rows, csr.columns, left, right, out)
    if csr.hubs is not None:
        _dot_spans(csr.hubs.segments, csr.columns, left[csr.hubs.segment_rows], right, out)
    return out


def _dot_spans(spans: Spans, columns: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    if not choice.on_numba(right.device):
        from halograph.kernels.gpu.dots import dot_spans

        return dot_spans(spans, columns, left, right, out)
    return spans.run(_dots_on_cpu, right, columns, left, right, out)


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
