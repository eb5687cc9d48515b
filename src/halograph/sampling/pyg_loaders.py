"""The loaders as they are with a `Data` or `HeteroData`: PyG's arguments, and whole batches.

They are subclasses of PyG's, as `BasicGNN.inference` demands, and leave the order of an epoch to
torch's `DataLoader`.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.kernels.draws.hashing import key_of
from halograph.sampling.data_sampler import DataSampler, Seeds
from halograph.sampling.data_store import Times, times_in, whole_times
from halograph.sampling.epochs import is_count
from halograph.sampling.merged_nodes import MergedNodes
from halograph.sampling.pyg_options import OF_ORDER, OF_TIME, read_options
from halograph.sampling.typed_inputs import (
    SeedTimes,
    needs_times,
    on_host,
    read_node_set,
    read_times,
    typed_links,
    undated_seeds,
)
from halograph.sharded.lookup import own_share
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread
from halograph.store.sets import Sets


class _OfData(DataLoader[int]):
    def _prepare(self, given: dict[str, Any], count: int, sampler: DataSampler) -> DataSampler:
        """Collective: for epochs of so many seeds or pairs."""
        if not is_count(size := given.get("batch_size", 1), 1):
            raise HalographError(f"batch_size must be at least 1, not {size!r}.")
        group.require_same("options for a loader", [count, sampler.num_neighbors, int(size)])
        order = {name: given[name] for name in OF_ORDER if name in given}
        DataLoader.__init__(self, range(count), **order)  # type: ignore[arg-type]
        self.data, self.transform = given["data"], given.get("transform")
        self._input_id: Tensor | None = given.get("input_id")
        self._data_sampler = sampler
        return sampler

    def __iter__(self) -> Iterator[Data | HeteroData]:  # type: ignore[override]
        """Collective, as each step is."""
        assert self.batch_sampler is not None
        key = self._next_key()
        return self._batches([torch.as_tensor(each) for each in self.batch_sampler], key)

    def __call__(self, index: Tensor | Sequence[int]) -> Data | HeteroData:
        """Collective: the batch of the seeds or pairs with these numbers."""
        (batch,) = self._batches([on_host(torch.as_tensor(index))], self._next_key())
        return batch

    def _next_key(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def _batches(self, order: list[Tensor], key: int) -> Iterator[Data | HeteroData]:
        advice = "Seed torch alike on all, and leave out any DistributedSampler."
        group.require_same("orders of batches", [key, _checksum(order)], advice)
        steps = (self._seeds(each, key_of(key, "step", step)) for step, each in enumerate(order))
        batches = self._data_sampler.batches(self.data, steps, key)
        return batches if self.transform is None else map(self.transform, batches)

    def _seeds(self, numbers: Tensor, key: int) -> Seeds:
        raise NotImplementedError

    def _input_ids(self, numbers: Tensor) -> Tensor:
        return numbers if self._input_id is None else _taken(self._input_id, 0, numbers)


class DataNeighborLoader(_OfData, pyg.NeighborLoader):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = ("input_nodes", "input_id", "disjoint", *OF_TIME)
        given = read_options(pyg.NeighborLoader, own, args, kwargs)
        times = times_in(given["data"], given)
        if given.get("input_time") is not None and not times:
            raise needs_times("input_time")
        sampler = DataSampler(given, times)
        self._node_set, nodes = read_node_set(given.get("input_nodes"), sampler.sets)
        count, self._nodes = sampler.sets.nodes[self._node_set].count, None
        if nodes is not None:
            nodes = _as_tensor(nodes, "input_nodes")
            if nodes.dtype == torch.bool and nodes.shape in ((count,), (count, 1)):
                nodes = on_host(nodes).flatten().nonzero().flatten()
                given.setdefault("input_id", nodes)
            self._nodes = _checked(on_host(nodes), "input_nodes", count).flatten()
            group.require_same("input_nodes", [self._node_set, _checksum([self._nodes])])
            count = len(self._nodes)
        self._times = self._read_times(given, times, sampler.sets, count) if times else None
        self.node_sampler = self._prepare(given, count, sampler)

    def _read_times(self, given: dict[str, Any], times: Times, sets: Sets, count: int) -> SeedTimes:
        """Collective: those given, or else the seeds' own."""
        assert sets.time_kind is not None
        if (asked := given.get("input_time")) is not None:
            found = read_times(asked, sets.time_kind, count)
        elif (name := sets.node_types[self._node_set]) in times:
            own = whole_times(times[name])
            own = own if self._nodes is None else own[self._nodes.numpy()]
            found = read_times(own, sets.time_kind, count)
        else:
            raise undated_seeds(name if isinstance(given["data"], HeteroData) else None)
        group.require_same("input_time", zlib.crc32(found.ticks.data))
        return found

    def _seeds(self, numbers: Tensor, key: int) -> Seeds:
        own, nodes, times = own_share(len(numbers)), self._nodes, None
        added = {"input_id": self._input_ids(numbers), "batch_size": len(numbers)}
        if self._times is not None:
            added["seed_time"] = self._times.shown[numbers].to(group.device())
            times = self._times.ticks[numbers[own].numpy()]
        seeds = numbers[own] if nodes is None else nodes[numbers[own]]
        return Seeds(seeds, own.start, lambda _: added, self._node_set, times)


