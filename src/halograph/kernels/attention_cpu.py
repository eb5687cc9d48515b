"""The CPU kernels of `attention`, which take one head at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.jit import uncounted_kernel
from halograph.kernels.cpu.simd import add, full, load, multiply, prefetch, slope_at, store, total
from halograph.kernels.csr import Spans
from halograph.kernels.ops import dropout
from halograph.kernels.ops.dropout import is_kept
from halograph.kernels.ops.product import AHEAD
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime


def forward(spans: Spans, *arguments: Any) -> None:
    _over_heads(_forward, spans, *arguments)


def backward(
    spans: Spans, rows: Tensor | None, columns: Tensor, operands: Any, *rest: Any
) -> Tensor:
    """Returns these spans' share of the gradient of `projection`."""
    projection = operands.projection
    zeros = operands.value.new_zeros((0, 0) if projection is None else projection.shape)
    shares: dict[tuple[int, int], Tensor] = {}

    def with_own_share(first: int, stop: int, *arguments: Any) -> None:
        _backward(first, stop, *arguments, shares.setdefault((first, stop), zeros.clone()).numpy())

    _over_heads(with_own_share, spans, rows, columns, operands, *rest)
    return sum((shares[part] for part in sorted(shares)), zeros)


def feature_gradients(features: Tensor, heads: int) -> Tensor:
    """[entries, d], to which the heads add in turn."""
    return buffers.empty_like(features).zero_()


def _over_heads(
    function: Callable[..., None],
    spans: Spans,
    rows: Tensor | None,
    columns: Tensor,
    operands: Any,
    options: Any,
    *rest: Any,
) -> None:
    value = operands.value
    heads, absent, no_index = options.heads, value.new_empty(0, 0), spans.starts[:0]
    lanes = simd.lanes(value.size(1) // heads)
    current_runtime().budget.make_room(2 * value.nbytes, f"attention over {len(value):,} rows")
    spans.run_tiles(
        function,
        [(head, lanes) for head in range(heads)],
        value.size(1),
        no_index if rows is None else rows,
        columns,
        tuple(absent if operand is None else operand for operand in operands),
        value.new_tensor([options.slope, dropout.keep_scale(options.p)]),
        (
            no_index if options.ids is None else options.ids,
            options.key,
            dropout.threshold(options.p),
        ),
        *(absent if argument is None else argument for argument in rest),
    )


@njit(inline="always")
def _score(operands: Any, i: int, j: int, entry: int, head: int, slope: float, lanes: Any) -> Any:
    """The score, its derivatives by the query, the key and `mix`, and the value."""
    queries, keys, values, mix, _, features, projection = operands
    column = head * lanes.itemsize
    query, key = load(queries, i, column, lanes), load(keys, j, column, lanes)
    value = load(values, j, column, lanes)
    if features.size:
        projected = full(keys, lanes, 0)
        for d in range(len(projection)):
            term = multiply(load(projection, d, column, lanes), features[entry, d])
            projected = add(projected, term)
        key, value = add(key, projected), value if mix.size else add(value, projected)
    if mix.size == 0:
        return total(multiply(query, key)), key, query, key, value
    inner = add(query, key)
    steepness = slope_at(inner, slope)
    derivative = multiply(steepness, load(mix, 0, column, lanes))
    score = total(multiply(derivative, inner))
    return score, derivative, derivative, multiply(inner, steepness), value


@njit(inline="always")
def _through_projection(
    operands: Any, grad: Any, entry: int, column: int, lanes: Any, by_features: Any, share: Any
) -> None:
    """Add to the gradients of the features and of `projection`, given that of their product."""
    features, projection = operands[5], operands[6]
    for d in range(len(projection)):
        term = multiply(grad, features[entry, d])
        store(share, d, column, add(load(share, d, column, lanes), term))
        if by_features.size:
            by_features[entry, d] += total(multiply(grad, load(projection, d, column, lanes)))


@njit(inline="always")
def _keep(mask: Any, entry: int, head: int, scale: float) -> Any:
    ids, key, least = mask
    if ids.size == 0:
        return np.float32(1)
    return scale if is_kept(ids[entry], head, key, least) else np.float32(0)


@uncounted_kernel
def _forward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    lanes: Any,
    rows: np.ndarray,
    columns: np.ndarray,
    operands: Any,
    constants: np.ndarray,
    mask: Any,
    out: np.ndarray,
    log_sums: np.ndarray,
) -> None:
    keys, values, slope, scale = operands[1], operands[2], constants[0], constants[1]
    column, last = head * lanes.itemsize, len(columns) - 1
    for span in range(first, stop):
        i = rows[span] if rows.size else span
        top, weights, running = slope - np.float32(np.inf), slope - slope, full(values, lanes, 0)
        for entry in range(starts[span], stops[span]):
            coming, j = columns[min(entry + AHEAD, last)], columns[entry]
            prefetch(keys, coming, column, lanes)
            prefetch(values, coming, column, lanes)
            score, _, _, _, value = _score(operands, i, j, entry, head, slope, lanes)
            if score > top:
                shrink = np.exp(top - score)
                top, weights, running = score, weights * shrink, multiply(running, shrink)
            weight = np.exp(score - top)
            weights += weight
            weight *= _keep(mask, entry, head, scale)
            running = add(running, multiply(value, weight))
        if starts[span] < stops[span]:
            running = multiply(running, np.float32(1) / weights)
        store(out, span, column, running)
        log_sums[span, head] = top + np.log(weights)


