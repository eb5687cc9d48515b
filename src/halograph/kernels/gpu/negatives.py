"""Each thread serves one pair, and a program loops until all of its own are done."""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.draws import corrupt
from halograph.kernels.gpu import launch
from halograph.kernels.gpu.gather import load_items
from halograph.kernels.gpu.hashing import EXACT, below, mix
from halograph.kernels.ops.negatives import Edges, Rules

_TRIES, _REVERSED = tl.constexpr(corrupt.TRIES), tl.constexpr(corrupt.REVERSED)


def negatives(
    pairs: Tensor,
    counters: Tensor,
    key: Tensor,
    count: int,
    edges: Edges,
    pools: tuple[Tensor, ...],
    rules: Rules,
) -> Tensor:
    out, total = pairs.new_empty((2, len(counters), count)), len(counters) * count
    if total:
        _negatives[(triton.cdiv(total, launch.MOST_ROWS),)](
            pairs.contiguous(), counters.contiguous(), key, out, len(counters), count,
            *edges, tuple(pools), *rules, launch.MOST_ROWS, **EXACT,
        )  # fmt: skip
    return out


def runs(pairs: Tensor, edges: Edges) -> Tensor:
    out, total = pairs.new_empty(pairs.shape), pairs.size(1)
    if total:
        grid = (triton.cdiv(total, launch.MOST_ROWS),)
        _runs[grid](pairs.contiguous(), out, total, *edges, launch.MOST_ROWS, **EXACT)
    return out


@triton.jit(do_not_specialize=["given", "count"])
def _negatives(
    pairs: tl.tensor,
    counters: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    given: tl.tensor,
    count: tl.tensor,
    indptr: tl.tensor,
    source: tl.tuple,
    position: tl.tensor,
    pools: tl.tuple,
    EITHER_END: tl.constexpr,
    BOTH_ENDS: tl.constexpr,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = lane // count
    real = at < given
    own_key = mix(mix(tl.load(key), tl.load(counters + at, mask=real, other=0)), lane % count)
    old_tail = tl.load(pairs + at, mask=real, other=0)
    old_head = tl.load(pairs + given + at, mask=real, other=0)

    tail, head, is_open = old_tail, old_head, real
    attempt = tl.full((), 0, tl.int32)
    while (attempt < _TRIES) & _any(is_open):
        moves_tail, moves_head = is_open, is_open
        if EITHER_END:
            moves_tail = is_open & (below(own_key, 2) == 0)
            moves_head = is_open & ~moves_tail
        new_tail = old_tail
        if EITHER_END or BOTH_ENDS:
            new_tail = _replaced(old_tail, moves_tail, pools, own_key, attempt, 0)
        new_head = _replaced(old_head, moves_head, pools, own_key, attempt, 1)
        if EITHER_END:
            is_reversed = (attempt == 0) & (below(mix(own_key, 2 * _TRIES), _REVERSED) == 0)
            new_tail = tl.where(is_reversed, old_head, new_tail)
            new_head = tl.where(is_reversed, old_tail, new_head)
        tail, head = tl.where(is_open, new_tail, tail), tl.where(is_open, new_head, head)

        a = tl.load(position + tail, mask=is_open, other=0)
        b = tl.load(position + head, mask=is_open, other=0)
        is_bad = (a == b) | (ORDER * (head - tail) < 0)
        is_bad |= _leads(indptr, source, a, b, is_open & ~is_bad)
        if not EITHER_END:
            is_bad |= _leads(indptr, source, b, a, is_open & ~is_bad)
        is_open &= is_bad
        attempt += 1
    tl.store(out + lane, tail, mask=real)
    tl.store(out + given.to(tl.int64) * count + lane, head, mask=real)


@triton.jit(do_not_specialize=["given"])
def _runs(
    pairs: tl.tensor,
    out: tl.tensor,
    given: tl.tensor,
    indptr: tl.tensor,
    source: tl.tuple,
    position: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = at < given
    tail = tl.load(position + tl.load(pairs + at, mask=real, other=0))
    head = tl.load(position + tl.load(pairs + given + at, mask=real, other=0))
    stop = tl.load(indptr + head + 1)
    first = _search(source, tl.load(indptr + head), stop, tail, real)
    tl.store(out + at, first, mask=real)
    tl.store(out + given + at, _search(source, first, stop, tail + 1, real), mask=real)


@triton.jit
def _replaced(
    node: tl.tensor,
    moves: tl.tensor,
    pools: tl.tuple,
    key: tl.tensor,
    attempt: tl.tensor,
    END: tl.constexpr,
) -> tl.tensor:
    """A member of the pool of each `node` that `moves`, unless that is empty."""
    group, members, ranges = pools
    own = ranges + tl.load(group + node).to(tl.int32) * 4 + 2 * attempt // _TRIES * 2
    first = tl.load(own)
    size = tl.load(own + 1) - first
    moves &= size > 0
    drawn = tl.load(members + first + below(mix(key, 2 * attempt + END), size), mask=moves)
    return tl.where(moves, drawn.to(tl.int64), node)


@triton.jit
def _leads(
    indptr: tl.tensor, source: tl.tuple, tail: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    stop = tl.load(indptr + head + 1)
    first = _search(source, tl.load(indptr + head), stop, tail, live)
    live &= first < stop
    return live & (load_items(source, first, live) == tail)


@triton.jit
def _search(
    source: tl.tuple, low: tl.tensor, high: tl.tensor, node: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The first edge from `low` on whose source is at least `node`, or else `high`."""
    live &= low < high
    while _any(live):
        middle = (low + high) >> 1
        is_before = load_items(source, middle, live) < node
        low = tl.where(live & is_before, middle + 1, low)
        high = tl.where(live & ~is_before, middle, high)
        live &= low < high
    return low


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), axis=0) > 0
