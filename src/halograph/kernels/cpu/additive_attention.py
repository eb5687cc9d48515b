"""GAT's attention on a CPU: score = leaky_relu(query[i] + key[j] + bias[entry]), one per head.

Scores cost little next to the values, so each of three sweeps reads the wide rows once, for all
heads, and nothing is kept per entry. With weights w and the leaky ReLU's slopes s, the gradient of
what that is given is w s (grad[i] . value[j] - grad[i] . result[i]). Summed along a row it is the
query's, and along a column the key's. Both sums need a dot product only once they are complete.

Each kernel takes as many heads as `heads` has lanes, from `head` on.

`scoring` is (of_rows, keys, bias, slope). `of_rows` has a run of `count` heads for each of: the
query, the shift of the exponentials, one over their sum, and the result times its gradient. Each
kernel reads those that the ones before it wrote. `rows` is empty but for hubs' segments.

A row's entries go in blocks: their scores, then all their exponentials in full vectors, then the
wide rows. One entry at a time, the core would wait for each exponential in turn.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.dropout import Mask, is_kept, mask_for
from halograph.kernels.cpu.launch import Kernel, or_empty, over_rows, over_tiles
from halograph.kernels.cpu.simd import (
    BLOCK,
    add,
    any_above,
    divide,
    exp,
    full,
    head_totals,
    load,
    maximum,
    multiply,
    multiply_unfused,
    prefetch,
    scale_column,
    scratch,
    slope_at,
    spread,
    store,
    stream,
    subtract,
)
from halograph.kernels.csr import Csr, Hubs
from halograph.kernels.first_order import first_order
from halograph.kernels.jit import uncounted_kernel
from halograph.kernels.ops.attention import Operands, Options
from halograph.kernels.ops.dense import column_sums
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

Scoring = tuple[np.ndarray, np.ndarray, np.ndarray, float]

_WIDEST = 128  # Columns that one sweep sums, unless a single head has more.
_AHEAD = 40
_FULL = simd.lanes(16)
_LEEWAY = 10.0  # How far a score may exceed its row's shift before that is raised.
_LOWEST = -3e38  # A shift is finite, even if a score is not.


def attention(csr: Csr, operands: Operands, options: Options, offset: Tensor) -> Tensor:
    """This and the other public functions are as in `ops.attention`, for `widened` operands."""
    return _Additive.apply(csr, options, offset.to(operands.value.dtype).contiguous(), *operands)


class _Sweeps:
    """Runs the kernels, with the arguments that they share."""

    def __init__(self, operands: Operands, options: Options) -> None:
        _, key, value, _, bias, *_ = operands
        self.value, heads, channels = value, options.heads, value.size(1) // options.heads
        self.heads, self.by_entry = heads, bias is not None or options.ids is not None
        fitting = range(1, max(1, _WIDEST // channels) + 1)
        together = max(count for count in fitting if heads % count == 0)
        self.lanes = simd.lanes(together * channels)
        self.tiles = [(head, simd.lanes(together)) for head in range(0, heads, together)]
        self.mask = mask_for(value, options.ids, options.key, options.p)
        slope = type(self.mask[3])(options.slope)
        self.scoring = (key, self.new(0, 0) if bias is None else bias, slope)

    def new(self, rows: int, width: int) -> Tensor:
        return buffers.empty((rows, width), self.value.dtype, self.value.device)

    def run(
        self, kernel: Kernel, csr: Csr, of_rows: Tensor, *rest: object, widths: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel's outputs of these widths: for the rows, and for any hubs' segments."""
        runtime, width = current_runtime(), self.value.size(1)
        runtime.budget.make_room(self.value.nbytes, f"attention over {len(self.value):,} rows")
        shared = (self.lanes, csr.columns, (of_rows, *self.scoring), self.mask, self.value, *rest)
        outs: tuple[list[Tensor], list[Tensor]] = ([], [])
        with runtime.timeline.span("sparse", self.value.device):
            for spans, own in zip(csr.all_spans, outs, strict=False):
                own += [self.new(len(spans), columns) for columns in widths]
                over_tiles(kernel, spans, self.tiles, width, or_empty(spans.rows), *shared, *own)
        return outs

    def forward(self, csr: Csr, query: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the first three runs of `of_rows`."""
        widths = [self.value.size(1), 3 * self.heads]
        (out, of_rows), partial = self.run(_forward, csr, query, offset[None], widths=widths)
        if (hubs := csr.hubs) is not None:
            results, of_rows[hubs.rows, self.heads :] = _join_segments(hubs, *partial)
            out[hubs.rows] += results
        return out, of_rows

    def of_rows(self, query: Tensor, terms: Tensor) -> Tensor:
        """All four runs, from `row_terms`: shifted by its log, a sum is one."""
        out = self.new(len(query), 4 * self.heads)
        over_rows(_from_terms, out, query, terms, out)
        return out

    def by_rows(
        self, csr: Csr, of_rows: Tensor, grad: Tensor, *, has_dots: bool
    ) -> tuple[Tensor, Tensor]:
        """The queries' gradient, and `of_rows` with its last run, unless it `has_dots` already."""
        heads = self.heads
        (grad_query, whole), partial = self.run(
            _backward_by_rows, csr, of_rows, grad, has_dots, widths=[heads, 4 * heads]
        )
        whole = of_rows if has_dots else whole
        if (hubs := csr.hubs) is not None:
            sloped_dot, slopes, dot = hubs.combine(partial[1][:, : 3 * heads], "sum").chunk(3, 1)
            if not has_dots:
                whole[hubs.rows, 3 * heads :] = dot
            grad_query[hubs.rows] = sloped_dot - whole[hubs.rows, 3 * heads :] * slopes
        return grad_query, whole

    def by_columns(
        self, csr: Csr, of_rows: Tensor, grad: Tensor, for_bias: bool
    ) -> dict[str, Tensor]:
        places = or_empty(csr.transposed_entries if self.by_entry else None)
        grad_bias = self.new(len(places) if for_bias else 0, self.heads)
        grads, partial = self.run(
            _backward_by_columns, csr.transposed, of_rows, grad, places, grad_bias,
            widths=[self.heads, self.value.size(1)],
        )  # fmt: skip
        if (hubs := csr.transposed.hubs) is not None:
            for whole, segments in zip(grads, partial, strict=True):
                whole[hubs.rows] = hubs.combine(segments, "sum")
        return {"key": grads[0], "value": grads[1]} | ({"bias": grad_bias} if for_bias else {})


class _Additive(torch.autograd.Function):
    """With all of each row's entries at hand, the result need not be kept."""

    @staticmethod
    def forward(ctx: Any, csr: Csr, options: Options, offset: Tensor, *tensors: Any) -> Tensor:
        operands = Operands(*tensors)
        out, of_rows = _Sweeps(operands, options).forward(csr, operands.query, offset)
        ctx.csr, ctx.options = csr, options
        ctx.save_for_backward(of_rows, *operands[1:])  # `of_rows` starts with the queries.
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = Operands(*ctx.saved_tensors), Operands(*ctx.needs_input_grad[3:])
        sweeps, grad = _Sweeps(saved, ctx.options), grad.contiguous()
        grad_query, of_rows = sweeps.by_rows(ctx.csr, saved.query, grad, has_dots=False)
        grads = sweeps.by_columns(ctx.csr, of_rows, grad, bool(wanted.bias)) | {"query": grad_query}
        grad_offset = column_sums(grad) if ctx.needs_input_grad[2] else None
        return None, None, grad_offset, *(grads.get(name) for name in Operands._fields)


def partial_attention(csr: Csr, operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    sweeps, query = _Sweeps(operands, options), operands.query
    out, of_rows = sweeps.forward(csr, query, query.new_zeros(operands.value.size(1)))
    _, shifts, shares = of_rows.chunk(3, 1)
    # A row without entries has a share of zero.
    return out, (shifts - shares.contiguous().log_()).nan_to_num_(torch.nan, -torch.inf, -torch.inf)


def along_rows(
    csr: Csr, operands: Operands, options: Options, terms: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    sweeps, query = _Sweeps(operands, options), operands.query
    return {"query": sweeps.by_rows(csr, sweeps.of_rows(query, terms), grad, has_dots=True)[0]}


def along_columns(
    csr: Csr, operands: Operands, options: Options, terms: Tensor, grad: Tensor, for_bias: bool
) -> dict[str, Tensor]:
    sweeps, query = _Sweeps(operands, options), operands.query
    return sweeps.by_columns(csr, sweeps.of_rows(query, terms), grad, for_bias)


def _join_segments(hubs: Hubs, sums: Tensor, of_segments: Tensor) -> tuple[Tensor, Tensor]:
    """Each hub's result, and [hubs, 2 x heads]: its shifts and one over its sums."""
    _, shifts, totals = of_segments.chunk(3, 1)
    shift = hubs.combine(shifts, "max")
    factors = (shifts - shift.repeat_interleave(hubs.offsets.diff(), 0)).exp()
    share = hubs.combine(totals * factors, "sum").reciprocal()
    sums = hubs.combine(sums.unflatten(1, (factors.size(1), -1)) * factors[..., None], "sum")
    return (sums * share[..., None]).flatten(1), torch.cat([shift, share], 1)


@njit(inline="always")
def _score(scoring: Scoring, i: int, j: int, entry: int, head: int, heads: Any) -> Any:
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
def _dropped(weight: Any, mask: Mask, entry: int, head: int, heads: Any) -> Any:
    ids, key, least, scale = mask
    if ids.size:
        for lane in range(heads.itemsize):
            factor = scale * is_kept(ids[entry], head + lane, key, least)
            weight = scale_column(weight, lane, factor)
    return weight


@uncounted_kernel
def _forward(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: np.ndarray,
    rows: np.ndarray,
    lanes: np.ndarray,
    columns: np.ndarray,
    scoring: Scoring,
    mask: Mask,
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
def _from_terms(
    first: int, stop: int, queries: np.ndarray, terms: np.ndarray, of_rows: np.ndarray
) -> None:
    count = queries.shape[1]
    for i in range(first, stop):
        for head in range(count):
            of_rows[i, head], of_rows[i, count + head] = queries[i, head], terms[i, 2 * head]
            of_rows[i, 2 * count + head], of_rows[i, 3 * count + head] = 1, terms[i, 2 * head + 1]


@uncounted_kernel
def _backward_by_rows(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: np.ndarray,
    rows: np.ndarray,
    lanes: np.ndarray,
    columns: np.ndarray,
    scoring: Scoring,
    mask: Mask,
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
                weight = multiply(load(weights, k, 0, heads), share)
                slope = load(slopes, k, 0, heads)
                mean_slope = add(mean_slope, multiply(weight, slope))
                weight = _dropped(weight, mask, block + k, head, heads)
                value = load(values, j, column, lanes)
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
def _backward_by_columns(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    head: int,
    heads: np.ndarray,
    rows: np.ndarray,
    lanes: np.ndarray,
    columns: np.ndarray,
    scoring: Scoring,
    mask: Mask,
    values: np.ndarray,
    grad: np.ndarray,
    places: np.ndarray,
    grad_bias: np.ndarray,
    grad_key: np.ndarray,
    grad_value: np.ndarray,
) -> None:
    """Over the transpose. `places` is empty if the entries have neither a bias nor a mask."""
    of_rows, count = scoring[0], scoring[1].shape[1]
    column = head * lanes.itemsize // heads.itemsize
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
                weight = _dropped(weight, mask, entry, head, heads)
                grad_row = load(grad, i, column, lanes)
                expected, steep = add(expected, own), multiply(weight, slope)
                plain = add(plain, multiply(grad_row, spread(weight, lanes)))
                sloped = add(sloped, multiply(grad_row, spread(steep, lanes)))
                if grad_bias.size:
                    dot = head_totals(multiply(grad_row, load(values, j, column, lanes)), heads)
                    store(grad_bias, entry, head, subtract(multiply(dot, steep), own))
        dot = head_totals(multiply(sloped, load(values, j, column, lanes)), heads)
        store(grad_key, span, head, subtract(dot, expected))
        stream(grad_value, span, column, plain)
