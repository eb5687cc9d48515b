"""The kernels of `additive`. Each takes as many heads as `heads` has lanes, from `head` on.

`scoring` is (of_rows, keys, bias, slope). `of_rows` has a run of `count` heads for each of: the
query, the shift of the exponentials, one over their sum, and the result times its gradient. Each
kernel reads those that the ones before it wrote. `rows` is empty but for hubs' segments.

A row's entries go in blocks: their scores, then all their exponentials in full vectors, then the
wide rows. One entry at a time, the core would wait for each exponential in turn.
"""

from typing import Any

import numpy as np
from numba import njit

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.jit import uncounted_kernel
from halograph.kernels.cpu.simd import (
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
from halograph.kernels.cpu.simd_heads import (
    BLOCK,
    any_above,
    exp,
    head_totals,
    scale_column,
    scratch,
    spread,
)
from halograph.kernels.ops.dropout import is_kept

_AHEAD = 40
_FULL = simd.lanes(16)
_LEEWAY = 10.0  # How far a score may exceed its row's shift before that is raised.
_LOWEST = -3e38  # A shift is finite, even if a score is not.


@njit(inline="always")
def _score(scoring: Any, i: int, j: int, entry: int, head: int, heads: Any) -> Any:
    """The scores, and their derivatives."""
    queries, keys, bias, slope = scoring
    inner = add(load(queries, i, head, heads), load(keys, j, head, heads))
    if bias.size:
        inner = add(inner, load(bias, entry, head, heads))
    steepness = slope_at(inner, slope)
    # Unfused, so that every kernel rounds a score alike.
    return multiply_unfused(inner, steepness), steepness


@njit(inline="always")
def _exponentiate(block: np.ndarray, rows: int) -> None:
    for at in range(0, rows * block.shape[1], _FULL.itemsize):
        store(block, 0, at, exp(load(block, 0, at, _FULL)))


@njit(inline="always")
def _ahead(columns: np.ndarray, entry: int) -> int:
    return columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))]


@njit(inline="always")
def _dropped(weight: Any, mask: Any, entry: int, head: int, heads: Any) -> Any:
    ids, key, least, scale = mask
    if ids.size:
        for lane in range(heads.itemsize):
            factor = scale * is_kept(ids[entry], head + lane, key, least)
            weight = scale_column(weight, lane, factor)
    return weight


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
    of_rows: np.ndarray,
) -> None:
    """`scoring` starts with the queries. A segment leaves its sums undivided."""
    column, keys, count = head * lanes.itemsize // heads.itemsize, scoring[1], scoring[1].shape[1]
    weights = scratch(keys, heads)
    for span in range(first, stop):
        i, running = rows[span] if rows.size else span, full(values, lanes, 0)
        start, shift, total = starts[span], full(keys, heads, _LOWEST), full(keys, heads, 0)
        if start < stops[span]:
            shift = maximum(shift, _score(scoring, i, columns[start], start, head, heads)[0])
        for block in range(start, stops[span], BLOCK):
            size, top = min(BLOCK, stops[span] - block), shift
            for _ in range(2):
                for k in range(size):
                    j = columns[np.uint64(block + k)]
                    score = _score(scoring, i, j, block + k, head, heads)[0]
                    top = maximum(top, score)
                    store(weights, k, 0, subtract(score, shift))
                if not any_above(subtract(top, shift), _LEEWAY):
                    break
                shrink, shift = exp(subtract(shift, top)), top
                running, total = multiply(running, spread(shrink, lanes)), multiply(total, shrink)
            _exponentiate(weights, size)
            for k in range(size):
                coming, j = _ahead(columns, block + k), columns[np.uint64(block + k)]
                prefetch(keys, coming, head, heads)
                prefetch(values, coming, column, lanes)
                weight = load(weights, k, 0, heads)
                total, weight = add(total, weight), _dropped(weight, mask, block + k, head, heads)
                value = load(values, j, column, lanes)
                running = add(running, multiply(value, spread(weight, lanes)))
        if not rows.size:
            if start < stops[span]:
                total = divide(full(keys, heads, 1), total)
            running = add(multiply(running, spread(total, lanes)), load(offset, 0, column, lanes))
        stream(out, span, column, running)
        store(of_rows, span, head, load(scoring[0], i, head, heads))
        store(of_rows, span, count + head, shift)
        store(of_rows, span, 2 * count + head, total)


@uncounted_kernel
def from_terms(
    first: int, stop: int, queries: np.ndarray, terms: np.ndarray, of_rows: np.ndarray
) -> None:
    count = queries.shape[1]
    for i in range(first, stop):
        for head in range(count):
            of_rows[i, head], of_rows[i, count + head] = queries[i, head], terms[i, 2 * head]
            of_rows[i, 2 * count + head], of_rows[i, 3 * count + head] = 1, terms[i, 2 * head + 1]


