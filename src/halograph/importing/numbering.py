"""From tables with the user's ids to numbered nodes and edges."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from halograph.base.errors import HalographError
from halograph.importing.columns.encodings import Encoding
from halograph.importing.contents import Contents, EdgeRows, NodeRows
from halograph.importing.edges.numbered import EdgeFile, NodeIds
from halograph.importing.nodes.reading import Nodes, read_nodes
from halograph.importing.options import ImportOptions
from halograph.importing.scratch import Scratch, pieces
from halograph.importing.tables.table import Source
from halograph.importing.tables.times import fitted_before
from halograph.importing.union import unite
from halograph.store.labels import Labels

_NODE_OPTIONS = ("label", "label_kind", "unlabelled", "features", "column", "split", "id", "scale")


class Numbering:
    """Of one set of nodes and one of edges. Given `encodings`, those are the features."""

    def __init__(
        self,
        edges: Source,
        options: ImportOptions,
        scratch: Scratch,
        encodings: list[Encoding] | None,
        valid_from: str | None = None,
    ) -> None:
        of_nodes = options.without_time()[0]
        if options.nodes is None and (
            flags := of_nodes.given(*_NODE_OPTIONS, "unknown_nodes", "nodes_of")
        ):
            raise HalographError(f"{flags[0]} needs a node table. Give one with --nodes.")
        if not options.label and (flags := options.given("label_kind", "unlabelled")):
            raise HalographError(f"{flags[0]} needs a label column. Choose one with --label.")
        if options.time and (flags := options.given("edge_type", "triples")):
            raise HalographError(
                f"--time takes one kind of edge, and so no {flags[0]}. Give each kind a table and "
                "a section in a schema."
            )
        self._options, self._scratch, self._ids, self._nodes = options, scratch, NodeIds(), None
        self._edges = EdgeFile(edges, options, (self._ids, self._ids), self._check_room)
        self._found, self.where = self._edges.found, self._edges.where
        if options.nodes is not None:
            self._nodes = self._edges.nodes = read_nodes(
                of_nodes, self._ids.map, self._check_room, encodings, self._edges.first_ids
            )
            self._ids.listed = self._nodes.ids
            self._ids.place = f"column {self._nodes.columns['id']!r} of {options.nodes_name}"
        self._time = self._edges.find_time() if options.time else None
        self._before = fitted_before(valid_from, self._time and self._time.kind)

    def contents(self) -> Contents:
        """With times, they are an array of the edges, and `as_timed` is yet to be applied."""
        time = self._time
        arrays = self._edges.arrays({"time": time.read} if time else {}, self._scratch)
        if not len(self._ids.map) or (self._options.time and time is None):
            raise HalographError(f"{self._edges.name} has no edges.")
        ids = self._ids.finish([(arrays, "source"), (arrays, "target")], self._scratch)
        values = {"ids": ids}
        if self._edges.type_values is not None:
            values["type_values"] = self._edges.type_values
        origin: dict[str, Any] = {
            "edge_columns": self._found.roles,
            "id_prefixes": [*self._found.kinds.prefixes],
            "options": self._remembered(),
            "notes": [*self._found.notes],
        }
        origin |= {"undirected": True} if self._found.undirected else {}
        if time:
            origin |= {"time_kind": time.kind, "fitted_before": self._before}
            origin["options"]["column"] = [f"{time.name}={time.told}"]
        source, target = arrays.pop("source"), arrays.pop("target")
        contents = Contents(len(ids), source, target, {}, arrays, values, None, origin)
        return self._with_nodes(contents, self._nodes) if self._nodes else contents

    def _remembered(self) -> dict[str, Any]:
        """The options that a newer graph's files need too, and that no column's name records."""
        options, columns, kinds = self._options, self._found.columns, self._found.kinds
        commas = self._found.decimal_commas or (self._nodes and self._nodes.decimal_commas)
        return {
            "header": options.header,
            "encoding": options.encoding,
            "decimal": options.decimal or ("," if commas else None),
            "unknown_nodes": options.unknown_nodes,
            "triples": options.triples,
            "edge_split": "" if options.edge_split == "" else None,  # New edges need no split.
            "edge_exists": columns.get("edge_exists", options.edge_exists),
            "graph_id": columns.get("graph_id", options.graph_id),
            "bipartite": (any(kinds.prefixes) and not options.triples) or options.bipartite,
            "nodes_of": None
            if kinds.listed is None
            else columns[("source", "target")[kinds.listed]],
            "adjacency": options.adjacency,
        }

    def _check_room(self, other_bytes: int = 0) -> None:
        self._scratch.reserve(len(self._ids.map), self._ids.map.id_bytes, other_bytes)

    def _with_nodes(self, contents: Contents, nodes: Nodes) -> Contents:
        added, notes = contents.num_nodes - len(nodes.ids), contents.origin["notes"] + nodes.notes
        notes += [f"Nodes added from the edges, with zeros for features: {added:,}."] * bool(added)

        def padded(array: np.ndarray, value: float) -> np.ndarray:
            return np.concatenate([array, np.full((added, *array.shape[1:]), value, array.dtype)])

        arrays, values, labels = {}, dict(contents.values), None
        if width := sum(encoding.width for encoding in nodes.encodings):
            self._scratch.check_disk("The features", 4 * width * contents.num_nodes)
            zeros = pieces(np.broadcast_to(np.float32(0), (added, width)))
            arrays["x"] = self._scratch.keep(chain(nodes.x, (part for (part,) in zeros)))
        if nodes.split is not None:
            arrays["split"] = padded(nodes.split, -1)
        if found := nodes.labels:
            arrays["y"] = padded(found.y, np.nan if found.kind == "regression" else -1)
            labels = Labels(found.kind, found.width)
            if found.values is not None:
                values["label_values"] = found.values
        origin = contents.origin | {
            "node_columns": nodes.columns,
            "feature_columns": {each.column: each.width for each in nodes.encodings},
            "encodings": [each.to_json() for each in nodes.encodings],
            "missing": dict(+nodes.gaps.missing),
            "unseen": dict(+nodes.gaps.unseen),
            "added_nodes": added,
            "notes": notes,
        }
        return replace(contents, nodes=arrays, values=values, labels=labels, origin=origin)


def as_timed(contents: Contents, scratch: Scratch) -> Contents:
    """A graph whose edges have the array "time", as a set of nodes and a set of edges."""
    nodes = NodeRows(
        name="node",
        count=contents.num_nodes,
        arrays=contents.nodes,
        values=contents.values,
        labels=contents.labels,
    )
    arrays = dict(contents.edges)
    edges = EdgeRows(
        name="edge",
        source_set="node",
        target_set="node",
        source=contents.source,
        target=contents.target,
        time=arrays.pop("time"),
        arrays=arrays,
    )
    origin = contents.origin
    of_nodes = {"node": {"node_columns": origin.get("node_columns", {})}}
    united = unite([nodes], [edges], origin["time_kind"], scratch)
    return replace(united, origin=origin | {"sets": of_nodes})
