"""Which worker owns which of a table's rows.

Row r belongs to worker r % workers, so that a run of much-used rows is shared out. A row's key
counts rows owner by owner, so sorted keys are ready to be sent.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange

Keys = TypeVar("Keys", np.ndarray, Tensor)


class Owners:
    def __init__(self, num_rows: int) -> None:
        self.workers, self.rank = group.num_workers(), group.rank()
        self.most = -(-num_rows // self.workers)  # Keys for each worker.
        self.limit = self.most * self.workers  # All keys are below it.

    def keys(self, ids: Keys) -> Keys:
        return ids if self.workers == 1 else ids % self.workers * self.most + ids // self.workers

    def places(self, keys: Keys) -> Keys:
        """Of this worker's own keys, among its rows."""
        return keys - self.rank * self.most

    def send(self, keys: np.ndarray) -> tuple[Exchange, np.ndarray]:
        """Collective: the exchange that takes sorted keys to their owners, and those that came."""
        bounds = np.searchsorted(keys, np.arange(self.workers + 1) * self.most)
        exchange = Exchange.sending(np.diff(bounds).tolist())
        return exchange, exchange.of_array(keys)
