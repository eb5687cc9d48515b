"""The balancer's probes for a typed graph: the same shapes, with sets in its proportions."""

from dataclasses import replace

import numpy as np

from halograph.partition.plan import Pattern
from halograph.partition.probes import Probe
from halograph.store.sets import Sets


def with_sets(probe: Probe, sets: Sets) -> Probe:
    """Each edge draws a relation, and each of its ends moves to the like place in its new set."""
    if sets.is_plain:
        return probe
    size, (indptr, columns) = probe.nodes, probe.graph
    counts = _shares([each.count for each in sets.nodes], size)
    starts = np.cumsum(counts) - counts
    ends = np.array([(each.source, each.target) for each in sets.edges], np.int64).reshape(-1, 2)
    weights = np.array([each.count for each in sets.edges]) * counts[ends].all(1)
    kinds = np.empty(0, np.int64)
    if weights.any():
        kinds = np.random.default_rng(0).choice(len(ends), len(columns), p=weights / weights.sum())

    def moved(nodes: np.ndarray, into: np.ndarray) -> np.ndarray:
        half, place = np.divmod(nodes[: len(into)].astype(np.int64), size)
        return half * size + starts[into] + place * counts[into] // size

    source = moved(columns, ends[kinds, 0])
    target = moved(np.repeat(np.arange(2 * size), np.diff(indptr)), ends[kinds, 1])
    order = np.lexsort((source, kinds, target))
    indptr = np.searchsorted(target[order], np.arange(2 * size + 1))
    graph = Pattern(indptr, source[order].astype(columns.dtype))
    return Probe(graph, counts, kinds[order].astype(np.int16))


def union_of(probe: Probe, sets: Sets, num_workers: int) -> tuple[Sets, np.ndarray]:
    """The sets of all workers' nodes together, and each node's index in their union."""
    counts = np.array([probe.nodes]) if probe.set_sizes is None else probe.set_sizes
    firsts = np.cumsum(counts) - counts
    nodes = (
        replace(each, first=num_workers * int(first), count=num_workers * int(count))
        for each, first, count in zip(sets.nodes, firsts, counts, strict=True)
    )
    of_worker_0 = np.arange(probe.nodes) + np.repeat((num_workers - 1) * firsts, counts)
    n_id = of_worker_0 + np.arange(num_workers)[:, None] * np.repeat(counts, counts)
    return replace(sets, nodes=tuple(nodes)), n_id.ravel()


def _shares(counts: list[int], total: int) -> np.ndarray:
    """`total` in these proportions, with one for each set if there are enough."""
    least = int(total >= len(counts))
    bounds = np.cumsum([0, *counts]) * (total - least * len(counts)) // max(sum(counts), 1)
    return np.diff(bounds) + least
