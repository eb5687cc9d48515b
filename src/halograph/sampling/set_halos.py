"""Fetching the halos of all sets of nodes in one exchange.

Sets differ in width, so their rows travel as flat runs of numbers, by worker and then by set.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.cluster.worker import current_worker
from halograph.sharded.exchange import Exchange
from halograph.sharded.lookup import LookUp


class SetHalos:
    """The union's `way` to its halo, cut into `count` sets by the types of the rows."""

    def __init__(self, way: LookUp, own_type: Tensor, halo_type: Tensor, count: int) -> None:
        served, exchange, places = way
        assert exchange is not None
        assert places is not None
        sent_type = own_type[served]
        arrived_type = torch.empty_like(halo_type).index_copy_(0, places, halo_type)
        self._served = _within_sets(served, sent_type, own_type, count)
        self._places = _within_sets(places, halo_type, arrived_type, count)
        self._sent, self._arrived = (  # [workers, sets]
            torch.stack([run.bincount(minlength=count) for run in types.split([*sizes])]).cpu()
            for types, sizes in (
                (sent_type, exchange.send_counts),
                (arrived_type, exchange.receive_counts),
            )
        )

    def appended(self, xs: list[Tensor | None]) -> list[Tensor | None]:
        """Collective and differentiable: each set's own rows, and then its halo's."""
        sent = [
            None if x is None else x.index_select(0, at)
            for x, at in zip(xs, self._served, strict=True)
        ]
        arrived = _Carry.apply(self._sent, self._arrived, *sent)
        return [
            None if x is None else torch.cat([x, halo.index_select(0, places)])
            for x, halo, places in zip(xs, arrived, self._places, strict=True)
        ]


class _Carry(torch.autograd.Function):
    """A set whose rows nobody read gets no gradient, as on one worker, and sends none."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, arrived: Tensor, *xs: Tensor | None) -> Any:
        """`sent` and `arrived` [workers, sets] count rows."""
        ctx.counts = arrived, sent
        ctx.set_materialize_grads(False)
        given = {number: x for number, x in enumerate(xs) if x is not None}
        widths = torch.tensor([x.shape[1:].numel() for x in given.values()])
        sending, receiving = sent[:, [*given]] * widths, arrived[:, [*given]] * widths
        runs = [
            x.flatten().split(n) for x, n in zip(given.values(), sending.T.tolist(), strict=True)
        ]
        flat = torch.cat([run for to_worker in zip(*runs, strict=True) for run in to_worker])
        exchange = Exchange(sending.sum(1).tolist(), receiving.sum(1).tolist())
        pieces, found = exchange.start(flat).wait().split(receiving.flatten().tolist()), list(xs)
        for nth, (number, x) in enumerate(given.items()):
            shape = (int(arrived[:, number].sum()), *x.shape[1:])
            found[number] = torch.cat(pieces[nth :: len(given)]).to(x.dtype).view(shape)
        ctx.mark_non_differentiable(*(found[n] for n, x in given.items() if not x.requires_grad))
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if all(grad is None for grad in grads):
            return None, None, *grads
        current_worker().gradients.note_joint_loss()
        return None, None, *_Carry.apply(*ctx.counts, *grads)


def by_set(types: Tensor, count: int) -> list[Tensor]:
    """The places of each set's rows, ascending."""
    return list(types.argsort(stable=True).split(types.bincount(minlength=count).tolist()))


def _within_sets(places: Tensor, types: Tensor, of_rows: Tensor, count: int) -> list[Tensor]:
    """`places` of these `types`, among rows of all sets, as places among each set's rows."""
    pairs = zip(by_set(of_rows, count), by_set(types, count), strict=True)
    return [torch.searchsorted(rows, places[chosen]) for rows, chosen in pairs]
