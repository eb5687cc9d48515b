"""Other workers' rows, appended to this worker's own."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels import buffers, timeline
from halograph.kernels.csr import Csr
from halograph.kernels.first_order import first_order
from halograph.kernels.product import Terms, product
from halograph.partition.plan import Pattern
from halograph.sharded.exchange import Exchange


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
        self._own_nodes, self._halo_nodes = nodes, halo
        self._counts = np.bincount(owner[halo], minlength=group.num_workers()).tolist()

    @cached_property
    @torch.inference_mode(False)
    def supply(self) -> tuple[Csr, Exchange]:
        """Collective: the matrix that picks the rows which others read, and their exchange."""
        ask = Exchange.sending(self._counts)
        wanted = np.searchsorted(self._own_nodes, ask.of_array(self._halo_nodes))
        pick = Csr(np.arange(len(wanted) + 1), wanted, len(self._own_nodes), group.device())
        return pick, ask.transposed

    def extend(self, x: Tensor) -> Tensor:
        """Collective and differentiable: [own, ...] to [own + halo, ...]."""
        if group.num_workers() == 1:
            return x
        if x.dim() == 2 and x.is_floating_point():
            return _Extend.apply(x, self)
        pick, exchange = self.supply
        return torch.cat([x, exchange(x.index_select(0, pick.columns))])

    @cached_property
    @torch.inference_mode(False)
    def edge_index(self) -> Tensor:
        """[2, edges], source to target."""
        return torch.stack([self.csr.columns.long(), self.csr.entry_rows()])


class NoHalo(Halo):
    """For edges whose sources are all at hand."""

    def __init__(self, csr: Csr) -> None:
        self.csr = csr

    def extend(self, x: Tensor) -> Tensor:
        return x


class _Extend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: Halo) -> Tensor:
        pick, exchange = ctx.supply = halo.supply
        out = buffers.empty((halo.csr.shape[1], x.size(1)), x.dtype, x.device)
        with timeline.span("messages", x.device):
            transfer = exchange.start(product(pick, x, Terms()), out=out[len(x) :]).watch()
        out[: len(x)] = x
        transfer.wait()
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        pick, exchange = ctx.supply
        own = grad[: pick.shape[1]]
        transfer = exchange.transposed.start(grad[len(own) :]).watch()
        out = buffers.empty_like(own).copy_(own)
        return product(pick.transposed, transfer.wait(), Terms(), add_to=out), None
