"""A program takes one node or a few, and writes only their runs of the result."""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.draws.draw import FEW
from halograph.kernels.gpu import launch
from halograph.kernels.gpu.hashing import below, mix

_WINDOW = 128  # Of a node's edges, which `_by_selection` weighs at once.
_PER_THREAD = 4  # Hashes. Each takes several registers.


def draw_uniformly(
    starts: Tensor,
    degrees: Tensor,
    ids: Tensor,
    indptr: Tensor,
    key: Tensor,
    fanout: int,
    size: int,
) -> Tensor:
    edges = starts.new_full((size,), -1)
    arguments = ((starts, degrees, ids, indptr), len(starts), key, fanout, edges)
    if size and fanout <= FEW:
        columns = max(2, triton.next_power_of_2(fanout))
        rows = launch.MOST_ROWS * _PER_THREAD // columns
        grid = (triton.cdiv(len(starts), rows),)
        _by_floyd[grid](*arguments, NODES=rows, COLUMNS=columns, **launch.OPTIONS)
    elif size:
        _by_selection[(len(starts),)](*arguments, WINDOW=_WINDOW, num_warps=1, **launch.OPTIONS)
    return edges


@triton.jit
def _load_nodes(
    nodes: tl.tuple, node: tl.tensor, count: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, ...]:
    """In the shape of `node`: first edges, degrees, keys, and places in the result."""
    starts, degrees, ids, indptr = nodes
    real = node < count
    start = tl.load(starts + node, mask=real, other=0)
    degree = tl.load(degrees + node, mask=real, other=0)
    own_key = mix(tl.load(key), tl.load(ids + node, mask=real, other=0))
    return start, degree, own_key, tl.load(indptr + node, mask=real, other=0)


@triton.jit(do_not_specialize=["count", "key", "fanout"])
def _by_floyd(
    nodes: tl.tuple,
    count: tl.tensor,
    key: tl.tensor,
    fanout: tl.tensor,
    edges: tl.tensor,
    NODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """All picks are made at once. Then each in turn gives way, if an earlier one is the same."""
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
    start, degree, own_key, place = _load_nodes(nodes, node, count, key)
    k = tl.arange(0, COLUMNS)[None, :]
    top = degree - fanout + k
    picks = tl.where(degree > fanout, below(mix(own_key, k), top + 1), k)
    turn = 1
    while turn < fanout:
        pick = tl.sum(tl.where(k == turn, picks, 0), 1, keep_dims=True)
        repeats = tl.sum(((k < turn) & (picks == pick)).to(tl.int32), 1, keep_dims=True)
        picks = tl.where((k == turn) & (repeats > 0), top, picks)
        turn += 1
    tl.store(edges + place + k, start + picks, mask=k < tl.minimum(degree, fanout))


@triton.jit(do_not_specialize=["count", "key", "fanout"])
def _by_selection(
    nodes: tl.tuple,
    count: tl.tensor,
    key: tl.tensor,
    fanout: tl.tensor,
    edges: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:
    """An edge's chance depends on how many are taken before it, so a turn takes at most one: the
    first that wins in a window. The next window starts behind it."""
    start, left, own_key, place = _load_nodes(nodes, tl.program_id(0), count, key)
    k, seen, wanted = tl.arange(0, WINDOW), tl.zeros((), tl.int64), tl.minimum(left, fanout)
    while (wanted > 0) & (wanted < left):
        wins = (k < left) & (below(mix(own_key, seen + k), left - k) < wanted)
        first = tl.min(tl.where(wins, k, WINDOW))
        tl.store(edges + place, start + seen + first, mask=first < WINDOW)
        taken = (first < WINDOW).to(tl.int64)
        place, wanted = place + taken, wanted - taken
        seen, left = seen + first + taken, left - first - taken
    while wanted > 0:  # All that are left.
        tl.store(edges + place + k, start + seen + k, mask=k < wanted)
        place, seen, wanted = place + WINDOW, seen + WINDOW, wanted - WINDOW
