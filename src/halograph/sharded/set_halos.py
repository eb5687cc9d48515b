"""The halos of several node sets' matrices, which travel in one exchange."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from halograph.sharded.async_exchange import Parcel
from halograph.sharded.relations import Relations


class SetHalos:
    """Collective: `ask` for the halos of some matrices, send the `parcels`, and take each matrix
    `extended`. A matrix is known by any name, and by its node set."""

    def __init__(self, relations: Relations) -> None:
        self._relations = relations
        self._rows: dict[Hashable, Tensor] = {}
        self.parcels: dict[Hashable, Parcel] = {}

    def ask(self, name: Hashable, number: int, x: Tensor) -> None:
        relations, key = self._relations, ("halo", name, number)

        def at_once() -> Tensor:
            exchange, rows = relations.for_halos(number, x)
            return torch.cat([x, exchange(rows)])

        self._rows[key] = x
        if relations.crosses_workers and relations.is_constant(number, x):
            self._rows[key] = relations.adjacency.cache.get(("halo", number), [x], at_once)
        elif relations.crosses_workers:
            self.parcels[key] = relations.for_halos(number, x)

    def extended(self, name: Hashable, number: int, arrived: Mapping[Hashable, Tensor]) -> Tensor:
        """[inputs + halo, width]"""
        key = ("halo", name, number)
        return torch.cat([self._rows[key], arrived[key]]) if key in arrived else self._rows[key]
