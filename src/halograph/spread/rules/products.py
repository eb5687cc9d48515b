"""Products whose result keeps the spread axis. Each is described as `einsum` would: by a label for
every axis of its operands and of its result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.spread.operands import common_rows, local_rows, shared
from halograph.spread.tensor import Function, Spread, named, rule

Labels = Sequence[str | int]  # Axes that broadcast are numbered from their end.


def labelled(
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    labels: Sequence[Labels],
    of_result: Labels,
) -> Any:
    """`function` of the local operands, if they are all spread along one label of the result."""
    pairs = list(zip(operands, labels, strict=True))
    if any(x.dim() != len(own) or x.layout != torch.strided for x, own in pairs):
        return NotImplemented
    spread = [x for x in operands if isinstance(x, Spread)]
    along = {(own[x.axis], x.rows.total) for x, own in pairs if isinstance(x, Spread)}
    label, total = along.pop()
    if along or label not in of_result or any(own.count(label) > 1 for own in labels):
        return NotImplemented
    plain = [(x, own) for x, own in pairs if label in own and not isinstance(x, Spread)]
    if any(x.size(own.index(label)) not in (1, total) for x, own in plain):
        return NotImplemented
    rows = common_rows(spread)

    def local(x: Tensor, own: Labels) -> Tensor:
        if isinstance(x, Spread) or (label in own and x.size(own.index(label)) == total):
            return local_rows(x, rows, own.index(label))
        return shared(x)

    return Spread(function(*(local(*pair) for pair in pairs)), rows, of_result.index(label))


def batch_of(x: Tensor, others: int) -> list[str | int]:
    """The labels of all axes but the last `others`."""
    return list(range(others - x.dim(), 0))


@rule(F.linear)
def linear(func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(weight, Spread) or isinstance(bias, Spread) or not isinstance(input, Spread):
        return NotImplemented
    if input.axis == len(input.whole_shape) - 1 or (bias is not None and bias.dim() > 1):
        return NotImplemented
    return Spread(func(input.local, shared(weight), shared(bias)), input.rows, input.axis)


@rule(F.bilinear)
def bilinear(
    func: Function, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    if isinstance(weight, Spread) or isinstance(bias, Spread):
        return NotImplemented
    batch = batch_of(input1, 1)
    return labelled(
        lambda a, b: func(a, b, shared(weight), shared(bias)),
        [input1, input2],
        [[*batch, "i"], [*batch, "j"]],
        [*batch, "k"],
    )


def _of_matmul(a: Tensor, b: Tensor) -> tuple[list[Labels], Labels]:
    left, right = ["i"] * (a.dim() > 1), ["j"] * (b.dim() > 1)
    labels: list[Labels] = [[*batch_of(a, 2), *left, "k"], [*batch_of(b, 2), "k", *right]]
    return labels, [*max(batch_of(a, 2), batch_of(b, 2), key=len), *left, *right]


@rule(*named("matmul mm bmm mv __matmul__", torch, Tensor, torch.linalg))
def matmul(func: Function, input: Tensor, other: Any) -> Any:
    if not isinstance(other, Tensor):
        return NotImplemented
    if isinstance(input, Spread) and input.axis < input.dim() - 1 and _is_weight(other):
        return input.like(func(input.local, shared(other)))  # The common case, made fast.
    return labelled(func, [input, other], *_of_matmul(input, other))


def _is_weight(x: Tensor) -> bool:
    return not isinstance(x, Spread) and x.dim() == 2 and x.layout == torch.strided


@rule(*named("addmm baddbmm addmv"))
def addmm(func: Function, input: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    labels, of_result = _of_matmul(a, b)
    return labelled(
        lambda *operands: func(*operands, **scales),
        [input, a, b],
        [of_result[len(of_result) - input.dim() :], *labels],
        of_result,
    )


@rule(*named("outer"))
def outer(func: Function, input: Tensor, vec2: Tensor) -> Any:
    return labelled(func, [input, vec2], [["i"], ["j"]], ["i", "j"])


@rule(torch.einsum)
def einsum(func: Function, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->", 1)
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return NotImplemented
    batches = [batch_of(x, len(term) - len("...")) for term, x in zip(terms, operands, strict=True)]
    labels = [_expanded(term, batch) for term, batch in zip(terms, batches, strict=True)]
    batch = sorted({label for own in labels for label in own if isinstance(label, int)})
    return labelled(
        lambda *local: func(equation, *local), operands, labels, _expanded(output, batch)
    )


def _expanded(term: str, batch: Labels) -> Labels:
    head, dots, tail = term.partition("...")
    return [*head, *(batch if dots else []), *tail]
