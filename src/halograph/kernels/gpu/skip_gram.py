"""A thread takes one walk, or one pair, and rounds each number as `draws.walk` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.draws import walk
from halograph.kernels.gpu.gather import load_items
from halograph.kernels.gpu.hashing import EXACT, below, fraction, mix
from halograph.kernels.ops.skip_gram import Edges, count_places

_WALKS = 32  # One warp, which waits for none but its own walks.
_PAIRS = 256
_BY_DEGREE = tl.constexpr(walk.BY_DEGREE)


def random_walks(
    starts: Tensor, edges: Edges, length: int, p: float, q: float, key: Tensor
) -> Tensor:
    walks, bias = starts.new_full((len(starts), length), -1), None
    if not p == q == 1:  # As tensors, since Triton would round a Python float to 32 bits.
        bias = tuple(starts.new_full((1,), 1 / each, dtype=torch.float64) for each in (p, q))
    if len(starts):
        _walk[(triton.cdiv(len(starts), _WALKS),)](
            starts.contiguous(), len(starts), *edges, length, bias, key, walks, _WALKS,
            num_warps=1, **EXACT,
        )  # fmt: skip
    return walks


def walk_pairs(
    walks: Tensor, edges: Edges, window: int, negatives: int, key: Tensor
) -> tuple[Tensor, Tensor]:
    length, places = walks.size(1), count_places(walks.size(1), window, negatives)
    others = walks.new_empty(walks.numel(), places)
    weights = torch.empty_like(others, dtype=torch.float32)
    if len(walks):
        sizes = (others.numel(), length, places, len(edges.indptr) - 1, edges.source.shape[0])
        _pairs[(triton.cdiv(others.numel(), _PAIRS),)](
            walks.contiguous(), (walks >= 0).sum(1), edges.source, *sizes, window, negatives, key,
            others, weights, _PAIRS, **EXACT,
        )  # fmt: skip
    return others, weights


@triton.jit
def _edges_of(indptr: tl.tensor, node: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(indptr + node, mask=live, other=0)
    return first, tl.load(indptr + node + 1, mask=live, other=0)


@triton.jit
def _pick(weight: tl.tuple, first: tl.tensor, stop: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """One of these edges, or -1."""
    if weight is None:
        chosen = tl.where(stop > first, first + below(bits, stop - first), -1)
    else:
        total, chosen = tl.zeros(first.shape, tl.float64), tl.zeros_like(first) - 1
        step, longest = 0, tl.max(stop - first)
        while step < longest:
            for unrolled in tl.static_range(4):  # Keeps several loads in flight.
                edge = first + step + unrolled
                total += load_items(weight, edge, edge < stop).to(tl.float64)
            step += 4
        step, left = 0, fraction(bits) * total
        while step < longest:
            for unrolled in tl.static_range(4):
                edge = first + step + unrolled
                own = load_items(weight, edge, edge < stop).to(tl.float64)
                takes = (own > 0) & (left > 0)
                chosen, left = tl.where(takes, edge, chosen), tl.where(takes, left - own, left)
            step += 4
    return chosen


@triton.jit
def _is_among(source: tl.tuple, low: tl.tensor, high: tl.tensor, node: tl.tensor) -> tl.tensor:
    """Whether `node` is one of the ascending source[low:high]."""
    found = low < 0
    while tl.max(high - low) > 0:
        middle, live = (low + high) // 2, low < high
        there = load_items(source, middle, live)
        found |= live & (there == node)
        low = tl.where(live & (there < node), middle + 1, low)
        high = tl.where(live & (there >= node), middle, high)
    return found


@triton.jit(do_not_specialize=["count", "length"], do_not_specialize_on_alignment=["key"])
def _walk(
    starts: tl.tensor,
    count: tl.tensor,
    indptr: tl.tensor,
    source: tl.tuple,
    weight: tl.tuple,
    length: tl.tensor,
    bias: tl.tuple,
    key: tl.tensor,
    walks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    going = at < count
    node = tl.load(starts + at, mask=going, other=0)
    tl.store(walks + at * length, node, mask=going)
    own_key, last, step, draws = mix(tl.load(key), node), node, tl.zeros_like(at) + 1, 0
    while tl.max(going.to(tl.int32)) > 0:
        first, stop = _edges_of(indptr, node, going)
        edge = _pick(weight, first, stop, mix(own_key, draws))
        going &= edge >= 0
        drawn, moves = load_items(source, edge, going).to(tl.int64), going
        if bias is not None:
            back, away = tl.load(bias[0]), tl.load(bias[1])
            most = tl.maximum(tl.maximum(back, away), 1)
            first, stop = _edges_of(indptr, last, going & (step > 1))
            chance = tl.where(_is_among(source, first, stop, drawn), 1, away)
            chance = tl.where(step > 1, tl.where(drawn == last, back, chance), most)
            moves &= fraction(mix(own_key, draws + 1)) * most < chance
        tl.store(walks + at * length + step, drawn, mask=moves)
        last, node = tl.where(moves, node, last), tl.where(moves, drawn, node)
        step += moves.to(tl.int64)
        going &= step < length
        draws += 2


@triton.jit(
    do_not_specialize=["count", "length", "places", "nodes", "edges", "window", "negatives"],
    do_not_specialize_on_alignment=["key"],
)
def _pairs(
    walks: tl.tensor,
    lengths: tl.tensor,
    source: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    places: tl.tensor,
    nodes: tl.tensor,
    edges: tl.tensor,
    window: tl.tensor,
    negatives: tl.tensor,
    key: tl.tensor,
    others: tl.tensor,
    weights: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, centre, place = pair < count, pair // places, pair % places
    nth, at = centre // length, centre % length
    own_length = tl.load(lengths + nth, mask=real, other=0)
    own_key = mix(mix(tl.load(key), tl.load(walks + nth * length, mask=real, other=0)), at)
    reach, live = 1 + below(mix(own_key, 0), window), (at < own_length) & (own_length > 1)
    first = tl.maximum(at - reach, 0)
    contexts = tl.minimum(at + reach + 1, own_length) - first - 1
    draws, near, draw = tl.maximum(contexts, negatives), first + place, place - contexts
    is_context, is_negative = live & (draw < 0), live & (draw >= 0) & (draw < draws)

    near += (near >= at).to(tl.int64)
    other = tl.load(walks + nth * length + near, mask=is_context, other=-1)
    bits, by_degree = mix(own_key, 2 * draw + 1), fraction(mix(own_key, 2 * draw + 2)) < _BY_DEGREE
    negative = load_items(source, below(bits, edges), is_negative & by_degree).to(tl.int64)
    other = tl.where(is_negative, tl.where(by_degree, negative, below(bits, nodes)), other)
    weight = ((-contexts * negatives).to(tl.float64) / draws.to(tl.float64)).to(tl.float32)
    tl.store(others + pair, other, mask=real)
    tl.store(weights + pair, tl.where(is_negative, weight, is_context.to(tl.float32)), mask=real)
