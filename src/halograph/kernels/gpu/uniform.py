"""A program takes a few nodes, and writes only their runs of the result."""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.cpu.draw import FEW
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
    if size:
        kernel = _by_floyd if fanout <= FEW else _by_selection
        columns = max(2, triton.next_power_of_2(fanout)) if fanout <= FEW else _WINDOW
        rows = launch.MOST_ROWS * _PER_THREAD // columns
        nodes, grid = (starts, degrees, ids, indptr), (triton.cdiv(len(starts), rows),)
        constants = {"NODES": rows, "COLUMNS": columns} | launch.OPTIONS
        kernel[grid](nodes, len(starts), key, fanout, edges, **constants)
    return edges


@triton.jit
def _own_nodes(
    nodes: tl.tuple, count: tl.tensor, key: tl.tensor, NODES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's nodes [NODES, 1]: first edges, degrees, keys, and places in the result."""
    starts, degrees, ids, indptr = nodes
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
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
    start, degree, own_key, place = _own_nodes(nodes, count, key, NODES)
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
    NODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An edge's chance depends on how many are taken before it, so a turn takes at most one: the
    first that wins in a window. The next window starts behind it."""
    start, degree, own_key, place = _own_nodes(nodes, count, key, NODES)
    k = tl.arange(0, COLUMNS)[None, :]
    seen, wanted = tl.zeros((NODES, 1), tl.int64), tl.minimum(degree, fanout)
    while tl.max(tl.minimum(wanted, degree - seen)) > 0:
        left = degree - seen - k
        wins = (left > 0) & (below(mix(own_key, seen + k), left) < wanted)
        first = tl.min(tl.where(wins, k, COLUMNS), 1, keep_dims=True)
        tl.store(edges + place, start + seen + first, mask=first < COLUMNS)
        taken = (first < COLUMNS).to(tl.int64)
        place, wanted, seen = place + taken, wanted - taken, seen + first + taken
