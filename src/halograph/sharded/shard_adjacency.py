"""The edges into one worker's nodes, built from the store."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms
from halograph.partition.plan import Pattern
from halograph.partition.selection import Selection
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.cut_edges import CutEdges
from halograph.sharded.device_plan import DevicePlan, LocalPlan
from halograph.sharded.halo import Halo
from halograph.sharded.product import Product
from halograph.sharded.rows import Rows
from halograph.sharded.tensor_cache import TensorCache
from halograph.store.format import Store

T = TypeVar("T")


def _built_once(method: Callable[["ShardAdjacency"], T]) -> "cached_property[T]":
    """Derived from the store on first use, and fit for training even if that use is inference."""

    @wraps(method)
    def build(adjacency: "ShardAdjacency") -> T:
        with torch.inference_mode(False):
            result = method(adjacency)
        adjacency.store.drop_pages()
        return result

    return cached_property(build)


class ShardAdjacency(Adjacency):
    """One placement's view of the graph. Most of it is built, collectively, on first use.

    Edges are in store order: by target, then source. Those with a positive `held_out` are absent.
    """

    def __init__(self, store: Store, owner: np.ndarray, held_out: np.ndarray | None = None) -> None:
        self.store, self.owner, self._held_out = store, owner, held_out
        self.own = Selection(store.indptr, np.flatnonzero(owner == group.rank()), held_out)
        nodes = Rows(store.n_id[self.own.rows], store.num_nodes, "node")
        super().__init__(nodes, nodes, int(self.own.indptr[-1]), TensorCache())

    def retire(self) -> None:
        """Free all that was built: an old `edge_index` or autograd graph may still hold this."""
        self.is_current, self.cache, self.features = False, TensorCache(), None
        for name in ("plan", "halo", "edges", "loops"):
            self.__dict__.pop(name, None)

    def edge_rows(self, name: str) -> Tensor | None:
        """These edges' rows of one of the store's arrays."""
        array = self.store.edges(name)
        if array is None:
            return None
        return group.to_device(self.own.entries(array))

    @_built_once
    def edges(self) -> Rows:
        return Rows(self.own.entries(self.store.e_id), self.store.num_edges, "edge")

    def rows_like(self, x: Tensor) -> Rows | None:
        nodes, edges = len(x) == len(self.nodes), len(x) == self.num_edges
        if self._counts_tie:
            nodes, edges = not group.all_reduce_any(not nodes), not group.all_reduce_any(not edges)
        if nodes and not (edges and x.dim() == 1):  # If all else ties, a vector holds edge weights.
            return self.nodes
        return self.edges if edges else None

    @cached_property
    def _counts_tie(self) -> bool:
        return group.all_reduce_any(len(self.nodes) == self.num_edges)

    @property
    def indptr(self) -> np.ndarray:
        return self.own.indptr

    @_built_once
    def in_degree(self) -> Tensor:
        return group.to_device(np.diff(self.own.indptr))

    @_built_once
    def loops(self) -> tuple[Tensor, Tensor]:
        """A node's loops are in the user's order."""
        indptr, sources = self._pattern(self.own)
        edges = np.flatnonzero(
            sources == np.repeat(self.own.rows.astype(sources.dtype), np.diff(indptr))
        )
        nodes = np.searchsorted(indptr, edges, side="right") - 1
        return group.to_device(nodes), group.to_device(edges)

    @_built_once
    def plan(self) -> DevicePlan:
        """For sums and means."""
        return DevicePlan(self._pattern(self.own), self.owner)

    @_built_once
    def halo(self) -> Halo:
        return Halo(self._pattern(self.own), self.owner)

    def product(self, terms: Terms, targets: Tensor | None = None) -> Product:
        if targets is None:
            return Product(self.plan, terms)
        plan = self.cache.get("plan", [targets], lambda: self._plan_into(targets))
        if terms.values is not None:
            terms = terms._replace(values=terms.values[targets.repeat_interleave(self.in_degree)])
        return Product(plan, terms)

    def plans_by_type(self, edge_type: Tensor, types: int) -> list[tuple[DevicePlan, Tensor]]:
        (indptr, sources), kinds = self._pattern(self.own), edge_type.cpu().numpy()
        mine, found = self.owner == group.rank(), list[tuple[DevicePlan, Tensor]]()
        own_index = (np.cumsum(mine) - 1).astype(sources.dtype)
        for kind in range(types):
            edges = np.flatnonzero(kinds == kind)
            degree = group.to_device(np.diff(np.searchsorted(edges, indptr)))
            edges = edges[mine[sources[edges]]]
            local = Pattern(np.searchsorted(edges, indptr), own_index[sources[edges]])
            found.append((LocalPlan(Csr(*local, len(self.nodes), group.device())), degree))
        return found

    def cut_edges(self, edge_type: Tensor, scales: list[Tensor]) -> CutEdges | None:
        if group.num_workers() == 1:
            return None
        (indptr, sources), kinds = self._pattern(self.own), edge_type.cpu().numpy()
        is_known = np.isin(kinds, np.arange(len(scales)))
        cut = np.flatnonzero((self.owner[sources] != group.rank()) & is_known)
        kinds, targets = kinds[cut].astype(np.int64), np.searchsorted(indptr, cut, "right") - 1
        values = torch.stack(scales).cpu().numpy()[kinds, targets]
        pattern = Pattern(np.searchsorted(cut, indptr), sources[cut])
        return CutEdges(pattern, kinds, values, len(scales), self.owner, scales[0].dtype)

    def _pattern(self, selection: Selection) -> Pattern:
        sources = selection.entries(self.store.source)
        self.store.check_positions("source", sources)
        return Pattern(selection.indptr, sources)

    def _plan_into(self, targets: Tensor) -> DevicePlan:
        mask = targets.cpu().numpy()
        _, sources = self._pattern(
            Selection(self.store.indptr, self.own.rows[mask], self._held_out)
        )
        self.store.drop_pages()
        indptr = np.concatenate([[0], np.cumsum(np.diff(self.own.indptr) * mask)])
        return DevicePlan(Pattern(indptr, sources), self.owner)
