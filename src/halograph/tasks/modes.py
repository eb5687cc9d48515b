"""The ways to train: on the whole graph, at once or streamed, or on sampled batches.

Labels with times have a fourth, in per_seed.py. In each, a worker holds the labels and the
results of its own `nodes`.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.base.sizes import describe_bytes
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice
from halograph.homes.transit import PinnedPool
from halograph.models import forward
from halograph.models.catalog import MODELS
from halograph.models.layerwise import Chunk, Layerwise
from halograph.models.node_model import NodeModel
from halograph.partition.selection import Selection
from halograph.runs.settings import Settings
from halograph.runtime import buffers
from halograph.sampling import requests
from halograph.sampling.loaders import LinkNeighborLoader
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.sampling.seed_loader import SeedLoader
from halograph.sampling.sources import prepare_both_ways
from halograph.sharded.balancer import Balancer
from halograph.sharded.exchange import Exchange
from halograph.sharded.rows import Rows
from halograph.sharded.shard import LocalShard, labels_of
from halograph.sharded.tensor_cache import TensorCache
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.store.sets import NodeSet
from halograph.tasks.chunks import KeptChunks, Neighbours, Runs
from halograph.tasks.footprint import Footprint, need_of_batches, need_of_shard, need_of_weights
from halograph.tasks.per_seed import PerSeed
from halograph.tasks.splits import RunSplit

Loader = TypeVar("Loader", bound=SeedLoader | LinkNeighborLoader)

CHUNK_BYTES = 2**28  # Of the rows that a chunk of exact inference may read, if the host draws it.
_MOST_ROOM = 2**33  # For a chunk on a card. A larger one would gain nothing.
_CHUNK_SHARE = 0.8  # Of a card's free memory. The allocator's gaps and the libraries take the rest.


class FullGraph:
    def __init__(
        self, source: Source, settings: Settings, split: RunSplit, placement: np.ndarray | None
    ) -> None:
        self.source, self.split = source, split
        store, held_out = _messages(source, settings, split)
        self.shard = LocalShard(store, placement, split.nodes, held_out)
        if self.shard.x is not None:
            self.shard.x = self.shard.x.to(compute_dtype(source))
        _check_degrees(store, self.shard.adjacency.own, settings)

    @property
    def nodes(self) -> Rows:
        return self.shard.adjacency.nodes

    @property
    def placement(self) -> np.ndarray:
        return self.shard.placement

    def __getitem__(self, name: str) -> Tensor:
        """`y`, `split`, or a split's mask. They are new tensors after a move."""
        return self.shard[name]

    def __setitem__(self, name: str, rows: Tensor) -> None:
        self.shard[name] = rows.to(group.device())

    def outputs(self, model: NodeModel, mask: Tensor | None = None) -> Tensor:
        """Collective: [nodes, outputs], or only the rows in `mask`."""
        return forward.on_shard(model, self.shard, mask)

    def rows(self, z: Tensor, n_id: np.ndarray) -> Tensor:
        return self.shard.rows(z, n_id)


class _InHostMemory:
    """Workers hold their nodes' labels and results in host memory."""

    shard = None

    def __init__(
        self, settings: Settings, split: RunSplit, neighbours: Neighbours, rows: dict[str, Tensor]
    ) -> None:
        self.source, self.split, self._settings = neighbours.source, split, settings
        self.nodes = Rows(torch.from_numpy(neighbours.n_id), self.source.metadata.num_nodes, "node")
        self._neighbours, self._rows, self._pool = neighbours, rows, PinnedPool()

    def __getitem__(self, name: str) -> Tensor:
        return self._rows[name]

    def __setitem__(self, name: str, rows: Tensor) -> None:
        self._rows[name] = rows

    def rows(self, z: Tensor, n_id: np.ndarray) -> Tensor:
        """Collective and differentiable: any nodes' rows of z [nodes, width]."""
        keys, inverse = map(torch.from_numpy, np.unique(n_id, return_inverse=True))
        return self._neighbours.runs.look_up(keys)(z)[inverse.view(n_id.shape)]

    def _on_host(self, width: int, dtype: torch.dtype) -> Tensor:
        """Room for a layer's rows, which the device can reach."""
        if group.device().type == "cpu":
            return self._on_device(width, dtype)
        return self._pool.empty((len(self.nodes), width), dtype)

    def _on_device(self, width: int, dtype: torch.dtype) -> Tensor:
        return buffers.empty((len(self.nodes), width), dtype, group.device())

    def _footprint(self, model: NodeModel) -> Footprint:
        return Footprint.of(self._settings, self.source.metadata, model.architecture.out_channels)


