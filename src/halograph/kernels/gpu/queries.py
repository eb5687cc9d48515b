from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.first_order import first_order
from halograph.kernels.gpu.launch import load_rows, over_rows, own_rows, store_rows

_DEPTH = 1  # A program holds several blocks, and a batch has few rows to share out.


def bilinear_queries(
    entity: Tensor, relation: Tensor, is_complex: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return _Queries.apply(entity.contiguous(), relation.contiguous(), is_complex)


class _Queries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entity: Tensor, relation: Tensor, is_complex: bool) -> tuple[Tensor, ...]:
        query, count = torch.empty_like(entity), len(entity)
        outs = (query, entity.new_empty(count), entity.new_empty(count))
        over_rows(_forward, entity, relation, *outs, is_complex, depth=_DEPTH)
        ctx.is_complex = is_complex
        ctx.save_for_backward(entity, relation, query)
        return outs

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        given = (*ctx.saved_tensors, *(grad.contiguous() for grad in grads))
        of_entity, of_relation = torch.empty_like(given[0]), torch.empty_like(given[1])
        over_rows(_backward, *given, of_entity, of_relation, ctx.is_complex, depth=_DEPTH)
        return of_entity, of_relation, None


@triton.jit
def _parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The real and the imaginary ones."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _times(x: tl.tensor, y: tl.tensor, IS_COMPLEX: tl.constexpr, SIGN: tl.constexpr) -> tl.tensor:
    """With a `SIGN` of -1, times the conjugate of y."""
    if IS_COMPLEX:
        a, b = _parts(x)
        c, d = _parts(y)
        d *= SIGN
        product = tl.reshape(tl.join(a * c - b * d, a * d + b * c), x.shape)
    else:
        product = x * y
    return product


@triton.jit
def _slope(x: tl.tensor, IS_COMPLEX: tl.constexpr) -> tl.tensor:
    """|x| x, which is a third of the gradient of |x|^3."""
    if IS_COMPLEX:
        a, b = _parts(x)
        size = tl.sqrt(a * a + b * b)
        slope = tl.reshape(tl.join(size * a, size * b), x.shape)
    else:
        slope = tl.abs(x) * x
    return slope


@triton.jit(do_not_specialize=["count"])
def _forward(
    count: tl.tensor,
    entities: tl.tensor,
    relations: tl.tensor,
    queries: tl.tensor,
    true: tl.tensor,
    cubes: tl.tensor,
    IS_COMPLEX: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, real = own_rows(count, ROWS)
    scores = tl.zeros((ROWS, COLUMNS), queries.dtype.element_ty)
    sizes, other = tl.zeros_like(scores), (row + count // 2) % count
    for first in range(0, WIDTH, COLUMNS):
        tile = first + tl.arange(0, COLUMNS)[None, :]
        entity = load_rows(entities, row, real, tile, WIDTH)
        relation = load_rows(relations, row, real, tile, WIDTH)
        query = _times(entity, relation, IS_COMPLEX, 1)
        scores += query * load_rows(entities, other, real, tile, WIDTH)
        sizes += 2 * _slope(entity, IS_COMPLEX) * entity + _slope(relation, IS_COMPLEX) * relation
        store_rows(queries, row, real, tile, query, WIDTH)
    tl.store(true + row, tl.sum(scores, axis=1, keep_dims=True), mask=real)
    tl.store(cubes + row, tl.sum(sizes, axis=1, keep_dims=True), mask=real)


@triton.jit(do_not_specialize=["count"])
def _backward(
    count: tl.tensor,
    entities: tl.tensor,
    relations: tl.tensor,
    queries: tl.tensor,
    of_queries: tl.tensor,
    of_true: tl.tensor,
    of_cubes: tl.tensor,
    of_entities: tl.tensor,
    of_relations: tl.tensor,
    IS_COMPLEX: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row is the other's answer, so it fetches its gradient as an answer from there."""
    row, real = own_rows(count, ROWS)
    other = (row + count // 2) % count
    asking = tl.load(of_true + row, mask=real, other=0)
    answering = tl.load(of_true + other, mask=real, other=0)
    steepness = 3 * tl.load(of_cubes + row, mask=real, other=0)
    for first in range(0, WIDTH, COLUMNS):
        tile = first + tl.arange(0, COLUMNS)[None, :]
        entity = load_rows(entities, row, real, tile, WIDTH)
        relation = load_rows(relations, row, real, tile, WIDTH)
        grad = load_rows(of_queries, row, real, tile, WIDTH)
        grad += asking * load_rows(entities, other, real, tile, WIDTH)
        own = _times(grad, relation, IS_COMPLEX, -1) + 2 * steepness * _slope(entity, IS_COMPLEX)
        own += answering * load_rows(queries, other, real, tile, WIDTH)
        store_rows(of_entities, row, real, tile, own, WIDTH)
        own = _times(grad, entity, IS_COMPLEX, -1) + steepness * _slope(relation, IS_COMPLEX)
        store_rows(of_relations, row, real, tile, own, WIDTH)
