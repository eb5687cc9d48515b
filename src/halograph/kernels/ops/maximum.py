"""The maximum over neighbours, and its gradients.

As in PyG, a row without entries is zero, and tied entries share the gradient evenly. Nothing is
kept per entry: the backward pass finds the winners again by comparing with the result.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import add, equal, full, load, multiply, prefetch, store, total
from halograph.kernels.cpu.simd import maximum as larger
from halograph.kernels.csr import Csr, Spans, sample_matrix, sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.product import AHEAD
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

# What one pass over the entries gives for each row. m is an entry's message.
MAXIMUM = 0  # max of m
TIES = 1  # how many m equal the row's result; also each entry's gradient, given `share`
GRADIENT = 2  # over the transpose: the sum of `share` over the rows where this row's m won


def reference(csr: Csr, x: Tensor, values: Tensor | None) -> Tensor:
    messages = x[csr.columns] if values is None else values[:, None] * x[csr.columns]
    index = csr.entry_rows()[:, None].expand_as(messages)
    out = messages.new_zeros(csr.shape[0], x.size(1))
    return out.scatter_reduce(0, index, messages, "amax", include_self=False).to(x.dtype)


def maximum(csr: Csr, x: Tensor, values: Tensor | None = None) -> Tensor:
    """[columns, width] to [rows, width]: the largest values[e] * x[j] of each row's entries."""
    assert x.size(0) == csr.shape[1]
    assert values is None or values.shape == csr.columns.shape
    values = None if values is None else values.to(sum_dtype(x.dtype)).contiguous()
    if has_kernel(*variant_of(x, values)):
        return _by_kernel(csr, x.contiguous(), values)
    return reference(csr, x, values)


def variant_of(x: Tensor, values: Tensor | None) -> tuple[int, torch.dtype, torch.device, bool]:
    return x.size(1), x.dtype, x.device, values is not None


def has_kernel(width: int, dtype: torch.dtype, device: torch.device, weighted: bool) -> bool:
    return choice.on_numba(device) or _triton_works(width, dtype, device, weighted)


def _by_kernel(csr: Csr, x: Tensor, values: Tensor | None) -> Tensor:
    return _Maximum.apply(csr, x, values).to(x.dtype)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _triton_works(width: int, dtype: torch.dtype, device: torch.device, weighted: bool) -> bool:
    csr, like = sample_matrix(device), torch.empty(0, dtype=sum_dtype(dtype), device=device)
    # Whole numbers tie often, and alike in every type.
    x = choice.noise(like, csr.shape[0], width).round().requires_grad_()
    values = choice.noise(like, len(csr.columns)).round().requires_grad_() if weighted else None

    def by(route: Callable[..., Tensor], operand: torch.dtype) -> tuple[Tensor, ...]:
        out = route(csr, x.to(operand), values)
        grads = torch.autograd.grad(out.sum(), [x] if values is None else [x, values])
        return tuple(result.detach().to(dtype) for result in (out, *grads))

    return choice.prefer_triton(
        "maximum", device, lambda: by(_by_kernel, dtype), lambda: by(reference, like.dtype)
    )


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, csr: Csr, x: Tensor, values: Tensor | None) -> Tensor:
        result = scan(MAXIMUM, csr, x, values)
        ctx.csr = csr
        ctx.save_for_backward(x, values, result)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        csr, (x, values, result) = ctx.csr, ctx.saved_tensors
        ties = ties_of(csr, x, values, result)
        share = torch.div(grad, ties, out=ties)
        grad_x = grad_values = None
        if ctx.needs_input_grad[2]:
            grad_values = gradient_of_values(csr, x, values, result, share)
        if ctx.needs_input_grad[1]:
            grad_x = gradient_of_rows(csr, x, values, result, share).to(x.dtype)
        return None, grad_x, grad_values


def ties_of(csr: Csr, x: Tensor, values: Tensor | None, result: Tensor) -> Tensor:
    """[rows, width]: how many share each gradient."""
    # torch's scatter counts the zero that it starts from as one more tie, and so does PyG.
    zeros = torch.eq(result, 0, out=buffers.empty_like(result))
    return scan(TIES, csr, x, values, result, into=zeros)


