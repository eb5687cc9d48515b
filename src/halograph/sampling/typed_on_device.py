"""Drawing from a typed graph on the device: the very sample that `typed_draws` gives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.draws.runs import ALL_TIES, NO_TIES
from halograph.kernels.ops.gather import gather
from halograph.kernels.ops.typed_draws import Past, draw_ranks, mixed, visible_runs
from halograph.sampling.device_numbering import PADDING, keep_loops, look_up, number
from halograph.sampling.hop import Drawn, Sample, SetSizes
from halograph.sampling.requests import Fanouts, GraphMetadata
from halograph.sampling.resident import Resident
from halograph.sampling.slots import AGE_PER_STEP, KEY_BITS, Slots, most_edges
from halograph.store.sets import ALWAYS, FOREVER

_MOST_PADDED = 2**22  # A hop whose sources may have more slots reads its number of edges back.

Arrays = dict[str, Tensor]


class TypedResidentSample(Sample):
    """It gathers a set's array when that is first asked for."""

    resident: Resident

    def array(self, name: str) -> Tensor | None:
        resident, arrays = self.resident, self._arrays
        if name not in arrays and name in resident.of_nodes:
            own = arrays["position"][self.nodes_by_set[_set_of(name)]]
            arrays[name] = gather(resident.of_nodes[name], resident.tables["row"][own])
        elif name not in arrays and name in resident.of_edge_sets:
            e_id = arrays["e_id"][self.edges_by_set[_set_of(name)]]
            first = self.metadata.sets.edges[_set_of(name)].first
            arrays[name] = gather(resident.of_edge_sets[name], e_id - first)
        return arrays.get(name)

    def tensors(self) -> list[Tensor]:
        by_set = (vars(self).get(name, []) for name in ("nodes_by_set", "edges_by_set"))
        return [*super().tensors(), *(places for each in by_set for places in each)]


