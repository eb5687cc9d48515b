from collections.abc import Sequence

import numpy as np
from torch import Tensor

from halograph.kernels.cpu.simd import prefetch_item
from halograph.kernels.jit import uncounted_kernel
from halograph.kernels.ops.gather import Tiered
from halograph.kernels.ops.update import ADAGRAD, ADAM, ROW_WISE
from halograph.runtime import threads

_AHEAD = 4  # Rows.


def update(grad: Tensor, rows: Tensor, arrays: Sequence[Tiered], kind: int, rule: Tensor) -> None:
    assert grad.shape == (len(rows), arrays[0].width)
    assert arrays[0].host is None  # Only a GPU's tables have two tiers.
    # The arrays that a rule lacks are stood in for, so that all rules share one kernel.
    three = (arrays[0], arrays[len(arrays) // 2], arrays[-1])
    flat = [threads.as_array(array.card).reshape(-1) for array in three]
    arguments = (rows.numpy(), threads.as_array(grad.contiguous()), *flat, kind, rule.numpy())
    threads.run_rows(_update, len(rows), 2 * grad.numel(), *arguments)


@uncounted_kernel
def _update(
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
        if rows[at] < 0:
            continue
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
