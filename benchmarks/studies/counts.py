"""What a placement holds and sends, counted without a clock."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

import halograph as hg
from benchmarks.contenders.frameworks import weighted_matrix
from halograph.partition.runs import even_runs
from halograph.partition.stacked import CPU_CHUNK, stack_plans


def shares(inputs: dict, *_: object, devices: int) -> Iterator[dict]:
    """The entries of the fullest device in JAX or TensorFlow, over an even share."""
    matrix = weighted_matrix(inputs["graph"])
    stages, _ = stack_plans(*matrix.coords, matrix.data, matrix.shape, devices, CPU_CHUNK)
    held = sum((entries.source < matrix.nnz).sum((1, 2)) for entries in stages[:3])
    slots, even = sum(entries.source[0].size for entries in stages[:3]), matrix.nnz / devices
    yield {"Fullest": f"{held.max() / even:.3f}", "With units and padding": f"{slots / even:.3f}"}


def halo(inputs: dict, *_: object) -> Iterator[dict]:
    """The halo rows of a streamed cut, and of one that saw all edges."""
    for form in ("streamed", "store"):
        store = hg.open(inputs[form])._store
        edges = (np.ones(len(store.source), bool), store.source, store.indptr)
        graph = csr_array(edges, (store.num_nodes, store.num_nodes))
        rows = {n: _halo_rows(graph, even_runs(store.indptr, n)) for n in (2, 8, 32)}
        yield {"Cut by": store.origin["partitioner"]} | {
            f"{n} workers": f"{rows[n]:,}" for n in rows
        }


def _halo_rows(graph: csr_array, owner: np.ndarray) -> int:
    """For each node, the other workers that own a neighbour of it."""
    owned = csr_array((np.ones(len(owner), bool), (np.arange(len(owner)), owner)))
    nodes, workers = (graph @ owned).nonzero()
    return np.count_nonzero(workers != owner[nodes])
