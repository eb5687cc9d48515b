"""Look-ups and steps by the card, in sizes that the host knows: lists of keys end in padding.

One worker reads nothing back. With several, each look-up reads back how many of its keys each
worker owns, since the hosts must give the exchange its sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.embedding.array import Array
from halograph.embedding.id_check import IdCheck
from halograph.embedding.owners import Owners
from halograph.embedding.route import ID_RULE, Gradient, Route, StepCount
from halograph.embedding.storage import Storage
from halograph.embedding.unique import NO_ID, PaddedKeys
from halograph.kernels.ops.gather import Tiered, gather
from halograph.kernels.ops.update import update
from halograph.runtime import capture
from halograph.sharded.exchange import Exchange
from halograph.sharded.rows import flat_indices


class CardRoute(Route[Tensor]):
    def __init__(self, weight: Array, storage: Storage, owners: Owners) -> None:
        super().__init__(weight, storage, owners)
        self._device = weight.tiers.device
        self._id_check = IdCheck(storage.total, self._device)

    def look_up(
        self, ids: Tensor, padded: bool, learns: bool
    ) -> tuple[Tensor, Callable[[Tensor], Gradient[Tensor]]]:
        keys, counts = self._keys(ids, padded), None
        if self._owners.workers == 1 and self._storage.cache is None:
            unique, rows = (
                None,
                self._own_rows(keys, learns),
            )  # Only a backward pass needs the sort.
        else:
            unique = PaddedKeys(keys, self._owners.limit)
            if self._owners.workers == 1:
                distinct = self._own_rows(unique.keys, learns)
            else:
                exchange, asked = self._send(unique.keys, counts := self._count(unique.keys))
                distinct = exchange.transposed(self._asked_rows(asked, learns))
            rows = gather(Tiered(distinct), unique.places)

        def by_key(grad: Tensor) -> Gradient[Tensor]:
            known = unique or PaddedKeys(keys, self._owners.limit)
            return Gradient(known.keys, known.sum(grad), counts)

        return rows, by_key

    def prefetch(self, ids: Tensor) -> None:
        """Owners bring the rows that are in their host's memory to their cards."""
        if (cache := self._storage.cache) is not None:
            rows = PaddedKeys(self._keys(ids, padded=True), self._owners.limit).keys
            if self._owners.workers > 1:
                rows = self._places(self._send(rows, self._count(rows))[1]).keys
            cache.bring(rows)

    def finish_prefetch(self) -> None:
        if self._storage.cache is not None:
            self._storage.cache.wait()

    def update(
        self,
        gradient: Gradient[Tensor],
        state: Sequence[Array],
        kind: int,
        rule: Tensor,
        count: StepCount,
    ) -> None:
        rows = self._id_check.to_update(gradient.keys, count)
        self.finish_prefetch()
        update(gradient.rows, rows, [array.tiers for array in (self._weight, *state)], kind, rule)

    def check_ids(self, *, wait: bool = False) -> None:
        self._id_check.check(wait=wait, forget=self.zero_grad)

    def _keys(self, ids: Tensor, padded: bool) -> Tensor:
        """[ids.numel()], in memory of their own, since the caller may reuse that of `ids`."""
        capture.each_step(self.check_ids)
        ids, total = ids.flatten(), self._storage.total
        if ids.is_cpu or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            capture.refuse("a table's ids are on the host")
            flat_indices(ids[ids != NO_ID] if padded else ids, total, ID_RULE)
            pinned = torch.empty(len(ids), dtype=torch.int64, device="cpu", pin_memory=True)
            ids = pinned.copy_(ids).to(self._device, non_blocking=True)
        else:
            ids = self._id_check.checked(ids.to(self._device, torch.int64), padded)
        if self._owners.workers == 1:
            return ids
        return self._owners.keys(ids).masked_fill_(ids == NO_ID, NO_ID)

    def _own_rows(self, rows: Tensor, learns: bool) -> Tensor:
        cache, weight = self._storage.cache, self._weight
        return cache.look_up(weight, rows, learns) if cache else gather(weight.tiers, rows)

    def _asked_rows(self, keys: Tensor, learns: bool) -> Tensor:
        """Several workers may ask for one row, which should cross the bus once."""
        if self._storage.cache is None:
            return self._own_rows(self._owners.places(keys), learns)
        unique = self._places(keys)
        return gather(Tiered(self._own_rows(unique.keys, learns)), unique.places)

    def _places(self, keys: Tensor) -> PaddedKeys:
        """Of this worker's own keys, among its rows."""
        return PaddedKeys(self._owners.places(keys), self._owners.most)

    def _count(self, keys: Tensor) -> list[int]:
        """How many of these distinct, ascending keys each worker owns. It waits for the card."""
        capture.refuse("a table's rows travel between workers")
        owners = self._owners
        starts = torch.arange(0, owners.limit + 1, owners.most, device=self._device)
        counts = torch.searchsorted(keys.remainder(owners.limit + 1), starts).diff().tolist()
        self.check_ids()
        return counts

    def _send(self, keys: Tensor, counts: Sequence[int]) -> tuple[Exchange, Tensor]:
        """Collective: the exchange that takes keys to their owners, and those that came."""
        exchange = Exchange.sending(counts)
        return exchange, exchange(keys[: sum(counts)])

    def _as_own(self, gradient: Gradient[Any]) -> Gradient[Tensor]:
        if isinstance(gradient.keys, Tensor):
            return gradient
        keys = torch.from_numpy(gradient.keys)
        return Gradient(keys.to(self._device), gradient.rows.to(self._device))

    def _nothing(self) -> Gradient[Tensor]:
        keys = torch.empty(0, dtype=torch.int64, device=self._device)
        rows = self._weight.tiers.card.new_empty(0, self._weight.width)
        return Gradient(keys, rows, [0] * self._owners.workers)

    def _joined(self, parts: list[Gradient[Tensor]]) -> Gradient[Tensor]:
        unique = PaddedKeys(torch.cat([part.keys for part in parts]), self._owners.limit)
        return Gradient(unique.keys, unique.sum(torch.cat([part.rows for part in parts])))

    def _push(self, gradient: Gradient[Tensor]) -> Gradient[Tensor]:
        capture.each_step(self.check_ids)
        owners = self._owners
        if owners.workers == 1:
            return gradient
        counts = gradient.counts or self._count(gradient.keys)
        exchange, arrived = self._send(gradient.keys, counts)
        unique = self._places(arrived)
        rows = unique.sum(exchange(gradient.rows[: sum(counts)]))
        return Gradient(unique.keys, rows.div_(owners.workers))
