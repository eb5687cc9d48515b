"""The CPU kernels of `attention`, which take one head at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from halograph.kernels import dropout, simd
from halograph.kernels.csr import Spans
from halograph.kernels.dropout import is_kept
from halograph.kernels.jit import kernel
from halograph.kernels.product import AHEAD
from halograph.kernels.simd import add, full, load, multiply, prefetch, slope_at, store, total


def forward(spans: Spans, *arguments: Any) -> None:
    _over_heads(_forward, spans, *arguments)


def backward(spans: Spans, *arguments: Any) -> None:
    _over_heads(_backward, spans, *arguments)


def _over_heads(
    function: Callable[..., None],
    spans: Spans,
    rows: Tensor | None,
    columns: Tensor,
    operands: Any,
    options: Any,
    *rest: Any,
) -> None:
    query, key, value, mix, bias = operands
    heads, absent, no_index = options.heads, value.new_empty(0, 0), spans.starts[:0]
    lanes = simd.lanes(value.size(1) // heads)
    spans.run_tiles(
        function,
        [(head, lanes) for head in range(heads)],
        value.size(1),
        simd.lanes(key.size(1) // heads),
        no_index if rows is None else rows,
        columns,
        (query, key, value, absent if mix is None else mix, absent if bias is None else bias),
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
    """The score, and its derivatives by the query, the key and `mix`."""
    queries, keys, _, mix, bias = operands
    column = head * lanes.itemsize
    query, key = load(queries, i, column, lanes), load(keys, j, column, lanes)
    if mix.size == 0:
        return total(multiply(query, key)), key, query, key
    inner = add(query, key)
    if bias.size:
        inner = add(inner, bias[entry, head])
    steepness = slope_at(inner, slope)
    derivative = multiply(steepness, load(mix, 0, column, lanes))
    return total(multiply(derivative, inner)), derivative, derivative, multiply(inner, steepness)


@njit(inline="always")
def _keep(mask: Any, entry: int, head: int, scale: float) -> Any:
    ids, key, least = mask
    if ids.size == 0:
        return np.float32(1)
    return scale if is_kept(ids[entry], head, key, least) else np.float32(0)


@kernel
def _forward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    lanes: Any,
    key_lanes: Any,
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
            prefetch(keys, coming, head * key_lanes.itemsize, key_lanes)
            prefetch(values, coming, column, lanes)
            score = _score(operands, i, j, entry, head, slope, key_lanes)[0]
            if score > top:
                shrink = np.exp(top - score)
                top, weights, running = score, weights * shrink, multiply(running, shrink)
            weight = np.exp(score - top)
            weights += weight
            weight *= _keep(mask, entry, head, scale)
            running = add(running, multiply(load(values, j, column, lanes), weight))
        if starts[span] < stops[span]:
            running = multiply(running, np.float32(1) / weights)
        store(out, span, column, running)
        log_sums[span, head] = top + np.log(weights)


@kernel
def _backward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    lanes: Any,
    key_lanes: Any,
    rows: np.ndarray,
    columns: np.ndarray,
    operands: Any,
    constants: np.ndarray,
    mask: Any,
    transposed: bool,
    grad: np.ndarray,
    of_rows: np.ndarray,
    grad_bias: np.ndarray,
    out: np.ndarray,
    second_out: np.ndarray,
) -> None:
    values, slope, scale = operands[2], constants[0], constants[1]
    column, key_column, last = head * lanes.itemsize, head * key_lanes.itemsize, len(columns) - 1
    narrow, wide = (operands[0], grad) if transposed else (operands[1], values)
    for span in range(first, stop):
        own = rows[span] if rows.size else span
        grad_own = grad_mix = full(values, key_lanes, 0)
        grad_value = full(values, lanes, 0)
        for entry in range(starts[span], stops[span]):
            coming, other = columns[min(entry + AHEAD, last)], np.int64(columns[entry])
            prefetch(narrow, coming, key_column, key_lanes)
            prefetch(wide, coming, column, lanes)
            i, j = (other, own) if transposed else (own, other)
            score, by_query, by_key, by_mix = _score(operands, i, j, entry, head, slope, key_lanes)
            weight, keep = np.exp(score - of_rows[i, 2 * head]), _keep(mask, entry, head, scale)
            grad_row = load(grad, i, column, lanes)
            grad_weight = keep * total(multiply(grad_row, load(values, j, column, lanes)))
            grad_score = weight * (grad_weight - of_rows[i, 2 * head + 1])
            if transposed:
                grad_own = add(grad_own, multiply(by_key, grad_score))
                grad_value = add(grad_value, multiply(grad_row, weight * keep))
            else:
                grad_own = add(grad_own, multiply(by_query, grad_score))
                grad_mix = add(grad_mix, multiply(by_mix, grad_score))
                if grad_bias.size:
                    grad_bias[entry, head] = grad_score * total(by_query)
        store(out, span, key_column, grad_own)
        if transposed:
            store(second_out, span, column, grad_value)
        elif second_out.size:
            store(second_out, span, key_column, grad_mix)