class Streamed(_InHostMemory):
    """The whole graph, for a card that cannot hold a shard. Its nodes never move."""

    def __init__(
        self, source: Source, settings: Settings, split: RunSplit, placement: np.ndarray | None
    ) -> None:
        store, held_out = _messages(source, settings, split)
        group.require_same_graph(store.fingerprint)
        owner = Balancer(store).first_placement(placement)
        runs, own = Runs.of_placement(owner, store), np.flatnonzero(owner == group.rank())
        self.placement: np.ndarray = owner[store.position]
        edges = Selection(store.indptr, own, held_out)
        _check_degrees(store, edges, settings)
        n_id, degrees = store.n_id[own].astype(np.int64), np.diff(edges.indptr)
        neighbours = Neighbours(
            source, split.edges, bool(settings.both_ways), runs, n_id, np.arange(len(own)), degrees
        )
        labels = labels_of(store, own, split.nodes) if store.sets.is_plain else {}
        super().__init__(settings, split, neighbours, labels)
        # Dropout numbers added loops behind all edges, and a shard counts the reversed ones too.
        self._metadata = replace(source.metadata, num_edges=store.num_edges)
        self._features, self._chunks = None, TensorCache(alone=True)
        self._room: int | None = None  # For a chunk, once the model is on the card.
        if (x := store.nodes("x")) is not None:
            self._features = self._on_host(x.shape[1], getattr(torch, x.dtype.name))
            np.take(x, own, axis=0, out=self._features.numpy(), mode="clip")  # Without a copy.
        store.drop_pages()

    def outputs(self, model: NodeModel, mask: Tensor | None = None) -> Tensor:
        """Collective and differentiable: [nodes, outputs], or only the rows in `mask`."""
        rows, total = self._on_host, self.nodes.total

        def chunks(layer: int, mask: Tensor | None) -> Iterator[Chunk]:
            kept = self._chunks.get("chunks", [mask], lambda: self._cut(model, mask))
            return kept.of_layer(layer)

        return Layerwise(model, chunks, rows, rows, total, self._features).outputs(mask)

    def _cut(self, model: NodeModel, mask: Tensor | None) -> KeptChunks:
        footprint = self._footprint(model)
        if self._room is None:
            self._room = min(self._free_for_chunks(model, footprint), _MOST_ROOM)
        return KeptChunks(self._neighbours, self._metadata, footprint, self._room, mask)

    def _free_for_chunks(self, model: NodeModel, footprint: Footprint) -> int:
        """Collective."""
        room = int(_CHUNK_SHARE * choice.free_bytes()) - need_of_weights(model)
        if room < footprint.of_chunk(1, 1, 0):
            raise HalographError(
                "The budget leaves no room on the GPU beside the model's weights and their "
                "optimizer. Raise --memory, or use a narrower model."
            )
        edges = int(group.all_gather([self._neighbours.in_degree.max(initial=0)]).max())
        lack = footprint.of_chunk(1, min(edges + 1, self.nodes.total), edges) - room
        if lack > 0 and group.rank() == 0:  # No refusal, since the count errs on the high side.
            warnings.warn(
                f"The {edges:,} edges into one node must fit on the GPU at once, with their "
                "sources' rows. If memory runs out, raise --memory by "
                f"{describe_bytes(int(lack / _CHUNK_SHARE))}, or use a narrower model.",
                stacklevel=1,
            )
        return room


