"""The very walks and pairs of `draws.walk`, for edges that a GPU reads, and in fixed shapes.

The references are the CPU's kernels.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.draws.walk import pairs_of, walk
from halograph.kernels.ops.gather import Tiered, example_array, gather
from halograph.kernels.registry import Operation, Variant


class Edges(NamedTuple):
    indptr: Tensor  # [nodes + 1] int64
    source: Tiered  # [edges], ascending within a node
    weight: Tiered | None  # [edges] float32


@Operation
def random_walks(
    starts: Tensor, edges: Edges, length: int, p: float, q: float, key: Tensor
) -> Tensor:
    """[starts, length], with -1 after a dead end."""
    weight = np.empty(0, np.float32) if edges.weight is None else _on_host(edges.weight)
    arrays = (edges.indptr.cpu().numpy(), _on_host(edges.source), weight, starts.cpu().numpy())
    return torch.from_numpy(walk(*arrays, length, p, q, int(key))).to(starts.device)


def count_places(length: int, window: int, negatives: int) -> int:
    """The most pairs that one node of a walk is the centre of."""
    contexts = min(2 * window, length - 1)
    return contexts + max(negatives, contexts)


@Operation
def walk_pairs(
    walks: Tensor, edges: Edges, window: int, negatives: int, key: Tensor
) -> tuple[Tensor, Tensor]:
    """For each node of `walks` [n, length], its other nodes and their weights, both
    [n x length, places]. Its last places may be padding, with -1 and 0."""
    arguments = (_on_host(edges.source), len(edges.indptr) - 1, window, negatives, int(key))
    _, others, weights = map(torch.from_numpy, pairs_of(walks.cpu().numpy(), *arguments))
    # A centre's pairs are its contexts and then its negatives, so a context after those begins one.
    is_context = weights > 0
    begins = is_context & ~is_context.roll(1)
    nth, starts = begins.cumsum(0) - 1, begins.nonzero().flatten()
    centres = ((walks >= 0) & (walks[:, 1:2] >= 0)).flatten().nonzero().flatten().cpu()
    at = (centres[nth], torch.arange(len(nth), device="cpu") - starts[nth])
    shape = (walks.numel(), count_places(walks.size(1), window, negatives))
    others = others.new_full(shape, -1).index_put_(at, others)
    weights = weights.new_zeros(shape).index_put_(at, weights)
    return others.to(walks.device), weights.to(walks.device)


def _on_host(array: Tiered) -> np.ndarray:
    return gather.reference(array, torch.arange(array.shape[0], device=array.device)).cpu().numpy()


def _example_edges(sample: Sample, is_cached: bool, weighted: bool) -> Edges:
    """12 nodes, two of which are dead ends."""
    joined = torch.arange(144, device=sample.device).view(12, 12) % 7 % 5 == 0
    joined[::6] = False
    source = joined.nonzero()[:, 1].int()
    weight = sample.noise(len(source), dtype=torch.float32).add_(1).relu_()
    arrays = [example_array(a, 2) if is_cached else Tiered(a) for a in (source, weight)]
    indptr = torch.cat([joined.new_zeros(1), joined.sum(1)]).cumsum(0)
    return Edges(indptr, arrays[0], arrays[1] if weighted else None)


def _of_walks(starts: Tensor, edges: Edges, length: int, p: float, q: float, _: Tensor) -> Variant:
    flags = (edges.source.host is not None, edges.weight is not None, not p == q == 1)
    return starts.device, torch.float32, 1, *flags


@random_walks.example(_of_walks, cases=[(False, False, False), (True, True, True)])
def _walks(sample: Sample, is_cached: bool, weighted: bool, biased: bool) -> tuple[object, ...]:
    starts, bias = torch.arange(12, device=sample.device), (0.9, 1.2) if biased else (1.0, 1.0)
    edges = _example_edges(sample, is_cached, weighted)
    return starts, edges, 4, *bias, starts.new_full((1,), 3**39)


def _of_pairs(walks: Tensor, edges: Edges, *_: object) -> Variant:
    return walks.device, torch.float32, 1, edges.source.host is not None


@walk_pairs.example(_of_pairs, cases=[(False,), (True,)])
def _pairs(sample: Sample, is_cached: bool) -> tuple[object, ...]:
    walks = torch.tensor([[1, 2, 3, 4], [6, -1, -1, -1], [5, 7, 0, -1]], device=sample.device)
    return walks, _example_edges(sample, is_cached, False), 2, 2, walks.new_full((1,), 3**39)
