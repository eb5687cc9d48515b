import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans
from halograph.kernels.gpu import launch
from halograph.kernels.gpu.dropout import kept, mask_for
from halograph.kernels.gpu.launch import (
    own_spans,
)
from halograph.kernels.ops.attention import Operands, Options

_DEPTH = 2  # Half the usual block, since the backward pass holds several.
# A program that keeps a share of the gradient of `projection` takes many rows however they are
# aligned, so that the shares stay small.
_SHARING_NUMBERS, _SHARING_WARPS = 1024, 8


def forward(spans: Spans, operands: Operands, options: Options, *outs: Tensor) -> None:
    _over_heads(_forward, spans, operands, options, *outs)


def backward(
    spans: Spans, operands: Operands, options: Options, transposed: bool, *rest: Tensor | None
) -> Tensor | None:
    """Returns these spans' share of the gradient of `projection`."""
    if operands.projection is None or transposed:
        _over_heads(_backward, spans, operands, options, transposed, *rest, None)
        return None
    c_block = triton.next_power_of_2(operands.value.size(1) // options.heads)
    block = min(launch.MOST_ROWS, _SHARING_NUMBERS // c_block)
    programs = triton.cdiv(len(spans), block)
    shares = operands.projection.new_zeros(programs, *operands.projection.shape)
    shape = (block, _SHARING_WARPS)
    _over_heads(_backward, spans, operands, options, transposed, *rest, shares, shape=shape)
    return shares.sum(0)


def feature_gradients(features: Tensor, heads: int) -> Tensor:
    """[entries, heads, d]: the heads run at once, so each has its own."""
    return features.new_empty(len(features), heads, features.size(1))


def _over_heads(
    kernel: launch.Kernel,
    spans: Spans,
    operands: Operands,
    options: Options,
    *rest: object,
    shape: tuple[int, int] | None = None,
) -> None:
    if not len(spans):
        return
    value, heads = operands.value, options.heads
    k, c = operands.key.size(1) // heads, value.size(1) // heads
    k_block, c_block = triton.next_power_of_2(k), triton.next_power_of_2(c)
    block, warps = shape or launch.block_shape(c, c_block, (*operands[:3], *rest), _DEPTH)
    d = 0 if operands.features is None else operands.features.size(1)
    key, least, scale = mask_for(value, options.key, options.p)
    scoring = (*operands, launch.as_scalar(options.slope, value))
    arguments = (spans.rows, spans.columns, *scoring, scale, options.ids, key, least, *rest)
    kernel[(triton.cdiv(len(spans), block), heads)](
        spans.by_length, spans.starts, spans.stops, len(spans), *launch.addressable(arguments),
        HEADS=heads, K=k, C=c, D=d, K_BLOCK=k_block, C_BLOCK=c_block, ROWS=block,
        num_warps=warps, **launch.OPTIONS,
    )  # fmt: skip


@triton.jit
def _head(
    matrix: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The addresses [ROWS, BLOCK] of this program's head, and which of them it has."""
    columns = tl.arange(0, BLOCK)[None, :]
    return matrix + (rows * HEADS + tl.program_id(1)) * N + columns, columns < N


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    address, inside = _head(matrix, rows, HEADS, N, BLOCK)
    return tl.load(address, mask=live & inside, other=0)


@triton.jit
def _store(
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    address, inside = _head(matrix, rows, HEADS, N, BLOCK)
    tl.store(address, block, mask=live & inside)


@triton.jit
def _score(
    queries: tl.tensor,
    keys: tl.tensor,
    att: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    slope: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    K_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The score [ROWS, 1], its derivatives by the query, the key and `att`, and the projected
    features."""
    query = _load(queries, i, live, HEADS, K, K_BLOCK)
    key = _load(keys, j, live, HEADS, K, K_BLOCK)
    projected = tl.zeros_like(key)
    if features is not None:
        for d in range(D):
            feature = tl.load(features + entry * D + d, mask=live, other=0)
            # As a whole block: a single row would get a layout of its own, with narrower loads.
            projected += feature * _load(projection, 0 * i + d, live, HEADS, K, K_BLOCK)
        key += projected
    terms, by_query, by_key, by_att = query * key, key, query, key
    if att is not None:
        inner = query + key
        if bias is not None:
            inner += _load(bias, entry, live, HEADS, K, K_BLOCK)
        steepness = tl.where(inner > 0, 1, tl.load(slope))
        by_query = steepness * _load(att, 0 * i, live, HEADS, K, K_BLOCK)
        terms, by_key, by_att = by_query * inner, by_query, inner * steepness
    return tl.sum(terms, axis=1, keep_dims=True), by_query, by_key, by_att, projected


@triton.jit
def _through_projection(
    grad: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    grad_features: tl.tensor,
    shares: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    K_BLOCK: tl.constexpr,
) -> None:
    """The gradients of the features and of `projection`, given that of their product."""
    for d in range(D):
        share, inside = _head(shares, tl.program_id(0).to(tl.int64) * D + d, HEADS, K, K_BLOCK)
        feature = tl.load(features + entry * D + d, mask=live, other=0)
        before = tl.load(share, mask=inside, other=0)
        # Several threads read each number of this program's share, between two writes.
        tl.debug_barrier()
        tl.store(share, before + tl.sum(feature * grad, axis=0, keep_dims=True), mask=inside)
        if grad_features is not None:
            row = _load(projection, 0 * entry + d, live, HEADS, K, K_BLOCK)
            dot = tl.sum(grad * row, axis=1, keep_dims=True)
            _store(grad_features + d, entry, live, dot, HEADS, D, 1)
    tl.debug_barrier()


@triton.jit
def _dropped(
    x: tl.tensor,
    ids: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
    key: tl.tensor,
    least: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    if ids is not None:
        keep = kept(tl.load(ids + entry, mask=live, other=0), tl.program_id(1), key, least)
        x = tl.where(keep, x * tl.load(scale), 0)
    return x


@triton.jit(do_not_specialize=["count", "key", "least"])
def _forward(
    order: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    att: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    ids: tl.tensor,
    key: tl.tensor,
    least: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    K_BLOCK: tl.constexpr,
    C_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    span, start, length, real = own_spans(order, starts, stops, count, ROWS)
    i = span
    if rows is not None:
        i = tl.load(rows + span, mask=real, other=0)
    top = tl.zeros((ROWS, 1), out.dtype.element_ty)
    weights, running = tl.zeros_like(top), tl.zeros((ROWS, C_BLOCK), out.dtype.element_ty)
    step, longest = 0, tl.max(length)
    while step < longest:
        live, entry = step < length, start + step
        j = tl.load(columns + entry, mask=live, other=0).to(tl.int64)
        score, _, _, _, projected = _score(
            queries, keys, att, bias, features, projection, slope, i, j, entry, live,
            HEADS, K, D, K_BLOCK,
        )  # fmt: skip
        value = _load(values, j, live, HEADS, C, C_BLOCK)
        if att is None:
            value += projected
        score = tl.where(live, score, top)
        before = tl.where(step == 0, score, top)
        top = tl.maximum(before, score)
        shrink, weight = tl.exp(before - top), tl.where(live, tl.exp(score - top), 0)
        weights = weights * shrink + weight
        weight = _dropped(weight, ids, entry, live, key, least, scale)
        running = running * shrink + weight * value
        step += 1
    weights = tl.where(length > 0, weights, 1)
    _store(out, span, real, running / weights, HEADS, C, C_BLOCK)
    log_sum = tl.where(length > 0, top + tl.log(weights), float("-inf"))
    _store(log_sums, span, real, log_sum, HEADS, 1, 1)


@triton.jit(do_not_specialize=["count", "key", "least"])
def _backward(
    order: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    att: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    ids: tl.tensor,
    key: tl.tensor,
    least: tl.tensor,
    TRANSPOSED: tl.constexpr,
    grad: tl.tensor,
    of_rows: tl.tensor,
    grad_bias: tl.tensor,
    grad_features: tl.tensor,
    out: tl.tensor,
    second_out: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    K_BLOCK: tl.constexpr,
    C_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    span, start, length, real = own_spans(order, starts, stops, count, ROWS)
    own = span
    if rows is not None:
        own = tl.load(rows + span, mask=real, other=0)
    grad_own = tl.zeros((ROWS, K_BLOCK), out.dtype.element_ty)
    grad_att, grad_value = tl.zeros_like(grad_own), tl.zeros((ROWS, C_BLOCK), out.dtype.element_ty)
    step, longest = 0, tl.max(length)
    while step < longest:
        live, entry = step < length, start + step
        i, j = own, tl.load(columns + entry, mask=live, other=0).to(tl.int64)
        if TRANSPOSED:
            i, j = j, own
        score, by_query, by_key, by_att, projected = _score(
            queries, keys, att, bias, features, projection, slope, i, j, entry, live,
            HEADS, K, D, K_BLOCK,
        )  # fmt: skip
        value = _load(values, j, live, HEADS, C, C_BLOCK)
        if att is None:
            value += projected
        log_sum = _load(of_rows, i, live, HEADS, 2, 1)
        weight = tl.where(live, tl.exp(score - log_sum), 0)
        dropped = _dropped(weight, ids, entry, live, key, least, scale)
        grad_row = _load(grad, i, live, HEADS, C, C_BLOCK)
        dot = tl.sum(grad_row * value, axis=1, keep_dims=True)
        grad_score = dropped * dot - weight * _load(of_rows + 1, i, live, HEADS, 2, 1)
        if TRANSPOSED:
            grad_own += by_key * grad_score
            grad_value += grad_row * dropped
        else:
            grad_own += by_query * grad_score
            grad_att += by_att * grad_score
            if grad_bias is not None:
                _store(grad_bias, entry, live, by_query * grad_score, HEADS, K, K_BLOCK)
            if features is not None:
                back = by_key * grad_score
                if att is None:
                    back += grad_row * dropped
                _through_projection(
                    back, features, projection, grad_features, shares, entry, live,
                    HEADS, K, D, K_BLOCK,
                )  # fmt: skip
        step += 1
    _store(out, span, real, grad_own, HEADS, K, K_BLOCK)
    if TRANSPOSED:
        _store(second_out, span, real, grad_value, HEADS, C, C_BLOCK)
    elif att is not None:
        _store(second_out, span, real, grad_att, HEADS, K, K_BLOCK)
