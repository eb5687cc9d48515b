"""Drawing a batch on the device: the very edges, in the very order, that a `Sampler` gives.

The host does not know how many nodes and edges a hop has, so each array is made as long as it
could be, with `PADDING` behind the real items. Nodes are positions in the store.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.ops.gather import Tiered, gather
from halograph.kernels.ops.uniform import draw_uniformly
from halograph.sampling.device_numbering import PADDING, keep_loops, look_up, number
from halograph.sampling.hop import Drawn, Sample
from halograph.sampling.requests import Fanouts, GraphMetadata
from halograph.sampling.resident import Resident
from halograph.sampling.typed_on_device import TypedDeviceDraws

_MOST_PADDED = 2**23  # A hop that may have more edges reads their number back.


class ResidentSample(Sample):
    """It gathers an array when that is first asked for, since most models read few of them."""

    def __init__(
        self,
        sampler: "DeviceSampler",
        num_nodes: list[int],
        hops: list[Drawn],
        nodes: Tensor,
        edges: list[Tensor],
        is_padded: bool,
    ) -> None:
        self._resident, self._edges, self.is_padded = sampler.resident, edges, is_padded
        arrays = {"position": nodes, "n_id": look_up(self._resident.n_id, nodes)}
        super().__init__(num_nodes, hops, arrays, sampler.metadata)

    def array(self, name: str) -> Tensor | None:
        resident, arrays = self._resident, self._arrays
        of_nodes = resident.of_nodes | {"degrees": Tiered(resident.tables["degrees"])}
        if name not in arrays and name in of_nodes:
            arrays[name] = gather(of_nodes[name], arrays["position"])
        elif name not in arrays and name in resident.of_edges:
            arrays[name] = gather(resident.of_edges[name], torch.cat(self._edges))
        return arrays.get(name)

    def seed_labels(self, node_set: int = 0) -> Tensor:
        return gather(self._resident.of_nodes["y"], self._arrays["position"][: self.num_nodes[0]])

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self._edges]


@dataclass
class DeviceSampler:
    resident: Resident
    metadata: GraphMetadata
    num_neighbors: Fanouts
    strict: bool = False  # These are as in a `Neighbourhood`.
    latest: bool = False

    def __post_init__(self) -> None:
        given = (self.resident, self.metadata, self.num_neighbors, self.strict, self.latest)
        self._typed = None if self.metadata.sets.is_plain else TypedDeviceDraws(*given)

    def sample(
        self,
        seeds: Tensor,
        keys: Tensor | None = None,
        *,
        times: Tensor | None = None,
        count: Tensor | None = None,
        barred: Tensor | None = None,
        repeats: bool = False,
        in_place: bool = False,
        padded: bool = False,
    ) -> Sample:
        """It reads its sizes back once, and once more for each hop without a useful bound.

        Args:
            seeds: [n] node indices.
            keys: [hops], unless every hop takes all neighbours.
            times: [n], on a typed graph. That takes none of the options below but `repeats`.
            count: [], if only so many seeds are real, and the others are -1.
            barred: [2, runs]: the first and the stop of ascending runs of edges to leave out.
            repeats: Whether a seed may occur twice.
            in_place: Leave the last hop's sources unnumbered, for a `StoreHop` on the card's x.
            padded: If every hop has a bound, keep the padding, and read nothing back.
        """
        resident = self.resident
        if self._typed is not None:
            return self._typed.sample(seeds, keys, times, repeats)
        nodes = look_up(resident.position, seeds)
        counts = [seeds.new_full((), len(seeds)) if count is None else count]
        num_nodes, hops, edges = [len(nodes)], list[Drawn](), list[Tensor]()
        for hop, wanted in enumerate(self.num_neighbors):
            assert not isinstance(wanted, list)
            fanout = resident.max_degree if wanted < 0 else min(wanted, resident.max_degree)
            size = len(nodes) * fanout
            bound = size if wanted >= 0 and size <= _MOST_PADDED else None
            key = None if keys is None or wanted < 0 else keys[hop : hop + 1]
            indptr, drawn = self._draw(nodes, fanout, key, bound, barred)
            sources = gather(resident.source, drawn)
            if in_place and hop == len(self.num_neighbors) - 1:
                counts.append(counts[-1])
            else:
                sources.masked_fill_(drawn < 0, PADDING)
                most = min(len(nodes) + len(sources), len(seeds) + resident.num_nodes)
                places, reached, total = number(nodes, counts[-1], sources, most)
                sources = keep_loops(places, sources, nodes, indptr) if repeats else places
                nodes = reached
                counts.append(total)
            num_nodes.append(len(nodes))
            hops.append(Drawn(indptr, sources, fanout))
            edges.append(drawn)
            padded = padded and bound is not None

        if not padded:
            sizes = torch.stack([*counts, *(hop.indptr[-1] for hop in hops)]).tolist()
            num_nodes, num_edges = sizes[: len(counts)], sizes[len(counts) :]
            nodes = nodes[: num_nodes[-1]]
            for hop, (indptr, sources, longest) in enumerate(hops):
                size = num_edges[hop]
                hops[hop] = Drawn(indptr[: num_nodes[hop] + 1], sources[:size], longest)
                edges[hop] = edges[hop][:size]
        sample = ResidentSample(self, num_nodes, hops, nodes, edges, padded)
        sample.features = resident.of_nodes["x"].card if in_place else None
        return sample

    def _draw(
        self,
        nodes: Tensor,
        fanout: int,
        key: Tensor | None,
        bound: int | None,
        barred: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The `indptr` [nodes + 1] and the edges [bound, or as many as there are] of one hop.
        Without a `key`, it takes all."""
        resident = self.resident
        starts, stops = resident.indptr[nodes], resident.indptr[nodes + 1]
        gaps = None if barred is None else _Gaps(barred)
        if gaps is not None:
            starts, stops = gaps.closed(starts), gaps.closed(stops)
        degrees = (stops - starts).masked_fill_(nodes < 0, 0)
        indptr = F.pad(degrees.clamp(max=fanout).cumsum(0), (1, 0))
        size = int(indptr[-1]) if bound is None else bound
        if key is None:
            assert bound is None
            edges = (starts - indptr[:-1]).repeat_interleave(degrees, output_size=size)
            edges += torch.arange(size, device=edges.device)
        else:
            edges = draw_uniformly(starts, degrees, resident.n_id[nodes], indptr, key, fanout, size)
        return indptr, edges if gaps is None else gaps.opened(edges)


class _Gaps:
    """Between the edges' own numbers, and those that they would have without some `runs`."""

    def __init__(self, runs: Tensor) -> None:
        firsts, self._stops = runs
        self._before = F.pad((self._stops - firsts).cumsum(0), (1, 0))  # Edges in earlier runs.
        self._seams = firsts - self._before[:-1]

    def closed(self, edges: Tensor) -> Tensor:
        """For edges that lie in no run, or are the first of one."""
        return edges - self._before[torch.searchsorted(self._stops, edges, right=True)]

    def opened(self, edges: Tensor) -> Tensor:
        return edges + self._before[torch.searchsorted(self._seams, edges, right=True)]
