"""The workers' samples as one batch, which is the same on any number of them.

As in PyG, it has each node once, with the edges that were drawn when the node was first reached,
and every layer runs on all of them. A worker fetches the sources that others keep for each layer.
"""

from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.sampling.hop import Drawn, Hop, Sample
from halograph.sampling.merged_nodes import MergedNodes, Reached
from halograph.sharded.lookup import LookUp
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread


class Merged:
    """Collective. `first_seed` is as in `Reached`."""

    @torch.inference_mode(False)
    def __init__(self, sample: Sample, first_seed: int | None, gathers: Gathers) -> None:
        starts, degrees = _first_draws(sample)
        reached = Reached(sample.nodes, sample.num_nodes, first_seed)
        self._sample, self.nodes = sample, MergedNodes(reached, degrees, gathers)
        kept = self.nodes.kept
        self._indptr = F.pad(degrees[kept].cumsum(0), (1, 0))
        self._target = target = torch.repeat_interleave(degrees[kept])
        nth = torch.arange(len(target), device=target.device) - self._indptr[target]
        self._kept_edges, index = starts[kept][target] + nth, self.nodes.first_edge[target] + nth
        self._source = torch.cat([hop.source for hop in sample.hops])[self._kept_edges].long()
        total = sum(self.nodes.num_sampled_edges)
        self.edges = Layout(len(index), total, lambda: index, nodes=self.nodes.rows)

    def spread_edges(self, local: Tensor, axis: int = 0) -> Spread:
        """From a row for each of the sample's edges."""
        return Spread(local.index_select(axis, self._kept_edges.to(local.device)), self.edges, axis)

    @torch.inference_mode(False)
    def edge_index(self) -> "MergedEdges":
        source, target = self.nodes.places[self._source], self.nodes.rows.index[self._target]
        is_loop = self._source == self.nodes.kept[self._target]  # A repeated seed keeps its own.
        local = torch.stack([torch.where(is_loop, target, source), target])
        edges = MergedEdges(local, self.edges, 1)
        edges.merged, edges.issued = self, (local, local._version)
        return edges

    @cached_property
    @torch.inference_mode(False)
    def hop(self) -> Hop:
        """All own edges, from the own nodes and then the halo."""
        sample, nodes = self._sample, torch.cat([self.nodes.kept, self._halo])
        numbers = torch.empty_like(self.nodes.places)
        numbers[nodes] = torch.arange(len(nodes), device=nodes.device)
        source = numbers[self._source].to(sample.hops[0].source.dtype)
        fanouts = [hop.fanout for hop in sample.hops if hop.fanout is not None]
        fanout = max(fanouts) if len(fanouts) == sample.num_hops else None
        arrays = {name: sample[name][nodes] for name in ("n_id", "degrees")}
        for name in ("e_id", "chances", "edge_weight"):
            if (array := sample.array(name)) is not None:
                arrays[name] = array[self._kept_edges]
        sizes, drawn = [len(self.nodes.kept), len(nodes)], Drawn(self._indptr, source, fanout)
        return Sample(sizes, [drawn], arrays, sample.metadata).trimmed(0)

    def with_halo(self, own: Tensor) -> Tensor:
        """Collective and differentiable: from [own nodes, ...] to the inputs of `hop`."""
        return own if group.num_workers() == 1 else torch.cat([own, self._to_halo(own)])

    @cached_property
    @torch.inference_mode(False)
    def _halo(self) -> Tensor:
        """The sources that other workers keep, as places in the sample."""
        is_halo = torch.zeros_like(self.nodes.places, dtype=torch.bool)
        is_halo.index_fill_(0, self._source, True).index_fill_(0, self.nodes.kept, False)
        return is_halo.nonzero().flatten()

    @cached_property
    @torch.inference_mode(False)
    def _to_halo(self) -> LookUp:
        return self.nodes.rows.look_up(self.nodes.places[self._halo])


class MergedEdges(Spread):
    """The `edge_index` of a merged batch."""

    merged: Merged
    issued: tuple[Tensor, int]  # Its numbers, and their version then.

    @property
    def is_unchanged(self) -> bool:
        numbers, version = self.issued
        return self.local is numbers and numbers._version == version


def _first_draws(sample: Sample) -> tuple[Tensor, Tensor]:
    """[nodes] each: the first of a node's edges in the first hop that it has, and their number."""
    starts, degrees, befores = [], [], accumulate(sample.num_edges, initial=0)
    for hop, known, before in zip(sample.hops, [0, *sample.num_nodes], befores, strict=False):
        starts.append(hop.indptr[known:-1] + before)
        degrees.append(hop.indptr[known:].diff())
    outermost = (0, sample.num_nodes[-1] - sample.num_nodes[-2])
    return F.pad(torch.cat(starts), outermost), F.pad(torch.cat(degrees), outermost)
