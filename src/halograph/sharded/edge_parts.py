"""A shard's edges in three parts, for reductions that are not sums: see `partition.plan.Split`."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.partition.plan import Pattern, make_split
from halograph.sharded.device_plan import deliver
from halograph.sharded.halo_exchange import HaloExchange


class EdgeParts:
    """Collective: share out the entries of `own`, whose columns are `nodes` with these `owners`.

    This worker's nodes are the first columns, and the rows. `partial_cost` is as in `make_split`.
    """

    @torch.inference_mode(False)
    def __init__(
        self, own: Pattern, nodes: np.ndarray, owners: np.ndarray, partial_cost: float | None
    ) -> None:
        device, count = group.device(), len(own.indptr) - 1
        split = make_split(own, owners, group.rank(), group.num_workers(), partial_cost)
        requests = Pattern(split.requests.indptr, nodes[split.requests.columns])
        served, ask_partials, self._ask_entries = deliver(requests, split.partial_counts)

        self.local = Csr(*split.local, count, device)  # [own, own]
        self.fetched = Csr(*split.fetched, len(split.halo), device)  # [own, others' sources]
        self.served = Csr(  # [others' targets, own]
            served.indptr, np.searchsorted(nodes[:count], served.columns), count, device
        )
        # For the others' `fetched`, and for their `served`.
        self.sources = HaloExchange.asking(nodes[split.halo], split.halo_counts, nodes[:count])
        self.targets = HaloExchange.of(split.partial_rows, count, ask_partials)

        degree, local_degree = np.diff(own.indptr), np.diff(split.local.indptr)
        # The rows that have entries, but no local one.
        self.outer_rows = group.to_device(np.flatnonzero((degree > 0) & (local_degree == 0)))
        self.fetched_entries = group.to_device(split.fetched_entries)
        self._request_entries = group.to_device(split.request_entries)
        self._num_entries = len(own.columns)

    @cached_property
    @torch.inference_mode(False)
    def local_entries(self) -> Tensor:
        is_local = torch.ones(self._num_entries, dtype=torch.bool, device=self.local.device)
        is_local[self.fetched_entries] = is_local[self._request_entries] = False
        return is_local.nonzero().flatten()

    @cached_property
    @torch.inference_mode(False)
    def border(self) -> Csr:
        """[own, own]: a diagonal entry for each row that has entries in `fetched`."""
        has_entries = self.fetched.indptr.diff().cpu().numpy() > 0
        indptr = np.concatenate([[0], np.cumsum(has_entries)])
        return Csr(indptr, np.flatnonzero(has_entries), len(has_entries), self.local.device)

    def split_values(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Collective: from the values [entries] of `own`, those of local, fetched and served."""
        served = self._ask_entries(values[self._request_entries])
        return values[self.local_entries], values[self.fetched_entries], served