@uncounted_kernel
def backward_by_rows(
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
    grad: np.ndarray,
    has_dots: bool,
    grad_query: np.ndarray,
    of_rows: np.ndarray,
) -> None:
    """Completes `of_rows`, unless that of `scoring` `has_dots`. A segment leaves its three sums
    there instead, and no gradient."""
    column, keys, count = head * lanes.itemsize // heads.itemsize, scoring[1], scoring[1].shape[1]
    weights, slopes = scratch(keys, heads), scratch(keys, heads)
    for span in range(first, stop):
        i, mean_slope = rows[span] if rows.size else span, full(keys, heads, 0)
        plain = sloped = full(values, lanes, 0)
        shift = load(scoring[0], i, count + head, heads)
        share = load(scoring[0], i, 2 * count + head, heads)
        if has_dots and starts[span] == stops[span]:
            store(grad_query, span, head, mean_slope)
            continue
        prefetch(grad, i + 2, column, lanes)
        for block in range(starts[span], stops[span], BLOCK):
            size = min(BLOCK, stops[span] - block)
            for k in range(size):
                j = columns[np.uint64(block + k)]
                score, slope = _score(scoring, i, j, block + k, head, heads)
                store(weights, k, 0, subtract(score, shift))
                store(slopes, k, 0, slope)
            _exponentiate(weights, size)
            for k in range(size):
                coming, j = _ahead(columns, block + k), columns[np.uint64(block + k)]
                prefetch(keys, coming, head, heads)
                prefetch(values, coming, column, lanes)
                weight, slope = (
                    multiply(load(weights, k, 0, heads), share),
                    load(slopes, k, 0, heads),
                )
                mean_slope = add(mean_slope, multiply(weight, slope))
                weight, value = (
                    _dropped(weight, mask, block + k, head, heads),
                    load(values, j, column, lanes),
                )
                plain = add(plain, multiply(value, spread(weight, lanes)))
                sloped = add(sloped, multiply(value, spread(multiply(weight, slope), lanes)))
        grad_row = load(grad, i, column, lanes)
        dot = head_totals(multiply(grad_row, plain), heads)
        sloped_dot = head_totals(multiply(grad_row, sloped), heads)
        if rows.size:
            store(of_rows, span, head, sloped_dot)
            store(of_rows, span, count + head, mean_slope)
            store(of_rows, span, 2 * count + head, dot)
            continue
        if has_dots:
            dot = load(scoring[0], i, 3 * count + head, heads)
        else:
            for run in range(3):
                at = run * count + head
                store(of_rows, i, at, load(scoring[0], i, at, heads))
            store(of_rows, i, 3 * count + head, dot)
        store(grad_query, i, head, subtract(sloped_dot, multiply(dot, mean_slope)))


@uncounted_kernel
def backward_by_columns(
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
    grad: np.ndarray,
    places: np.ndarray,
    grad_bias: np.ndarray,
    grad_key: np.ndarray,
    grad_value: np.ndarray,
) -> None:
    """Over the transpose. `places` is empty if the entries have neither a bias nor a mask."""
    column, of_rows, count = (
        head * lanes.itemsize // heads.itemsize,
        scoring[0],
        scoring[1].shape[1],
    )
    weights, slopes = scratch(of_rows, heads), scratch(of_rows, heads)
    for span in range(first, stop):
        j, expected = rows[span] if rows.size else span, full(of_rows, heads, 0)
        plain = sloped = full(values, lanes, 0)
        prefetch(values, j + 2, column, lanes)
        for block in range(starts[span], stops[span], BLOCK):
            size = min(BLOCK, stops[span] - block)
            for k in range(size):
                i, entry = columns[np.uint64(block + k)], places[block + k] if places.size else 0
                score, slope = _score(scoring, i, j, entry, head, heads)
                store(weights, k, 0, subtract(score, load(of_rows, i, count + head, heads)))
                store(slopes, k, 0, slope)
            _exponentiate(weights, size)
            for k in range(size):
                coming = _ahead(columns, block + k)
                i, entry = columns[np.uint64(block + k)], places[block + k] if places.size else 0
                prefetch(of_rows, coming, head, heads)
                prefetch(of_rows, coming, 3 * count + head, heads)
                prefetch(grad, coming, column, lanes)
                share, slope = load(of_rows, i, 2 * count + head, heads), load(slopes, k, 0, heads)
                weight = multiply(load(weights, k, 0, heads), share)
                own = multiply(multiply(weight, slope), load(of_rows, i, 3 * count + head, heads))
                weight, grad_row = (
                    _dropped(weight, mask, entry, head, heads),
                    load(grad, i, column, lanes),
                )
                expected, steep = add(expected, own), multiply(weight, slope)
                plain = add(plain, multiply(grad_row, spread(weight, lanes)))
                sloped = add(sloped, multiply(grad_row, spread(steep, lanes)))
                if grad_bias.size:
                    dot = head_totals(multiply(grad_row, load(values, j, column, lanes)), heads)
                    store(grad_bias, entry, head, subtract(multiply(dot, steep), own))
        dot = head_totals(multiply(sloped, load(values, j, column, lanes)), heads)
        store(grad_key, span, head, subtract(dot, expected))
        stream(grad_value, span, column, plain)
