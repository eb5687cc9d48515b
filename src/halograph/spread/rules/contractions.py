"""Products that sum over the rows, such as `x.T @ y`: each worker's part, and an all-reduce."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.spread.operands import common_rows, local_rows, shared
from halograph.spread.rules.reductions import total
from halograph.spread.tensor import Function, Spread, named, rule


def _contracted(
    product: Callable[..., Tensor], operands: Sequence[Tensor], axes: Sequence[int | None]
) -> Any:
    """`product` sums over one of the `axes` of each operand that has one."""
    pairs = list(zip(operands, axes, strict=True))
    spread = [x for x in operands if isinstance(x, Spread)]
    if any(
        x.axis != axis if isinstance(x, Spread) else x.layout != torch.strided for x, axis in pairs
    ):
        return NotImplemented
    if any(axis is not None and x.size(axis) != spread[0].rows.total for x, axis in pairs):
        return NotImplemented
    rows = common_rows(spread)
    local = [shared(x) if axis is None else local_rows(x, rows, axis) for x, axis in pairs]
    return total(product(*local))


@rule(*named("matmul __matmul__ __rmatmul__ mm bmm mv dot"), torch.linalg.matmul)
def matrix_product(func: Function, first: Tensor, second: Tensor) -> Any:
    if not all(isinstance(x, Tensor) and x.dim() for x in (first, second)):
        return NotImplemented
    if func is Tensor.__rmatmul__:
        func, first, second = torch.matmul, second, first
    return _contracted(func, [first, second], [first.dim() - 1, max(second.dim() - 2, 0)])


@rule(torch.einsum)
def einsum(func: Function, equation: str, *operands: Tensor) -> Any:
    if not isinstance(equation, str) or not all(isinstance(x, Tensor) for x in operands):
        return NotImplemented
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return NotImplemented
    # A character for each axis: its letter, or a dot within the ellipsis.
    pairs = zip(terms, operands, strict=True)
    terms = [term.replace("...", "." * (x.dim() - len(term) + 3)) for term, x in pairs]
    if [len(term) for term in terms] != [x.dim() for x in operands]:
        return NotImplemented
    letter = next(t[x.axis] for t, x in zip(terms, operands, strict=True) if isinstance(x, Spread))
    survives = letter in output if arrow else inputs.count(letter) == 1
    if letter == "." or survives or any(term.count(letter) > 1 for term in terms):
        return NotImplemented
    axes = [term.index(letter) if letter in term else None for term in terms]
    return _contracted(lambda *local: func(equation, *local), operands, axes)
