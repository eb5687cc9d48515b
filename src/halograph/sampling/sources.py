"""Opening the source that a worker's batches come from."""

import math
from collections.abc import Sequence
from numbers import Real

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.cluster.worker import current_worker
from halograph.runtime.context import current_runtime
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.store.format import Store
from halograph.store.graph import Graph


def open_source(
    graph: Graph | None, samplers: str | Sequence[str] | None, timeout: float
) -> Source:
    """Collective."""
    if not isinstance(graph, Graph) and not (graph is None and samplers):
        raise HalographError(
            f"A loader takes a PyG Data, a Graph, or None with samplers=, not "
            f"{type(graph).__name__}. Get a Graph from hg.open(path) or hg.build(path, data)."
        )
    if not (isinstance(timeout, Real) and 0 < timeout < math.inf):
        raise HalographError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if graph is not None:
        machine.verify(graph._store)
    source: Source
    if samplers:
        from halograph.sampling.remote import RemoteSampler  # gRPC is slow to load.

        addresses = [samplers] if isinstance(samplers, str) else samplers
        source = RemoteSampler(addresses, timeout, graph and graph._store.fingerprint, group.rank())
    else:
        assert graph is not None
        source = sampler_of(graph._store)
    group.require_same_graph(source.metadata.fingerprint)
    return source


def sampler_of(store: Store) -> Sampler:
    """One for all of this worker's loaders."""
    shared = current_worker().samplers.get(id(store))
    sampler = shared if isinstance(shared, Sampler) else Sampler(store)
    current_worker().samplers[id(store)] = sampler
    for mapping in store.maps:
        current_runtime().budget.watch_pages(mapping)
    return sampler


def prepare_both_ways(source: Source) -> None:
    """Collective: spare each local sampler a copy of its own of the reversed edges."""
    edges = machine.both_ways(source.store if isinstance(source, Sampler) else None)
    if isinstance(source, Sampler) and edges is not None:
        source.use(edges)
        for mapping in edges.maps:
            current_runtime().budget.watch_pages(mapping)
