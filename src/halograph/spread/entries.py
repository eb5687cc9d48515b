"""A sparse matrix as a list of entries, and its product with spread rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.product import Terms
from halograph.sharded.product import Product
from halograph.spread.ids import addresses_of, check_range
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.other_edges import held_edges, planned, to_owners
from halograph.spread.tensor import Spread


class Entries(NamedTuple):
    """Its tensors are plain or spread. Repeated entries add up."""

    source: Tensor  # What stays the same for as long as the indices do.
    indices: Callable[[], Tensor]  # [2, entries]: rows, and then columns.
    values: Tensor  # [entries]
    shape: tuple[int, int]
    is_transposed: bool = False  # Whether `indices` has the columns first.

    def times(self, x: Spread, *, mean: bool = False) -> Spread:
        """Collective and differentiable: x is [columns, width] or [columns]. The `mean` is over
        a row's entries."""
        if x.dim() == 1:
            return self.times(x.unsqueeze(1), mean=mean).squeeze(1)  # type: ignore[arg-type, return-value]
        flipped, is_square = not self.is_transposed, self.shape[0] == self.shape[1]
        edges = planned(self.source, x.rows, self.indices, flipped=flipped) if is_square else None
        if edges is None:
            return self._by_entries(x, mean)
        adjacency, dtype = edges.adjacency, sum_dtype(x.dtype)

        def product() -> Product:
            values = local_rows(self.values, edges.rows).to(x.local.device, dtype)
            scale = adjacency.in_degree.clamp(min=1).to(dtype).reciprocal() if mean else None
            return adjacency.product(Terms(values, scale))

        numbers = self.values.local if isinstance(self.values, Spread) else self.values
        is_stored = self.source.layout != torch.strided  # It gives a new view of its values.
        constant = self.source if is_stored else numbers
        return x.like(adjacency.cache.get(("matrix", mean, dtype), [constant], product)(x.local))

    def coalesced(self, nodes: Layout) -> "Entries":
        """Collective and differentiable: each entry once, in the order of rows and then columns."""
        owned, width = nodes.for_total(self.shape[0]), max(self.shape[1], 1)
        columns, rows, held = held_edges(self.indices(), owned, not self.is_transposed)
        check_range(rows, self.shape[0], wraps=False)
        check_range(columns, self.shape[1], wraps=False)
        send = to_owners(rows, owned)
        keys, place = send(rows * width + columns).unique(return_inverse=True)
        values = send(local_rows(self.values, held))
        values = values.new_zeros(len(keys)).index_add(0, place.to(values.device), values)

        rows = keys // width
        counts = owned.rows.gather(owned.places_of(rows).bincount(minlength=owned.count))
        within_row = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        index = (counts.cumsum(0) - counts)[rows] + within_row
        layout = Layout(len(index), int(counts.sum()), lambda: index, nodes=nodes.nodes)
        indices = Spread(torch.stack([rows, keys % width]).to(values.device), layout, 1)
        return Entries(indices, lambda: indices, Spread(values, layout), self.shape)

    def _by_entries(self, x: Spread, mean: bool) -> Spread:
        owned = x.rows if self.shape[0] == self.shape[1] else x.rows.for_total(self.shape[0])
        columns, rows, held = held_edges(self.indices(), owned, not self.is_transposed)
        terms = addresses_of(columns, held, x.rows).to(x.local.device).read(x.local, 0)
        terms = terms * local_rows(self.values, held).to(terms.device)[:, None]
        targets = addresses_of(rows, held, owned).to(terms.device)
        sums = targets.sums(terms)
        if mean:
            sums = sums / targets.sums(torch.ones_like(targets.places)).clamp(min=1)[:, None]
        return Spread(sums, owned)
