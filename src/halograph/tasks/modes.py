"""The two ways to train: on the whole graph at once, or on sampled batches.

In both, each worker holds the labels and the results of its own `nodes`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.models import forward
from halograph.models.architecture import Step
from halograph.models.catalog import MODELS
from halograph.models.node_model import NodeModel
from halograph.runs.settings import Settings
from halograph.runtime import buffers
from halograph.sampling import batch, requests
from halograph.sampling.loaders import LinkNeighborLoader, NeighborLoader
from halograph.sampling.prefetch import prefetched
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.sampling.sources import prepare_both_ways
from halograph.sharded.exchange import Exchange
from halograph.sharded.lookup import look_up, own_share
from halograph.sharded.rows import Rows
from halograph.sharded.shard import Shard
from halograph.store.graph import Graph
from halograph.tasks.splits import RunSplit

Loader = TypeVar("Loader", bound=NeighborLoader | LinkNeighborLoader)

CHUNK_BYTES = 2**28  # Of the rows that a chunk of exact inference may read.


class FullGraph:
    def __init__(
        self, source: Source, settings: Settings, split: RunSplit, placement: np.ndarray | None
    ) -> None:
        assert isinstance(source, Sampler)
        self.source, self.split = source, split
        if settings.both_ways:
            prepare_both_ways(source)
        messages = source.of_messages(bool(settings.both_ways))
        held_out = None if split.edges is None else messages.edge_split(split.edges).codes
        self.shard = Shard._of_run(messages.store, placement, split.nodes, held_out)
        if self.shard.x is not None:
            self.shard.x = self.shard.x.to(compute_dtype(source))
        is_weighted = source.metadata.weighted and settings.weight is None
        if is_weighted and MODELS[settings.model].edge_input == "edge_weight":
            _check_degrees(self.shard)

    @property
    def nodes(self) -> Rows:
        return self.shard._adjacency.nodes

    def __getitem__(self, name: str) -> Tensor:
        """`y`, `split`, or a split's mask. They are new tensors after a move."""
        return self.shard[name]

    def outputs(self, model: NodeModel, mask: Tensor | None = None) -> Tensor:
        """Collective: [nodes, outputs], or only the rows in `mask`."""
        return forward.on_shard(model, self.shard, mask)

    def rows(self, z: Tensor, n_id: np.ndarray) -> Tensor:
        return self.shard.rows(z, n_id)


