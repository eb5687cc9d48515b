"""Edge tables: which line is a header, and which columns are the ends and the weight."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError
from halograph.readers import names
from halograph.readers.columns import (
    NUMBER,
    Column,
    Where,
    holds_any,
    is_text,
    looks_numeric,
    matches,
    to_numbers,
)
from halograph.readers.files import read_parts
from halograph.readers.ids import as_integers, check_declared, check_spelling, prefixed, to_ids
from halograph.readers.names import list_names, plain_name
from halograph.readers.options import ImportOptions
from halograph.readers.splits import SplitColumns, find_split, split_files
from halograph.readers.table import Table

_INDEX = {"", "index", "indexlevel0", "unnamed0"}
_HEADER_SAMPLE = 1_000
_SPLIT = "--edge-split"

IsNode = Callable[[str], bool]


class Edges(NamedTuple):
    """A batch of them."""

    source: Column  # [e] ids
    target: Column
    where: Where
    weight: np.ndarray | None = None  # float32 [e]
    types: Column | None = None  # As written.
    split: np.ndarray | None = None  # int8 [e]


@dataclass
class Findings:
    """What a reader of edges has learnt by the time it is done."""

    columns: dict[str, str] = field(default_factory=dict)  # The column of each role.
    notes: dict[str, None] = field(default_factory=dict)
    split: SplitColumns | None = None
    undirected: bool = False
    decimal_commas: bool = False
    declared: Iterator[Column] = field(default_factory=lambda: iter(()))  # Ids, with edges or not.

    @property
    def roles(self) -> dict[str, str]:
        """`columns`, and those of the split."""
        roles = self.split.roles if self.split else {}
        return self.columns | {f"edge_{role}": name for role, name in roles.items()}

    def note(self, *notes: str) -> None:
        self.notes |= dict.fromkeys(notes)


def read_edges(
    path: Any, options: ImportOptions, found: Findings, is_node: IsNode
) -> Iterator[Edges]:
    """Read a table or its parts. `is_node` helps to tell a header from an edge."""
    first_part, count, dialect = None, 0, _Dialect([])
    by_file = split_files(path, _SPLIT, options.nodes) if options.edge_split is None else {}
    files = (
        (*tables, part)
        for source, part in by_file.items() or [(path, None)]
        for tables in read_parts(source, "edges", skip=options.nodes)
    )
    for first, rest, part in files:
        if first.data.num_columns < 2:
            raise HalographError(
                f"{first.path} has one column, but an edge needs a source and a target. "
                "Separate them with a comma, a tab or blanks."
            )
        if not first.named:
            first = _name_columns(first, options, is_node, first_part)
        if first_part is None:
            first_part, dialect = first, _Dialect(first.comments)
            found.columns = _choose_columns(first, options, dialect)
            if not by_file:
                found.split = find_split(first, _SPLIT, options.edge_split, found.columns.values())
            found.undirected = dialect.undirected
            found.note(*_notes(first, found, options, dialect))
            check_declared(first.path, dialect.nodes or 0)
        elif set(first.names) != set(first_part.names):
            raise HalographError(
                f"{first.path} has the columns {list_names(first.names)}, but {first_part.path} "
                f"has {list_names(first_part.names)}. A folder must hold parts of one table: "
                "name the edge file itself, and give a node table with --nodes."
            )
        for table in first.followed_by(rest):
            found.note(*table.notes_given(options.decimal))
            if len(table.data):
                count += len(table.data)
                found.decimal_commas |= table.decimal_commas
                edges = _edges_of(table, found.columns, options, dialect)
                yield edges._replace(split=split_of(table, found.split, part))
    # An undirected graph's edges may be declared once or twice.
    if dialect.edges is not None and count < dialect.edges != 2 * count:
        raise HalographError(
            f"{path} declares {dialect.edges:,} edges, but has {count:,}, so it is cut short. "
            "Copy it again, or if it is meant to be a sample, remove the comment with the count."
        )
    if dialect.edges is not None and dialect.edges not in (count, count / 2):
        found.note(f"The file declares {dialect.edges:,} edges, but has {count:,}. Is it whole?")


def split_of(table: Table, columns: SplitColumns | None, part: int | None) -> np.ndarray | None:
    """int8 [rows], by the table's own columns, or else by the `part` that its file is named for."""
    if columns is not None:
        return columns.read(table)
    return None if part is None else np.full(len(table.data), part, np.int8)


class _Dialect:
    """What the comments of SNAP and KONECT say."""

    def __init__(self, comments: Sequence[str]) -> None:
        says = "\n".join(comments).lower()
        konect = re.match(r"%\s*(sym|asym|bip)\s+(\w+)(?:\s*%\s*(\d{1,30}) +(\d{1,30}) )?", says)
        snap = re.search(r"nodes: (\d{1,30})\s+edges: (\d{1,30})", says)
        self.undirected = bool(konect and konect[1] == "sym")
        self.bipartite = bool(konect and konect[1] == "bip")
        self.weighted = bool(konect and re.fullmatch(r"(multi|pos)*(weighted|signed)", konect[2]))
        self.is_called_undirected = "undirected" in says
        counts = snap.groups() if snap else (konect[4], konect[3]) if konect else (None, None)
        self.nodes, self.edges = (None if count is None else int(count) for count in counts)


