"""The edges into one worker's nodes, when all workers know who owns each node."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.kernels.ops.product import Terms
from halograph.partition.plan import Pattern
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.cut_edges import CutEdges
from halograph.sharded.device_plan import DevicePlan, LocalPlan
from halograph.sharded.halo import Halo
from halograph.sharded.product import Product
from halograph.sharded.rows import Rows
from halograph.sharded.tensor_cache import TensorCache

T = TypeVar("T")


def built_once(method: Callable[[Any], T]) -> "cached_property[T]":
    """Built on first use, and fit for training even if that use is inference."""

    @wraps(method)
    def build(adjacency: "PlacedAdjacency") -> T:
        with torch.inference_mode(False):
            result = method(adjacency)
        adjacency._drop_pages()
        return result

    return cached_property(build)


class PlacedAdjacency(Adjacency):
    """Most of it is built, collectively, on first use.

    Nodes are known by their positions in `owner` [all nodes], and a worker's own ascend in them.
    """

    def __init__(self, nodes: Rows, owner: np.ndarray, indptr: np.ndarray) -> None:
        super().__init__(nodes, nodes, int(indptr[-1]), TensorCache())
        self.owner, self._indptr = owner, indptr

    @property
    def indptr(self) -> np.ndarray:
        return self._indptr

    @built_once
    def in_degree(self) -> Tensor:
        return group.to_device(np.diff(self.indptr))

    @built_once
    def loops(self) -> tuple[Tensor, Tensor]:
        """A node's loops are in the user's order."""
        (indptr, sources), own = self._pattern(), np.flatnonzero(self.owner == group.rank())
        edges = np.flatnonzero(sources == np.repeat(own.astype(sources.dtype), np.diff(indptr)))
        nodes = np.searchsorted(indptr, edges, side="right") - 1
        return group.to_device(nodes), group.to_device(edges)

    @built_once
    def plan(self) -> DevicePlan:
        """For sums and means."""
        return DevicePlan(self._pattern(), self.owner)

    @built_once
    def halo(self) -> Halo:
        return Halo(self._pattern(), self.owner)

    def product(self, terms: Terms, targets: Tensor | None = None) -> Product:
        return Product(self.plan, terms)

    def plans_by_type(self, edge_type: Tensor, types: int) -> list[tuple[DevicePlan, Tensor]]:
        (indptr, sources), kinds = self._pattern(), edge_type.cpu().numpy()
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
        (indptr, sources), kinds = self._pattern(), edge_type.cpu().numpy()
        is_known = np.isin(kinds, np.arange(len(scales)))
        cut = np.flatnonzero((self.owner[sources] != group.rank()) & is_known)
        kinds, targets = kinds[cut].astype(np.int64), np.searchsorted(indptr, cut, "right") - 1
        values = torch.stack(scales).cpu().numpy()[kinds, targets]
        pattern = Pattern(np.searchsorted(cut, indptr), sources[cut])
        return CutEdges(pattern, kinds, values, len(scales), self.owner, scales[0].dtype)

    @abstractmethod
    def _pattern(self) -> Pattern:
        """[own nodes, all nodes]"""

    def _drop_pages(self) -> None:
        """Let go of what `_pattern` has read."""


class GivenAdjacency(PlacedAdjacency):
    """For edges that are in memory. `own` [own nodes, all nodes] has an entry for each of them."""

    def __init__(self, nodes: Rows, edges: Rows, owner: np.ndarray, own: Pattern) -> None:
        super().__init__(nodes, owner, own.indptr)
        self._edges, self._own = edges, own

    @property
    def edges(self) -> Rows:
        return self._edges

    def _pattern(self) -> Pattern:
        return self._own
