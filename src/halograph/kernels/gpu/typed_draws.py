"""Each thread searches for one run, or makes one draw."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.draws import runs
from halograph.kernels.gpu.gather import load_items
from halograph.kernels.gpu.hashing import EXACT, below, mix, permuted
from halograph.kernels.gpu.launch import addressable
from halograph.kernels.ops.gather import Tiered
from halograph.kernels.ops.typed_draws import Past

_BLOCK = 128
_SHORT = tl.constexpr(runs.SHORT)
_EARLIER_SOURCES, _ALL_TIES = tl.constexpr(runs.EARLIER_SOURCES), tl.constexpr(runs.ALL_TIES)


def visible_runs(
    nodes: Tensor, sets: Tensor, indptr: Tensor, edge_type: Tiered, past: Past | None
) -> tuple[Tensor, Tensor]:
    starts, counts = torch.empty_like(sets), torch.empty_like(sets)
    of_past = [None] * len(Past._fields) if past is None else past
    given = (nodes.contiguous(), sets, sets.size(1), indptr, edge_type, *of_past)
    _launch(_search, sets.numel(), *given, starts, counts)
    return starts, counts


def draw_ranks(
    run: Tensor, bounds: Tensor, counts: Tensor, ids: Tensor, key: Tensor, latest: bool
) -> Tensor:
    ranks = torch.empty_like(run)
    _launch(_draw, len(run), run, bounds, counts, ids, key, ranks, latest)
    return ranks


def mixed(keys: Tensor, numbers: Tensor) -> Tensor:
    out = keys.new_empty(keys.shape)
    _launch(_mix, out.numel(), keys.contiguous(), numbers.contiguous(), out)
    return out


def _launch(kernel: triton.KernelInterface, size: int, *args: object) -> None:
    if size:
        kernel[(triton.cdiv(size, _BLOCK),)](size, *addressable(args), BLOCK=_BLOCK, **EXACT)


@triton.jit(do_not_specialize=["size", "slots"])
def _search(
    size: tl.tensor,
    nodes: tl.tensor,
    sets: tl.tensor,
    slots: tl.tensor,
    indptr: tl.tensor,
    edge_type: tl.tuple,
    time: tl.tuple,
    source: tl.tuple,
    node_time: tl.tensor,
    seed_time: tl.tensor,
    ties: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    node = tl.load(nodes + at // slots, mask=at < size, other=-1)
    kind = tl.load(sets + at, mask=at < size, other=-1)
    real = (node >= 0) & (kind >= 0)
    last = tl.load(indptr + node + 1, mask=real, other=0)
    start = _first_above(edge_type, tl.load(indptr + node, mask=real, other=0), last, kind - 1)
    stop = _first_above(edge_type, start, last, kind)
    seen = stop
    if seed_time is not None:
        until = tl.load(seed_time + at // slots, mask=real, other=0)
        tie = tl.load(ties + at, mask=real, other=0)
        seen = _first_above(time, start, stop, tl.where(tie == _ALL_TIES, until, until - 1))
        stop = _first_above(time, seen, tl.where(tie == _EARLIER_SOURCES, stop, seen), until)
        while tl.max(stop - seen) > 0:
            middle, live = (seen + stop) >> 1, seen < stop
            dated = tl.load(node_time + load_items(source, middle, live), mask=live, other=0)
            seen = tl.where(live & (dated < until), middle + 1, seen)
            stop = tl.where(live & (dated >= until), middle, stop)
    tl.store(starts + at, start, mask=at < size)
    tl.store(counts + at, seen - start, mask=at < size)


@triton.jit
def _first_above(
    ascending: tl.tuple, first: tl.tensor, stop: tl.tensor, value: tl.tensor
) -> tl.tensor:
    while tl.max(stop - first) > 0:
        middle, live = (first + stop) >> 1, first < stop
        found = load_items(ascending, middle, live)
        first = tl.where(live & (found <= value), middle + 1, first)
        stop = tl.where(live & (found > value), middle, stop)
    return first


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["key"])
def _draw(
    size: tl.tensor,
    runs: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    key: tl.tensor,
    ranks: tl.tensor,
    LATEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    run = tl.load(runs + at, mask=at < size, other=0)
    first, count = tl.load(bounds + run), tl.load(counts + run)
    k, taken = at - first, tl.load(bounds + run + 1) - first
    live = (at < size) & (k < taken)
    rank = count - taken + k
    if not LATEST:
        own_key = mix(tl.load(key), tl.load(ids + run))
        is_short = live & (taken < count) & (count <= _SHORT)
        rank = tl.where(is_short, _dealt(k, is_short, count, own_key), rank)
        is_long = live & (taken < count) & (count > _SHORT)
        half = tl.full((BLOCK,), 2, tl.int64)
        while tl.max(tl.where(is_long, (count - 1) >> 2 * half, 0)) > 0:
            half += ((count - 1) >> 2 * half > 0).to(tl.int64)
        rank = tl.where(is_long, permuted(k, is_long, count, half, own_key), rank)
    tl.store(ranks + at, tl.where(live, rank, 0), mask=at < size)


@triton.jit
def _dealt(k: tl.tensor, live: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Item `k` of Fisher and Yates's shuffle, by following its pick back through earlier swaps."""
    place, turn = k + below(mix(key, k), count - k), tl.max(tl.where(live, k, 0))
    while turn > 0:
        turn -= 1
        is_swapped = (turn < k) & (place == turn + below(mix(key, turn), count - turn))
        place = tl.where(is_swapped, turn, place)
    return place


@triton.jit(do_not_specialize=["size"])
def _mix(
    size: tl.tensor, keys: tl.tensor, numbers: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, number = tl.load(keys + at, mask=at < size), tl.load(numbers + at, mask=at < size)
    tl.store(out + at, mix(key, number).to(tl.int64), mask=at < size)
