"""Ordering a store's nodes in blocks, within the import's memory.

Where the edges are too many for the partitioner, it cuts a sample of them. Nodes then move to
their neighbours' blocks, in sweeps that stream all the edges.
"""

from collections.abc import Iterator

import numpy as np

from halograph.base import progress
from halograph.base.indices import index_dtype
from halograph.importing.contents import Contents
from halograph.importing.scratch import ArrayWriter, Scratch, drop_pages, pieces
from halograph.importing.writing.sorting import group, indptr_of, runs
from halograph.partition import propagation
from halograph.partition.blocks import cut_blocks, partitioner

_EDGE_BYTES = 80  # That the partitioner takes, with the copies that lead up to it.
_SWEEPS = 3
_SETTLED = 0.1  # Sweeps end early when so small a share moves.
_SLACK = 1.05


def cut(contents: Contents, scratch: Scratch) -> tuple[np.ndarray, np.ndarray, str]:
    """As `cut_blocks`, and how the cut was made."""
    fitting, nodes = scratch.room // _EDGE_BYTES, contents.num_nodes
    if len(contents.source) <= fitting:
        edges = _by_target(contents.source, contents.target, nodes)
        drop_pages(contents.source, contents.target)
        progress.report("Cutting into blocks")
        return *cut_blocks(*edges), partitioner()

    indptr = indptr_of((keys for keys, _ in _both_ways(contents)), nodes)
    source, target = np.hstack([*_sample(contents, np.diff(indptr), fitting)])
    edges = _by_target(source, target, nodes)
    del source, target
    progress.report("Cutting a sample into blocks")
    order, block_ptr = cut_blocks(*edges)
    del edges
    block = np.empty(nodes, np.int16 if len(block_ptr) < 2**15 else np.int64)  # For the cache.
    block[order] = np.repeat(np.arange(len(block_ptr) - 1), np.diff(block_ptr))
    _refine(contents, indptr, block, scratch)
    starts, order = group(block, len(block_ptr) - 1)
    share = fitting / len(contents.source)
    how = f"streaming, from {partitioner()}'s cut of {share:.0%} of the edges"
    return order.astype(np.int64), np.unique(starts), how


def _by_target(source: np.ndarray, target: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    indptr, order = group(np.require(target, np.int64, ["C", "W"]), nodes)
    return indptr, source[order].astype(index_dtype(nodes), copy=False)


def _both_ways(contents: Contents) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    index = index_dtype(contents.num_nodes)
    for source, target in pieces(contents.source, contents.target):
        source, target = source.astype(index), target.astype(index)
        yield from ((source, target), (target, source))


def _sample(contents: Contents, degree: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """About `count` edges, [2, e] at a time. Each node has the same share, so that none is lost."""
    share = (count / np.count_nonzero(degree) / np.maximum(degree, 1)).astype(np.float32)
    rng = np.random.default_rng(0)
    for source, target in pieces(contents.source, contents.target):
        kept = np.flatnonzero(rng.random(len(source), np.float32) < share[source] + share[target])
        yield np.stack([source[kept], target[kept]])


def _refine(contents: Contents, indptr: np.ndarray, block: np.ndarray, scratch: Scratch) -> None:
    writer, ranges = ArrayWriter(scratch), []
    for nodes, (keys, others) in runs(
        scratch, _both_ways(contents), indptr, 32, "Finding neighbours"
    ):
        writer.add(others[group(keys, len(nodes))[1]])
        ranges.append(nodes)
    del keys, others
    neighbours, sizes = writer.finish(), np.bincount(block)
    cap = int(_SLACK * sizes.mean())
    for sweep in range(_SWEEPS):
        moves = 0
        for nodes in ranges:
            moves += propagation.sweep(indptr, neighbours, nodes, block, sizes, cap)
            drop_pages(neighbours)
            progress.report(f"Refining the cut, sweep {sweep + 1}", nodes.stop, len(block))
        if moves < _SETTLED * len(block):
            break
