"""Drawing batches of a PyG `Data`, whose tensors may be spread."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.kernels.draws.hashing import key_of
from halograph.sampling import batch
from halograph.sampling.hop import Sample
from halograph.sampling.merged import Merged
from halograph.sampling.merged_nodes import MergedNodes
from halograph.sampling.on_device import DeviceSampler
from halograph.sampling.prefetch import prefetched
from halograph.sampling.requests import Fanouts, Neighbourhood
from halograph.sampling.resident import resident_of
from halograph.sampling.sources import sampler_of
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.splits.nodes import Split
from halograph.spread.edges import SpreadEdges
from halograph.spread.gathers import Gathers
from halograph.spread.stored import Stored, stored_name
from halograph.spread.tensor import Spread
from halograph.store.format import Store


class Seeds(NamedTuple):
    """This worker's part of a batch that is yet to be drawn."""

    nodes: Tensor  # [own seeds], on the host.
    first: int | None  # The first one's place in the batch. None: all seeds are sorted by id.
    attributes: Callable[[MergedNodes], dict[str, Any]]  # Those that the loader adds to the batch.


class DataSampler:
    """Collective. As PyG's, it keeps the edges that `data` has now, and reads the rest anew."""

    def __init__(self, data: Data, num_neighbors: Fanouts, weight_attr: str | None) -> None:
        self.num_neighbors, self._weighted = num_neighbors, weight_attr is not None
        store, num_edges = _store_of(data), data.edge_index.size(1)
        self._store, self._split = store, None if num_edges == store.num_edges else Split()
        self._sampler = sampler_of(store)
        found = [value for value in data.to_dict().values() if isinstance(value, Spread)]
        self._gathers = found[0].rows.gathers if found else Gathers()

        weight = _weights(data, weight_attr)
        if weight is not None and stored_name(weight, store) != "edge_weight":
            e_id = self._numbered(torch.tensor(store.e_id, dtype=torch.int64))
            # The last weight stands in for those of any held-out edges behind it.
            in_order = on_host(weight.detach())[e_id.clamp_(max=num_edges - 1)]
            in_order = in_order.to(torch.promote_types(in_order.dtype, torch.float32))
            self._sampler = sampler_of(store.with_edges("edge_weight", in_order.numpy()))
        # Draws by weight take logarithms, whose last bits differ on a card.
        where = (self._sampler, self._split, False, lambda: ())
        resident = None if self._weighted else resident_of(*where)
        self._on_card = None
        if resident is not None:
            self._on_card = DeviceSampler(resident, self._sampler.metadata, num_neighbors)

    def batches(self, data: Data, steps: Iterable[Seeds], key: int) -> Iterator[Data]:
        """Collective, as `steps` may be."""

        def request(step: int, seeds: Seeds) -> tuple[Seeds, Neighbourhood]:
            features = any(self._name_in_store(value) in ("x", "y") for _, value in data.items())
            draw = (self.num_neighbors, key_of(key, step), self._weighted, self._split)
            return seeds, Neighbourhood(seeds.nodes.numpy(), *draw, features=features)

        def load(asked: tuple[Seeds, Neighbourhood]) -> tuple[Seeds, Callable[[], Sample]]:
            return asked[0], batch.fetch(self._sampler, asked[1], device)

        device, asked = group.device(), (request(*each) for each in enumerate(steps))
        if self._on_card is None:
            loaded = prefetched(load, asked, self._sampler.threads)
            return (self._batch(data, seeds, assemble()) for seeds, assemble in loaded)
        return (self._batch(data, seeds, self._draw_on_card(each)) for seeds, each in asked)

    def _draw_on_card(self, request: Neighbourhood) -> Sample:
        assert self._on_card is not None
        keys = np.array([key_of(request.key, hop) for hop in range(len(self.num_neighbors))])
        return self._on_card.sample(*map(group.to_device, (request.seeds, keys)), repeats=True)

    def _batch(self, data: Data, seeds: Seeds, sample: Sample) -> Data:
        merged, result = Merged(sample, seeds.first, self._gathers), copy.copy(data)
        nodes, in_store = merged.nodes, self._rows_in_store(data, sample)
        n_id = nodes.spread(sample.nodes.index)
        e_id = merged.spread_edges(self._numbered(sample.edges.index))
        result.n_id, result.e_id = n_id, e_id  # Unless the data has its own.
        for name, value in data.items():
            if name == "num_nodes":
                result.num_nodes = len(n_id)
            elif name == "edge_index":
                result.edge_index = merged.edge_index()
            elif (of_nodes := data.is_node_attr(name)) or data.is_edge_attr(name):
                if name in in_store:
                    result[name] = (nodes.spread if of_nodes else merged.spread_edges)(
                        in_store[name]
                    )
                else:
                    axis = data.__cat_dim__(name, value)
                    result[name] = _rows(value, axis, n_id if of_nodes else e_id)
        sample.forget("x", "y", "edge_attr")  # A script may keep only the batch's edge_index.
        result.num_sampled_nodes = nodes.num_sampled_nodes
        result.num_sampled_edges = nodes.num_sampled_edges
        for name, value in seeds.attributes(nodes).items():
            result[name] = value
        return result

    def _rows_in_store(self, data: Data, sample: Sample) -> dict[str, Tensor]:
        """Collective: the sample's rows of those attributes that no worker has changed."""
        names = {name: self._name_in_store(v) for name, v in data.items() if isinstance(v, Stored)}
        rows = {name: sample.array(stored) if stored else None for name, stored in names.items()}
        if not rows:
            return {}
        lacking = group.all_gather([each is None for each in rows.values()])
        found = zip(rows.items(), lacking, strict=True)
        return {name: own for (name, own), lacks in found if not lacks.any() and own is not None}

    def _name_in_store(self, value: object) -> str | None:
        name = stored_name(value, self._store)
        is_replaced = name == "edge_weight" and self._sampler.store is not self._store
        return None if is_replaced else name

    def _numbered(self, e_id: Tensor) -> Tensor:
        """The store's numbers of edges as those of the data, which lacks the held-out ones."""
        if self._split is None:
            return e_id
        return e_id - torch.searchsorted(self._held_out.to(e_id.device), e_id)

    @cached_property
    def _held_out(self) -> Tensor:
        codes = self._sampler.edge_split(self._split).codes
        return torch.from_numpy(np.sort(self._store.e_id[codes > 0])).long()


