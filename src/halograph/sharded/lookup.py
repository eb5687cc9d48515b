"""Reading any rows of a matrix whose rows are spread over the workers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange


def look_up(
    z: Tensor, keys: np.ndarray, owners: np.ndarray, locate: Callable[[np.ndarray], np.ndarray]
) -> Tensor:
    """Collective and differentiable: the row of each of `keys` [n], which `owners` [n] hold.

    An owner finds a key's place among its rows `z` by `locate`.
    """

    def pick(rows: Tensor, places: np.ndarray) -> Tensor:
        return rows.index_select(0, torch.from_numpy(places).to(z.device))

    if group.num_workers() == 1:
        return pick(z, locate(keys))
    by_owner = np.argsort(owners, kind="stable")
    ask = Exchange.sending(np.bincount(owners, minlength=group.num_workers()).tolist())
    received = ask.transposed(pick(z, locate(ask.of_array(keys[by_owner]))))
    places = np.empty_like(by_owner)
    places[by_owner] = np.arange(len(keys))
    return pick(received, places)


def own_share(count: int) -> slice:
    """This worker's run of `count` things, cut as evenly as can be."""
    rank, workers = group.rank(), group.num_workers()
    return slice(count * rank // workers, count * (rank + 1) // workers)