class Sampled(_InHostMemory):
    """Its runs are of the user's order, since a remote sampler tells no other in bulk."""

    def __init__(
        self, graph: Graph | None, source: Source, settings: Settings, split: RunSplit
    ) -> None:
        self._graph, self._both_ways = graph, bool(settings.both_ways)
        if self._both_ways:
            prepare_both_ways(source)
        total, workers = source.metadata.num_nodes, group.num_workers()
        self._runs = Runs(np.arange(workers + 1) * total // workers)
        first, stop = self._runs.own.start, self._runs.own.stop
        sets = source.metadata.sets
        parts = [
            source.ask(requests.NodeRange(*piece, split.nodes.seed, self._both_ways, number))
            for number, each in enumerate(sets.nodes)
            for piece in requests.pieces(_within(self._runs.own, each))
        ]
        # A typed store's labels are the task's to give, since only one set has them.
        names = parts[0] if sets.is_plain else ("position", "in_degree", "split", "labelled")
        own = {name: np.concatenate([part[name] for part in parts]) for name in names}
        moved, codes = split.nodes.moves(total)
        is_own = (first <= moved) & (moved < stop)
        own["split"][moved[is_own] - first] = codes[is_own]
        nodes = np.arange(first, stop), np.argsort(own.pop("position")), own.pop("in_degree")
        rows = {name: torch.from_numpy(array) for name, array in own.items()}
        for code, name in enumerate(LocalShard.MASKS):
            rows[name] = rows["labelled"] & (rows["split"] == code)
        neighbours = Neighbours(source, split.edges, self._both_ways, self._runs, *nodes)
        super().__init__(settings, split, neighbours, rows)

    def loader(self, kind: type[Loader], **options: Any) -> Loader:
        """Collective: of the training nodes or edges."""
        settings = self._settings
        need = need_of_batches(settings, self.source.metadata)
        if issubclass(kind, SeedLoader):
            own = self._runs.own.start + torch.nonzero(self["train_mask"]).flatten().numpy()
            to_all = Exchange.sending([len(own)] * group.num_workers())
            seeds = to_all.of_array(np.tile(own, group.num_workers()))
            options["seeds" if kind is SeedLoader else "input_nodes"] = seeds
        if kind is SeedLoader:
            options |= {"source": self.source, "need": need}
        else:
            remote = {"samplers": settings.sampler, "timeout": settings.sampler_timeout}
            options |= {"graph": self._graph, **remote}
        loader = kind._under(
            self.split.edges,
            self._both_ways,
            need,
            num_neighbors=settings.fanouts,
            batch_size=settings.batch_size,
            shuffle=True,
            weighted=settings.draw_by_weight,
            storage="host" if settings.storage == "host" else "auto",
            **options,
        )
        # Edges and features have one home in a run, which its first lines name.
        self._neighbours = replace(self._neighbours, in_files=loader._sampler is None)
        return loader  # type: ignore[return-value]

    @torch.no_grad()
    def outputs(self, model: NodeModel, mask: Tensor | None = None) -> Tensor:
        """Collective and exact: [nodes, outputs], or only the rows in `mask`."""
        between, most_size = self._on_host, requests.MOST_NODES // 2
        if group.device().type != "cpu":
            is_resident = self._neighbours.resident is not None
            footprint, room = self._footprint(model), int(_CHUNK_SHARE * choice.free_bytes())
            share = -(-self.nodes.total // group.num_workers())
            # A layer's inputs, its results, and any x_0.
            held = (2 + model.architecture.reads_x_0) * share * footprint.hidden
            if held <= room // 2:
                between, room = self._on_device, room - held
            fitting = footprint.edges_within(min(room, _MOST_ROOM), self.nodes.total)
            most_size = fitting if is_resident else min(fitting, most_size)

        def chunks(layer: int, mask: Tensor | None) -> Iterator[Chunk]:
            size = most_size
            if self._neighbours.resident is None:
                size = min(size, self._edges_in_a_reply(layer))
            return self._neighbours.drawn(size, mask, features=layer == 0)

        return Layerwise(model, chunks, between, self._on_host, self.nodes.total).outputs(mask)

    def _edges_in_a_reply(self, layer: int) -> int:
        metadata, settings = self.source.metadata, self._settings
        width = settings.hidden if layer else metadata.num_features + (settings.embed_dim or 0)
        room = min(CHUNK_BYTES, metadata.most_bytes / 2)  # A chunk's last node may go beyond it.
        return int(room / (8 * width + metadata.edge_bytes)) + 1


Mode = FullGraph | Streamed | Sampled | PerSeed


def whole_graph(
    source: Source, settings: Settings, split: RunSplit, placement: np.ndarray | None
) -> FullGraph | Streamed:
    """Collective. It streams on a GPU whose budget a shard might exceed."""
    on_card = group.device().type != "cpu"
    has_budget = on_card and group.all_reduce_any(current_worker().memory is not None)
    if has_budget and need_of_shard(settings, source.metadata) > choice.free_bytes():
        return Streamed(source, settings, split, placement)
    return FullGraph(source, settings, split, placement)


def compute_dtype(source: Source) -> torch.dtype:
    """Half precision is for storage: Adam's updates would vanish in it."""
    return torch.float64 if source.metadata.dtype == "float64" else torch.float32


def ids_of(source: Source) -> pa.Array:
    return requests.ids_of_set(source, 0)


def of_set(nodes: Rows, node_set: NodeSet) -> tuple[Tensor, Rows]:
    """Which of the union's own `nodes` are of this set, and their rows within it."""
    index = nodes.index - node_set.first
    mask = (index >= 0) & (index < node_set.count)
    return mask, Rows(index[mask], node_set.count, "node")


def _within(run: slice, node_set: NodeSet) -> slice:
    """The part of a run of the union's nodes that is of this set, by their indices in it."""
    ends = np.array([run.start, run.stop]) - node_set.first
    return slice(*ends.clip(0, node_set.count).tolist())


def _messages(
    source: Source, settings: Settings, split: RunSplit
) -> tuple[Store, np.ndarray | None]:
    """Collective: the store of the edges that messages take, and which of them are held out."""
    assert isinstance(source, Sampler)
    if settings.both_ways:
        prepare_both_ways(source)
    messages = source.of_messages(bool(settings.both_ways))
    return messages.store, None if split.edges is None else messages.edge_split(split.edges).codes


def _check_degrees(store: Store, own: Selection, settings: Settings) -> None:
    weight = store.edges("edge_weight") if settings.weight is None else None
    if weight is None or MODELS[settings.model].edge_input != "edge_weight" or not len(own.rows):
        return
    weights, lengths = torch.from_numpy(own.entries(weight)), torch.from_numpy(np.diff(own.indptr))
    degree = torch.segment_reduce(weights, "sum", lengths=lengths, unsafe=True)
    if len(negative := store.n_id[own.rows[(degree < -1).numpy()]]):  # The added loop weighs one.
        raise HalographError(
            f"The weights of the edges into node {store.ids()[int(negative[0])]} have a "
            "negative sum, whose square root this model would take. Use --model sage, or import "
            "the graph with other weights."
        )
