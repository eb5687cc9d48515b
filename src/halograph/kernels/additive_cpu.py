"""The kernels of `additive`. Each takes as many heads as `heads` has lanes, from `head` on.

`scoring` is (of_rows, keys, bias, slope), but for `normalise`, which gets the queries and writes
`of_rows`.
"""

from typing import Any

import numpy as np
from numba import njit

from halograph.kernels.dropout import is_kept
from halograph.kernels.jit import uncounted_kernel
from halograph.kernels.simd import (
    add,
    divide,
    full,
    load,
    maximum,
    multiply,
    multiply_unfused,
    prefetch,
    slope_at,
    store,
    stream,
    subtract,
)
from halograph.kernels.simd_heads import exp, head_totals, scale_column, spread

_AHEAD = 40
_NARROW_AHEAD = 48


@njit(inline="always")
def _score(scoring: Any, i: int, j: int, entry: int, head: int, heads: Any) -> Any:
    """The scores, and their derivatives."""
    queries, keys, bias, slope = scoring
    inner = add(load(queries, i, head, heads), load(keys, j, head, heads))
    if bias.size:
        inner = add(inner, load(bias, entry, head, heads))
    steepness = slope_at(inner, slope)
    # Unfused, so that every kernel rounds a score alike and none exceeds the top one.
    return multiply_unfused(inner, steepness), steepness


@njit(inline="always")
def _softmax(scoring: Any, score: Any, i: int, head: int, heads: Any) -> Any:
    of_rows, count = scoring[0], scoring[1].shape[1]
    top, share = load(of_rows, i, count + head, heads), load(of_rows, i, 2 * count + head, heads)
    return multiply(exp(subtract(score, top)), share)


@njit(inline="always")
def _dropped(weight: Any, mask: Any, entry: int, head: int, heads: Any) -> Any:
    ids, key, least, scale = mask
    if ids.size:
        for lane in range(heads.itemsize):
            factor = scale * is_kept(ids[entry], head + lane, key, least)
            weight = scale_column(weight, lane, factor)
    return weight


@uncounted_kernel
def normalise(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: Any,
    columns: np.ndarray,
    scoring: Any,
    of_rows: np.ndarray,
) -> None:
    queries, keys, last = scoring[0], scoring[1], len(columns) - 1
    for i in range(first, stop):
        top, weights = full(keys, heads, -np.inf), full(keys, heads, 0)
        for entry in range(starts[i], stops[i]):
            prefetch(keys, columns[min(entry + _NARROW_AHEAD, last)], head, heads)
            top = maximum(top, _score(scoring, i, columns[entry], entry, head, heads)[0])
        for entry in range(starts[i], stops[i]):
            score = _score(scoring, i, columns[entry], entry, head, heads)[0]
            weights = add(weights, exp(subtract(score, top)))
        store(of_rows, i, head, load(queries, i, head, heads))
        store(of_rows, i, keys.shape[1] + head, top)
        store(of_rows, i, 2 * keys.shape[1] + head, divide(full(keys, heads, 1), weights))


@uncounted_kernel
def forward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: Any,
    rows: np.ndarray,
    lanes: Any,
    columns: np.ndarray,
    scoring: Any,
    mask: Any,
    values: np.ndarray,
    offset: np.ndarray,
    out: np.ndarray,
) -> None:
    column, last = head * lanes.itemsize // heads.itemsize, len(columns) - 1
    for span in range(first, stop):
        i, running = rows[span] if rows.size else span, full(values, lanes, 0)
        for entry in range(starts[span], stops[span]):
            coming, j = columns[min(entry + _AHEAD, last)], columns[entry]
            prefetch(scoring[1], coming, head, heads)
            prefetch(values, coming, column, lanes)
            weight = _softmax(scoring, _score(scoring, i, j, entry, head, heads)[0], i, head, heads)
            weight = _dropped(weight, mask, entry, head, heads)
            running = add(running, multiply(load(values, j, column, lanes), spread(weight, lanes)))
        if not rows.size:  # A hub gets it once, after its segments are summed.
            running = add(running, load(offset, 0, column, lanes))
        stream(out, span, column, running)


@uncounted_kernel
def backward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: Any,
    rows: np.ndarray,
    lanes: Any,
    columns: np.ndarray,
    places: np.ndarray,
    scoring: Any,
    mask: Any,
    values: np.ndarray,
    grad: np.ndarray,
    by_entry: np.ndarray,
    out: np.ndarray,
) -> None:
    """Over the transpose: the values' gradient, and each weight times its gradient."""
    column, last = head * lanes.itemsize // heads.itemsize, len(columns) - 1
    count = by_entry.shape[1]
    for span in range(first, stop):
        j, running = rows[span] if rows.size else span, full(values, lanes, 0)
        for at in range(starts[span], stops[span]):
            ahead, i, entry = min(at + _AHEAD, last), columns[at], places[at]
            prefetch(scoring[0], columns[ahead], head, heads)
            prefetch(scoring[0], columns[ahead], 2 * count + head, heads)
            prefetch(by_entry, places[ahead], head, heads)
            prefetch(grad, columns[ahead], column, lanes)
            weight = _softmax(scoring, _score(scoring, i, j, entry, head, heads)[0], i, head, heads)
            weight = _dropped(weight, mask, entry, head, heads)
            grad_row = load(grad, i, column, lanes)
            running = add(running, multiply(grad_row, spread(weight, lanes)))
            dots = head_totals(multiply(grad_row, load(values, j, column, lanes)), heads)
            store(by_entry, entry, head, multiply(dots, weight))
        stream(out, span, column, running)


@uncounted_kernel
def through_softmax(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: Any,
    columns: np.ndarray,
    scoring: Any,
    by_entry: np.ndarray,
    out: np.ndarray,
) -> None:
    """Turn `by_entry` into the gradient of what leaky ReLU is given, and sum that by row."""
    last = len(columns) - 1
    for i in range(first, stop):
        mean = running = full(out, heads, 0)
        for entry in range(starts[i], stops[i]):
            mean = add(mean, load(by_entry, entry, head, heads))
        for entry in range(starts[i], stops[i]):
            prefetch(scoring[1], columns[min(entry + _NARROW_AHEAD, last)], head, heads)
            score, steepness = _score(scoring, i, columns[entry], entry, head, heads)
            expected = multiply(_softmax(scoring, score, i, head, heads), mean)
            grad = multiply(subtract(load(by_entry, entry, head, heads), expected), steepness)
            store(by_entry, entry, head, grad)
            running = add(running, grad)
        store(out, i, head, running)


@uncounted_kernel
def sum_entries(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: Any,
    rows: np.ndarray,
    places: np.ndarray,
    by_entry: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(places) - 1
    for span in range(first, stop):
        running = full(out, heads, 0)
        for at in range(starts[span], stops[span]):
            prefetch(by_entry, places[min(at + _NARROW_AHEAD, last)], head, heads)
            running = add(running, load(by_entry, places[at], head, heads))
        store(out, span, head, running)
