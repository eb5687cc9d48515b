"""An optimizer's step on some rows of a table and of its state, in one pass.

    weight[rows] -= rate * step / (sqrt(squares) + eps)

`step` is the gradient, or Adam's running mean of it. SGD has no `squares`, and does not divide.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import sum_dtype
from halograph.kernels.registry import Operation, Variant

SGD, ADAGRAD, ROW_WISE, ADAM = range(4)


class Rule(NamedTuple):
    kind: int
    rate: float  # With any decay or bias correction.
    eps: float = 0.0
    first_gain: float = 0.0  # Adam's 1 - beta1.
    second_gain: float = 0.0


@Operation
def update(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> None:
    """`arrays` are the weights, then the state. `rows` [n] are distinct, `grad` is [n, width]."""
    weight, *state = arrays
    step = grad
    if rule.kind == ADAM:
        state[0][rows] = step = state[0][rows].lerp(grad, rule.first_gain)
        state[1][rows] = state[1][rows].lerp(grad.square(), rule.second_gain)
    elif rule.kind != SGD:
        state[0][rows] += grad.square() if rule.kind == ADAGRAD else grad.square().mean(1, True)
    if state:
        step = step / (state[-1][rows].sqrt() + rule.eps)
    weight[rows] -= rule.rate * step


def _variant(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> Variant:
    return grad.device, grad.dtype, grad.size(1), rule.kind


@update.example(_variant, cases=[(SGD,), (ADAGRAD,), (ROW_WISE,), (ADAM,)])
def _example(sample: Sample, kind: int) -> tuple[object, ...]:
    width, dtype = sample.width, sum_dtype(sample.dtype)
    widths = {SGD: [], ADAGRAD: [width], ROW_WISE: [1], ADAM: [width, width]}[kind]
    arrays = [sample.noise(70, columns, dtype=dtype).abs() for columns in (width, *widths)]
    rows = torch.arange(1, 70, 2, device=sample.device)
    return arrays, rows, sample.noise(len(rows), width, dtype=dtype), Rule(kind, 0.3, 0.1, 0.2, 0.4)
