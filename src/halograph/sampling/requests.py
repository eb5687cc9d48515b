"""What can be asked of a sampler. Nodes are the user's indices, and a reply is named arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from halograph.importing.writing.both_ways import Direction
from halograph.splits.negatives import TARGET
from halograph.splits.nodes import Split
from halograph.store.labels import Labels

Reply = dict[str, Any]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

MOST_HOPS = 64
MOST_NODES = 2**20  # In one request to a remote sampler.
MOST_MOVED = 2**22  # Edges of the split in one.

_NO_PAIRS = partial(np.empty, (2, 0), np.int64)


@dataclass(frozen=True)
class GraphMetadata:
    """What a trainer must know of a graph."""

    fingerprint: str
    num_nodes: int
    num_edges: int
    num_features: int
    dtype: str  # Of the features.
    labels: Labels | None
    weighted: bool
    relations: int | None  # The number of edge types.
    edge_bytes: int  # What an edge adds to a reply.
    most_bytes: float  # Of a reply.
    has_split: bool
    has_edge_split: bool
    direction: Direction


@dataclass(frozen=True)
class Neighbourhood:
    """The reply has `n_id`, `x`, `y` and `degrees`, with seeds first and `num_nodes[h]` within
    h hops. It has `source`, `e_id` and the store's edge arrays, hop after hop, and in `counts`
    the edges into each target of each hop. Weighted draws have their `chances`."""

    seeds: np.ndarray
    num_neighbors: list[int]
    key: int
    weighted: bool = False
    split: Split | None = None  # With one, its held-out edges are left out.
    barred: np.ndarray = field(default_factory=_NO_PAIRS)  # [2, n]: no edge joins these.
    features: bool = True
    in_place: bool = False  # In place of `x`, each node's `position` in the store.
    both_ways: bool = False  # Whether an edge without a reverse also leads back.


@dataclass(frozen=True)
class NodeRange:
    """The reply has `y`, `labelled`, `split`, `in_degree` and `position`."""

    first: int
    stop: int
    split_seed: int
    both_ways: bool = False  # For `in_degree`.


@dataclass(frozen=True)
class EdgeRange:
    """The reply has the pairs' `keys` and the `codes` of these edges, in store order."""

    first: int
    stop: int
    split: Split | None


@dataclass(frozen=True)
class Names:
    """The reply has the Arrow arrays `ids`, for this range, `label_values` and `type_values`."""

    first: int
    stop: int


@dataclass(frozen=True)
class Links:
    """The reply has the `pairs` [2, n] of these edges of a part, and all parts' `sizes`."""

    part: int  # An index into SPLITS.
    split: Split
    numbers: np.ndarray
    from_left: bool = False  # In a bipartite graph, turn each pair so that its source is left.


@dataclass(frozen=True)
class Structure:
    """The reply says whether the graph is `directed`, and whether it is `bipartite`."""

    split: Split


@dataclass(frozen=True)
class Negatives:
    """The reply has `negatives` [2, n, count], as `splits.negatives.Negatives` draws them."""

    pairs: np.ndarray
    counters: np.ndarray
    count: int
    key: int
    split: Split | None
    ends: int = TARGET
    scoring: bool = False
    candidates: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))


@dataclass(frozen=True)
class Heuristics:
    """The reply has each baseline's scores [n] for `pairs` [2, n], under its name."""

    pairs: np.ndarray
    split: Split


Request = Neighbourhood | NodeRange | EdgeRange | Names | Links | Structure | Negatives | Heuristics


def pieces(nodes: slice) -> list[tuple[int, int]]:
    """The first and the stop of runs that each fit in a request. There is at least one."""
    step = MOST_NODES // 4
    firsts = range(nodes.start, nodes.stop, step) or [nodes.start]
    return [(first, min(first + step, nodes.stop)) for first in firsts]


class Source(Protocol):
    """A store on this machine, or samplers elsewhere. Several threads may ask at once."""

    threads: int  # How many requests are worth having under way.

    @property
    def metadata(self) -> GraphMetadata: ...

    def ask(self, request: Request, allocate: Allocate = np.empty) -> Reply:
        """`allocate` provides the reply's large arrays."""
