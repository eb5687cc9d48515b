"""A checked graph in the user's order, before it is written."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.arrays import checks
from halograph.importing.scratch import Scratch, pieces
from halograph.importing.tables.ids import MAX_BARE_NODES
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


def check_contents(edge_index: Any, given: dict[str, Any], scratch: Scratch) -> Contents:
    """Check `edge_index` and the keyword arguments of `build` that are in `given`."""
    edge_index = checks.check_edge_index(edge_index)
    values = {"ids": checks.check_ids(given["ids"])} if "ids" in given else {}
    nodes = {k: checks.as_array(k, v) for k, v in sorted(given.items()) if k in ("x", "y", "split")}
    lengths = {name: len(array) for name, array in (values | nodes).items()}
    num_nodes = _count_nodes(edge_index, given.get("num_nodes"), lengths)

    scratch.reserve(num_nodes, 0)
    labels = None
    if "x" in nodes:
        nodes["x"] = checks.check_features(nodes["x"], scratch)
    if "split" in nodes:
        nodes["split"] = checks.check_split("split", nodes["split"])
    if "y" in nodes:
        nodes["y"], labels, label_values = checks.check_labels(nodes["y"])
        if labels.width == 0:
            raise HalographError("No node has a label in y. Leave y out.")
        if label_values is not None:
            values["label_values"] = label_values

    edge_checks = {
        "edge_weight": lambda a: checks.check_floats(
            "edge_weight", checks.check_vector("edge_weight", a), scratch
        ),
        "edge_attr": lambda a: checks.check_floats("edge_attr", a, scratch),
        "edge_type": checks.check_edge_type,
        "edge_split": lambda a: checks.check_split("edge_split", a),
    }
    edges = {
        name: check(checks.as_array(name, given[name], edge_index.shape[1], "edge"))
        for name, check in edge_checks.items()
        if name in given
    }
    if edge_index.dtype == np.uint64 or not edge_index.dtype.isnative:
        edge_index = scratch.keep(part.astype(np.int64) for (part,) in pieces(edge_index.T)).T
    return Contents(num_nodes, edge_index[0], edge_index[1], nodes, edges, values, labels)


def _count_nodes(edge_index: np.ndarray, stated: Any, lengths: dict[str, int]) -> int:
    low, high = 0, -1
    for (part,) in pieces(edge_index.T):
        low, high = min(low, int(part.min())), max(high, int(part.max()))
    if stated is not None:
        try:
            num_nodes, reason = operator.index(stated), "num_nodes"
        except TypeError:
            raise HalographError(f"num_nodes must be an integer, not {stated!r}.") from None
    elif lengths:
        name, num_nodes = next(iter(lengths.items()))
        reason = f"the length of {name}"
    else:
        num_nodes, reason = high + 1, "the largest index"
        if num_nodes > max(MAX_BARE_NODES, 16 * edge_index.size):
            raise HalographError(
                f"edge_index holds {high:,}, which looks like an id, not an index. Number the "
                "nodes from 0 and pass their `ids`, or confirm the count with `num_nodes`."
            )
    if low < 0 or high >= max(num_nodes, 0):
        bad = low if low < 0 else high
        raise HalographError(
            f"Edge {(edge_index == bad).any(0).argmax()} of edge_index names node {bad}, but "
            f"indices count from 0 and the graph has {num_nodes:,} nodes (by {reason})."
        )
    if num_nodes < 1:
        raise HalographError("The graph has no nodes. Give edges, or `num_nodes`.")
    for name, length in lengths.items():
        if length != num_nodes:
            raise HalographError(
                f"{name} has {length:,} rows, but the graph has {num_nodes:,} nodes "
                f"(by {reason}). Give one row per node."
            )
    return num_nodes
