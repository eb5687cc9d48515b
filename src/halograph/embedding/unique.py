"""Finding the distinct keys of a list, and adding up the rows of each."""

from functools import cached_property

import numpy as np
from torch import Tensor

from halograph.base.indices import sort_stably
from halograph.kernels.cpu.gather import sum_runs
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms, product
from halograph.runtime import buffers
from halograph.runtime.threads import as_array

_MOST_PLAIN = 2**20  # Numbers. Fewer are added up in less time than a product takes to set up.


class UniqueKeys:
    """`keys` are the distinct ones of `given`, ascending."""

    def __init__(self, given: np.ndarray) -> None:
        self.order, ordered = sort_stably(given)
        self.bounds = np.append(np.flatnonzero(np.diff(ordered, prepend=-1)), len(given))
        self.keys = ordered[self.bounds[:-1]]

    @cached_property
    def places(self) -> np.ndarray:
        """[given]: the place of each among `keys`."""
        places = np.empty_like(self.order)
        places[self.order] = np.repeat(np.arange(len(self.keys)), np.diff(self.bounds))
        return places

    def sum(self, rows: Tensor) -> Tensor:
        """[given, width] to [keys, width], in a fixed order."""
        if rows.is_cpu and rows.itemsize >= 4 and rows.numel() <= _MOST_PLAIN:
            out = buffers.empty((len(self.keys), rows.size(1)), rows.dtype, rows.device)
            sum_runs(as_array(rows.contiguous()), self.order, self.bounds, as_array(out))
            return out
        csr = Csr(self.bounds, self.order, len(rows), rows.device, series="unique keys")
        return product(csr, rows, Terms())
