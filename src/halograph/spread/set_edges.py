"""The `edge_index` of one edge set of a typed graph, and what leads from it to the kernels."""

from typing import Protocol

from torch import Tensor

from halograph.sharded.relations import Relations
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread
from halograph.store.sets import Sets


class Union(Protocol):
    """What all edge sets of a graph, or of a batch, share."""

    sets: Sets
    nodes: list[Layout]  # By set.
    edges: list[Layout]
    is_sampled: bool  # Whether its relations are those of a batch's hop.

    @property
    def relations(self) -> Relations:
        """Collective."""

    def inputs_from(self, own: list[Tensor | None]) -> list[Tensor | None]:
        """Collective: from some node sets' own rows to those of `relations.inputs`."""


class SetEdges(Spread):
    """[2, edges]: sources and targets, each by its index in its own set."""

    union: Union
    number: int  # Of the edge set.

    @property
    def is_unchanged(self) -> bool:
        """Whether `union` still has these edges."""
        return "local" not in vars(self) or self.local._version == 0
