"""Our own cut, by label propagation. It needs no partitioner, and memory only for the nodes.

1. Each node joins the cluster that most of its neighbours are in, up to a size. While there are too
   many clusters, whole clusters join each other in the same way.
2. The few that remain are put in a line, by bisecting the graph of clusters recursively.
3. The line is cut into blocks between clusters, and nodes move to their neighbours' blocks.

Edges are only read, a row at a time, so they may lie in a memory map.
"""

import numpy as np

from halograph.kernels.jit import kernel

_MAX_CLUSTERS = 1024  # Their graph is held as a dense matrix.
_SWEEPS = 5
_SETTLED = 0.02  # Sweeps end early when so small a share moves.
_SLACK = 1.1  # A block takes more nodes until it has so many times the mean.
_TRIES = 16  # Starting points for each bisection.


def propagate_blocks(indptr: np.ndarray, neighbours: np.ndarray, num_blocks: int) -> np.ndarray:
    """Each node's block, int64 [N], for a symmetric graph without loops. Some may be empty."""
    num_nodes = len(indptr) - 1
    nodes = np.arange(num_nodes)
    block_size = -(-num_nodes // num_blocks)

    cap = max(block_size // 2, 1)
    levels = [_cluster(indptr, neighbours, nodes, cap)]
    while levels[-1].max() >= _MAX_CLUSTERS:
        cap = max(cap, min(4 * cap, 4 * num_nodes // _MAX_CLUSTERS))
        merged = _cluster(indptr, neighbours, levels[-1], cap)
        if merged.max() > 0.9 * levels[-1].max():  # Lone nodes and a hub's leaves never merge.
            merged = _runs(np.bincount(merged), _MAX_CLUSTERS)[merged]
        levels.append(_renumber(merged))

    sizes = np.bincount(levels[-1])
    line = _line_up(count_links(indptr, neighbours, levels[-1], len(sizes)), sizes)
    order = np.lexsort([*levels[:-1], np.argsort(line)[levels[-1]]])
    sizes = np.bincount(np.cumsum(np.diff(levels[0][order], prepend=-1) != 0))[1:]
    block = np.empty(num_nodes, np.int64)
    block[order] = np.repeat(_runs(sizes, num_blocks), sizes)
    _propagate(indptr, neighbours, nodes, block, int(_SLACK * block_size))
    return block


def sweep(
    indptr: np.ndarray,
    neighbours: np.ndarray,
    nodes: range,
    block: np.ndarray,
    sizes: np.ndarray,
    cap: int,
) -> int:
    """Move each of `nodes` to its neighbours' commonest block that has fewer than `cap` nodes.

    Counts the moves.
    """
    members, each_alone = np.arange(nodes.start, nodes.stop), np.arange(len(nodes) + 1)
    return _sweep(indptr, neighbours, block, members, each_alone, block, sizes, cap)


def _cluster(indptr: np.ndarray, neighbours: np.ndarray, unit: np.ndarray, cap: int) -> np.ndarray:
    """Each node's cluster of at most `cap` nodes. The nodes of one `unit` stay together."""
    label = unit.copy()
    _propagate(indptr, neighbours, unit, label, cap)
    return _renumber(label)


def _propagate(
    indptr: np.ndarray, neighbours: np.ndarray, unit: np.ndarray, label: np.ndarray, cap: int
) -> None:
    members = np.argsort(unit, kind="stable")
    member_ptr = np.concatenate([[0], np.cumsum(np.bincount(unit))])
    sizes = np.bincount(label)
    for _ in range(_SWEEPS):
        moves = _sweep(indptr, neighbours, unit, members, member_ptr, label, sizes, cap)
        if moves <= _SETTLED * len(member_ptr):
            break


def _renumber(label: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(label) > 0) - 1)[label]


def _runs(sizes: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` equal runs holds the middle of each piece."""
    return (np.cumsum(sizes) - (sizes + 1) // 2) * count // sizes.sum()


@kernel
def _sweep(
    indptr: np.ndarray,
    neighbours: np.ndarray,
    unit: np.ndarray,
    members: np.ndarray,
    member_ptr: np.ndarray,
    label: np.ndarray,
    sizes: np.ndarray,
    cap: int,
) -> int:
    """Give each unit in turn its neighbours' commonest label that has room. Counts the moves."""
    votes = np.zeros(len(sizes), np.int64)
    seen = np.empty(len(sizes) + 1, np.int64)
    moves = 0
    for current in range(len(member_ptr) - 1):
        first, stop = member_ptr[current], member_ptr[current + 1]
        count, num_seen = stop - first, 0
        for member in range(first, stop):
            for entry in range(indptr[members[member]], indptr[members[member] + 1]):
                other = neighbours[entry]
                if count == 1 or unit[other] != current:
                    voted = label[other]
                    seen[num_seen] = voted
                    num_seen += votes[voted] == 0  # A branch here would be unpredictable.
                    votes[voted] += 1

        old = best = label[members[first]]
        best_votes, best_size = votes[old], sizes[old]
        for index in range(num_seen):
            candidate = seen[index]
            if votes[candidate] >= best_votes and candidate != old:
                size = sizes[candidate] + count
                # A tie goes to the smaller, so that no label floods the graph.
                if size <= cap and (votes[candidate] > best_votes or size < best_size):
                    best, best_votes, best_size = candidate, votes[candidate], size
            votes[candidate] = 0
        if best != old:
            for member in range(first, stop):
                label[members[member]] = best
            sizes[old] -= count
            sizes[best] += count
            moves += 1
    return moves


@kernel
def count_links(
    indptr: np.ndarray, neighbours: np.ndarray, cluster: np.ndarray, count: int
) -> np.ndarray:
    """[count, count]: the edges between each two different clusters."""
    links = np.zeros((count, count), np.int64)
    for node in range(len(cluster)):
        row = links[cluster[node]]
        for entry in range(indptr[node], indptr[node + 1]):
            row[np.uint64(cluster[np.uint64(neighbours[np.uint64(entry)])])] += 1
    np.fill_diagonal(links, 0)
    return links


def _line_up(links: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """An order of the clusters in which linked ones are close."""
    line = np.arange(len(sizes))
    pending = [(0, len(line))]
    while pending:
        start, stop = pending.pop()
        part = line[start:stop]
        if len(part) < 2:
            continue
        inner = links[np.ix_(part, part)]
        seeds = range(0, len(part), -(-len(part) // _TRIES))
        tries = [_grow_half(inner, inner.sum(1), sizes[part], seed) for seed in seeds]
        first = min(tries, key=lambda tried: tried[0])[1]
        # The half that is linked more to what lies before it goes first.
        pull = links[np.ix_(part, line[:start])].sum(1) - links[np.ix_(part, line[stop:])].sum(1)
        if pull[first].sum() < pull[~first].sum():
            first = ~first
        line[start:stop] = np.concatenate([part[first], part[~first]])
        middle = start + int(first.sum())
        pending += [(middle, stop), (start, middle)]
    return line


@kernel
def _grow_half(
    links: np.ndarray, degrees: np.ndarray, sizes: np.ndarray, seed: int
) -> tuple[float, np.ndarray]:
    """Grow a half from `seed`, by the cluster with the largest share of its links inside.

    Returns the cut edges for each pair of nodes that they separate, and which clusters are inside.
    """
    inside = np.zeros(len(sizes), np.bool_)
    attached = np.zeros(len(sizes), np.int64)
    total, size, cut, best = sizes.sum(), 0, 0, seed
    while size == 0 or 2 * size + sizes[best] <= total:
        inside[best] = True
        size += sizes[best]
        cut += degrees[best] - 2 * attached[best]
        added, best_share = best, -1.0
        for other in range(len(sizes)):
            attached[other] += links[added, other]
            share = attached[other] / max(degrees[other], 1)
            if not inside[other] and share > best_share:
                best, best_share = other, share
    return cut / size / (total - size), inside
