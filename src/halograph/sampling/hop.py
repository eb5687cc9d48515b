"""The edges of one batch, hop by hop, as layers use them."""

import copy
import warnings
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.base.indices import index_dtype
from halograph.cluster import group
from halograph.kernels.cpu.gather import gather
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms
from halograph.runtime import buffers, threads
from halograph.sampling import degrees
from halograph.sampling.hop_counter import HopCounter
from halograph.sampling.requests import GraphMetadata, Reply
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.device_plan import DevicePlan, LocalPlan
from halograph.sharded.halo import NoHalo
from halograph.sharded.product import Product
from halograph.sharded.rows import Rows
from halograph.sharded.tensor_cache import TensorCache


class Sample:
    """Hop h has edges into the first `num_nodes[h]` nodes, from the first `num_nodes[h + 1]`.

    The last hop serves the first layer, and hop 0 the last.
    """

    def __init__(self, reply: Reply, metadata: GraphMetadata) -> None:
        self.num_nodes: list[int] = reply["num_nodes"].tolist()
        self.num_hops, self.chances = len(self.num_nodes) - 1, reply.get("chances")
        self.nodes = Rows(reply["n_id"], metadata.num_nodes, "node")
        self.edges = Rows(reply["e_id"], metadata.num_edges, "edge")
        self.degrees, self.edge_weight = reply["degrees"], reply.get("edge_weight")
        self.counts = np.split(reply["counts"], np.cumsum(self.num_nodes[:-2], dtype=np.int64))
        self.num_edges = [int(counts.sum()) for counts in self.counts]
        self.position: np.ndarray | None = reply.get("position")
        self.features: np.ndarray | None = None  # The store's, if the batch has no copy of them.
        self.source: np.ndarray = reply["source"]
        seeds = reply["n_id"][: self.num_nodes[0]]
        if len(np.unique(seeds)) < len(seeds):  # Each copy's loops must stay loops.
            target = self.target()
            is_loop = reply["n_id"][self.source] == reply["n_id"][target]
            self.source[is_loop] = target[is_loop]
        self.hop_counter = HopCounter(self.num_hops, reply.get("x"))
        self.numbers_read = 0

    def target(self) -> np.ndarray:
        return np.concatenate([np.repeat(np.arange(len(counts)), counts) for counts in self.counts])

    def trimmed(self, hop: int) -> "Hop":
        """With only the rows that this hop reads and gives."""
        return Hop(self, hop, self.num_nodes[hop + 1], self.num_nodes[hop])