class Sampled:
    """Workers hold runs of the user's nodes, in host memory."""

    def __init__(
        self, graph: Graph | None, source: Source, settings: Settings, split: RunSplit
    ) -> None:
        self.source, self.split, self._graph, self._settings = source, split, graph, settings
        self._own, self._both_ways = own_share(source.metadata.num_nodes), bool(settings.both_ways)
        if self._both_ways:
            prepare_both_ways(source)
        indices = np.arange(self._own.start, self._own.stop)
        self.nodes = Rows(indices, source.metadata.num_nodes, "node")
        parts = [
            source.ask(requests.NodeRange(*p, split.nodes.seed, self._both_ways))
            for p in requests.pieces(self._own)
        ]
        own = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        moved, codes = split.nodes.moves(source.metadata.num_nodes)
        is_own = (self._own.start <= moved) & (moved < self._own.stop)
        own["split"][moved[is_own] - self._own.start] = codes[is_own]
        self._order = np.argsort(own.pop("position"))  # Neighbours in it share neighbours.
        self._edges_before = np.cumsum(own.pop("in_degree")[self._order] + 1)
        self._rows = {name: torch.from_numpy(array) for name, array in own.items()}
        for code, name in enumerate(Shard._MASKS):
            self._rows[name] = self._rows["labelled"] & (self._rows["split"] == code)

    def __getitem__(self, name: str) -> Tensor:
        return self._rows[name]

    def loader(self, kind: type[Loader], **options: Any) -> Loader:
        """Collective: of the training nodes or edges."""
        settings = self._settings
        if issubclass(kind, NeighborLoader):
            own = self._own.start + torch.nonzero(self["train_mask"]).flatten().numpy()
            to_all = Exchange.sending([len(own)] * group.num_workers())
            options["input_nodes"] = to_all.of_array(np.tile(own, group.num_workers()))
        return kind._under(  # type: ignore[return-value]
            self.split.edges,
            self._both_ways,
            graph=self._graph,
            num_neighbors=settings.fanouts,
            batch_size=settings.batch_size,
            shuffle=True,
            weighted=settings.draw_by_weight,
            samplers=settings.sampler,
            timeout=settings.sampler_timeout,
            **options,
        )

    @torch.no_grad()
    def outputs(self, model: NodeModel, mask: Tensor | None = None) -> Tensor:
        """Collective and exact: each layer runs for all nodes, with all neighbours, in turn."""
        architecture, device, count = model.architecture, group.device(), len(self.nodes)

        def in_chunks(number: int, step: Step, x: Tensor, x_0: Tensor) -> tuple[Tensor, Tensor]:
            is_last = number == len(architecture.convs) - 1
            outs, encoded = _HostRows(count), _HostRows(count)
            for own, data in self._chunks(number, mask if is_last else None):
                if number == 0:
                    rows = forward.inputs_of(model, data.x, data.n_id)
                else:
                    rows = self.rows(x, data.n_id.cpu().numpy(), distinct=True).to(device)
                rows_0 = x_0[own].to(device) if number and architecture.reads_x_0 else rows
                hop = data.edge_index.adjacency.sample.trimmed(0)
                out, rows_0 = step(rows, rows_0, forward.edges_of(model, hop))
                outs.put(own, out)
                if number == 0 and architecture.reads_x_0:
                    encoded.put(own, rows_0[: len(own)])
            return outs.rows, x_0 if number else encoded.rows

        # This stands for the features, which come with the first layer's chunks.
        x = torch.empty(0, dtype=compute_dtype(self.source), device=device)
        out = architecture.run(x, in_chunks)
        return out if mask is None else out[mask]

    def rows(self, z: Tensor, n_id: np.ndarray, *, distinct: bool = False) -> Tensor:
        """Collective: any nodes' rows of z [nodes, width]."""
        keys, inverse = (n_id, None) if distinct else np.unique(n_id, return_inverse=True)
        owners = ((keys + 1) * group.num_workers() - 1) // max(self.nodes.total, 1)
        found = look_up(z, keys, owners, lambda own: own - self._own.start)
        return found if inverse is None else found[torch.from_numpy(inverse.reshape(n_id.shape))]

    def _chunks(self, layer: int, mask: Tensor | None) -> Iterator[tuple[Tensor, Data]]:
        """Own rows, and the batch of all their neighbours. Every worker gets as many."""
        metadata, settings = self.source.metadata, self._settings
        width = settings.hidden if layer else metadata.num_features + (settings.embed_dim or 0)
        room = min(CHUNK_BYTES, metadata.most_bytes / 2)  # A chunk's last node may go beyond it.
        edges = min(int(room / (8 * width + metadata.edge_bytes)) + 1, requests.MOST_NODES // 2)
        total = self._edges_before[-1] if len(self.nodes) else 0
        count = int(group.all_gather([total // edges + 1]).max())
        cuts = np.searchsorted(self._edges_before, np.arange(1, count) * total // count)
        chunks = np.split(self._order, cuts)
        chunks = chunks if mask is None else [own[mask.numpy()[own]] for own in chunks]
        split, device = self.split.edges, group.device()

        def load(own: np.ndarray) -> Callable[[], Data]:
            seeds = own + self._own.start
            request = requests.Neighbourhood(
                seeds, [-1], 0, False, split, features=layer == 0, both_ways=self._both_ways
            )
            return batch.fetch(self.source, request, device)

        take = partial(next, prefetched(load, chunks, 1))
        for own in chunks:  # If a sampler fails one worker, all know, and can save what they have.
            yield torch.from_numpy(own), group.on_all_workers(take)()


Mode = FullGraph | Sampled


class _HostRows:
    """Rows in host memory, whose width is known once the first are put."""

    def __init__(self, count: int) -> None:
        self._count, self.rows = count, torch.empty(0)

    def put(self, places: Tensor, rows: Tensor) -> None:
        if self.rows.dim() == 1:
            self.rows = buffers.empty((self._count, rows.size(1)), rows.dtype, torch.device("cpu"))
        self.rows[places] = rows.cpu()


def compute_dtype(source: Source) -> torch.dtype:
    """Half precision is for storage: Adam's updates would vanish in it."""
    return torch.float64 if source.metadata.dtype == "float64" else torch.float32


def ids_of(source: Source) -> pa.Array:
    whole = slice(0, source.metadata.num_nodes)
    return pa.concat_arrays([source.ask(requests.Names(*p))["ids"] for p in requests.pieces(whole)])


def _check_degrees(shard: Shard) -> None:
    degree = torch.segment_reduce(
        shard.edge_weight, "sum", lengths=shard._adjacency.in_degree, unsafe=True
    )
    if len(negative := shard.n_id[degree < -1]):  # The added self-loop weighs one.
        raise HalographError(
            f"The weights of the edges into node {shard._store.ids()[int(negative[0])]} have a "
            "negative sum, whose square root this model would take. Use --model sage, or import "
            "the graph with other weights."
        )