@uncounted_kernel
def _backward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    lanes: Any,
    rows: np.ndarray,
    columns: np.ndarray,
    operands: Any,
    constants: np.ndarray,
    mask: Any,
    transposed: bool,
    grad: np.ndarray,
    of_rows: np.ndarray,
    grad_bias: np.ndarray,  # Unused: on a CPU, `additive` serves a bias.
    grad_features: np.ndarray,
    out: np.ndarray,
    second_out: np.ndarray,
    share: np.ndarray,
) -> None:
    values, slope, scale = operands[2], constants[0], constants[1]
    column, last = head * lanes.itemsize, len(columns) - 1
    narrow, wide = (operands[0], grad) if transposed else (operands[1], values)
    for span in range(first, stop):
        own = rows[span] if rows.size else span
        grad_own = grad_mix = full(values, lanes, 0)
        grad_value = full(values, lanes, 0)
        for entry in range(starts[span], stops[span]):
            coming, other = columns[min(entry + AHEAD, last)], np.int64(columns[entry])
            prefetch(narrow, coming, column, lanes)
            prefetch(wide, coming, column, lanes)
            i, j = (other, own) if transposed else (own, other)
            score, by_query, by_key, by_mix, value = _score(
                operands, i, j, entry, head, slope, lanes
            )
            weight, keep = np.exp(score - of_rows[i, 2 * head]), _keep(mask, entry, head, scale)
            grad_row = load(grad, i, column, lanes)
            grad_weight = keep * total(multiply(grad_row, value))
            grad_score = weight * (grad_weight - of_rows[i, 2 * head + 1])
            if transposed:
                grad_own = add(grad_own, multiply(by_key, grad_score))
                grad_value = add(grad_value, multiply(grad_row, weight * keep))
            else:
                grad_own = add(grad_own, multiply(by_query, grad_score))
                grad_mix = add(grad_mix, multiply(by_mix, grad_score))
                if share.size:
                    back = multiply(by_key, grad_score)
                    if operands[3].size == 0:
                        back = add(back, multiply(grad_row, weight * keep))
                    _through_projection(operands, back, entry, column, lanes, grad_features, share)
        store(out, span, column, grad_own)
        if transposed:
            store(second_out, span, column, grad_value)
        elif second_out.size:
            store(second_out, span, column, grad_mix)
