"""A checked graph in the user's order, before it is written."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from halograph.store.labels import Labels


@dataclass(frozen=True)
class Contents:
    """Its arrays may be mapped files that exceed the memory, so they are read by `pieces`."""

    num_nodes: int
    source: np.ndarray  # [E] node indices
    target: np.ndarray  # [E]
    nodes: dict[str, np.ndarray]  # [N, ...] each
    edges: dict[str, np.ndarray]  # [E, ...] each
    values: dict[str, pa.Array]  # "ids", "label_values" and "type_values"
    labels: Labels | None
    origin: dict[str, Any] = field(default_factory=dict)  # For people; not in the fingerprint.

    @property
    def num_bytes(self) -> int:
        """About, as a store."""
        given = [*self.nodes.values(), *self.edges.values(), *self.values.values()]
        return 24 * self.num_nodes + 8 * len(self.source) + sum(each.nbytes for each in given)
