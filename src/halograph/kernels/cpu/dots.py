import numpy as np
from torch import Tensor

from halograph.kernels.cpu.launch import AHEAD, over_spans
from halograph.kernels.cpu.simd import load, multiply, prefetch, total
from halograph.kernels.csr import Spans
from halograph.kernels.jit import kernel


def dot_spans(spans: Spans, left: Tensor, right: Tensor, out: Tensor) -> None:
    over_spans(_dots, spans, right, spans.columns, left, right, out)


@kernel
def _dots(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    column: int,
    lanes: np.ndarray,
    columns: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(columns) - 1
    for row in range(first, stop):
        own = load(left, row, column, lanes)
        for entry in range(starts[row], stops[row]):
            prefetch(right, columns[min(entry + AHEAD, last)], column, lanes)
            out[entry] += total(multiply(own, load(right, columns[entry], column, lanes)))
