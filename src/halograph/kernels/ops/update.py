"""An optimizer's step on some rows of a table and of its state, in one pass."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import uncounted_kernel
from halograph.kernels.cpu.simd import prefetch_item
from halograph.runtime import threads

SGD, ADAGRAD, ROW_WISE, ADAM = range(4)
_AHEAD = 4  # Rows.


class Rule(NamedTuple):
    kind: int
    rate: float  # With any decay or bias correction.
    eps: float = 0.0
    first_gain: float = 0.0  # Adam's 1 - beta1.
    second_gain: float = 0.0


def reference(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> None:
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


def update(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> None:
    """`arrays` are the weights, then the state. `rows` [n] are distinct, `grad` is [n, width]."""
    assert grad.shape == (len(rows), arrays[0].size(1))
    grad = grad.contiguous()
    if not choice.on_numba(grad.device):
        works = len(rows) and _triton_works(rule.kind, grad.size(1), grad.dtype, grad.device)
        return (_by_triton if works else reference)(arrays, rows, grad, rule)
    # The arrays that a rule lacks are stood in for, so that all rules share one kernel.
    three = (arrays[0], arrays[len(arrays) // 2], arrays[-1])
    flat = [threads.as_array(array).reshape(-1) for array in three]
    numbers = np.array(rule[1:], flat[0].dtype)
    arguments = (rows.numpy(), threads.as_array(grad), *flat, rule.kind, numbers)
    return threads.run_rows(_update_on_cpu, len(rows), 2 * grad.numel(), *arguments)


def _by_triton(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> None:
    from halograph.kernels.gpu.update import update

    update(arrays, rows, grad, rule)


@cache
def _triton_works(kind: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    like, rows = torch.empty(0, dtype=dtype, device=device), torch.arange(1, 70, 2, device=device)
    widths = {SGD: [], ADAGRAD: [width], ROW_WISE: [1], ADAM: [width, width]}[kind]

    def by(route: Callable[..., None]) -> tuple[Tensor, ...]:
        arrays = [choice.noise(like, 70 + i, w).abs() for i, w in enumerate([width, *widths])]
        route(arrays, rows, choice.noise(like, len(rows), width), Rule(kind, 0.3, 0.1, 0.2, 0.4))
        return tuple(arrays)

    return choice.prefer_triton("update", device, lambda: by(_by_triton), lambda: by(reference))


@uncounted_kernel
def _update_on_cpu(
    first: int,
    stop: int,
    rows: np.ndarray,
    grad: np.ndarray,
    weight: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    kind: int,
    numbers: np.ndarray,
) -> None:
    rate, eps, first_gain, second_gain = numbers[0], numbers[1], numbers[2], numbers[3]
    width = grad.shape[1]
    for at in range(first, stop):
        coming = rows[min(at + _AHEAD, stop - 1)] * width
        for column in range(0, width, 16):
            prefetch_item(weight, coming + column)
            if kind in (ADAGRAD, ADAM):
                prefetch_item(means, coming + column)
                prefetch_item(squares, coming + column)
        start, g = rows[at] * width, grad[at]
        w, m, s = weight[start:], means[start:], squares[start:]
        if kind == ADAM:
            for c in range(width):
                m[c] += first_gain * (g[c] - m[c])
                s[c] += second_gain * (g[c] * g[c] - s[c])
                w[c] -= rate * m[c] / (np.sqrt(s[c]) + eps)
        elif kind == ADAGRAD:
            for c in range(width):
                s[c] += g[c] * g[c]
                w[c] -= rate * g[c] / (np.sqrt(s[c]) + eps)
        else:
            scale = rate
            if kind == ROW_WISE:
                total = rate - rate
                for c in range(width):
                    total += g[c] * g[c]
                squares[rows[at]] += total / width
                scale = rate / (np.sqrt(squares[rows[at]]) + eps)
            for c in range(width):
                w[c] -= scale * g[c]
