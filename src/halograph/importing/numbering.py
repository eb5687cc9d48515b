"""From tables with the user's ids to numbered nodes and edges."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.base.indices import index_dtype
from halograph.importing.columns.encodings import Encoding
from halograph.importing.columns.splits import TRAIN
from halograph.importing.contents import Contents
from halograph.importing.edges.reading import Findings, read_edges
from halograph.importing.edges.triples import read_triples
from halograph.importing.nodes.id_column import EdgeIds
from halograph.importing.nodes.reading import Nodes, read_nodes
from halograph.importing.options import ImportOptions
from halograph.importing.readers.formats import format_of
from halograph.importing.readers.protocol import Edges, File
from halograph.importing.scratch import ArrayWriter, Scratch, pieces
from halograph.importing.tables.id_map import IdMap
from halograph.importing.tables.ids import are_among
from halograph.importing.tables.table import Source
from halograph.store.labels import Labels

_NODE_OPTIONS = ("label", "label_kind", "unlabelled", "features", "column", "split", "id", "scale")
_COLUMN_OPTIONS = ("source", "target", "edge_type", "edge_split", "triples", "adjacency")
_CHOICES = ("weight", "edge_exists", "graph_id", "bipartite")  # "" and False choose nothing.
_EDGE_SAMPLE = 1 << 14
_Kept = np.ndarray | slice  # Of a batch's rows.


class Numbering:
    """Given `encodings`, those are the features."""

    def __init__(
        self,
        edges: Source,
        options: ImportOptions,
        scratch: Scratch,
        encodings: list[Encoding] | None,
    ) -> None:
        if options.nodes is None and (
            flags := options.given(*_NODE_OPTIONS, "unknown_nodes", "nodes_of")
        ):
            raise HalographError(f"{flags[0]} needs a node table. Give one with --nodes.")
        if not options.label and (flags := options.given("label_kind", "unlabelled")):
            raise HalographError(f"{flags[0]} needs a label column. Choose one with --label.")
        self._edges, self._options, self._scratch = edges, options, scratch
        self._name = edges if isinstance(edges, Path) else "The table"
        self._ids, self._found, self._nodes = IdMap(), Findings(), None
        if options.nodes is not None:
            self._nodes = read_nodes(
                options, self._ids, self._check_room, encodings, self._edge_ids
            )
        self._listed, self._dropped = len(self._ids), 0
        self._adds = self._nodes is None or options.unknown_nodes == "add"

    def contents(self) -> Contents:
        index, types = index_dtype(self._scratch.most_nodes), IdMap()
        writers = {name: ArrayWriter(self._scratch) for name in ("source", "target")}
        for edges, ends, kept in self._numbered(self._found):
            self._found.note(*edges.notes)
            self._dropped += len(edges.source) - len(ends[0][kept])
            columns = {
                "source": ends[0].astype(index),
                "target": ends[1].astype(index),
                "edge_weight": edges.weight,
                "edge_split": edges.split,
                "edge_type": None if edges.types is None else types.numbers(edges.types, add=True),
            }
            for name, column in columns.items():
                if column is not None:
                    writers[name] = writers.get(name) or ArrayWriter(self._scratch)
                    writers[name].add(column[kept])
        arrays = {name: writer.finish(np.empty(0, index)) for name, writer in writers.items()}
        if not len(self._ids):
            raise HalographError(f"{self._name} has no edges.")

        # One stray word among the edges must not turn the listed ids into strings.
        is_listed = self._nodes is not None and len(self._ids) == self._listed
        values = {"ids": self._nodes.ids if self._nodes and is_listed else self._ids.ids()}
        if not is_listed:
            values["ids"] = self._sort(values["ids"], self._listed, arrays, "source", "target")
        if self._found.split and "edge_split" in arrays:
            trains = any(TRAIN in part for (part,) in pieces(arrays["edge_split"]))
            self._found.split.check(trains, self._name)
        if "edge_type" in arrays:
            values["type_values"] = self._sort(types.ids(), 0, arrays, "edge_type")
        if self._dropped:
            self._found.note(f"Edges dropped for naming unknown nodes: {self._dropped:,}.")
        origin: dict[str, Any] = {
            "edge_columns": self._found.roles,
            "id_prefixes": [*self._found.kinds.prefixes],
            "options": self._remembered(),
            "notes": [*self._found.notes],
        }
        origin |= {"undirected": True} if self._found.undirected else {}
        source, target = arrays.pop("source"), arrays.pop("target")
        contents = Contents(len(self._ids), source, target, {}, arrays, values, None, origin)
        return self._with_nodes(contents, self._nodes) if self._nodes else contents

    def where(self, edge: int) -> str:
        """An edge's place. No edge's is kept, so this reads the files again."""
        for edges, ends, kept in self._numbered(Findings()):
            if edge < len(rows := np.arange(len(ends[0]))[kept]):
                return edges.where(int(rows[edge]))
            edge -= len(rows)
        raise HalographError("The edges changed while they were read. Import them again.")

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

    def _edge_ids(self) -> EdgeIds:
        """The first ids as they are written, which show the column of ids in a node table."""
        found, options = Findings(), self._options
        if not options.triples:
            options = replace(options, bipartite=False, graph_id="", edge_exists="", nodes_of=None)
        for header in (options.header, True):  # Whether it is one may depend on the nodes.
            with suppress(HalographError, StopIteration):  # Reading them will say what is wrong.
                edges = next(
                    e for e in self._read(found, replace(options, header=header)) if len(e.source)
                )
                names = [found.columns.get(role, role) for role in ("source", "target")]
                return {names[end]: edges.ends[end][:_EDGE_SAMPLE] for end in (0, 1)}
        return {}

    def _read(self, found: Findings, options: ImportOptions) -> Iterator[Edges]:
        path = self._edges
        if isinstance(path, Path) and path.is_file() and (kind := format_of(path)).edges:
            chosen = [name for name in _CHOICES if getattr(options, name)]
            if flags := options.given(*_COLUMN_OPTIONS, *chosen):
                raise HalographError(
                    f"{path} is {kind.name}, with no columns. Leave out {flags[0]}."
                )
            batches = kind.edges(File(path))
            return (e._replace(weight=None) for e in batches) if options.weight == "" else batches
        if options.triples:
            return read_triples(path, options, found)
        return read_edges(path, options, found, self._is_listed, self._nodes)

    def _is_listed(self, word: str) -> bool:
        if self._nodes is None:
            return False
        return bool(are_among(self._nodes.ids, pa.array([word], pa.large_string())).any())

    def _numbered(self, found: Findings) -> Iterator[tuple[Edges, list[np.ndarray], _Kept]]:
        """Each batch, the numbers of its sources and targets, and the rows that are kept."""
        for edges in self._read(found, self._options):
            # Of two kinds of node, the node table has one, and the edges give the other.
            adds = [self._adds or found.kinds.listed == 1 - end for end in (0, 1)]
            ends = [self._ids.numbers(edges.ends[end], add=adds[end]) for end in (0, 1)]
            for ids in compress(edges.unlinked, adds):
                self._ids.numbers(ids, add=True)
            self._check_room()
            unknown = np.minimum(*ends) < 0
            if unknown.any() and self._options.unknown_nodes != "drop":
                assert self._nodes is not None
                row = int(unknown.argmax())
                stray = (edges.source if ends[0][row] < 0 else edges.target)[row].as_py()
                raise HalographError(
                    f"{edges.where(row)}: the node {stray!r} is not in column "
                    f"{self._nodes.columns['id']!r} of {self._options.nodes_name}. Check the ids "
                    "and --id, or choose --unknown-nodes drop or add."
                )
            yield edges, ends, ~unknown if unknown.any() else slice(None)

    def _check_room(self, other_bytes: int = 0) -> None:
        self._scratch.reserve(len(self._ids), self._ids.id_bytes, other_bytes)

    def _sort(
        self, ids: pa.Array, first: int, arrays: dict[str, np.ndarray], *names: str
    ) -> pa.Array:
        """`ids`, sorted from `first` on. The named arrays of their numbers follow suit."""
        order = np.append(
            np.arange(first), first + pc.sort_indices(ids[first:]).to_numpy().astype(np.int64)
        )
        number = np.empty(len(ids), arrays[names[0]].dtype)
        number[order] = np.arange(len(ids))
        for name in names:
            parts = (number[part] for (part,) in pieces(arrays[name]))
            arrays[name] = self._scratch.keep(parts, number[:0])
        return ids.take(order)

    def _with_nodes(self, contents: Contents, nodes: Nodes) -> Contents:
        added, notes = contents.num_nodes - self._listed, contents.origin["notes"] + nodes.notes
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
