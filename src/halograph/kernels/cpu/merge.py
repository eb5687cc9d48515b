import numpy as np
from torch import Tensor

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.simd import add, exp, load, multiply, store
from halograph.kernels.csr import Csr
from halograph.kernels.jit import uncounted_kernel
from halograph.runtime import threads


def merge_softmax(csr: Csr, partial: Tensor, logs: Tensor, out: Tensor, log_sums: Tensor) -> None:
    arrays = map(threads.as_array, (csr.indptr, csr.columns, partial, logs, out, log_sums))
    lanes = simd.lanes(out.size(1) // log_sums.size(1))
    threads.run_rows(_merge, len(out), partial.numel(), lanes, *arrays)


@uncounted_kernel
def _merge(
    first: int,
    stop: int,
    lanes: np.ndarray,
    indptr: np.ndarray,
    columns: np.ndarray,
    partial: np.ndarray,
    partial_logs: np.ndarray,
    out: np.ndarray,
    log_sums: np.ndarray,
) -> None:
    one = np.float32(1)
    for i in range(first, stop):
        for entry in range(indptr[i], indptr[i + 1]):
            j = columns[entry]
            for head in range(log_sums.shape[1]):
                own, other, column = log_sums[i, head], partial_logs[j, head], head * lanes.itemsize
                if other == -np.inf:
                    continue
                result = load(partial, j, column, lanes)
                if own != -np.inf:
                    top = max(own, other)
                    kept, added = exp(own - top), exp(other - top)
                    share, other = one / (kept + added), top + np.log(kept + added)
                    before = multiply(load(out, i, column, lanes), kept * share)
                    result = add(before, multiply(result, added * share))
                store(out, i, column, result)
                log_sums[i, head] = other
