"""Small graphs on which a model is timed, made so that each kind of work shows in one of them.

Workers pair up. Each has the same few blocks of the real graph, and the even one reads from the odd
one. So a difference between workers of one parity is their speed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halograph.partition.plan import Pattern
from halograph.partition.selection import Selection
from halograph.partition.work import KINDS, count_work

_BLOCKS = 4
_MOST_NODES = 8192
_MOST_EDGES = 2**18
_SHARE = 1 / 3  # Of a worker's nodes, and of its edges.
_FEW = 16  # Nodes.


class Probe(NamedTuple):
    """The graph of a pair of workers. The first half of its nodes are the even worker's."""

    graph: Pattern
    # For a typed graph:
    set_sizes: np.ndarray | None = None  # [node sets]: each worker's nodes are of these, in turn.
    edge_type: np.ndarray | None = None  # [edges]

    @property
    def nodes(self) -> int:
        """Of each worker."""
        return len(self.graph.indptr) // 2

    def of_worker(self, rank: int, num_workers: int) -> Pattern:
        """[all nodes, all nodes], with this worker's edges. One without a partner reads none."""
        half = _half(rank, num_workers)
        indptr = self.graph.indptr[half * self.nodes : (half + 1) * self.nodes + 1]
        sources = self.graph.columns[self.edges_of(rank, num_workers)] + (rank - half) * self.nodes
        before, after = rank * self.nodes, (num_workers - rank - 1) * self.nodes
        return Pattern(np.pad(indptr - indptr[0], (before, after), "edge"), sources)

    def edges_of(self, rank: int, num_workers: int) -> slice:
        first = _half(rank, num_workers) * self.nodes
        return slice(self.graph.indptr[first], self.graph.indptr[first + self.nodes])

    def counts(self, num_workers: int) -> np.ndarray:
        """[workers, KINDS]"""
        owner = np.repeat(np.arange(2, dtype=np.int16), self.nodes)
        pair = count_work(self.graph, owner, 2, np.zeros(len(KINDS))).counts
        counts = np.resize(pair, (num_workers, len(KINDS)))
        if num_workers % 2:
            alone = self.of_worker(0, 1)
            counts[-1] = count_work(alone, owner[: self.nodes], 1, np.zeros(len(KINDS))).counts
        return counts


def make_probes(graph: Pattern, block_ptr: np.ndarray, num_workers: int) -> Iterator[Probe]:
    """Those that take a small share of a step of so many workers."""
    nodes = min(_MOST_NODES, max(_FEW, _SHARE * block_ptr[-1] / num_workers))
    edges = min(_MOST_EDGES, _SHARE * graph.indptr[-1] / num_workers)
    return probes_up_to(graph, block_ptr, int(nodes), int(edges))


def probes_up_to(
    graph: Pattern, block_ptr: np.ndarray, most_nodes: int, most_edges: int
) -> Iterator[Probe]:
    """Those with at most so many nodes and edges a worker. All but the first have equal nodes."""
    nodes, source, target = _sample(graph, block_ptr, most_nodes, most_edges)
    none, each = target[:0], np.arange(nodes)
    few = max(1, nodes // _FEW)

    def probe(size: int, source: np.ndarray, target: np.ndarray) -> Probe:
        order = np.lexsort((source, target))
        indptr = np.searchsorted(target[order], np.arange(2 * size + 1))
        return Probe(Pattern(indptr, source[order].astype(graph.columns.dtype)))

    yield probe(_FEW, none, none)
    yield probe(nodes, none, none)
    yield probe(nodes, np.r_[source, source + nodes], np.r_[target, target + nodes])
    yield probe(nodes, nodes + each, each)  # A row for each edge.
    yield probe(nodes, nodes + source % few, target)  # Few rows serve many edges.
    yield probe(nodes, nodes + source, target % few)  # Few partial sums could.


def _half(rank: int, num_workers: int) -> int:
    return 1 if rank == num_workers - 1 else rank % 2


def _sample(
    graph: Pattern, block_ptr: np.ndarray, most_nodes: int, most_edges: int
) -> tuple[int, np.ndarray, np.ndarray]:
    """How many nodes, and the edges into them. A source outside them stands for one within."""
    starts = block_ptr[(np.arange(_BLOCKS) * 2 + 1) * (len(block_ptr) - 1) // (2 * _BLOCKS)]
    rows = np.unique(starts[:, None] + np.arange(most_nodes // _BLOCKS))
    own = Selection(graph.indptr, rows := rows[rows < block_ptr[-1]])
    sources = own.entries(graph.columns)
    target = np.repeat(np.arange(len(rows)), np.diff(own.indptr))
    place = np.searchsorted(rows, sources).clip(max=len(rows) - 1)
    source = np.where(rows[place] == sources, place, sources % len(rows))
    kept = np.linspace(0, len(target), min(most_edges, len(target)), endpoint=False).astype(int)
    return len(rows), source[kept], target[kept]
