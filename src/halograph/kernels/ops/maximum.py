"""The maximum over neighbours, and its gradients.

    out[i] = the largest values[entry] * x[j]    over the entries (i, j)

As in PyG, a row without entries is zero, and tied entries share the gradient evenly. Nothing is
kept per entry: the backward pass finds the winners again by comparing with the result.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import Csr, Spans, sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.registry import Operation, Variant
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

# What one pass over the entries gives for each row. m is an entry's message.
MAXIMUM = 0  # max of m
TIES = 1  # how many m equal the row's result; also each entry's gradient, given `share`
GRADIENT = 2  # over the transpose: the sum of `share` over the rows where this row's m won


@Operation
def spmm_max(csr: Csr, x: Tensor, values: Tensor | None) -> Tensor:
    messages = x[csr.columns] if values is None else values[:, None] * x[csr.columns]
    index = csr.entry_rows()[:, None].expand_as(messages)
    out = messages.new_zeros(csr.shape[0] + 1, x.size(1))  # The last row takes any padding.
    return out.scatter_reduce(0, index, messages, "amax", include_self=False)[:-1].to(x.dtype)


def maximum(csr: Csr, x: Tensor, values: Tensor | None = None) -> Tensor:
    """[columns, width] to [rows, width]."""
    assert x.size(0) == csr.shape[1]
    assert values is None or values.shape == csr.columns.shape
    values = None if values is None else values.to(sum_dtype(x.dtype)).contiguous()
    return spmm_max(csr, x.contiguous(), values)


def variant_of(x: Tensor, values: Tensor | None) -> Variant:
    return x.device, x.dtype, x.size(1), values is not None


@spmm_max.example(lambda csr, x, values: variant_of(x, values), cases=[(False,), (True,)])
def _example(sample: Sample, weighted: bool) -> tuple[object, ...]:
    # Whole numbers tie often, and alike in every type.
    x = sample.rows().round().requires_grad_()
    values = sample.noise(len(sample.matrix.columns), dtype=sum_dtype(x.dtype)).round()
    return sample.matrix, x, values.requires_grad_() if weighted else None


@spmm_max.driver
def _by_kernel(csr: Csr, x: Tensor, values: Tensor | None) -> Tensor:
    return _Maximum.apply(csr, x, values).to(x.dtype)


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

    def over(spans: Spans, out: Tensor | None) -> Tensor:
        resumes = out is not None
        if out is None:
            out = buffers.empty((len(spans), x.size(1)), sum_dtype(x.dtype), x.device)
        tensors = (values, result, share, grad_values, out)
        spmm_max.form(x.device).scan_spans(spans, mode, resumes, x, *tensors)
        return out

    with current_runtime().timeline.span("sparse", x.device):
        out = over(csr.rows, into)
        if (hubs := csr.hubs) is not None:
            reduce = "max" if mode == MAXIMUM else "sum"
            hubs.join(over(hubs.segments, None), reduce, out, resumes=into is not None)
    return out
