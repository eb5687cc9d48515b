"""Other workers' rows, appended to this worker's own."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.partition.plan import Pattern
from halograph.sharded.edge_parts import EdgeParts
from halograph.sharded.halo_exchange import HaloExchange


class Halo:
    """Number the sources of `own` [own nodes, all nodes], owned first, halo after."""

    def __init__(self, own: Pattern, owner: np.ndarray) -> None:
        mine = owner == group.rank()
        read = np.zeros(len(owner), bool)
        read[own.columns] = True
        nodes, halo = np.flatnonzero(mine), np.flatnonzero(read & ~mine)
        halo = halo[np.argsort(owner[halo], kind="stable")]
        local = np.empty(len(owner), own.columns.dtype)
        local[np.concatenate([nodes, halo])] = np.arange(len(nodes) + len(halo))
        self.csr = Csr(own.indptr, local[own.columns], len(nodes) + len(halo), group.device())
        self.crosses_workers = group.num_workers() > 1
        self._own_nodes, self._halo_nodes = nodes, halo
        self._counts = np.bincount(owner[halo], minlength=group.num_workers()).tolist()

    @cached_property
    @torch.inference_mode(False)
    def exchange(self) -> HaloExchange:
        """Collective: the rows that others read."""
        return HaloExchange.asking(self._halo_nodes, self._counts, self._own_nodes)

    @property
    def nodes(self) -> np.ndarray:
        """[own + halo]: the position of each column."""
        return np.concatenate([self._own_nodes, self._halo_nodes])

    @property
    def pattern(self) -> Pattern:
        return Pattern(self.csr.indptr.cpu().numpy(), self.csr.columns.cpu().numpy())

    def parts(self, own: Pattern, partial_cost: float | None) -> EdgeParts:
        """Collective: the parts of edges whose sources are numbered as those of `csr` are."""
        workers = [group.rank(), *range(group.num_workers())]
        owners = np.repeat(workers, [len(self._own_nodes), *self._counts])
        return EdgeParts(own, self.nodes, owners, partial_cost)

    def extend(self, x: Tensor) -> Tensor:
        """Collective and differentiable: [own, ...] to [own + halo, ...]."""
        if not self.crosses_workers:
            return x
        rows = self.exchange
        return torch.cat([x, rows.exchange(x.index_select(0, rows.pick.columns))])

    @cached_property
    @torch.inference_mode(False)
    def edge_index(self) -> Tensor:
        """[2, edges], source to target."""
        return torch.stack([self.csr.columns.long(), self.csr.entry_rows()])


class NoHalo(Halo):
    """For edges whose sources are all at hand."""

    def __init__(self, csr: Csr) -> None:
        self.csr, self.crosses_workers = csr, False
