"""ComplEx's and DistMult's work on each triple of a batch, in one pass each way, on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import buffers
from halograph.kernels.first_order import first_order
from halograph.kernels.jit import kernel
from halograph.kernels.threads import as_array

_summing_kernel = partial(kernel, fastmath={"reassoc", "contract"}, _nrt=False)


def bilinear(
    rows: Tensor, relations: Tensor, kinds: np.ndarray, is_complex: bool, penalty: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries [n, dim], their true scores [n], `penalty` times their N3 [n], and the rest of
    `rows`. Query i is rows[i] times relations[kinds[i]]. Its answer is the row n / 2 away."""
    return _Bilinear.apply(rows, relations, kinds, is_complex, penalty)


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, relations: Tensor, *options: Any) -> tuple[Tensor, ...]:
        kinds, is_complex, penalty = options
        query = buffers.empty_like(rows[: len(kinds)])
        true, cubes = rows.new_empty(len(kinds)), rows.new_zeros(len(kinds))
        ctx.options = (kinds, is_complex, as_array(rows).dtype.type(penalty))
        _forward(*map(as_array, (rows, relations, query, true, cubes)), *ctx.options)
        ctx.save_for_backward(rows, relations, query)
        return query, true, cubes, rows[len(kinds) :].clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, relations, query = ctx.saved_tensors
        of_rows, of_relations = buffers.empty_like(rows), torch.zeros_like(relations)
        of_rows[len(query) :] = grads[3]
        given = (rows, relations, query, *(grad.contiguous() for grad in grads[:3]))
        _backward(*map(as_array, (*given, of_rows, of_relations)), *ctx.options)
        return of_rows, of_relations, None, None, None


@_summing_kernel
def _forward(
    rows: np.ndarray,
    relations: np.ndarray,
    query: np.ndarray,
    true: np.ndarray,
    cubes: np.ndarray,
    kinds: np.ndarray,
    is_complex: bool,
    penalty: float,
) -> None:
    n, width = query.shape
    for i in range(n):
        e, r, q, answer = rows[i], relations[kinds[i]], query[i], rows[(i + n // 2) % n]
        score = total = penalty - penalty
        if is_complex:
            for c in range(width // 2):
                q[2 * c] = e[2 * c] * r[2 * c] - e[2 * c + 1] * r[2 * c + 1]
                q[2 * c + 1] = e[2 * c] * r[2 * c + 1] + e[2 * c + 1] * r[2 * c]
            for c in range(width // 2 if penalty else 0):
                of_e = e[2 * c] * e[2 * c] + e[2 * c + 1] * e[2 * c + 1]
                of_r = r[2 * c] * r[2 * c] + r[2 * c + 1] * r[2 * c + 1]
                total += (of_e + of_e) * np.sqrt(of_e) + of_r * np.sqrt(of_r)
        else:
            for c in range(width):
                q[c] = e[c] * r[c]
                total += (e[c] + e[c]) * e[c] * abs(e[c]) + r[c] * r[c] * abs(r[c])
        for c in range(width):
            score += q[c] * answer[c]
        true[i], cubes[i] = score, penalty * total


@_summing_kernel
def _backward(
    rows: np.ndarray,
    relations: np.ndarray,
    query: np.ndarray,
    of_query: np.ndarray,
    of_true: np.ndarray,
    of_cubes: np.ndarray,
    of_rows: np.ndarray,
    of_relations: np.ndarray,
    kinds: np.ndarray,
    is_complex: bool,
    penalty: float,
) -> None:
    n, width = query.shape
    for i in range(n):
        other = (i + n // 2) % n
        e, r, out, of_r = rows[i], relations[kinds[i]], of_rows[i], of_relations[kinds[i]]
        g, answer, asking = of_query[i], rows[other], query[other]
        own, as_answer, slope = of_true[i], of_true[other], np.float32(3) * penalty * of_cubes[i]
        for c in range(width):
            out[c] = g[c] + own * answer[c]  # The query's whole gradient, for now.
        if is_complex:
            for c in range(width // 2):
                real, imaginary, a, b = out[2 * c], out[2 * c + 1], e[2 * c], e[2 * c + 1]
                x, y = r[2 * c], r[2 * c + 1]
                by_e = (slope + slope) * np.sqrt(a * a + b * b)
                by_r = slope * np.sqrt(x * x + y * y)
                of_r[2 * c] += real * a + imaginary * b + by_r * x
                of_r[2 * c + 1] += imaginary * a - real * b + by_r * y
                out[2 * c] = real * x + imaginary * y + by_e * a
                out[2 * c + 1] = imaginary * x - real * y + by_e * b
        else:
            for c in range(width):
                of_r[c] += out[c] * e[c] + slope * r[c] * abs(r[c])
                out[c] = out[c] * r[c] + (slope + slope) * e[c] * abs(e[c])
        for c in range(width):
            out[c] += as_answer * asking[c]
