"""The baselines: METIS straight into one part per worker, with pymetis's default options."""

from pathlib import Path

import numpy as np
import scipy.sparse

from halograph.store.format import Store

PLACEMENTS = {
    "nodes": "METIS, equal nodes",
    "edges": "METIS, equal edges",
    "static": "Halograph, static",
    "profiled": "Halograph, profiled",
}


def baseline(store: Store, workers: int, work: Path, equal: str) -> np.ndarray:
    """The owners [nodes] in the user's order, with `equal` nodes or edges. `work` caches them."""
    cache = work / "metis" / f"{store.fingerprint[:16]}.{equal}.{workers}.npy"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache, _partition(store, workers, equal))
    return np.load(cache)


def _partition(store: Store, workers: int, equal: str) -> np.ndarray:
    import pymetis

    degree = np.diff(store.indptr)
    source, target = store.n_id[store.source], np.repeat(store.n_id, degree)
    # METIS needs each joined pair once in each direction, and no loops.
    directed = scipy.sparse.csr_array((source != target, (target, source)), (len(degree),) * 2)
    graph, index = directed + directed.T, pymetis.zero_copy_dtype()
    _, owner = pymetis.part_graph(
        workers,
        pymetis.CSRAdjacency(graph.indptr.astype(index), graph.indices.astype(index)),
        vweights=degree[store.position].astype(index) if equal == "edges" else None,
        options=pymetis.Options(seed=0),
    )
    return np.asarray(owner, np.int16)
