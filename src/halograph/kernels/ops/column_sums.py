"""The sum of a tall matrix's rows, as for the gradient of a bias. torch reads them in strips."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import add, full, load, prefetch, store
from halograph.kernels.csr import sum_dtype
from halograph.runtime import buffers, threads

_RUN = 256  # Rows that are summed in order. Short runs keep the rounding small.


def column_sums(x: Tensor) -> Tensor:
    """[rows, width] to [width], in the type of sums and outside autograd."""
    if not x.is_cpu or x.nbytes < buffers.LEAST_BYTES or not x.is_contiguous():
        return x.sum(0, dtype=sum_dtype(x.dtype))
    runs = torch.empty(-(-len(x) // _RUN), x.size(1), dtype=sum_dtype(x.dtype), device=x.device)
    arrays = (threads.as_array(x), runs.numpy())
    for column, lanes in simd.tiles(x.size(1), 128):
        threads.run_rows(_sum_runs, len(runs), x.numel(), *arrays, column, lanes)
    return runs.sum(0)


@kernel
def _sum_runs(
    first: int, stop: int, x: np.ndarray, out: np.ndarray, column: int, lanes: Any
) -> None:
    for run in range(first, stop):
        running = full(x, lanes, 0)
        for row in range(run * _RUN, min((run + 1) * _RUN, len(x))):
            prefetch(x, row + 32, column, lanes)
            running = add(running, load(x, row, column, lanes))
        store(out, run, column, running)
