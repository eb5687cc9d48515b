"""Copies of this worker's rows for the workers that need them, and what comes back for each."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.communicator import Transfer
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms, product
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime
from halograph.sharded.exchange import Exchange


@dataclass(frozen=True)
class HaloExchange:
    """Its transfers are collective, run in the background, and are outside autograd."""

    pick: Csr  # [copies, own rows], with one entry in each row.
    exchange: Exchange

    @classmethod
    def of(cls, rows: np.ndarray, num_rows: int, exchange: Exchange) -> "HaloExchange":
        return cls(Csr(np.arange(len(rows) + 1), rows, num_rows, group.device()), exchange)

    @classmethod
    def asking(cls, wanted: np.ndarray, counts: list[int], own: np.ndarray) -> "HaloExchange":
        """Collective: ask each worker for `counts` of the `wanted` nodes. `own` are sorted."""
        ask = Exchange.sending(counts)
        return cls.of(np.searchsorted(own, ask.of_array(wanted)), len(own), ask.transposed)

    def copies(self, x: Tensor) -> Tensor:
        """[own rows, width] to [copies, width]."""
        out = buffers.empty((self.pick.shape[0], x.size(1)), x.dtype, x.device)
        return torch.index_select(x.detach(), 0, self.pick.columns, out=out)

    def send(self, x: Tensor, dtype: torch.dtype | None = None) -> Transfer:
        """The copies of x [own rows, width], perhaps as another `dtype`."""
        with current_runtime().timeline.span("messages", x.device):
            return self.exchange.start(self.copies(x).to(dtype or x.dtype)).watch()

    def send_back(self, rows: Tensor) -> Transfer:
        """A row for each copy that `send` brings here."""
        with current_runtime().timeline.span("messages", rows.device):
            return self.exchange.transposed.start(rows).watch()

    def add_back(self, returned: Tensor, out: Tensor) -> Tensor:
        """Add `returned` [copies, width] to the rows of `out` that were copied."""
        if not len(returned):
            return out
        return product(self.pick.transposed, returned, Terms(), add_to=out)
