"""A softmax whose entries come in parts: merging their results, and what its gradient needs.

A part's result is [rows, heads x c], beside its log-sums of exponentials [rows, heads]. Those are
minus infinity where a row has no entries.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu import simd
from halograph.kernels.cpu.jit import uncounted_kernel
from halograph.kernels.cpu.simd import add, load, multiply, store, total
from halograph.kernels.cpu.simd_heads import exp
from halograph.kernels.csr import Csr
from halograph.runtime import buffers, threads
from halograph.runtime.context import current_runtime


def merge(csr: Csr, partial: Tensor, partial_logs: Tensor, out: Tensor, log_sums: Tensor) -> None:
    """Merge into row i of `out` and `log_sums` the partial result j, for each entry (i, j)."""
    assert (len(out), len(partial)) == csr.shape
    if not len(csr.columns):
        return
    with current_runtime().timeline.span("sparse", out.device):
        if choice.on_numba(out.device):
            arrays = map(threads.as_array, (csr.indptr, csr.columns, partial, partial_logs))
            lanes = simd.lanes(out.size(1) // log_sums.size(1))
            results = (threads.as_array(out), threads.as_array(log_sums))
            threads.run_rows(_merge, len(out), partial.numel(), lanes, *arrays, *results)
        else:
            works = _triton_works(log_sums.size(1), out.size(1), out.dtype, out.device)
            (_by_triton if works else reference)(csr, partial, partial_logs, out, log_sums)


def _by_triton(csr: Csr, *tensors: Tensor) -> None:
    from halograph.kernels.gpu import softmax as softmax_gpu

    softmax_gpu.merge(csr, *tensors)


@cache
def _triton_works(heads: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    csr = Csr(np.array([0, 0, 1, 4, 5]), np.array([2, 0, 1, 3, 3]), 4, device)
    like = torch.empty(0, dtype=dtype, device=device)
    results, logs = choice.noise(like, 8, width), choice.noise(like, 8, heads)

    def by(route: Callable[..., None]) -> tuple[Tensor, Tensor]:
        out, log_sums = results[4:].clone(), logs[4:].clone()
        log_sums[1].fill_(-torch.inf)
        route(csr, results[:4], logs[:4], out, log_sums)
        return out, log_sums

    return choice.prefer_triton("merge", device, lambda: by(_by_triton), lambda: by(reference))


def reference(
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


def row_terms(grad: Tensor, out: Tensor, log_sums: Tensor) -> Tensor:
    """[rows, heads x 2]: each log-sum, and grad . out, which the softmax's backward pass takes
    from each entry's grad . value."""
    rows, heads = log_sums.shape
    if not choice.on_numba(out.device):
        means = (grad * out).unflatten(1, (heads, -1)).sum(2)
        return torch.stack([log_sums, means], 2).flatten(1)
    terms = buffers.empty((rows, 2 * heads), out.dtype, out.device)
    arrays = map(threads.as_array, (grad, out, log_sums, terms))
    threads.run_rows(_row_terms, rows, out.numel(), simd.lanes(out.size(1) // heads), *arrays)
    return terms


@uncounted_kernel
def _merge(
    first: int,
    stop: int,
    lanes: np.ndarray,
    indptr: np.ndarray,
    columns: np.ndarray,
    partial: np.ndarray,
    partial_logs: np.ndarray,
    out: np.ndarray,
    log_sums: np.ndarray,
) -> None:
    one = np.float32(1)
    for i in range(first, stop):
        for entry in range(indptr[i], indptr[i + 1]):
            j = columns[entry]
            for head in range(log_sums.shape[1]):
                own, other, column = log_sums[i, head], partial_logs[j, head], head * lanes.itemsize
                if other == -np.inf:
                    continue
                result = load(partial, j, column, lanes)
                if own != -np.inf:
                    top = max(own, other)
                    kept, added = exp(own - top), exp(other - top)
                    share, other = one / (kept + added), top + np.log(kept + added)
                    before = multiply(load(out, i, column, lanes), kept * share)
                    result = add(before, multiply(result, added * share))
                store(out, i, column, result)
                log_sums[i, head] = other


@uncounted_kernel
def _row_terms(
    first: int,
    stop: int,
    lanes: np.ndarray,
    grad: np.ndarray,
    out: np.ndarray,
    log_sums: np.ndarray,
    terms: np.ndarray,
) -> None:
    for i in range(first, stop):
        for head in range(log_sums.shape[1]):
            column = head * lanes.itemsize
            products = multiply(load(grad, i, column, lanes), load(out, i, column, lanes))
            terms[i, 2 * head], terms[i, 2 * head + 1] = log_sums[i, head], total(products)
