"""The sparse-dense product: sums, means and normalised sums over neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import (
    add,
    full,
    load,
    multiply,
    prefetch,
    prefetch_item,
    store,
    stream,
)
from halograph.kernels.csr import Csr, Spans, sample_matrix, sum_dtype
from halograph.kernels.gpu import cusparse
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

AHEAD = 48  # A row is fetched this many entries before it is needed.
_LEAST_STRIP = 8  # Columns.
_STRIP_SHARE = 0.95  # Of a budget's room, which may shrink before the kernel starts.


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
    """By torch's sparse product, in the type of sums."""
    x = x.to(sum_dtype(x.dtype))
    scaled = x if terms.column_scale is None else terms.column_scale[:, None] * x
    out = cusparse.multiply(csr, terms.values, scaled)
    if terms.row_scale is not None:
        out.mul_(terms.row_scale[:, None])
    if terms.diagonal is not None:
        out.addcmul_(terms.diagonal[:, None], x[: len(out)])
    return out if terms.bias is None else out.add_(terms.bias)


def product(
    csr: Csr,
    x: Tensor,
    terms: Terms,
    *,
    add_to: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[columns, width] to [rows, width]: added to `add_to` in place, or new and of `dtype`."""
    # The kernels check no bounds.
    assert x.size(0) == csr.shape[1]
    assert add_to is None or add_to.shape == (csr.shape[0], x.size(1))
    for term, size in zip(terms.tensors(), _sizes(csr, x), strict=True):
        assert term is None or (term.shape == (size,) and term.dtype == sum_dtype(x.dtype))

    arguments = (csr, x.contiguous(), terms, add_to, dtype or x.dtype)
    route = _by_kernel if choice.on_numba(x.device) or _triton_wins(*arguments) else _by_torch
    if x.size(1) > _LEAST_STRIP and x.nbytes > _STRIP_SHARE * current_runtime().budget.room():
        route = _in_strips
    with current_runtime().timeline.span("sparse", x.device):
        return route(*arguments)


def _in_strips(
    csr: Csr, x: Tensor, terms: Terms, add_to: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A few columns at a time, when all of x cannot be resident."""
    out = buffers.empty((csr.shape[0], x.size(1)), dtype, x.device) if add_to is None else add_to
    fitting = int(_STRIP_SHARE * current_runtime().budget.room() / x.nbytes * x.size(1))
    width = 1 << (max(_LEAST_STRIP, fitting).bit_length() - 1)
    for first in range(0, x.size(1), width):
        strip = slice(first, first + width)
        own = replace(terms, bias=None if terms.bias is None else terms.bias[strip])
        start = None if add_to is None else buffers.empty_like(out[:, strip]).copy_(out[:, strip])
        source = buffers.empty_like(x[:, strip]).copy_(x[:, strip])
        out[:, strip] = _by_kernel(csr, source, own, start, dtype)
    return out


def _triton_wins(
    csr: Csr, x: Tensor, terms: Terms, add_to: Tensor | None, dtype: torch.dtype
) -> bool:
    """Decided once for like matrices and each variant of the kernel, such as its width."""
    present = tuple(term is not None for term in terms.tensors())
    variant = (x.size(1), x.dtype, dtype, None if add_to is None else add_to.dtype, present)
    key = (csr.likeness, variant)
    if key not in csr.choices:
        try:
            csr.choices[key] = _check(csr, x, terms, add_to, dtype, race="cusparse")
        except RuntimeError:  # cuSPARSE refuses the matrix, or no memory is left for the check.
            sample = sample_matrix(x.device)
            pairs = zip(terms.tensors(), _sizes(sample, x), strict=True)
            small = Terms(*(None if t is None else choice.noise(t, size) for t, size in pairs))
            csr.choices[key] = _check(sample, x, small, add_to, dtype, race=None)
        cusparse.forget(csr)
    return csr.choices[key]


def _check(
    csr: Csr, x: Tensor, terms: Terms, add_to: Tensor | None, dtype: torch.dtype, race: str | None
) -> bool:
    """On random numbers of the types of `x` and `add_to`."""
    probe = choice.noise(x, csr.shape[1], x.size(1))

    def by(route: Callable[..., Tensor]) -> Tensor:
        start = None if add_to is None else add_to.new_ones(csr.shape[0], x.size(1))
        return route(csr, probe, terms, start, dtype)

    return choice.prefer_triton(
        "product", x.device, lambda: by(_by_kernel), lambda: by(_by_torch), race=race
    )


def _sizes(csr: Csr, x: Tensor) -> tuple[int, ...]:
    """The length of each of the `Terms`."""
    return len(csr.columns), csr.shape[0], csr.shape[1], csr.shape[0], x.size(1)


def _by_torch(
    csr: Csr, x: Tensor, terms: Terms, add_to: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = reference(csr, x, terms)
    return out.to(dtype) if add_to is None else add_to.add_(out)


def _by_kernel(
    csr: Csr, x: Tensor, terms: Terms, add_to: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = buffers.empty((csr.shape[0], x.size(1)), dtype, x.device) if add_to is None else add_to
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
    given = [None if term is None else term.contiguous() for term in terms.tensors()]
    if not choice.on_numba(x.device):
        from halograph.kernels.gpu.product import sum_spans

        return sum_spans(spans, columns, x, given, out, accumulate)
    # What is read per entry is compiled out if None. What is read per row is left empty instead,
    # which costs no time and saves compiling more variants.
    values, row_scale, column_scale, diagonal, bias = given
    absent = x.new_empty(0, dtype=sum_dtype(x.dtype))
    per_row = [absent if term is None else term for term in (row_scale, diagonal, bias)]
    arguments = (values, column_scale, *per_row[:2], per_row[2][None], out, accumulate)
    return spans.run(_sum_on_cpu, x, columns, x, *arguments)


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
    values: np.ndarray | None,
    column_scale: np.ndarray | None,
    row_scale: np.ndarray,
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
        if accumulate:
            prefetch(out, row + 4, column, lanes)
        if diagonal.size:
            prefetch(x, row + 4, column, lanes)
        for entry in range(starts[row], stops[row]):
            # Unsigned indices skip Numba's test for negative ones.
            coming = columns[np.uint64(min(entry + AHEAD, last))]
            prefetch(x, coming, column, lanes)
            source = np.uint64(columns[np.uint64(entry)])
            weight = np.float32(1)
            if values is not None:
                weight = values[np.uint64(entry)]
            if column_scale is not None:
                prefetch_item(column_scale, coming)
                weight *= column_scale[source]
            total = add(total, multiply(load(x, source, column, lanes), weight))
        if row_scale.size:
            total = multiply(total, row_scale[row])
        if diagonal.size:
            total = add(total, multiply(load(x, row, column, lanes), diagonal[row]))
        if bias.size:
            total = add(total, load(bias, 0, column, lanes))
        if accumulate:
            store(out, row, column, add(total, load(out, row, column, lanes)))
        else:
            stream(out, row, column, total)
