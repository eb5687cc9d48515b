"""Edge tables: which line is a header, and which columns are the ends and the weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError
from halograph.readers.columns import NUMBER, Where, looks_numeric, matches, to_numbers
from halograph.readers.files import read_parts
from halograph.readers.ids import as_integers, check_spelling, join_ids, to_ids
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table, list_names, place_in_parts, plain_name


def _spellings(*stems: str) -> set[str]:
    return {stem + ending for stem in stems for ending in ("", "id", "node", "nodeid")}


_SOURCE = _spellings("source", "src", "from") | {"startid", "node1", "id1", "head"}
_TARGET = _spellings("target", "dst", "dest", "destination", "tgt", "to")
_TARGET |= {"endid", "node2", "id2", "tail"}
_WEIGHT = {"weight", "weights", "edgeweight"}
_INDEX = {"", "index", "indexlevel0", "unnamed0"}
_HEADER_SAMPLE = 1_000


@dataclass(frozen=True)
class Edges:
    source: pa.ChunkedArray  # [E] ids
    target: pa.ChunkedArray  # [E]
    weight: np.ndarray | None  # float32 [E]
    types: pa.ChunkedArray | None  # [E], as written
    where: Where
    columns: dict[str, str]  # The column of each role.
    notes: list[str]
    split: np.ndarray | None = None  # int8 [E]


def read_edges(path: Path, options: ImportOptions, node_ids: pa.Array | None) -> Edges:
    """Read a file or a folder of parts. `node_ids` help to tell a header from an edge."""
    parts: list[Table] = []
    for table in read_parts(path, skip=options.nodes):
        if table.data.num_columns < 2:
            raise HalographError(
                f"{table.path} has one column, but an edge needs a source and a target. "
                "Separate them with a comma, a tab or blanks."
            )
        if not table.named:
            table = _name_columns(table, options, node_ids, parts[0] if parts else None)
        if parts and set(table.names) != set(parts[0].names):
            raise HalographError(
                f"{table.path} has the columns {list_names(table.names)}, but {parts[0].path} has "
                f"{list_names(parts[0].names)}. A folder must hold parts of one table: "
                "name the edge file itself, and give a node table with --nodes."
            )
        parts.append(table)
    if not parts:
        return Edges(join_ids([]), join_ids([]), None, None, place_in_parts(parts), {}, [])

    columns = _choose_columns(parts[0], options)
    sources, targets, weights, types = [], [], [], []
    for table in parts:
        if len(table.data) == 0:
            continue
        source, target = (read_end(table, columns[role]) for role in ("source", "target"))
        check_spelling(source, target, table.where(columns["source"]))
        check_spelling(target, source, table.where(columns["target"]))
        sources.append(source)
        targets.append(target)
        if name := columns.get("weight"):
            weights.append(to_numbers(table.data[name], table.where(name)))
        if name := columns.get("edge_type"):
            types.append(as_integers(to_ids(table.data[name], table.where(name), "type")))
    weight = np.concatenate(weights) if weights else None
    notes = _notes(parts[0], columns, options)
    return Edges(
        join_ids(sources),
        join_ids(targets),
        weight,
        join_ids(types) if types else None,
        place_in_parts(parts),
        columns,
        notes,
    )


def _name_columns(
    table: Table, options: ImportOptions, node_ids: pa.Array | None, first_part: Table | None
) -> Table:
    row = table.row(0)
    header = options.header
    if header is None and _names_ends(row, options):
        header = True
    elif header is None and first_part:
        # Any other header marks another table, such as the nodes', which is then refused.
        repeated = first_part.named and row == first_part.names
        header = repeated or plain_name(row[0]) == "id" or bool(_guess_header(table, node_ids))
    elif header is None and _names_ends(table.commented_names, options):
        header = False
    elif header is None:
        header = _guess_header(table, node_ids)
    if header is None:
        raise HalographError(
            f"{table.place(0)}: {list_names(row)} could be column names or an edge. "
            "Say which with --header or --no-header, or if it is a title, start it with '# '."
        )

    if header:
        return table.with_header()
    if _names_ends(table.commented_names, options):
        return table.with_names(table.commented_names)
    if first_part and first_part.named and len(row) == len(first_part.names):
        return table.with_names(first_part.names)
    return table


def _names_ends(row: Sequence[str], options: ImportOptions) -> bool:
    chosen = {name.lower() for name in (options.source, options.target) if name}
    if any(name.lower() in chosen and not name.isdigit() for name in row):
        return True
    names = {plain_name(name) for name in row}
    return bool(names & _SOURCE and names & _TARGET)


def _guess_header(table: Table, node_ids: pa.Array | None) -> bool | None:
    """Whether the values show the first row to be a header; None if they show nothing."""
    row = table.row(0)
    numeric = [matches(column[:_HEADER_SAMPLE], NUMBER) for column in table.data.columns]
    # pandas' header for unnamed columns, ",0,1", is all numbers after its empty first name.
    if row[0] and numeric[0][0] and numeric[1][0]:
        return False
    words = [not column[0] for column in numeric if len(column) > 1 and column[1:].all()]
    if words and (all(words) or not row[0]):
        return True
    if not any(words):
        ends = [column[1:] for column in table.data.columns[:2]]
        ids = ends if node_ids is None else [*ends, node_ids.cast(pa.large_string())]
        if any(pc.index(column, value).as_py() >= 0 for column in ids for value in row[:2]):
            return False
    return None


def _choose_columns(table: Table, options: ImportOptions) -> dict[str, str]:
    source = table.find(_SOURCE, "--source", options.source)
    target = table.find(_TARGET, "--target", options.target)
    weight = table.find(_WEIGHT, "--weight", options.weight)
    edge_type = table.find((), "--edge-type", options.edge_type)
    if source is None or target is None:
        taken = (source, target, weight, edge_type)
        free = [n for n in table.names if n not in taken and plain_name(n) not in _INDEX]
        # By custom the ends come first, but in triples the second column is a relation.
        in_order = not table.named and (
            all(looks_numeric(table.data[name][:_HEADER_SAMPLE]) for name in free[:2])
            or all(looks_numeric(table.data[name][:_HEADER_SAMPLE]) for name in free[2:3])
        )
        missing = (source is None) + (target is None)
        if len(free) < missing or (len(free) > missing and not in_order):
            raise HalographError(
                f"{table.path} has the columns {list_names(table.names)}. "
                "Name the two ends of an edge with --source and --target."
            )
        source = free.pop(0) if source is None else source
        target = free.pop(0) if target is None else target
    if source == target:
        raise HalographError(f"--source and --target are both the column {source!r}.")
    if edge_type is not None and edge_type in (source, target, options.weight):
        raise HalographError(f"--edge-type {edge_type!r} is a column with another role.")
    weight = None if weight == edge_type else weight
    roles = {"source": source, "target": target, "weight": weight, "edge_type": edge_type}
    return {role: name for role, name in roles.items() if name is not None}


def read_end(table: Table, name: str) -> pa.ChunkedArray:
    ids = to_ids(table.data[name], table.where(name))
    if table.lines is None:
        return ids
    ids = as_integers(ids)
    if pa.types.is_integer(ids.type):
        return ids
    # A repeated header, a stray quote or a trailing comment would add nodes that nobody meant.
    row = pc.index(ids, name).as_py() if table.named else -1
    if row >= 0 and table.row(row) == table.names:
        raise HalographError(f"{table.place(row)} repeats the header. Remove that line.")
    if (stray := matches(ids, r"(?s).*\n.*|\d+\s+#.*")).any():
        row = int(stray.argmax())
        raise HalographError(
            f"{table.where(name)(row)}: the id {ids[row].as_py()[:60]!r} holds a line break or a "
            "comment. Close its quotes, or give the comment a line of its own."
        )
    return ids


def _notes(table: Table, columns: dict[str, str], options: ImportOptions) -> list[str]:
    notes = []
    if unused := [name for name in table.names if name not in columns.values()]:
        hint = "" if "weight" in columns else " Choose weights with --weight."
        notes.append(f"Edge columns left out: {list_names(unused)}.{hint}")
    says = " ".join(table.comments).lower()
    if not options.undirected and ("undirected" in says or says.startswith("% sym")):
        notes.append("The file calls its graph undirected. Add --undirected for edges both ways.")
    return notes
