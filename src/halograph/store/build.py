"""Building a store from arrays in memory."""

import operator
import os
from typing import Any

import numpy as np

from halograph.errors import HalographError
from halograph.readers.columns import MASKS, split_from_masks
from halograph.store import arrays
from halograph.store.folder import check_destination
from halograph.store.graph import Graph
from halograph.store.write import Contents, write_store

_DATA_FIELDS = ("num_nodes", "x", "y", "edge_weight", "edge_attr", "edge_type")
_MAX_BARE_NODES = 1 << 24


def build(
    path: str | os.PathLike[str],
    edge_index: Any,
    *,
    num_nodes: int | None = None,
    ids: Any = None,
    x: Any = None,
    y: Any = None,
    split: Any = None,
    edge_weight: Any = None,
    edge_attr: Any = None,
    edge_type: Any = None,
    edge_split: Any = None,
    overwrite: bool = False,
) -> Graph:
    """Write a store at `path` and open it. Arrays may be lists, NumPy arrays or tensors.

    Args:
        path: The folder to create.
        edge_index: [2, E] node indices, source to target, kept as given. Or a PyG `Data`, which
            supplies the arguments that are left out; its three masks become the split.
        num_nodes: By default the length of a node array, or else the largest index plus one.
        ids: [N] distinct integers or strings, by which results are keyed.
        x: [N, F] features.
        y: Classes as integers [N] (-1: unlabelled) or strings; several labels as 0 and 1 [N, K]
            (a row of -1: unlabelled); or regression targets as floats [N] or [N, K] (NaN).
        split: [N] of "train", "valid", "test" or None; or of 0, 1, 2 and -1.
        edge_weight: [E] floats.
        edge_attr: [E, ...] floats.
        edge_type: [E] integers from 0.
        edge_split: [E], as `split`.
        overwrite: Whether to replace a store at `path`. Nothing else is ever replaced.
    """
    path = check_destination(path, overwrite)
    given = {
        "num_nodes": num_nodes,
        "ids": ids,
        "x": x,
        "y": y,
        "split": split,
        "edge_weight": edge_weight,
        "edge_attr": edge_attr,
        "edge_type": edge_type,
        "edge_split": edge_split,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if hasattr(edge_index, "node_stores"):
        edge_index, given = _unpack_data(edge_index, given)
    write_store(path, check_contents(edge_index, given), overwrite=overwrite)
    return Graph(path)


def check_contents(edge_index: Any, given: dict[str, Any]) -> Contents:
    """Check `edge_index` and the keyword arguments of `build` that are in `given`."""
    edge_index = arrays.check_edge_index(edge_index)
    values = {"ids": arrays.check_ids(given["ids"])} if "ids" in given else {}
    nodes = {k: arrays.as_array(k, v) for k, v in sorted(given.items()) if k in ("x", "y", "split")}
    lengths = {name: len(array) for name, array in (values | nodes).items()}
    num_nodes = _count_nodes(edge_index, given.get("num_nodes"), lengths)

    labels = None
    if "x" in nodes:
        nodes["x"] = arrays.check_features(nodes["x"])
    if "split" in nodes:
        nodes["split"] = arrays.check_split("split", nodes["split"])
    if "y" in nodes:
        nodes["y"], labels, label_values = arrays.check_labels(nodes["y"])
        if labels.width == 0:
            raise HalographError("No node has a label in y. Leave y out.")
        if label_values is not None:
            values["label_values"] = label_values

    checks = {
        "edge_weight": lambda a: arrays.check_floats(
            "edge_weight", arrays.check_vector("edge_weight", a)
        ),
        "edge_attr": lambda a: arrays.check_floats("edge_attr", a),
        "edge_type": arrays.check_edge_type,
        "edge_split": lambda a: arrays.check_split("edge_split", a),
    }
    edges = {
        name: check(arrays.as_array(name, given[name], edge_index.shape[1], "edge"))
        for name, check in checks.items()
        if name in given
    }
    return Contents(num_nodes, edge_index[0], edge_index[1], nodes, edges, values, labels)


def _count_nodes(edge_index: np.ndarray, stated: Any, lengths: dict[str, int]) -> int:
    low, high = (int(edge_index.min()), int(edge_index.max())) if edge_index.size else (0, -1)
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
        if num_nodes > max(_MAX_BARE_NODES, 16 * edge_index.size):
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


def _unpack_data(data: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The edges of a PyG `Data`, and `given` with its gaps filled from there."""
    if hasattr(data, "to_homogeneous"):
        raise HalographError("A HeteroData is not supported. Pass data.to_homogeneous().")
    if "edge_index" not in data:
        raise HalographError("The Data has no edge_index. Set it, to [2, 0] if there are no edges.")
    given = {name: data[name] for name in _DATA_FIELDS if name in data} | given
    masks = {name: arrays.as_array(name, data[name]) for name in MASKS if name in data}
    if masks and "split" not in given:
        for name, mask in masks.items():
            if mask.dtype != bool or mask.shape != (len(next(iter(masks.values()))),):
                raise HalographError(
                    f"{name} must be booleans [num_nodes], not {mask.dtype} {list(mask.shape)}. "
                    "Choose one split, or pass `split`."
                )
        given["split"] = split_from_masks(masks, lambda node: f"Node {node}")
    return data.edge_index, given
