"""Node tables: ids, features, labels and the split."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from halograph.errors import HalographError
from halograph.readers import columns
from halograph.readers.columns import Column, Where
from halograph.readers.files import read_parts
from halograph.readers.ids import as_integers, first_repeat, join_ids, to_ids
from halograph.readers.labels import NodeLabels, read_labels
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table, list_names, place_in_parts, plain_name

_ID = {"id", "nodeid"}
_SPLIT = {"split"}
# Features that leak the answer give a fine score and a useless model.
_LABEL_LIKE = {"label", "labels", "class", "target", "y"}
_SPLIT_LIKE = re.compile(r"split|fold|(is)?(train|val|valid|test)(mask)?")
_ID_LIKE = re.compile(
    r"(?i:(.*[\W_])?(id|idx)|index|__index_level_\d+__|unnamed: \d+|)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Nodes:
    ids: pa.Array  # [N]
    x: np.ndarray | None  # float32 [N, F]
    labels: NodeLabels | None
    split: np.ndarray | None  # int8 [N]
    columns: dict[str, str]  # The column of each role.
    features: dict[str, int]  # The width of each feature column, in their order in `x`.
    notes: list[str]


def read_nodes(path: Path, options: ImportOptions) -> Nodes:
    """Read a file or a folder of parts. Nodes are numbered in the order of the rows."""
    parts = [part if part.named else _name_columns(part) for part in read_parts(path)]
    parts = [part for part in parts if len(part.data)]
    if not parts:
        raise HalographError(f"{path} has no nodes. Give a header, and then a row for each node.")
    first, data, place = parts[0], _join(parts), place_in_parts(parts)
    from_text = first.lines is not None

    def where(name: str) -> Where:
        return lambda row: f"{place(row)}, column {name!r}"

    roles = _choose_columns(first, options)
    ids = to_ids(data[roles["id"]], where(roles["id"]))
    ids = join_ids([as_integers(ids) if from_text else ids]).combine_chunks()
    if repeat := first_repeat(ids):
        raise HalographError(
            f"{where(roles['id'])(repeat[1])}: the id {ids[repeat[0]].as_py()!r} is also at "
            f"{place(repeat[0])}. Give each node one row, or choose the id column with --id."
        )

    labels = split = None
    if name := roles.get("label"):
        kind, unlabelled = options.label_kind, options.unlabelled
        labels = read_labels(
            data[name], where(name), kind=kind, unlabelled=unlabelled, from_text=from_text
        )
    if name := roles.get("split"):
        split = columns.split_codes(data[name], where(name))
    elif masks := [name for name in columns.MASKS if name in roles]:
        flags = {name: columns.to_numbers(data[name], where(name)) != 0 for name in masks}
        split = columns.split_from_masks(flags, place)

    names, notes = _choose_features(first, data, options, set(roles.values()))
    blocks = {name: _read_feature(data[name], where(name)) for name in names}
    x = np.concatenate(list(blocks.values()), axis=1) if blocks else None
    widths = {name: block.shape[1] for name, block in blocks.items()}
    notes += [labels.note] if labels and labels.note else []
    return Nodes(ids, x, labels, split, roles, widths, notes)


def _name_columns(table: Table) -> Table:
    if {plain_name(name) for name in table.commented_names} & _ID:
        return table.with_names(table.commented_names)
    row = table.row(0)
    if re.fullmatch(columns.NUMBER, row[0]) and not {plain_name(name) for name in row} & _ID:
        raise HalographError(
            f"{table.place(0)}: a node table starts with a header, not with {list_names(row, 4)}. "
            "Add a line that names the columns, such as id,label."
        )
    return table.with_header()


def _join(parts: list[Table]) -> pa.Table:
    for part in parts[1:]:
        if set(part.names) != set(parts[0].names):
            raise HalographError(
                f"{part.path} has the columns {list_names(part.names)}, but {parts[0].path} has "
                f"{list_names(parts[0].names)}. Give every part the same header."
            )
    tables = [part.data for part in parts]
    # A part's column of nothing but nulls has whatever type its writer fell back on.
    for index, table in enumerate(tables if len(tables) > 1 else []):
        blanked = [pa.nulls(len(c)) if c.null_count == len(c) else c for c in table.columns]
        tables[index] = pa.table(blanked, names=table.column_names)
    try:
        joined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise HalographError(
            f"The parts in {parts[0].path.parent} disagree about a column's type: {error}"
        ) from None
    return pa.table([columns.plain_type(c) for c in joined.columns], names=joined.column_names)


def _choose_columns(table: Table, options: ImportOptions) -> dict[str, str]:
    id_column = table.find(_ID, "--id", options.id) or table.names[0]
    roles = {"id": id_column}
    if options.label:
        roles["label"] = table.require(options.label, "--label")
        if roles["label"] == id_column:
            raise HalographError(
                f"{table.path}: {id_column!r} cannot be both the id and the label. "
                "Choose the id column with --id."
            )
    if split := table.find(_SPLIT, "--split", options.split):
        roles["split"] = split
    elif options.split is None:
        roles |= {name: name for name in columns.MASKS if name in table.names}
    return roles


def _choose_features(
    table: Table, data: pa.Table, options: ImportOptions, taken: set[str]
) -> tuple[list[str], list[str]]:
    """The feature columns, and notes on those left out."""
    if options.features is not None:
        asked = [name.strip() for name in options.features.split(",") if name.strip()]
        names = [table.require(name, "--features") for name in asked]
        if clash := [name for name in names if name in taken]:
            raise HalographError(
                f"{clash[0]!r} holds the ids, the labels or the split. Take it out of --features."
            )
        return names, []

    names = []
    left_out: dict[str, list[str]] = {}
    for name in table.names:
        if name in taken:
            continue
        if plain_name(name) in _LABEL_LIKE:
            reason = "named like a label; see --label and --features"
        elif _ID_LIKE.fullmatch(name) or _SPLIT_LIKE.fullmatch(plain_name(name)):
            reason = "named like an id or a split; see --split and --features"
        elif not _holds_numbers(data[name]):
            reason = "not numbers"
        else:
            names.append(name)
            continue
        left_out.setdefault(reason, []).append(name)
    notes = [f"Node columns left out: {list_names(n)} ({why})." for why, n in left_out.items()]
    return names, notes


def _holds_numbers(column: Column) -> bool:
    column = columns.parse_lists(column)
    if columns.is_list(column):
        column, _, _ = columns.flatten(column, str)
    return len(column) > 0 and columns.looks_numeric(column)


def _read_feature(column: Column, where: Where) -> np.ndarray:
    """float32 [N, width]."""
    column = columns.parse_lists(column)
    try:
        if columns.is_list(column):
            return columns.to_matrix(column, where)
        return columns.to_numbers(column, where)[:, None]
    except HalographError as error:
        raise HalographError(f"{error} Or leave the column out, with --features.") from None
