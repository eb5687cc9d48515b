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
from halograph.kernels.ops.gather import Tiered, example_array, gather, scatter
from halograph.kernels.registry import Operation, Variant

SGD, ADAGRAD, ROW_WISE, ADAM = range(4)


class Rule(NamedTuple):
    """The numbers of a step. Kernels get them as a tensor, so that a captured step can vary."""

    rate: float  # With any decay or bias correction.
    eps: float = 0.0
    first_gain: float = 0.0  # Adam's 1 - beta1.
    second_gain: float = 0.0


@Operation
def update(grad: Tensor, rows: Tensor, arrays: Sequence[Tiered], kind: int, rule: Tensor) -> None:
    """`grad` is [n, width]. `rows` [n] are distinct, but for negative ones, which are skipped.
    `arrays` are the weights, then the state."""
    rate, eps, first_gain, second_gain = rule
    weight, *state = (gather.reference(array, rows) for array in arrays)
    step = grad
    if kind == ADAM:
        step = state[0].lerp_(grad, first_gain)
        state[1].lerp_(grad.square(), second_gain)
    elif kind != SGD:
        state[0] += grad.square() if kind == ADAGRAD else grad.square().mean(1, True)
    if state:
        step = step / (state[-1].sqrt() + eps)
    for array, changed in zip(arrays, (weight - rate * step, *state), strict=True):
        scatter.reference(array, rows, changed)


def _variant(
    grad: Tensor, rows: Tensor, arrays: Sequence[Tiered], kind: int, rule: Tensor
) -> Variant:
    return grad.device, grad.dtype, grad.size(1), kind, arrays[0].host is not None


@update.example(
    _variant, cases=[(SGD, False), (ADAGRAD, False), (ROW_WISE, True), (ADAM, False), (ADAM, True)]
)
def _example(sample: Sample, kind: int, is_cached: bool) -> tuple[object, ...]:
    width, dtype, device = sample.width, sum_dtype(sample.dtype), sample.device
    widths = {SGD: [], ADAGRAD: [width], ROW_WISE: [1], ADAM: [width, width]}[kind]
    place = example_array if is_cached else Tiered
    arrays = [place(sample.noise(70, columns, dtype=dtype).abs()) for columns in (width, *widths)]
    rows = torch.arange(-7, 70, 3, device=device)
    rule = torch.tensor(Rule(0.3, 0.1, 0.2, 0.4), dtype=dtype, device=device)
    return sample.noise(len(rows), width, dtype=dtype), rows, arrays, kind, rule