def on_host(value: Tensor) -> Tensor:
    """Collective: all of a plain or a spread tensor."""
    return (value.whole("a loader", asked=True) if isinstance(value, Spread) else value).cpu()


def _store_of(data: Data) -> Store:
    edges = data.edge_index
    is_issued = isinstance(edges, SpreadEdges) and edges.is_unchanged
    adjacency = edges.adjacency if is_issued else None
    if isinstance(adjacency, ShardAdjacency) and adjacency.store.num_nodes == data.num_nodes:
        return adjacency.store
    return machine.structure_of(on_host(edges), data.num_nodes)


def _weights(data: Data, weight_attr: str | None) -> Tensor | None:
    """Those to draw by, or else any that GCN's normalisation may need."""
    weight = data.to_dict().get(weight_attr or "edge_weight")
    if isinstance(weight, Tensor) and weight.shape == (data.edge_index.size(1),):
        return weight
    if weight_attr is not None:
        raise HalographError(
            f"weight_attr={weight_attr!r} must name an attribute of the data with one number for "
            f"each of its {data.edge_index.size(1):,} edges."
        )
    return None


def _rows(value: Any, axis: int, ids: Spread) -> Any:
    if isinstance(value, Tensor):
        return value.index_select(axis, ids)
    if isinstance(value, np.ndarray):
        return value.take(on_host(ids).numpy(), axis)
    return [value[each] for each in ids.tolist()]
