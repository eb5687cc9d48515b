"""Moving a table's rows between their owners and the workers that use them.

Row r belongs to worker r % workers, so that a run of much-used rows is shared out. A row's key
counts rows owner by owner, so sorted keys are ready to be sent.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding.storage import Storage
from halograph.embedding.unique import UniqueKeys
from halograph.sharded.exchange import Exchange


class Gradient(NamedTuple):
    keys: np.ndarray  # [n], distinct and ascending
    rows: Tensor  # [n, width]


def joined(parts: list[Gradient]) -> Gradient:
    if len(parts) == 1:
        return parts[0]
    unique = UniqueKeys(np.concatenate([part.keys for part in parts]))
    return Gradient(unique.keys, unique.sum(torch.cat([part.rows for part in parts])))


class Owners:
    def __init__(self, num_rows: int) -> None:
        self.workers, self.rank = group.num_workers(), group.rank()
        self._most = -(-num_rows // self.workers)

    def keys(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.workers == 1 else ids % self.workers * self._most + ids // self.workers

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Of this worker's own keys, among its rows."""
        return keys - self.rank * self._most

    def send(self, keys: np.ndarray) -> tuple[Exchange, np.ndarray]:
        """Collective: the exchange that takes sorted keys to their owners, and those that came."""
        bounds = np.searchsorted(keys, np.arange(self.workers + 1) * self._most)
        exchange = Exchange.sending(np.diff(bounds).tolist())
        return exchange, exchange.of_array(keys)

    def push(self, gradient: Gradient, storage: Storage) -> Gradient:
        """Collective: the whole gradient of this worker's own rows, where they are kept."""
        keys, rows = gradient
        if rows.device != storage.device:
            rows = storage.buffer(*rows.shape).copy_(rows)
        if self.workers == 1:
            return Gradient(keys, rows)
        exchange, arrived = self.send(keys)
        unique = UniqueKeys(arrived)
        # Every worker's backward pass starts from the same loss: see `cluster.gradients`.
        return Gradient(unique.keys, unique.sum(exchange(rows)).div_(self.workers))


class Pull:
    """Collective: the rows of distinct, sorted `keys`, on their way to this worker's device."""

    def __init__(self, keys: np.ndarray, weight: Tensor, storage: Storage, owners: Owners) -> None:
        self.keys, self._weight, self._storage, self._owners = keys, weight, storage, owners
        self.changed: list[np.ndarray] = []  # Own keys that were updated since.
        self._transfer = None
        if owners.workers == 1:
            self._ask, self._asked = Exchange([len(keys)], [len(keys)]), keys
            self._rows = current_worker().start_copy(storage.gather(weight, keys))
        else:
            self._ask, self._asked = owners.send(keys)
            own = storage.gather(weight, owners.places(self._asked))
            out = storage.buffer(len(keys), weight.size(1))
            self._transfer = self._ask.transposed.start(own, out)

    def rows(self) -> Tensor:
        """Collective: [keys, width], as they are now."""
        transfer, worker = self._transfer, current_worker()
        rows = self._rows if transfer is None else worker.start_copy(transfer.wait())
        if not rows.is_cpu:
            torch.cuda.current_stream().wait_stream(worker.copy_stream())
        if self.changed:  # All workers step together, so all agree on this.
            stale = np.flatnonzero(np.isin(self._asked, np.concatenate(self.changed)))
            bounds = np.searchsorted(stale, np.cumsum([0, *self._ask.receive_counts]))
            back, keys = Exchange.sending(np.diff(bounds).tolist()), self._asked[stale]
            fresh = back(self._storage.gather(self._weight, self._owners.places(keys)))
            places = torch.from_numpy(np.searchsorted(self.keys, back.of_array(keys)))
            rows[places.to(rows.device)] = fresh.to(rows.device, non_blocking=True)
        return rows
