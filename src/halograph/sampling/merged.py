"""The workers' samples as one batch, which is the same on any number of them.

As in PyG, it has each node once, with the edges that were drawn when the node was first reached,
and every layer runs on all of them. A worker fetches the sources that others keep for each layer.
A disjoint batch has a node once for each seed that reaches it, so no row crosses workers.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.sampling.hop import Drawn, Hop, Sample
from halograph.sampling.merged_nodes import MergedNodes, Reached
from halograph.sampling.reach import Reach, disjoint_reach, runs, shared_reach
from halograph.sharded.lookup import LookUp
from halograph.sharded.rows import Rows
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread

_MOST_REACHED = 2**31  # By one worker.


class Part(NamedTuple):
    """A batch's nodes or edges, or those of one set."""

    rows: Layout
    places: Tensor  # [own]: in the sample.
    by_hop: list[int]  # How many all workers have, at each distance from the seeds.
    seed: Tensor | None = None  # [own]: for the nodes of a disjoint batch, their seeds' places.

    def some(self, own: Tensor, rows: Layout, by_hop: list[int]) -> "Part":
        return Part(rows, self.places[own], by_hop, None if self.seed is None else self.seed[own])

    def spread(self, local: Tensor, axis: int = 0) -> Spread:
        """From a row for each of the sample's nodes or edges."""
        return Spread(local.index_select(axis, self.places.to(local.device)), self.rows, axis)


class Merged:
    """Collective. `first_seed` is as in `Reached`.

    Attributes:
        source: [own edges]: places among the reached nodes.
        target: [own edges]: places among the kept ones.
    """

    @torch.inference_mode(False)
    def __init__(
        self, sample: Sample, first_seed: int | None, gathers: Gathers, *, disjoint: bool = False
    ) -> None:
        self.sample, self.is_disjoint = sample, disjoint
        self.reach = reach = disjoint_reach(sample) if disjoint else shared_reach(sample)
        ids = _own_ids(sample, reach) if disjoint else sample.nodes
        self.nodes = nodes = MergedNodes(
            Reached(ids, reach.within, first_seed), reach.degrees, gathers
        )
        degrees, starts = reach.degrees[nodes.kept], reach.degrees.cumsum(0) - reach.degrees
        self._indptr = F.pad(degrees.cumsum(0), (1, 0))
        if len(degrees) == len(starts):
            self.source, edges = reach.source, reach.edges
            self.target = torch.repeat_interleave(degrees)
        else:
            kept, self.target = runs(starts[nodes.kept], degrees)
            self.source, edges = (
                each.index_select(0, kept) for each in (reach.source, reach.edges)
            )
        total, first_edge = sum(nodes.num_sampled_edges), nodes.first_edge
        rows = Layout(len(edges), total, lambda: runs(first_edge, degrees)[0], nodes=nodes.rows)
        seed = None if reach.seed is None else nodes.places[reach.seed]
        self.all_nodes = Part(nodes.rows, reach.nodes[nodes.kept], nodes.num_sampled_nodes, seed)
        self.all_edges = Part(rows, edges, nodes.num_sampled_edges)

    @torch.inference_mode(False)
    def ends(self) -> Tensor:
        """[2, own edges]: places in the batch."""
        source, target = self.nodes.places[self.source], self.nodes.rows.index[self.target]
        is_loop = self.source == self.nodes.kept[self.target]  # A repeated seed keeps its own.
        return torch.stack([torch.where(is_loop, target, source), target])

    def edge_index(self) -> "MergedEdges":
        edges = MergedEdges(self.ends(), self.all_edges.rows, 1)
        edges.merged = self
        return edges

    @cached_property
    @torch.inference_mode(False)
    def hop(self) -> Hop:
        """All own edges, from the own nodes and then the halo."""
        sample, nodes = self.sample, torch.cat([self.nodes.kept, self.halo])
        numbers = torch.empty_like(self.nodes.places)
        numbers[nodes] = torch.arange(len(nodes), device=nodes.device)
        source = numbers[self.source].to(sample.hops[0].source.dtype)
        fanouts = [hop.fanout for hop in sample.hops if hop.fanout is not None]
        fanout = max(fanouts) if len(fanouts) == sample.num_hops else None
        arrays = {
            name: array[places]
            for places, names in (
                (self.reach.nodes[nodes], ("n_id", "degrees", "key")),
                (self.all_edges.places, ("e_id", "chances", "edge_weight", "edge_key")),
            )
            for name in names
            if (array := sample.array(name)) is not None
        }
        sizes, drawn = [len(self.nodes.kept), len(nodes)], Drawn(self._indptr, source, fanout)
        return Sample(sizes, [drawn], arrays, sample.metadata).trimmed(0)

    @property
    def has_halo(self) -> bool:
        """Whether any worker may have one."""
        return group.num_workers() > 1 and not self.is_disjoint

    def with_halo(self, own: Tensor) -> Tensor:
        """Collective and differentiable: from [own nodes, ...] to the inputs of `hop`."""
        return torch.cat([own, self.to_halo(own)]) if self.has_halo else own

    @cached_property
    @torch.inference_mode(False)
    def halo(self) -> Tensor:
        """The sources that other workers keep, as places among the reached nodes."""
        is_halo = torch.zeros_like(self.nodes.places, dtype=torch.bool)
        is_halo.index_fill_(0, self.source, True).index_fill_(0, self.nodes.kept, False)
        return is_halo.nonzero().flatten()

    @cached_property
    @torch.inference_mode(False)
    def to_halo(self) -> LookUp:
        """Collective."""
        return self.nodes.rows.look_up(self.nodes.places[self.halo])


class IssuedEdges(Spread):
    """An `edge_index` of a merged batch, or of one of its sets."""

    issued: tuple[Tensor, int]  # Its numbers, and their version then.

    def __init__(self, local: Tensor, *_: object) -> None:
        self.issued = self.local, self.local._version

    @property
    def is_unchanged(self) -> bool:
        numbers, version = self.issued
        return self.local is numbers and numbers._version == version


class MergedEdges(IssuedEdges):
    merged: Merged


def set_of(indices: Tensor, counts: list[int]) -> Tensor:
    """[indices]: which of the runs of so many numbers each lies in."""
    stops = torch.tensor(counts, dtype=torch.int64).cumsum(0).to(indices.device)
    return torch.searchsorted(stops, indices.contiguous(), right=True)


def _own_ids(sample: Sample, reach: Reach) -> Rows:
    """That no other worker has. They sort by set and then by seed, as workers take turns."""
    counts, workers = [nodes.count for nodes in sample.metadata.sets.nodes], group.num_workers()
    run = set_of(sample.nodes.index[reach.nodes], counts) * workers + group.rank()
    ids = run * _MOST_REACHED + torch.arange(len(run), device=run.device)
    return Rows(ids, len(counts) * workers * _MOST_REACHED, "node")
