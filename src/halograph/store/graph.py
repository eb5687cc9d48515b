"""The user's handle on a store."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from halograph.base.errors import HalographError
from halograph.store.format import Store


class Graph:
    """A graph on disk, from `halograph.open` or `halograph.build`.

    It pickles as its path and fingerprint, so a worker gets this very graph or an error.

    >>> graph = hg.build("pair", [[0], [1]], ids=["ann", "bo"])
    >>> graph.num_edges, graph.ids.tolist()
    (1, ['ann', 'bo'])
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._store.path

    @property
    def num_nodes(self) -> int:
        return self._store.num_nodes

    @property
    def num_edges(self) -> int:
        """Directed edges, duplicates and self-loops included."""
        return self._store.num_edges

    @property
    def num_features(self) -> int:
        """The width of `x`, or 0 without features."""
        x = self._store.nodes("x")
        return 0 if x is None else x.shape[1]

    @property
    def num_classes(self) -> int:
        """A model's output width: classes, labels or regression targets. 0 without `y`."""
        return self._store.labels.width if self._store.labels else 0

    @cached_property
    def ids(self) -> np.ndarray:
        """[num_nodes], read-only: the id of each node index, as integers or strings."""
        self._store.verify_ids()
        ids = self._store.ids().to_numpy(zero_copy_only=False)
        ids.flags.writeable = False
        return ids

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[str, str, bool]]:
        return reopen, (str(self.path), self._store.fingerprint, self._store.is_verified)

    def __repr__(self) -> str:
        return (
            f"Graph({str(self.path)!r}, num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"num_features={self.num_features}, num_classes={self.num_classes})"
        )


def open(path: str | os.PathLike[str]) -> Graph:
    """Open the store at `path`. Its arrays are memory-mapped, not read.

    >>> _ = hg.build("ring", [[0, 1, 2], [1, 2, 0]])
    >>> hg.open("ring")
    Graph('.../ring', num_nodes=3, num_edges=3, num_features=0, num_classes=0)
    """
    return Graph(path)


def reopen(path: str | os.PathLike[str], fingerprint: str, is_verified: bool = False) -> Graph:
    """The very graph that another process has opened."""
    graph = Graph(path)
    if graph._store.fingerprint != fingerprint:
        raise HalographError(
            f"The store {graph.path} was replaced after it was opened, so the workers would "
            "get another graph. Open it again, or run the command again."
        )
    graph._store.is_verified = is_verified
    return graph
