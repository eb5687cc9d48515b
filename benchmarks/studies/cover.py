"""The rows that cross workers in one product: the plans' cover against the plain halo.

It fails unless the cover equals a maximum matching.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import maximum_flow

from benchmarks.rows import BenchmarkError
from benchmarks.studies.metis import PLACEMENTS, baseline
from halograph.partition.costs import Costs
from halograph.partition.placement import Placer
from halograph.partition.plan import Pattern, make_plan
from halograph.partition.selection import Selection
from halograph.store.format import Store


def rows_sent(inputs: dict, *_: object, workers: int) -> Iterator[dict]:
    graph, work = Store(inputs["store"]), Path(inputs["work"])
    owners = {name: baseline(graph, workers, work, name)[graph.n_id] for name in ("nodes", "edges")}
    placer = Placer(Pattern(graph.indptr, graph.source))
    owners["static"] = placer.place(Costs.guess(graph.block_ptr, workers)).owner
    for name, owner in owners.items():
        cover, (halo, matching) = _cover(graph, owner, workers), _bounds(graph, owner, workers)
        if cover != matching:
            raise BenchmarkError(
                f"{name}: the cover has {cover:,} rows, the matching {matching:,}."
            )
        line = {"Placement": PLACEMENTS[name], "Plain halo": f"{halo:,}", "Cover": f"{cover:,}"}
        yield line | {"Cover over halo": f"{cover / halo:.3f}" if halo else ""}


def _cover(graph: Store, owner: np.ndarray, workers: int) -> int:
    rows = 0
    for rank in range(workers):
        own = Selection(graph.indptr, np.flatnonzero(owner == rank))
        pattern = Pattern(own.indptr, own.entries(graph.source))
        rows += sum(make_plan(pattern, owner, rank, workers).counts)
    return rows


def _bounds(graph: Store, owner: np.ndarray, workers: int) -> tuple[int, int]:
    """The plain halo, and a maximum matching. That is found as a flow, unlike the plans' own."""
    target = np.repeat(np.arange(graph.num_nodes), np.diff(graph.indptr))
    cut = owner[graph.source] != owner[target]
    source, target = graph.source[cut].astype(np.int64), target[cut]
    # Either message serves a cut edge: its source's row, or a partial sum for its target.
    rows, row = np.unique(source * workers + owner[target], return_inverse=True)
    sums, sum_ = np.unique(target * workers + owner[source], return_inverse=True)
    inlet = len(rows) + len(sums)
    outlet = inlet + 1
    tails = np.concatenate([np.full(len(rows), inlet), row, np.arange(len(rows), inlet)])
    heads = np.concatenate([np.arange(len(rows)), len(rows) + sum_, np.full(len(sums), outlet)])
    pipes = scipy.sparse.csr_matrix(
        (np.ones(len(tails), np.int32), (tails, heads)), (outlet + 1, outlet + 1)
    )
    return len(rows), int(maximum_flow(pipes, inlet, outlet).flow_value)
