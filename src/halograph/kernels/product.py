"""The sparse-dense product: sums, means and normalised sums over neighbours."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import buffers
from halograph.kernels.csr import Csr, Spans, sum_dtype
from halograph.kernels.jit import kernel
from halograph.kernels.simd import add, full, load, multiply, prefetch, store

AHEAD = 24  # A row is fetched this many entries before it is needed.


@dataclass(frozen=True)
class Terms:
    """row_scale * (A @ (column_scale * x)) + diagonal * x + bias, each term being optional.

    Scales spare a normalised graph a value per entry. All are in the `sum_dtype` of x.
    """

    values: Tensor | None = None  # [entries]; ones without it
    row_scale: Tensor | None = None  # [rows]
    column_scale: Tensor | None = None  # [columns]
    diagonal: Tensor | None = None  # [rows]
    bias: Tensor | None = None  # [width]

    def tensors(self) -> list[Tensor | None]:
        return [getattr(self, field.name) for field in fields(self)]


def reference(csr: Csr, x: Tensor, terms: Terms) -> Tensor:
    x = x.to(sum_dtype(x.dtype))
    messages = (x if terms.column_scale is None else terms.column_scale[:, None] * x)[csr.columns]
    if terms.values is not None:
        messages = terms.values[:, None] * messages
    out = x.new_zeros(csr.shape[0], x.size(1)).index_add(0, csr.entry_rows(), messages)
    if terms.row_scale is not None:
        out = terms.row_scale[:, None] * out
    if terms.diagonal is not None:
        out = out + terms.diagonal[:, None] * x
    return out if terms.bias is None else out + terms.bias


def product(
    csr: Csr,
    x: Tensor,
    terms: Terms,
    *,
    add_to: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[columns, width] to [rows, width]: added to `add_to` in place, or new and of `dtype`."""
    shape = (csr.shape[0], x.size(1))
    out = buffers.empty(shape, dtype or x.dtype, x.device) if add_to is None else add_to
    # The kernels check no bounds.
    assert x.size(0) == csr.shape[1]
    assert out.shape == shape
    sizes = (len(csr.columns), csr.shape[0], csr.shape[1], csr.shape[0], x.size(1))
    for term, size in zip(terms.tensors(), sizes, strict=True):
        assert term is None or (term.shape == (size,) and term.dtype == sum_dtype(x.dtype))

    x = x.contiguous()
    _sum_spans(csr.rows, csr.columns, x, terms, out, add_to is not None)
    if (hubs := csr.hubs) is not None:
        partial = x.new_empty((len(hubs.segments), x.size(1)), dtype=sum_dtype(x.dtype))
        row_scale = None if terms.row_scale is None else terms.row_scale[hubs.segment_rows]
        segment_terms = Terms(terms.values, row_scale, terms.column_scale)
        _sum_spans(hubs.segments, csr.columns, x, segment_terms, partial, False)
        out[hubs.rows] = (out[hubs.rows] + hubs.combine(partial, "sum")).to(out.dtype)
    return out


def _sum_spans(
    spans: Spans, columns: Tensor, x: Tensor, terms: Terms, out: Tensor, accumulate: bool
) -> None:
    absent = torch.empty(0, dtype=sum_dtype(x.dtype))
    *scales, bias = (absent if term is None else term.contiguous() for term in terms.tensors())
    spans.run(_sum_on_cpu, x, columns, x, *scales, bias[None], out, accumulate)


@kernel
def _sum_on_cpu(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    column: int,
    lanes: Any,
    columns: np.ndarray,
    x: np.ndarray,
    values: np.ndarray,
    row_scale: np.ndarray,
    column_scale: np.ndarray,
    diagonal: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
) -> None:
    last = len(columns) - 1
    only_entries = accumulate and diagonal.size == 0 and bias.size == 0
    for row in range(first, stop):
        if only_entries and starts[row] == stops[row]:
            continue
        total = full(x, lanes, 0)
        for entry in range(starts[row], stops[row]):
            # Unsigned indices skip Numba's test for negative ones.
            prefetch(x, columns[np.uint64(min(entry + AHEAD, last))], column, lanes)
            source = np.uint64(columns[np.uint64(entry)])
            weight = values[np.uint64(entry)] if values.size else np.float32(1)
            if column_scale.size:
                weight *= column_scale[source]
            total = add(total, multiply(load(x, source, column, lanes), weight))
        if row_scale.size:
            total = multiply(total, row_scale[row])
        if diagonal.size:
            total = add(total, multiply(load(x, row, column, lanes), diagonal[row]))
        if bias.size:
            total = add(total, load(bias, 0, column, lanes))
        if accumulate:
            total = add(total, load(out, row, column, lanes))
        store(out, row, column, total)
