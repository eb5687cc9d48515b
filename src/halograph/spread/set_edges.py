"""The `edge_index` of one edge set of a typed graph, and what leads from it to the kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from halograph.sharded.relations import Relations
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread
from halograph.store.sets import Sets


class Route(NamedTuple):
    """How one layer runs on a union. Its lists are by set."""

    relations: Relations
    inputs: Sequence[Layout]  # Each x is brought onto these.
    outputs: Sequence[Layout]
    edges: Sequence[Layout]  # Weights and features of edges are brought onto these,
    own_edges: Sequence[slice | Tensor] | None = None  # and cut to these rows.
    # From the own rows to those of `relations.inputs`, if they are more.
    extend: Callable[[list[Tensor | None]], list[Tensor | None]] | None = None


class Union(Protocol):
    """What all edge sets of a graph, or of a batch, share."""

    is_sampled: bool  # Whether its routes lead over a batch's hops.

    @property
    def sets(self) -> Sets: ...

    @property
    def nodes(self) -> Sequence[Layout]: ...

    def route(self, layer: nn.Module, x: Sequence[Tensor | None]) -> Route | None:
        """Collective. `x` has the whole rows of each set that the layer reads. None means that
        its own forward must run."""


class SetEdges(Spread):
    """[2, edges]: sources and targets, each by its index in its own set."""

    union: Union
    number: int  # Of the edge set.

    @property
    def is_unchanged(self) -> bool:
        """Whether `union` still has these edges."""
        return "local" not in vars(self) or self.local._version == 0