class TypedDeviceDraws:
    def __init__(
        self,
        resident: Resident,
        metadata: GraphMetadata,
        num_neighbors: Fanouts,
        strict: bool,
        latest: bool,
    ) -> None:
        self._resident, self._metadata, self._strict = resident, metadata, strict
        self._latest, slots = latest, Slots(metadata.sets)
        self._node_ptr = torch.tensor(metadata.sets.node_ptr[1:], device=group.device())
        self._edge_sets = group.to_device(slots.edge_sets).long()
        self._own_ties = group.to_device(slots.own_ties)
        # For each hop: its table of fanouts, the most edges into a node, and a `Drawn`'s fanout.
        self._hops = list[tuple[Tensor, int, int | None]]()
        for wanted in num_neighbors:
            fanouts, longest = slots.table(wanted), slots.table(resident.longest_runs)
            longest[fanouts >= 0] = longest.clip(max=fanouts)[fanouts >= 0]
            most = int(longest.sum(1).max())
            self._hops.append((group.to_device(longest), most, most_edges(metadata.sets, wanted)))

    def sample(
        self, seeds: Tensor, keys: Tensor | None, times: Tensor | None, repeats: bool
    ) -> Sample:
        """As `DeviceSampler.sample`."""
        resident, sets = self._resident, self._metadata.sets
        keys = seeds.new_zeros(len(self._hops)) if keys is None else keys
        codes, count = resident.position[seeds], seeds.new_full((), len(seeds))
        if times is not None:
            ordered = times.sort().values
            codes, times = codes + torch.searchsorted(ordered, times) * resident.num_nodes, ordered
        nodes, hops = self._describe(codes, times), list[Arrays]()
        of_nodes, of_edges = [_tally(nodes["node_type"], codes >= 0, len(sets.nodes))], []
        for hop, (fanouts, most, _) in enumerate(self._hops):
            drawn = nodes["set_degrees"].minimum(fanouts[nodes["node_type"]])
            edges, targets = self._draw(nodes, drawn, len(codes) * most, keys[hop : hop + 1])
            of_edges.append(_tally(nodes["sets"] + 1, drawn, 1 + len(sets.edges))[1:])
            sources = gather(resident.source, edges["edge"]) + (codes - nodes["position"])[targets]
            sources.masked_fill_(edges["edge"] < 0, PADDING)
            size = len(codes) + len(sources)
            size = min(size, len(seeds) + resident.num_nodes) if times is None else size
            places, reached, count = number(
                codes, count, sources, size, by_appearance=times is not None
            )
            if repeats:
                places = keep_loops(places, sources, codes, edges["indptr"])
            hops.append(edges | {"source": places})
            codes, nodes = reached, self._describe(reached, times)
            of_nodes.append(_tally(nodes["node_type"], codes >= 0, len(sets.nodes)))

        read = iter(torch.cat([*of_nodes, *of_edges]).tolist())
        sizes = ([[next(read) for _ in range(len(t))] for t in ts] for ts in (of_nodes, of_edges))
        return self._trimmed(nodes, hops, SetSizes(*sizes))

    def _describe(self, codes: Tensor, times: Tensor | None) -> Arrays:
        """A node's code is its position, plus the place of its seed's time times all nodes."""
        resident, tables = self._resident, self._resident.tables
        position = (codes % resident.num_nodes).masked_fill_(codes < 0, PADDING)
        n_id = look_up(resident.n_id, position)
        node_type = torch.searchsorted(self._node_ptr, n_id.long(), right=True)
        nodes, past = {"position": position, "n_id": n_id, "node_type": node_type}, None
        nodes["sets"] = self._edge_sets[node_type]
        if times is not None:
            seed_time, time = times[codes // resident.num_nodes], tables["time"][position]
            nodes |= {"seed_time": seed_time, "time": time}
            nodes["key"] = mixed(tables["key"][position], seed_time) & KEY_BITS
            if self._strict:
                ties = self._own_ties[node_type].masked_fill_((time != seed_time)[:, None], NO_TIES)
                ties.masked_fill_((seed_time == ALWAYS)[:, None], ALL_TIES)
            else:
                ties = torch.full_like(nodes["sets"], ALL_TIES, dtype=torch.int8)
            past = Past(resident.of_edges["time"], resident.source, tables["time"], seed_time, ties)
        edges = (resident.indptr, resident.of_edges["edge_type"], past)
        nodes["starts"], nodes["set_degrees"] = visible_runs(position, nodes["sets"], *edges)
        return nodes

    def _draw(self, nodes: Arrays, drawn: Tensor, most: int, key: Tensor) -> tuple[Arrays, Tensor]:
        """One hop's arrays, with each `edge`'s place in the store. Also their targets."""
        slots, is_timed = drawn.size(1), "key" in nodes
        bounds = F.pad(drawn.flatten().cumsum(0), (1, 0))
        size = most if most * slots <= _MOST_PADDED else int(bounds[-1])
        numbers = torch.arange(size, device=drawn.device)
        run = torch.searchsorted(bounds[1:-1], numbers, right=True)
        targets, counts = run // slots, nodes["set_degrees"].flatten()
        ids = nodes["key" if is_timed else "n_id"].long()[:, None].expand_as(drawn)
        ids = mixed(ids, nodes["sets"]).flatten()
        ranks = draw_ranks(run, bounds, counts, ids, key, self._latest)
        edge = (nodes["starts"].flatten()[run] + ranks).masked_fill_(numbers >= bounds[-1], PADDING)
        edges = {"indptr": bounds[::slots].contiguous(), "edge": edge, "visible": counts[run]}
        if is_timed:
            edges["edge_key"] = mixed(ids[run], ranks) & KEY_BITS
            edges["edge_seed_time"] = nodes["seed_time"][targets]
        return edges, targets

    def _trimmed(self, nodes: Arrays, hops: list[Arrays], sizes: SetSizes) -> Sample:
        """The sample, without the padding."""
        resident, num_nodes = self._resident, [*map(sum, sizes.nodes)]
        drawn, parts = list[Drawn](), list[Arrays]()
        for hop, (padded, (*_, fanout)) in enumerate(zip(hops, self._hops, strict=True)):
            indptr = padded.pop("indptr")[: num_nodes[hop] + 1]
            parts.append({name: array[: sum(sizes.edges[hop])] for name, array in padded.items()})
            drawn.append(Drawn(indptr, parts[-1].pop("source"), fanout))
        arrays = {name: array[: num_nodes[-1]] for name, array in nodes.items() if name != "sets"}
        arrays |= {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        edges, starts, counts = arrays.pop("edge"), arrays.pop("starts"), arrays["set_degrees"]
        arrays |= {name: gather(resident.of_edges[name], edges) for name in ("e_id", "edge_type")}
        arrays["node_type"] = arrays["node_type"].short()
        before = (
            torch.searchsorted(resident.tables["loops"], at) for at in (starts + counts, starts)
        )
        loops = torch.sub(*before).sum(1)
        arrays["degrees"] = torch.stack([counts.sum(1) - loops, loops], 1).float()
        if "key" in arrays:
            time = gather(resident.of_edges["time"], edges)
            arrays["age"] = self._ages(arrays["seed_time"], arrays["time"])
            arrays["edge_age"] = self._ages(arrays.pop("edge_seed_time"), time)
        sample = TypedResidentSample(num_nodes, drawn, arrays, self._metadata)
        sample.resident, sample.set_sizes = resident, sizes
        return sample

    def _ages(self, seed_time: Tensor, time: Tensor) -> Tensor:
        has_none = (time == ALWAYS) | (seed_time == FOREVER) | (time > seed_time)
        steps = (seed_time - time).masked_fill_(has_none, 0)
        return (steps.double() * AGE_PER_STEP[self._metadata.sets.time_kind or "integer"]).float()


def _set_of(name: str) -> int:
    return int(name.rpartition(".")[2])


def _tally(sets: Tensor, numbers: Tensor, count: int) -> Tensor:
    """[count]: each set's sum of `numbers`. `bincount` would make the host wait."""
    return sets.new_zeros(count).scatter_add_(0, sets.flatten(), numbers.flatten().long())