class Hop(Adjacency):
    """From the sample's first `inputs` nodes to its first `nodes`. Nothing crosses workers."""

    def __init__(self, sample: Sample, hop: int, inputs: int, nodes: int) -> None:
        self.sample, self.number, self.propagations = sample, hop, 0
        self.range = slice(sum(sample.num_edges[:hop]), sum(sample.num_edges[: hop + 1]))
        indptr = np.full(nodes + 1, sample.num_edges[hop])
        indptr[0] = 0
        np.cumsum(sample.counts[hop], out=indptr[1 : sample.num_nodes[hop] + 1])
        rows = sample.nodes
        super().__init__(
            rows.part(slice(inputs)), rows.part(slice(nodes)), indptr, TensorCache(alone=True)
        )

    @property
    def numbers_read(self) -> int:
        return self.sample.numbers_read

    @numbers_read.setter
    def numbers_read(self, count: int) -> None:
        self.sample.numbers_read = count

    @cached_property
    def edges(self) -> Rows:
        return self.sample.edges.part(self.range)

    @cached_property
    def in_degree(self) -> Tensor:
        return _on_device(np.diff(self.indptr))

    @cached_property
    def loops(self) -> tuple[Tensor, Tensor]:
        target = np.repeat(np.arange(len(self.nodes)), np.diff(self.indptr))
        edges = np.flatnonzero(self.sample.source[self.range] == target)
        return _on_device(target[edges]), _on_device(edges)

    @cached_property
    def halo(self) -> NoHalo:
        return NoHalo(self._csr(self.indptr, self.sample.source[self.range]))

    def product(self, terms: Terms, targets: Tensor | None = None) -> Product:
        return Product(LocalPlan(self.halo.csr), terms)

    def plans_by_type(self, edge_type: Tensor, types: int) -> list[tuple[DevicePlan, Tensor]]:
        kinds, found = edge_type.cpu().numpy(), list[tuple[DevicePlan, Tensor]]()
        for kind in range(types):
            edges = np.flatnonzero(kinds == kind)
            indptr = np.searchsorted(edges, self.indptr)
            csr = self._csr(indptr, self.sample.source[self.range][edges])
            found.append((LocalPlan(csr), _on_device(np.diff(indptr))))
        return found

    def rows_like(self, x: Tensor) -> Rows | None:
        edges = next(
            (rows for rows in (self.edges, self.sample.edges) if len(rows) == len(x)), None
        )
        if len(x) in self.sample.num_nodes and not (edges is not None and x.dim() == 1):
            return self.sample.nodes.part(slice(len(x)))
        return edges

    def gcn_terms(
        self, edge_weight: Tensor | None, fill: float | None, dtype: torch.dtype
    ) -> Terms:
        """By the whole graph's degrees. The edges drawn are scaled up to stand for all."""
        known = _on_device(self.sample.degrees[: len(self.inputs)]).to(dtype)
        values = None if edge_weight is None else self._check_weights(edge_weight).to(dtype)
        count, degree = (
            known[:, degrees.OTHERS],
            known[:, degrees.OTHERS_WEIGHT * (values is not None)],
        )
        drawn, diagonal = self.in_degree.to(dtype), None
        if fill is None:
            count = count + known[:, degrees.LOOPS]
            degree = count if values is None else degree + known[:, degrees.LOOPS_WEIGHT]
        else:
            nodes, loops = self.loops
            drawn = drawn - torch.bincount(nodes, minlength=len(drawn))
            diagonal = torch.full_like(count, fill)
            if values is not None:
                diagonal = known[:, degrees.LAST_LOOP].nan_to_num(fill)
            if len(loops):
                values = drawn.new_ones(self.num_edges) if values is None else values
                values = values.index_fill(0, loops, 0)
        gain = torch.where(drawn > 0, self.targets_of(count) / drawn, 1)
        if self.sample.chances is not None:  # Drawn by weight: each edge has its own gain.
            gains = 1 / _on_device(self.sample.chances[self.range]).to(dtype)
            values, gain = gains if values is None else values * gains, torch.ones_like(gain)
        degree = degree if diagonal is None else degree + diagonal
        scale = degree.rsqrt().masked_fill(degree == 0, 0)
        diagonal = None if diagonal is None else self.targets_of(diagonal * scale * scale)
        return Terms(values, self.targets_of(scale) * gain, scale, diagonal)

    def _check_weights(self, given: Tensor) -> Tensor:
        own = self.sample.edge_weight
        own = None if own is None or given.requires_grad else own[self.range]
        if own is None or not (own.is_set_to(given) or torch.equal(own.to(given), given)):
            raise HalographError(
                "On a batch, GCN's normalisation needs the weights of edges that were not drawn, "
                "so it takes only batch.edge_weight as it is. Build the store with your weights, "
                "or make the layer with normalize=False."
            )
        return given

    def _csr(self, indptr: np.ndarray, columns: np.ndarray) -> Csr:
        return Csr(indptr, columns, len(self.inputs), group.device(), series="hops")


class StoreHop(Hop):
    """The last hop, reading the rows of its sources where the store has them, with no copy.

    It serves sums and means without a diagonal, on a CPU.
    """

    def __init__(self, sample: Sample, features: np.ndarray) -> None:
        super().__init__(sample, sample.num_hops - 1, *sample.num_nodes[:-3:-1])
        assert sample.position is not None
        self._position, self._features = sample.position, features
        with warnings.catch_warnings(action="ignore"):  # It is read-only, and never written to.
            self.x = torch.from_numpy(features)
        self.inputs = copy.copy(self.inputs)
        self.inputs.index = self.nodes.index.new_empty(1).expand(len(features))  # Only its length.

    @property
    def is_trimmed(self) -> bool:
        return True

    def targets_of(self, x: Tensor) -> Tensor:
        out = buffers.empty((len(self.nodes), x.size(1)), x.dtype, x.device)
        rows, array = self._position, out.numpy()

        def part(first: int, stop: int) -> None:
            gather(self._features, rows[first:stop], array[first:stop])

        threads.run_rows(part, len(out), out.numel())
        return out

    def _csr(self, indptr: np.ndarray, columns: np.ndarray) -> Csr:
        return super()._csr(indptr, self._position.astype(index_dtype(len(self.x)))[columns])


def _on_device(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(group.device())
