import numpy as np
from torch import Tensor

from halograph.kernels.cpu.launch import AHEAD, or_empty, over_spans
from halograph.kernels.cpu.simd import add, equal, full, load, multiply, prefetch, store, total
from halograph.kernels.cpu.simd import maximum as larger
from halograph.kernels.csr import Spans, sum_dtype
from halograph.kernels.jit import kernel
from halograph.kernels.ops.maximum import GRADIENT, MAXIMUM


def scan_spans(spans: Spans, mode: int, resumes: bool, x: Tensor, *tensors: Tensor | None) -> None:
    """`tensors` are the last five arguments of the kernel."""
    vector = x.new_empty(0, dtype=sum_dtype(x.dtype))
    matrix = vector.view(0, 0)
    absent = (vector, matrix, matrix, vector, matrix)
    given = (empty if t is None else t for t, empty in zip(tensors, absent, strict=True))
    over_spans(_scan, spans, x, mode, resumes, or_empty(spans.rows), spans.columns, x, *given)


@kernel
def _scan(
    first: int,
    stop: int,
    starts: np.ndarray,
    stops: np.ndarray,
    column: int,
    lanes: np.ndarray,
    mode: int,
    resumes: bool,
    rows: np.ndarray,
    columns: np.ndarray,
    x: np.ndarray,
    values: np.ndarray,
    result: np.ndarray,
    share: np.ndarray,
    grad_values: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(columns) - 1
    for span in range(first, stop):
        row = rows[span] if rows.size else span
        running = full(x, lanes, -np.inf if mode == MAXIMUM and starts[span] < stops[span] else 0)
        if resumes:
            if starts[span] == stops[span]:
                continue
            running = load(out, span, column, lanes)
        for entry in range(starts[span], stops[span]):
            other, coming = columns[entry], columns[min(entry + AHEAD, last)]
            weight = values[entry] if values.size else np.float32(1)
            if mode == GRADIENT:
                prefetch(result, coming, column, lanes)
                prefetch(share, coming, column, lanes)
                message = multiply(load(x, row, column, lanes), weight)
                won = equal(message, load(result, other, column, lanes))
                gradient = multiply(load(share, other, column, lanes), weight)
                running = add(running, multiply(won, gradient))
                continue
            prefetch(x, coming, column, lanes)
            source = load(x, other, column, lanes)
            if mode == MAXIMUM:
                running = larger(running, multiply(source, weight))
                continue
            won = equal(multiply(source, weight), load(result, row, column, lanes))
            running = add(running, won)
            if grad_values.size:
                gradient = multiply(won, load(share, row, column, lanes))
                grad_values[entry] += total(multiply(gradient, source))
        store(out, span, column, running)