class DataLinkNeighborLoader(_OfData, pyg.LinkNeighborLoader):
    """As in PyG, a negative may be any pair, and an edge to predict may also carry messages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = ("edge_label_index", "edge_label", "neg_sampling", "neg_sampling_ratio", "input_id")
        given = read_options(pyg.LinkNeighborLoader, own, args, kwargs)
        data, pairs, labels = given["data"], given.get("edge_label_index"), given.get("edge_label")
        if isinstance(data, HeteroData):
            raise typed_links()
        self.edge_label_index, self._num_nodes = pairs, data.num_nodes
        self._pairs = data.edge_index if pairs is None else _as_tensor(pairs, "edge_label_index")
        if self._pairs.dim() != 2 or len(self._pairs) != 2:
            shape = list(self._pairs.shape)
            raise HalographError(f"edge_label_index must have shape [2, n], not {shape}.")
        count, ratio = self._pairs.size(1), given.get("neg_sampling_ratio")
        if labels is not None and labels.shape[:1] != (count,):
            raise HalographError(
                f"edge_label must have a row for each of the {count:,} pairs, but has shape "
                f"{list(labels.shape)}."
            )
        negatives = NegativeSampling("binary", ratio) if ratio else given.get("neg_sampling")
        self.neg_sampling = negatives = NegativeSampling.cast(negatives)
        if negatives is not None and labels is not None:
            if negatives.is_triplet():
                raise HalographError("Triplets have no edge_label. Leave it out.")
            labels = labels + 1 if count and labels.min() == 0 else labels  # 0 is for negatives.
        self._labels = labels
        self._chances = [self._read_chances(name) for name in ("src_weight", "dst_weight")]
        self.link_sampler = self._prepare(given, count, DataSampler(given, {}))

    def _read_chances(self, name: str) -> Tensor | None:
        weight = getattr(self.neg_sampling, name, None)
        if weight is not None and weight.shape != (self._num_nodes,):
            raise HalographError(f"{name} must have shape [{self._num_nodes}]: one for each node.")
        return None if weight is None else on_host(weight)

    def _seeds(self, numbers: Tensor, key: int) -> Seeds:
        """Every worker draws all negatives, and takes its share of the pairs."""
        pairs = _checked(_taken(self._pairs, 1, numbers), "edge_label_index", self._num_nodes)
        labels = None if self._labels is None else _taken(self._labels, 0, numbers)
        negatives, generator = self.neg_sampling, torch.Generator().manual_seed(key)
        is_triplet = negatives is not None and negatives.is_triplet()
        if negatives is not None:
            count = math.ceil(len(numbers) * negatives.amount)
            drawn = torch.stack([self._draw(count, each, generator) for each in self._chances])
            if is_triplet:
                pairs = torch.cat([pairs, drawn[1].view(-1, len(numbers))])
            else:
                labels = torch.ones(len(numbers)) if labels is None else labels
                labels = torch.cat([labels, labels.new_zeros(count, *labels.shape[1:])])
                pairs = torch.cat([pairs, drawn], 1)
        nodes, ends = pairs[:, own_share(pairs.size(1))].unique(return_inverse=True)
        added = {"input_id": self._input_ids(numbers)}

        def attributes(merged: MergedNodes) -> dict[str, Any]:
            rows, places = merged.rows.even(pairs.size(1)), merged.places[ends.to(group.device())]
            if is_triplet:
                return added | _triplets(places, rows)
            on_device = None if labels is None else labels.to(group.device())
            return added | {"edge_label_index": Spread(places, rows, 1), "edge_label": on_device}

        return Seeds(nodes, None, attributes)

    def _draw(self, count: int, chances: Tensor | None, generator: torch.Generator) -> Tensor:
        if chances is None:
            return torch.randint(self._num_nodes, (count,), generator=generator)
        return torch.multinomial(chances, count, replacement=True, generator=generator)


def _triplets(places: Tensor, rows: Layout) -> dict[str, Tensor | None]:
    """From [2 + negatives, own pairs]."""
    return {
        "src_index": Spread(places[0], rows),
        "dst_pos_index": Spread(places[1], rows),
        "dst_neg_index": Spread(places[2:].T.squeeze(1).contiguous(), rows),
        "edge_label_index": None,
        "edge_label": None,
    }


def _taken(value: Tensor, axis: int, numbers: Tensor) -> Tensor:
    """Collective: these rows, on every worker's host."""
    return on_host(value.index_select(axis, numbers.to(value.device)))


def _as_tensor(given: Any, name: str) -> Tensor:
    try:
        return given if isinstance(given, Tensor) else torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise HalographError(f"With a Data, {name} takes a tensor, not {given!r:.80}.") from None


def _checked(nodes: Tensor, name: str, count: int) -> Tensor:
    is_index = nodes.dtype in (torch.int32, torch.int64)
    if nodes.numel() and not (is_index and 0 <= nodes.min() <= nodes.max() < count):
        raise HalographError(
            f"{name} takes node indices from 0 to {count - 1:,}, but got {nodes.dtype} of shape "
            f"{list(nodes.shape)}, from {nodes.min()} to {nodes.max()}. A mask of seeds has a "
            "boolean for each node."
        )
    return nodes.long()


def _checksum(parts: list[Tensor]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.contiguous().numpy().data, checksum)
    return checksum
