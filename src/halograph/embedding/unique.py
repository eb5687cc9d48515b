"""Finding the distinct keys of a list, and adding up the rows of each."""

from functools import cached_property

import numpy as np
from torch import Tensor

from halograph.base.indices import INT32_LIMIT, sort_stably
from halograph.kernels.cpu.rows import sum_runs
from halograph.kernels.csr import Csr
from halograph.kernels.device_csr import DeviceCsr
from halograph.kernels.ops.product import Terms, product
from halograph.kernels.ops.runs import find_runs
from halograph.runtime import buffers
from halograph.runtime.threads import as_array

NO_ID = -1  # Pads a list of ids, keys or rows.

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


class PaddedKeys:
    """`UniqueKeys` on a card, in sizes that the host knows without reading anything back.

    Each of `given` [n] is below `limit`, or is `NO_ID`. `keys` [min(n, limit)] are the distinct
    ones, ascending, and then `NO_ID`. Key i stands at `order[bounds[i] : bounds[i + 1]]`.
    `places` [n] has the place of each among `keys`, or `NO_ID`.
    """

    def __init__(self, given: Tensor, limit: int) -> None:
        narrow = given.int() if limit < INT32_LIMIT else given.long()  # It sorts in half the time.
        ordered, self.order = narrow.remainder(limit + 1).sort(stable=True)  # Padding goes last.
        self.keys, self.bounds, self.places = find_runs(ordered, self.order, limit)

    def sum(self, rows: Tensor) -> Tensor:
        """[given, width] to [keys, width], in a fixed order. Padding gets zeros."""
        return product(DeviceCsr(self.bounds, self.order, len(rows), "unique keys"), rows, Terms())
