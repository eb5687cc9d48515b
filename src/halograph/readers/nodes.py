"""Node tables: ids, features, labels and the split."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from halograph.errors import HalographError
from halograph.readers import columns
from halograph.readers.columns import Column
from halograph.readers.feature_columns import choose_features, encode, settle
from halograph.readers.features import HOLDS_SPLIT, Encoding, Gaps
from halograph.readers.id_map import IdMap
from halograph.readers.labels import NodeLabels, blank_to_null, read_labels
from halograph.readers.names import list_names
from halograph.readers.node_ids import choose_id, number_nodes
from halograph.readers.node_rows import NodeRows
from halograph.readers.options import ImportOptions
from halograph.readers.splits import TRAIN, SplitColumns, find_split, split_files
from halograph.readers.table import Table

_SPLIT = {"split"}
_TOTAL = r"(?i)(grand )?totals?:?"


@dataclass(frozen=True)
class Nodes:
    ids: pa.Array  # [N]
    x: Iterator[np.ndarray]  # float32 [n, F] each, read when asked for
    labels: NodeLabels | None
    split: np.ndarray | None  # int8 [N]
    columns: dict[str, str]  # The column of each role.
    encodings: list[Encoding]  # In their order in `x`.
    gaps: Gaps  # Known once `x` has been read.
    decimal_commas: bool  # Whether the table has shown any.
    notes: list[str]


def read_nodes(
    options: ImportOptions,
    id_map: IdMap,
    check_room: Callable[[int], None],
    encodings: list[Encoding] | None = None,
) -> Nodes:
    """Number the nodes in the order of the rows. Given `encodings`, those are the features.

    `check_room` is called as `id_map` grows, with the other bytes that are held.
    """
    rows = NodeRows(options)
    first = next(iter(rows))
    roles = _choose_columns(first, options)
    given = _find_split(first, options, roles)
    roles |= given.roles if given else {}
    by_file = {} if given or options.split == "" else split_files(options.nodes, "--split")
    surveys, left_out = choose_features(first, options, set(roles.values()), encodings)
    # A table such as BlogCatalog's has a row for each of a node's labels.
    is_pairs = options.label_kind == "multilabel" and len(first.names) == 2
    numbers, labels, splits, known, commas = [], [], [], None, False
    notes: dict[str, None] = {}
    for table in rows:
        notes |= dict.fromkeys(table.notes_given(options.decimal))
        numbers.append(number_nodes(table, roles, id_map, None if is_pairs else rows))
        commas = commas or table.decimal_commas
        if given:
            splits.append(given.read(table))
        elif by_file:
            splits.append(np.full(len(table.data), by_file[table.path], np.int8))
        if name := roles.get("label"):
            is_listed = options.label_kind in ("class", "multilabel")
            labels.append(table.data[name] if is_listed else table.pointed(name, options.decimal))
            known = blank_to_null(labels[-1], options.unlabelled, table.from_text)
        for survey in surveys:
            column, where = table.pointed(survey.name, options.decimal), table.where(survey.name)
            survey.add(column, where, known)
        check_room(sum(column.nbytes for column in labels))
    if re.fullmatch(_TOTAL, last := str(table.data[roles["id"]][-1])):
        notes[f"The last node is {last!r}. If that row is a sum of the others, remove it."] = None

    found = None
    if name := roles.get("label"):
        column = _join(labels, first, name)
        if is_pairs and len(column) > len(id_map):
            column = _by_node(column, np.concatenate(numbers))
        found = read_labels(
            column,
            lambda row: f"{rows.place(row)}, column {name!r}",
            check_room,
            kind=options.label_kind,
            unlabelled=options.unlabelled,
            from_text=first.from_text,
        )
        notes |= {found.note: None} if found.note else {}
    if encodings is None:
        encodings = settle(surveys, options, left_out, notes)
    said = [f"Node columns left out: {list_names(n)} ({why})." for why, n in left_out.items()]
    split = np.concatenate(splits) if splits else None
    if split is not None and len(split) > len(id_map):
        split = _split_by_node(split, np.concatenate(numbers), len(id_map))
    if given and split is not None:
        given.check(TRAIN in split, options.nodes_name)
    elif split is None and options.split is None and HOLDS_SPLIT in left_out:
        raise HalographError(  # Its first rows were empty.
            f"{options.nodes_name}: the column {left_out[HOLDS_SPLIT][0]!r} holds a split. "
            "Use it with --split, or have one drawn with --split ''."
        )
    x = encode(rows, encodings, options, gaps := Gaps())
    return Nodes(id_map.ids(), x, found, split, roles, encodings, gaps, commas, [*said, *notes])


def _join(parts: list[Column], first: Table, name: str) -> Column:
    # A column of nothing but nulls has whatever type its writer fell back on.
    tables = [pa.table({name: pa.nulls(len(c)) if c.null_count == len(c) else c}) for c in parts]
    try:
        return columns.plain_type(pa.concat_tables(tables, promote_options="permissive")[name])
    except pa.ArrowException as error:
        raise HalographError(
            f"The rows of {first.path} and those after it disagree about a column's type: {error}"
        ) from None


def _split_by_node(split: np.ndarray, numbers: np.ndarray, count: int) -> np.ndarray:
    """A node with several rows takes the most held-out of their parts."""
    parts = np.full(count, -1, np.int8)
    np.maximum.at(parts, numbers, split)
    return parts


def _by_node(labels: Column, numbers: np.ndarray) -> Column:
    offsets = np.append(0, np.cumsum(np.bincount(numbers)))
    items = labels.take(np.argsort(numbers, kind="stable")).combine_chunks()
    return pa.LargeListArray.from_arrays(offsets, items)


def _choose_columns(table: Table, options: ImportOptions) -> dict[str, str]:
    roles = choose_id(table, options)
    id_column = roles["id"]
    if options.label:
        roles["label"] = table.require(options.label, "--label")
        if roles["label"] == id_column:
            raise HalographError(
                f"{table.path}: {id_column!r} cannot be both the id and the label. "
                "Choose the id column with --id."
            )
    return roles


def _find_split(table: Table, options: ImportOptions, roles: dict[str, str]) -> SplitColumns | None:
    chosen = table.find(_SPLIT, "--split", None) if options.split is None else options.split
    if chosen == roles.get("label") and options.split is None:
        chosen = None
    features = {name.strip() for name in (options.features or "").split(",")}
    taken = set(roles.values()) | (features if chosen is None else set())
    return find_split(table, "--split", chosen, taken)
