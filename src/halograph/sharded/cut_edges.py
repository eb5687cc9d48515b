"""The cut edges of all relations, planned as one matrix so that they take one exchange.

Its columns are pairs of a source and a relation. A partial sum so covers all relations at once.
"""

import numpy as np
import torch

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms
from halograph.partition.plan import Pattern, make_plan
from halograph.sharded.device_plan import LocalPlan, deliver
from halograph.sharded.product import Product


class CutEdges:
    """What they add is remote(exchange(the sum over r of send[r](x[r]))).

    Collective. `cut` is [own rows, all nodes], and `kinds` and `values` are [its entries].
    """

    def __init__(
        self,
        cut: Pattern,
        kinds: np.ndarray,
        values: np.ndarray,
        relations: int,
        owner: np.ndarray,
        dtype: torch.dtype,
    ) -> None:
        pairs, columns = np.unique(
            cut.columns.astype(np.int64) * relations + kinds, return_inverse=True
        )
        rank, pair_owner = group.rank(), owner[pairs // relations]
        plan = make_plan(Pattern(cut.indptr, columns), pair_owner, rank, group.num_workers())
        requests = Pattern(plan.requests.indptr, pairs[plan.requests.columns])
        send, ask, ask_entries = deliver(requests, plan.counts)
        padded = np.append(values, 1)  # So that UNIT, as an index, finds a one.
        send_values = ask_entries.of_array(padded[plan.request_entries])
        nodes = np.flatnonzero(owner == rank)
        sources, send_kinds = np.divmod(send.columns, relations)
        sources = np.searchsorted(nodes, sources)

        self.exchange = ask.transposed
        self.remote = _product(plan.remote, sum(plan.counts), padded[plan.remote_entries], dtype)
        self.send = []
        for kind in range(relations):
            entries = np.flatnonzero(send_kinds == kind)
            pattern = Pattern(np.searchsorted(entries, send.indptr), sources[entries])
            self.send.append(_product(pattern, len(nodes), send_values[entries], dtype))


def _product(pattern: Pattern, columns: int, values: np.ndarray, dtype: torch.dtype) -> Product:
    plan = LocalPlan(Csr(*pattern, columns, group.device()))
    return Product(plan, Terms(torch.from_numpy(values).to(dtype).to(group.device())))