def _edges_of(
    table: Table, columns: dict[str, str], options: ImportOptions, dialect: _Dialect
) -> Edges:
    source, target = (read_end(table, columns[role]) for role in ("source", "target"))
    check_spelling(source, target, table.where(columns["source"]))
    check_spelling(target, source, table.where(columns["target"]))
    if dialect.bipartite:
        source, target = prefixed("left ", source), prefixed("right ", target)
    weight = types = None
    if name := columns.get("weight"):
        weight = to_numbers(table.pointed(name, options.decimal), table.where(name))
    if name := columns.get("edge_type"):
        types = as_integers(to_ids(table.data[name], table.where(name), "type"))
    return Edges(source, target, table.place, weight, types)


def _name_columns(
    table: Table, options: ImportOptions, is_node: IsNode, first_part: Table | None
) -> Table:
    row = table.row(0)
    header = options.header
    if header is None and _names_ends(row, options):
        header = True
    elif header is None and first_part:
        # Any other header marks another table, such as the nodes', which is then refused.
        repeated = first_part.named and row == first_part.names
        header = repeated or plain_name(row[0]) == "id" or bool(_guess_header(table, is_node))
    elif header is None and _names_ends(table.commented_names, options):
        header = False
    elif header is None:
        header = _guess_header(table, is_node)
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
    return names.names_ends(row)


def _guess_header(table: Table, is_node: IsNode) -> bool | None:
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
        recurs = any(pc.index(column, value).as_py() >= 0 for column in ends for value in row[:2])
        if recurs or any(map(is_node, row[:2])):
            return False
    return None


def _choose_columns(table: Table, options: ImportOptions, dialect: _Dialect) -> dict[str, str]:
    source = table.find(names.SOURCE, "--source", options.source)
    target = table.find(names.TARGET, "--target", options.target)
    weight = table.find(names.WEIGHT, "--weight", options.weight)
    if dialect.weighted and options.weight is None and "3" in table.names:
        weight = "3"
    edge_type = table.find((), "--edge-type", options.edge_type)
    if source is None or target is None:
        taken = [name for name in (source, target, weight, edge_type) if name]
        split = find_split(table, _SPLIT, options.edge_split, taken)
        taken += split.roles.values() if split else []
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
                "Name the two ends of an edge with --source and --target, or add --triples."
            )
        source = free.pop(0) if source is None else source
        target = free.pop(0) if target is None else target
    if source == target:
        raise HalographError(f"--source and --target are both the column {source!r}.")
    if names.id_space(source) != names.id_space(target):
        raise HalographError(
            f"{table.path}: {source!r} and {target!r} are ids of two kinds of node, which could "
            "clash. If no id is in both, take the kinds out of the header."
        )
    if edge_type is not None and edge_type in (source, target, options.weight):
        raise HalographError(f"--edge-type {edge_type!r} is a column with another role.")
    weight = None if weight == edge_type else weight
    roles = {"source": source, "target": target, "weight": weight, "edge_type": edge_type}
    return {role: name for role, name in roles.items() if name is not None}


def read_end(table: Table, name: str) -> pa.ChunkedArray:
    ids = to_ids(table.data[name], table.where(name))
    if not table.from_text:
        return ids
    ids = as_integers(ids)
    if pa.types.is_integer(ids.type):
        return ids
    # A repeated header, a stray quote or a trailing comment would add nodes that nobody meant.
    row = pc.index(ids, name).as_py() if table.named else -1
    if row >= 0 and table.row(row) == table.names:
        raise HalographError(f"{table.place(row)} repeats the header. Remove that line.")
    if holds_any(ids, b"\n#") and (stray := matches(ids, r"(?s).*\n.*|\d+\s+#.*")).any():
        row = int(stray.argmax())
        raise HalographError(
            f"{table.where(name)(row)}: the id {ids[row].as_py()[:60]!r} holds a line break or a "
            "comment. Close its quotes, or give the comment a line of its own."
        )
    return ids


def _notes(table: Table, found: Findings, options: ImportOptions, dialect: _Dialect) -> list[str]:
    notes, columns = [], found.roles
    if unused := [name for name in table.names if name not in columns.values()]:
        hint = "" if "weight" in columns else " Choose weights with --weight."
        notes.append(f"Edge columns left out: {list_names(unused)}.{hint}")
    if dialect.bipartite:
        notes.append("The graph is bipartite, so its nodes are 'left 1', ... and 'right 1', ....")
    if dialect.undirected:
        notes.append("The file is marked 'sym', so it was read as with --undirected.")
    kinds = [table.data[name] for name in unused if plain_name(name) == "type"]  # Gephi's.
    says = any(is_text(kind) and matches(kind, "(?i)undirected").any() for kind in kinds)
    if not (options.undirected or dialect.undirected) and (says or dialect.is_called_undirected):
        notes.append("The file calls its graph undirected. Add --undirected for edges both ways.")
    return notes
