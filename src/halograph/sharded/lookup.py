"""Reading any rows of a matrix whose rows are spread over the workers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange


def _selected(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index)


class LookUp(NamedTuple):
    """The way of some rows to the worker that wants them. It may be used many times."""

    served: Tensor  # The places among this worker's rows that each worker wants, in turn.
    exchange: Exchange | None = None  # Of those rows. None on one worker.
    places: Tensor | None = None  # [wanted]: of each among the rows that arrive.

    @classmethod
    def of(cls, keys: Tensor, owners: Tensor, locate: Callable[[Tensor], Tensor]) -> "LookUp":
        """Collective: for `keys` [wanted], which `owners` [wanted] hold.

        An owner finds a key's place among its rows by `locate`.
        """
        if group.num_workers() == 1:
            return cls(locate(keys))
        by_owner = owners.argsort(stable=True)
        ask = Exchange.sending(owners.bincount(minlength=group.num_workers()).tolist())
        places = torch.empty_like(by_owner)
        places[by_owner] = torch.arange(len(keys), device=keys.device)
        return cls(locate(ask(keys[by_owner])), ask.transposed, places)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "LookUp":
        places = None if self.places is None else move(self.places)
        return LookUp(move(self.served), self.exchange, places)

    def __call__(self, z: Tensor, read: Callable[[Tensor, Tensor], Tensor] = _selected) -> Tensor:
        """Collective: [own rows, ...] to [wanted, ...]. It is differentiable if `read` is."""
        rows = read(z, self.served)
        if self.exchange is None or self.places is None:
            return rows
        rows = self.exchange(rows)
        return rows.index_select(0, self.places)

    def sent_back(self, rows: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Collective: the transpose of a call. From each worker, own places and their `rows`."""
        if self.exchange is None or self.places is None:
            return [(self.served, rows)]
        arrived = self.exchange.transposed(torch.empty_like(rows).index_copy_(0, self.places, rows))
        counts = list(self.exchange.send_counts)
        return zip(self.served.split(counts), arrived.split(counts), strict=True)


def look_up(
    z: Tensor, keys: np.ndarray, owners: np.ndarray, locate: Callable[[np.ndarray], np.ndarray]
) -> Tensor:
    """Collective and differentiable: a `LookUp` in z, planned on the host."""
    way = LookUp.of(
        torch.from_numpy(keys),
        torch.from_numpy(owners),
        lambda own: torch.from_numpy(locate(own.numpy())),
    )
    return way.moved(lambda index: index.to(z.device))(z)


def own_share(count: int) -> slice:
    """This worker's run of `count` things, cut as evenly as can be."""
    rank, workers = group.rank(), group.num_workers()
    return slice(count * rank // workers, count * (rank + 1) // workers)