def gradient_of_values(
    csr: Csr, x: Tensor, values: Tensor, result: Tensor, share: Tensor
) -> Tensor:
    out = torch.zeros_like(values)
    scan(TIES, csr, x, values, result, share, out)
    return out


def gradient_of_rows(
    csr: Csr,
    x: Tensor,
    values: Tensor | None,
    result: Tensor,
    share: Tensor,
    into: Tensor | None = None,
) -> Tensor:
    flipped = None if values is None else values[csr.transposed_entries]
    return scan(GRADIENT, csr.transposed, x, flipped, result, share, into=into)


def scan(
    mode: int,
    csr: Csr,
    x: Tensor,
    values: Tensor | None,
    result: Tensor | None = None,
    share: Tensor | None = None,
    grad_values: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    """One pass over all entries, hubs included. Returns [rows, width]: new, or else `into`, whose
    maxima or sums it carries on."""
    if into is not None and not len(csr.columns):
        return into

    def over(spans: Spans, rows: Tensor | None, out: Tensor | None) -> Tensor:
        resumes = out is not None
        if out is None:
            out = buffers.empty((len(spans), x.size(1)), sum_dtype(x.dtype), x.device)
        if not choice.on_numba(x.device):
            from halograph.kernels.gpu.maximum import scan_spans

            tensors = (rows, csr.columns, x, values, result, share, grad_values, out)
            scan_spans(spans, mode, resumes, *tensors)
            return out
        vector, matrix = out.new_empty(0), out.new_empty(0, 0)
        spans.run(
            _scan_on_cpu,
            x,
            mode,
            resumes,
            csr.indptr[:0] if rows is None else rows,
            csr.columns,
            x,
            vector if values is None else values,
            matrix if result is None else result,
            matrix if share is None else share,
            vector if grad_values is None else grad_values,
            out,
        )
        return out

    with current_runtime().timeline.span("sparse", x.device):
        out = over(csr.rows, None, into)
        if (hubs := csr.hubs) is not None:
            partial = over(hubs.segments, hubs.segment_rows, None)
            whole = hubs.combine(partial, "max" if mode == MAXIMUM else "sum")
            if into is not None:
                whole = (torch.maximum if mode == MAXIMUM else torch.add)(whole, into[hubs.rows])
            out[hubs.rows] = whole
    return out


@kernel
def _scan_on_cpu(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    column: int,
    lanes: Any,
    mode: int,
    resumes: bool,
    rows: np.ndarray,
    columns: np.ndarray,
    x: np.ndarray,
    values: np.ndarray,
    result: np.ndarray,
    share: np.ndarray,
    grad_values: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(columns) - 1
    for span in range(first, stop):
        row = rows[span] if rows.size else span
        running = full(x, lanes, -np.inf if mode == MAXIMUM and starts[span] < stops[span] else 0)
        if resumes:
            if starts[span] == stops[span]:
                continue
            running = load(out, span, column, lanes)
        for entry in range(starts[span], stops[span]):
            other, coming = columns[entry], columns[min(entry + AHEAD, last)]
            weight = values[entry] if values.size else np.float32(1)
            if mode == GRADIENT:
                prefetch(result, coming, column, lanes)
                prefetch(share, coming, column, lanes)
                message = multiply(load(x, row, column, lanes), weight)
                won = equal(message, load(result, other, column, lanes))
                gradient = multiply(load(share, other, column, lanes), weight)
                running = add(running, multiply(won, gradient))
                continue
            prefetch(x, coming, column, lanes)
            source = load(x, other, column, lanes)
            if mode == MAXIMUM:
                running = larger(running, multiply(source, weight))
                continue
            won = equal(multiply(source, weight), load(result, row, column, lanes))
            running = add(running, won)
            if grad_values.size:
                gradient = multiply(won, load(share, row, column, lanes))
                grad_values[entry] += total(multiply(gradient, source))
        store(out, span, column, running)
