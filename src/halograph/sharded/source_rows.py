"""Each edge's source row, gathered from this worker's rows while the halo travels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halograph.cluster.communicator import Transfer
from halograph.kernels.first_order import first_order
from halograph.runtime import buffers
from halograph.sharded.halo_exchange import HaloExchange


class Sources(NamedTuple):
    """The edges' sources, apart by where their rows are."""

    own: Tensor  # [edges]: the source, or for a cut edge a stand-in.
    cut: Tensor  # [cut edges]
    in_halo: Tensor  # [cut edges]: the source's place in the halo.

    @classmethod
    def of(cls, sources: Tensor, num_own: int) -> "Sources":
        """From `sources` [edges], numbered over the own rows and then the halo."""
        cut = (sources >= num_own).nonzero().flatten()
        return cls(sources.index_fill(0, cut, 0), cut, sources[cut] - num_own)


def start_gather(exchange: HaloExchange, x: Tensor) -> Callable[[Sources], Tensor]:
    """Collective: send the halo of x [own rows, width] off. The result gives [edges, width]."""
    return partial(_Gather.apply, x, exchange, exchange.send(x))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, exchange: HaloExchange, transfer: Transfer, sources: Sources
    ) -> Tensor:
        out = buffers.empty((len(sources.own), x.size(1)), x.dtype, x.device)
        torch.index_select(x, 0, sources.own, out=out)
        halo = transfer.wait()
        ctx.exchange, ctx.sources, ctx.sizes = exchange, sources, (len(x), len(halo))
        return out.index_copy_(0, sources.cut, halo.index_select(0, sources.in_halo))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (own, cut, in_halo), (num_own, num_halo) = ctx.sources, ctx.sizes

        def sums(rows: int, index: Tensor, terms: Tensor) -> Tensor:
            out = buffers.empty((rows, grad.size(1)), grad.dtype, grad.device)
            return out.zero_().index_add_(0, index, terms)

        transfer = ctx.exchange.send_back(sums(num_halo, in_halo, grad.index_select(0, cut)))
        # The cut edges go to a spare row.
        out = sums(num_own + 1, own.index_fill(0, cut, num_own), grad)[:num_own]
        return ctx.exchange.add_back(transfer.wait(), out), None, None, None
