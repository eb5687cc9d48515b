"""A merged batch of a typed graph, seen set by set.

Its union has the nodes by distance and then by set, so a node's place in its set is its place in
the union, shifted. A set's edges are in the order of their targets.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sampling.merged import IssuedEdges, Merged, Part, set_of
from halograph.sampling.reach import runs
from halograph.sharded.async_exchange import AsyncExchange, Parcel
from halograph.sharded.exchange import Exchange
from halograph.sharded.relations import Relations
from halograph.spread.layout import Layout
from halograph.spread.set_edges import SetEdges


class MergedSetEdges(IssuedEdges, SetEdges):
    pass


class MergedSets:
    """Collective. A `Union`, so typed layers run on it by their kernels."""

    is_sampled = True

    @torch.inference_mode(False)
    def __init__(self, merged: Merged) -> None:
        sample, nodes, edges = merged.sample, merged.all_nodes, merged.all_edges
        self._merged, self.sets = merged, sample.metadata.sets
        sets, levels = self.sets, len(nodes.by_hop)
        self._node_type = set_of(sample.nodes.index[nodes.places], [s.count for s in sets.nodes])
        self._edge_type = set_of(sample.edges.index[edges.places], [s.count for s in sets.edges])
        distance = set_of(nodes.rows.index, nodes.by_hop)
        width = len(sets.nodes) + len(sets.edges)
        cells = [distance * width + self._node_type]
        cells += [distance[merged.target] * width + len(sets.nodes) + self._edge_type]
        sizes = group.all_reduce(torch.cat(cells).bincount(minlength=levels * width)).cpu()
        of_nodes, of_edges = sizes.view(levels, width).tensor_split([len(sets.nodes)], 1)

        # [levels * sets]: from a place in the union to that in the set.
        self._sizes = of_nodes.flatten().tolist()
        self._shift = (of_nodes.cumsum(0).flatten() - of_nodes.flatten().cumsum(0)).to(cells[0])
        index = self._in_set(nodes.rows.index)
        self._own_nodes = _by_set(self._node_type, len(sets.nodes))
        self.node_parts = list[Part]()
        for own, by_hop in zip(self._own_nodes, of_nodes.T.tolist(), strict=True):
            rows = Layout(
                len(own), sum(by_hop), partial(index.take, own), gathers=nodes.rows.gathers
            )
            self.node_parts.append(nodes.some(own, rows, by_hop))
        self.nodes = [part.rows for part in self.node_parts]
        for rows in self.nodes:
            rows.node_sets = self.nodes

        self._own_edges = _by_set(self._edge_type, len(sets.edges))
        self.edge_parts = list[Part]()
        for links, own, by_hop in zip(
            sets.edges, self._own_edges, of_edges[:-1].T.tolist(), strict=True
        ):
            targets = self.nodes[links.target]
            places = partial(
                _edge_places, targets, self._own_nodes[links.target], merged.target[own]
            )
            rows = Layout(len(own), sum(by_hop), places, nodes=targets)
            self.edge_parts.append(edges.some(own, rows, by_hop))
        self.edges = [part.rows for part in self.edge_parts]

    @torch.inference_mode(False)
    def edge_indices(self) -> list[MergedSetEdges]:
        """For each edge set."""
        ends, found = self._in_set(self._merged.ends()), []
        for number, (own, part) in enumerate(zip(self._own_edges, self.edge_parts, strict=True)):
            edges = MergedSetEdges(ends[:, own], part.rows, 1)
            edges.union, edges.number = self, number
            found.append(edges)
        return found

    @property
    def relations(self) -> Relations:
        return Relations.of(self._merged.hop, self.sets, self._edge_type)

    def inputs_from(self, own: list[Tensor | None]) -> list[Tensor | None]:
        if not self._merged.has_halo:
            return own
        served, exchanges, places = self._to_halos
        given = {n: x.index_select(0, served[n]) for n, x in enumerate(own) if x is not None}
        arrived = AsyncExchange({n: Parcel(exchanges[n], x) for n, x in given.items()}).wait()
        return [
            None if x is None else torch.cat([x, arrived[n].index_select(0, places[n])])
            for n, x in enumerate(own)
        ]

    def _in_set(self, places: Tensor) -> Tensor:
        return places + self._shift[set_of(places, self._sizes)]

    @cached_property
    @torch.inference_mode(False)
    def _to_halos(self) -> tuple[list[Tensor], list[Exchange], list[Tensor]]:
        """Collective: the parts of the union's `LookUp` of its halo, cut by set."""
        merged, counts = self._merged, [nodes.count for nodes in self.sets.nodes]
        (served, exchange, places), count = merged.to_halo, len(counts)
        assert exchange is not None
        assert places is not None
        halo_type = set_of(merged.sample.nodes.index[merged.halo], counts)
        sent_type = self._node_type[served]
        arrived_type = torch.empty_like(halo_type).index_copy_(0, places, halo_type)
        sent = _by_worker(sent_type, exchange.send_counts, count)
        arrived = _by_worker(arrived_type, exchange.receive_counts, count)
        return (
            _within_sets(served, sent_type, self._own_nodes),
            list(map(Exchange, sent, arrived)),
            _within_sets(places, halo_type, _by_set(arrived_type, count)),
        )


def _by_set(types: Tensor, count: int) -> list[Tensor]:
    """The places of each set's rows, ascending."""
    return list(types.argsort(stable=True).split(types.bincount(minlength=count).tolist()))


def _by_worker(types: Tensor, sizes: Sequence[int], count: int) -> list[list[int]]:
    """[sets, workers]: how many rows of each set are in each worker's run."""
    return torch.stack([run.bincount(minlength=count) for run in types.split([*sizes])], 1).tolist()


def _within_sets(places: Tensor, types: Tensor, of_sets: list[Tensor]) -> list[Tensor]:
    """`places` of these `types`, among rows of all sets, as places among each set's rows."""
    pairs = zip(of_sets, _by_set(types, len(of_sets)), strict=True)
    return [torch.searchsorted(rows, places[chosen]) for rows, chosen in pairs]


def _edge_places(targets: Layout, own: Tensor, target: Tensor) -> Tensor:
    """Collective: within their set, for edges by their `target` among the `own` of `targets`."""
    degrees = torch.searchsorted(own, target).bincount(minlength=targets.count)
    starts = targets.rows.gather(degrees).cumsum(0)[targets.index] - degrees
    return runs(starts, degrees)[0]
