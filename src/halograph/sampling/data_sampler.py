"""Drawing batches of a PyG `Data` or `HeteroData`, whose tensors may be spread."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.kernels.draws.hashing import key_of
from halograph.sampling import batch
from halograph.sampling.data_store import Times, named_sets, store_with
from halograph.sampling.epochs import read_hops
from halograph.sampling.hop import Sample
from halograph.sampling.merged import Merged
from halograph.sampling.merged_nodes import MergedNodes
from halograph.sampling.on_device import DeviceSampler
from halograph.sampling.prefetch import prefetched
from halograph.sampling.requests import Neighbourhood
from halograph.sampling.resident import resident_of
from halograph.sampling.slots import OF_NODE_SETS
from halograph.sampling.sources import sampler_of
from halograph.sampling.typed_inputs import on_host, takes_latest
from halograph.sampling.whole_batch import Filled, fill, forget_features, stored_rows
from halograph.splits.nodes import Split
from halograph.spread.gathers import Gathers
from halograph.spread.stored import Stored, stored_name
from halograph.spread.tensor import Spread

_ISSUED = ("edge_index", "num_sampled_nodes", "num_sampled_edges")


class Seeds(NamedTuple):
    """This worker's part of a batch that is yet to be drawn."""

    nodes: Tensor  # [own seeds], on the host: indices in their set.
    first: int | None  # The first one's place in the batch. None: all seeds are sorted by id.
    attributes: Callable[[MergedNodes], dict[str, Any]]  # Those that the loader adds to that set.
    node_set: int = 0
    times: np.ndarray | None = None  # [own seeds]


class DataSampler:
    """Collective. As PyG's, it keeps the edges and `times` that the data has now, and reads the
    rest anew. `given` are the loader's arguments."""

    def __init__(self, given: dict[str, Any], times: Times) -> None:
        data, weight_attr, hops = given["data"], given.get("weight_attr"), given["num_neighbors"]
        self._weighted, self._strict = weight_attr is not None, bool(times)
        self._strict &= given.get("input_time") is None
        self._latest = takes_latest(given.get("temporal_strategy", "uniform"), is_timed=bool(times))
        self._disjoint = bool(times or given.get("disjoint"))
        if self._weighted and (times or isinstance(data, HeteroData)):
            raise HalographError(
                "hg.NeighborLoader cannot honour weight_attr with times, or on a HeteroData."
            )
        self._store = store = store_with(data, times)
        self.sets, self._sampler = named_sets(data, store), sampler_of(store)
        if store.sets.is_plain and isinstance(hops, Mapping) and [*hops] == self.sets.edge_types:
            (hops,) = hops.values()
        self.num_neighbors = read_hops(hops, store.sets)
        num_edges = sum(part.edge_index.size(1) for part in data.edge_stores)
        self._split = None if num_edges == store.num_edges else Split()
        found = [value for value in _values(data) if isinstance(value, Spread)]
        self._gathers = found[0].rows.gathers if found else Gathers()

        weight = _weights(data.edge_stores[0], weight_attr) if store.sets.is_plain else None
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
            draws = (self.num_neighbors, self._strict, self._latest)
            self._on_card = DeviceSampler(resident, self._sampler.metadata, *draws)

    def batches(
        self, data: Data | HeteroData, steps: Iterable[Seeds], key: int
    ) -> Iterator[Data | HeteroData]:
        """Collective, as `steps` may be."""

        def request(step: int, seeds: Seeds) -> tuple[Seeds, Neighbourhood]:
            names = filter(None, map(self._name_in_store, _values(data)))
            return seeds, Neighbourhood(
                seeds.nodes.numpy() + self.sets.nodes[seeds.node_set].first,
                *(self.num_neighbors, key_of(key, step), self._weighted, self._split),
                features=any(name.partition(".")[0] in OF_NODE_SETS for name in names),
                times=seeds.times,
                strict=self._strict,
                latest=self._latest,
            )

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
        times = None if request.times is None else group.to_device(request.times)
        seeds = group.to_device(request.seeds)
        return self._on_card.sample(seeds, group.to_device(keys), times=times, repeats=True)

    def _batch(self, data: Data | HeteroData, seeds: Seeds, sample: Sample) -> Data | HeteroData:
        merged = Merged(sample, seeds.first, self._gathers, disjoint=self._disjoint)
        result, in_store = copy.copy(data), self._in_store(data, sample)
        nodes, edges = fill(result, merged)
        if self._split is not None:
            (store, part, e_id) = edges[0]
            store.e_id = e_id.like(self._numbered(e_id.local))
            edges = [Filled(store, part, store.e_id)]
        # The data's own `n_id`, `e_id` or `age` take the place of the batch's.
        issued = (*_ISSUED, "batch") if self._disjoint else _ISSUED
        for stores, filled in ((data.node_stores, nodes), (data.edge_stores, edges)):
            for given, (store, part, ids) in zip(stores, filled, strict=False):
                has_rows = given.is_node_attr if filled is nodes else given.is_edge_attr
                for name, value in given.items():
                    if name == "num_nodes" and filled is nodes:
                        store.num_nodes = len(ids)
                    elif name in issued or not has_rows(name):
                        continue
                    elif id(value) in in_store:
                        store[name] = stored_rows(sample, in_store[id(value)], part)
                    else:
                        store[name] = _rows(value, data.__cat_dim__(name, value, given), ids)
        forget_features(sample)
        nodes[seeds.node_set].store.update(seeds.attributes(merged.nodes))
        return result

    def _in_store(self, data: Data | HeteroData, sample: Sample) -> dict[int, str]:
        """Collective: the sample's names for those attributes that no worker has changed, by id."""
        names = {id(v): self._name_in_store(v) for v in _values(data) if isinstance(v, Stored)}
        if not names:
            return {}
        lacking = group.all_gather([not n or sample.array(n) is None for n in names.values()])
        found = zip(names.items(), lacking, strict=True)
        return {key: name for (key, name), lacks in found if name and not lacks.any()}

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


def _values(data: Data | HeteroData) -> list[Any]:
    return [value for part in data.stores for value in part.values()]


def _weights(edges: BaseStorage, weight_attr: str | None) -> Tensor | None:
    """Those to draw by, or else any that GCN's normalisation may need."""
    weight, count = edges.get(weight_attr or "edge_weight"), edges.edge_index.size(1)
    if isinstance(weight, Tensor) and weight.shape == (count,):
        return weight
    if weight_attr is not None:
        raise HalographError(
            f"weight_attr={weight_attr!r} must name an attribute of the data with one number for "
            f"each of its {count:,} edges."
        )
    return None


def _rows(value: Any, axis: int, ids: Spread) -> Any:
    if isinstance(value, Tensor):
        return value.index_select(axis, ids)
    if isinstance(value, np.ndarray):
        return value.take(on_host(ids).numpy(), axis)
    if isinstance(value, list | tuple):
        return [value[each] for each in ids.tolist()]
    return value[on_host(ids)]  # Such as a frame of columns.
