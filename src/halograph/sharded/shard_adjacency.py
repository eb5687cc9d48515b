"""The edges into one worker's nodes, built from the store."""

import numpy as np
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.ops.product import Terms
from halograph.partition.plan import Pattern
from halograph.partition.selection import Selection
from halograph.sharded.device_plan import DevicePlan
from halograph.sharded.placed_adjacency import PlacedAdjacency, built_once
from halograph.sharded.product import Product
from halograph.sharded.rows import Rows
from halograph.sharded.tensor_cache import TensorCache
from halograph.store.format import Store


class ShardAdjacency(PlacedAdjacency):
    """One placement's view of the graph.

    Edges are in store order: by target, then source. Those with a positive `held_out` are absent.
    """

    def __init__(self, store: Store, owner: np.ndarray, held_out: np.ndarray | None = None) -> None:
        self.store, self.held_out = store, held_out
        self.own = Selection(store.indptr, np.flatnonzero(owner == group.rank()), held_out)
        nodes = Rows(store.n_id[self.own.rows], store.num_nodes, "node")
        super().__init__(nodes, owner, self.own.indptr)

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

    @built_once
    def edges(self) -> Rows:
        return Rows(self.own.entries(self.store.e_id), self.store.num_edges, "edge")

    def product(self, terms: Terms, targets: Tensor | None = None) -> Product:
        if targets is None:
            return Product(self.plan, terms)
        plan = self.cache.get("plan", [targets], lambda: self._plan_into(targets))
        if terms.values is not None:
            terms = terms._replace(values=terms.values[targets.repeat_interleave(self.in_degree)])
        return Product(plan, terms)

    def _pattern(self) -> Pattern:
        return self._read(self.own)

    def _drop_pages(self) -> None:
        self.store.drop_pages()

    def _read(self, selection: Selection) -> Pattern:
        sources = selection.entries(self.store.source)
        self.store.check_positions("source", sources)
        return Pattern(selection.indptr, sources)

    def _plan_into(self, targets: Tensor) -> DevicePlan:
        mask = targets.cpu().numpy()
        _, sources = self._read(Selection(self.store.indptr, self.own.rows[mask], self.held_out))
        self.store.drop_pages()
        indptr = np.concatenate([[0], np.cumsum(np.diff(self.own.indptr) * mask)])
        return DevicePlan(Pattern(indptr, sources), self.owner)
