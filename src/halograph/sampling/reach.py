"""What a merged batch takes from a sample: each node, with the edges that it first drew."""

from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.sampling.hop import Sample


class Reach(NamedTuple):
    """Nodes by their distance from the seeds, and their edges by target."""

    nodes: Tensor  # [nodes]: places in the sample.
    within: list[int]  # How many are within each number of hops.
    degrees: Tensor  # [nodes]
    edges: Tensor  # [edges]: places in the sample.
    source: Tensor  # [edges]: places among these nodes.
    seed: Tensor | None = None  # [nodes]: whose they are, if seeds share none.


def shared_reach(sample: Sample) -> Reach:
    """With each of the sample's nodes once."""
    degrees, edges, source = [], [], []
    befores = accumulate(sample.num_edges, initial=0)
    for hop, known, before in zip(sample.hops, [0, *sample.num_nodes], befores, strict=False):
        first = int(hop.indptr[known])
        degrees.append(hop.indptr[known:].diff())
        edges.append(torch.arange(first, len(hop.source), device=hop.source.device) + before)
        source.append(hop.source[first:])
    nodes = torch.arange(sample.num_nodes[-1], device=sample.nodes.index.device)
    return Reach(
        nodes, sample.num_nodes, _padded(degrees, nodes), torch.cat(edges), torch.cat(source).long()
    )


def disjoint_reach(sample: Sample) -> Reach:
    """With a node once for each seed that reaches it, so that no seed depends on another.

    New nodes are numbered as they appear, and not by their indices, which later rows would shift.
    """
    n_id, total = sample.nodes.index, sample.nodes.total
    nodes = seed = torch.arange(sample.num_nodes[0], device=n_id.device)
    within, degrees, edges, source = [0, len(nodes)], [], [], []
    for hop, before in zip(sample.hops, accumulate(sample.num_edges, initial=0), strict=False):
        targets = nodes[within[-2] :]
        degrees.append(hop.indptr.diff()[targets])
        drawn, target = runs(hop.indptr[targets], degrees[-1])
        nodes = torch.cat([nodes, hop.source[drawn]])
        seed = torch.cat([seed, seed[within[-2] :][target]])
        is_first, places = _by_appearance(seed * total + n_id[nodes])
        nodes, seed = nodes[is_first], seed[is_first]
        edges.append(drawn + before)
        source.append(places[within[-1] :])
        within.append(len(nodes))
    return Reach(
        nodes, within[1:], _padded(degrees, nodes), torch.cat(edges), torch.cat(source), seed
    )


def runs(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[sum of lengths] each: the numbers in these runs, and which run each is in."""
    run = torch.repeat_interleave(lengths)
    shift = starts - (lengths.cumsum(0) - lengths)
    return torch.arange(len(run), device=run.device) + shift.index_select(0, run), run


def _by_appearance(codes: Tensor) -> tuple[Tensor, Tensor]:
    """[codes] each: whether it is the first of its value, and that first one's number."""
    distinct, inverse = codes.unique(return_inverse=True)
    places = torch.arange(len(codes), device=codes.device)
    first = torch.full_like(distinct, len(codes)).scatter_reduce_(0, inverse, places, "amin")[
        inverse
    ]
    is_first = first == places
    return is_first, is_first.cumsum(0)[first] - 1


def _padded(degrees: list[Tensor], nodes: Tensor) -> Tensor:
    """The outermost nodes have no edges."""
    return F.pad(torch.cat(degrees), (0, len(nodes) - sum(map(len, degrees))))
