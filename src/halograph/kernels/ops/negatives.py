"""For a batch of links on a card: their negatives, and the edges that join their ends."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.draws.corrupt import corrupt
from halograph.kernels.ops.gather import Tiered, example_array, gather
from halograph.kernels.registry import Operation, Variant


class Edges(NamedTuple):
    """By position in the store, and sorted by target and then source."""

    indptr: Tensor  # [nodes + 1]
    source: Tiered  # [edges]
    position: Tensor  # [nodes], by id.


class Rules(NamedTuple):
    """As `corrupt` takes them."""

    either_end: bool
    both_ends: bool
    order: int


@Operation
def negatives(
    pairs: Tensor,
    counters: Tensor,
    key: Tensor,
    count: int,
    edges: Edges,
    pools: tuple[Tensor, ...],
    rules: Rules,
) -> Tensor:
    """[2, n, count] ids that none of the `edges` joins, for `pairs` [2, n]. `key` is [1].

    This reference is the CPU's own kernel, since the two must draw alike.
    """
    no_codes = torch.empty(0, dtype=torch.int8)
    tensors = (
        edges.indptr,
        _whole(edges.source),
        no_codes,
        edges.position,
        *pools,
        pairs,
        counters,
    )
    arrays = (tensor.cpu().contiguous().numpy() for tensor in tensors)
    return torch.from_numpy(corrupt(*arrays, count, int(key), *rules)).to(pairs.device)


@Operation
def runs(pairs: Tensor, edges: Edges) -> Tensor:
    """[2, n]: the first and the stop of the edges from `pairs[0]` to `pairs[1]`, which are ids."""
    nodes, source = len(edges.position), _whole(edges.source)
    target = torch.repeat_interleave(edges.indptr.diff())
    tails, heads = edges.position[pairs]
    ordered, wanted = target * nodes + source, heads * nodes + tails
    return torch.stack([torch.searchsorted(ordered, wanted + step) for step in (0, 1)])


def has_kernels(edges: Edges, avoided: Edges, rules: Rules) -> bool:
    """For `runs` in `edges` and `negatives` outside `avoided`. The references read all edges."""
    finds_runs = runs.has_kernel(*_variant(edges))
    return finds_runs and negatives.has_kernel(*_variant(avoided), *rules)


def _variant(edges: Edges) -> Variant:
    return edges.indptr.device, torch.int64, 1, edges.source.slots is not None


def _whole(array: Tiered) -> Tensor:
    return gather.reference(array, torch.arange(array.shape[0], device=array.device))


def _example_links(sample: Sample, is_cached: bool) -> tuple[Tensor, Edges]:
    """Pairs [2, 20], and 12 nodes of which many are joined, some of them twice."""
    rng = np.random.default_rng(0)
    target, source = np.divmod(np.sort(rng.integers(12 * 12, size=30)), 12)
    indptr, pairs = np.searchsorted(target, np.arange(13)), rng.integers(12, size=(2, 20))
    arrays = (pairs, indptr, source.astype(np.int32), rng.permutation(12))
    given, starts, sources, position = (torch.from_numpy(a).to(sample.device) for a in arrays)
    return given, Edges(
        starts, example_array(sources, 1) if is_cached else Tiered(sources), position
    )


@runs.example(lambda pairs, edges: _variant(edges), cases=[(True,)])
def _runs_example(sample: Sample, is_cached: bool) -> tuple[Tensor, Edges]:
    return _example_links(sample, is_cached)


@negatives.example(
    lambda pairs, counters, key, count, edges, pools, rules: (*_variant(edges), *rules),
    cases=[(False, False, True, 1), (True, True, False, 0)],
)
def _example(
    sample: Sample, is_cached: bool, either_end: bool, both_ends: bool, order: int
) -> tuple:
    pairs, edges = _example_links(sample, is_cached)
    ids = torch.arange(12, device=sample.device)
    ranges = torch.tensor([[[0, 6], [0, 12]], [[6, 12], [0, 12]]]).to(sample.device)
    counters, key = torch.arange(20, device=sample.device) * 3, ids[-1:] << 59
    pools = (ids // 6, ids.int(), ranges)
    return pairs, counters, key, 2, edges, pools, Rules(either_end, both_ends, order)
