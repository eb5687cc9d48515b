"""Node tables: ids, features, labels and the split."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from halograph.errors import HalographError
from halograph.readers import columns, names
from halograph.readers.columns import Column
from halograph.readers.features import Encoding, Survey
from halograph.readers.files import read_parts
from halograph.readers.id_map import IdMap
from halograph.readers.ids import as_integers, to_ids
from halograph.readers.labels import NodeLabels, read_labels
from halograph.readers.names import list_names, plain_name
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table

_SPLIT = {"split"}
# Features that leak the answer give a fine score and a useless model.
_LABEL_LIKE = {"label", "labels", "class", "target", "y"}
_SPLIT_LIKE = re.compile(r"split|fold|(is)?(train|val|valid|test)(mask)?")
_ID_LIKE = re.compile(
    r"(?i:(.*[\W_])?(id|idx)|index|__index_level_\d+__|unnamed: \d+|)|.*[a-z]I[dD]"
)
_ENCODED_VALUES = 1 << 22  # At a time.


@dataclass(frozen=True)
class Nodes:
    ids: pa.Array  # [N]
    x: Iterator[np.ndarray]  # float32 [n, F] each, read when asked for
    labels: NodeLabels | None
    split: np.ndarray | None  # int8 [N]
    columns: dict[str, str]  # The column of each role.
    encodings: list[Encoding]  # In their order in `x`.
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
    rows = _Rows(options)
    first = next(iter(rows))
    roles = _choose_columns(first, options)
    surveys, left_out = _choose_features(first, options, set(roles.values()), encodings)
    # A table such as BlogCatalog's has a row for each of a node's labels.
    is_pairs = options.label_kind == "multilabel" and len(first.names) == 2
    numbers, labels, splits, notes = [], [], [], {}
    for table in rows:
        notes |= dict.fromkeys(table.notes)
        numbers.append(_number(table, roles["id"], id_map, None if is_pairs else rows))
        splits.append(_read_split(table, roles))
        if name := roles.get("label"):
            is_listed = options.label_kind in ("class", "multilabel")
            labels.append(table.data[name] if is_listed else table.pointed(name, options.decimal))
        for survey in surveys:
            column, where = table.pointed(survey.name, options.decimal), table.where(survey.name)
            survey.add(column, where, labels[-1] if labels else None)
        check_room(sum(column.nbytes for column in labels))

    found = None
    if name := roles.get("label"):
        column = _join(labels, first, name)
        if is_pairs and len(column) > len(id_map):
            column = _by_node(column, np.concatenate(numbers))
        found = read_labels(
            column,
            lambda row: f"{rows.place(row)}, column {name!r}",
            kind=options.label_kind,
            unlabelled=options.unlabelled,
            from_text=first.from_text,
        )
        notes |= {found.note: None} if found.note else {}
    if encodings is None:
        encodings = _settle(surveys, options, left_out, notes)
    said = [f"Node columns left out: {list_names(n)} ({why})." for why, n in left_out.items()]
    split = None if splits[0] is None else np.concatenate(splits)  # type: ignore[arg-type]
    x = _encode(rows, encodings, options)
    return Nodes(id_map.ids(), x, found, split, roles, encodings, [*said, *notes])


class _Rows:
    """The tables of all parts, none empty. Each pass reads the files again."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options

    def __iter__(self) -> Iterator[Table]:
        start = None
        for first, rest in read_parts(self._options.nodes, "nodes"):
            first = first if first.named else _name_columns(first, self._options)
            for table in filter(lambda table: len(table.data), first.followed_by(rest)):
                start = start or table
                if set(table.names) != set(start.names):
                    raise HalographError(
                        f"{table.path} has the columns {list_names(table.names)}, but {start.path} "
                        f"has {list_names(start.names)}. Give every part the same header."
                    )
                yield table
        if start is None:
            raise HalographError(
                f"{self._options.nodes_name} has no nodes. Give a header, and then a row for each."
            )

    def place(self, row: int) -> str:
        for table in self:
            if row < len(table.data):
                break
            row -= len(table.data)
        return table.place(row)


def _name_columns(table: Table, options: ImportOptions) -> Table:
    if names.names_ids(table.commented_names):
        return table.with_names(table.commented_names)
    row = table.row(0)
    asked = [name for name in (options.id, options.label) if name] or [options.features or ""]
    by_number = all(re.fullmatch(r"[\d, ]+|last", name) for name in asked)
    has_numbers = any(re.fullmatch(columns.NUMBER, name) for name in row)
    if names.names_ids(row) or (options.header and by_number):
        return table.with_header()
    is_counting = row[-len(row) + 1 :] == [str(number) for number in range(len(row) - 1)]
    if by_number and (options.header is False or (has_numbers and not is_counting)):
        return table
    if re.fullmatch(columns.NUMBER, row[0]):
        raise HalographError(
            f"{table.place(0)}: a node table starts with a header, not with {list_names(row, 4)}. "
            "Add one, such as id,label, or name a column by its number, as in --label 3 or "
            "--label last."
        )
    return table.with_header()


def _number(table: Table, name: str, id_map: IdMap, rows: _Rows | None) -> np.ndarray:
    """Given the `rows` that it is among, no id may come twice."""
    ids, before = to_ids(table.data[name], table.where(name)), len(id_map)
    ids = as_integers(ids) if table.from_text else ids
    numbers = id_map.numbers(ids, add=True)
    if rows and (repeats := numbers != before + np.arange(len(ids))).any():
        row = int(repeats.argmax())
        raise HalographError(
            f"{table.where(name)(row)}: the id {ids[row].as_py()!r} is also at "
            f"{rows.place(numbers[row])}. Give each node one row, or choose the id column "
            "with --id."
        )
    return numbers


def _read_split(table: Table, roles: dict[str, str]) -> np.ndarray | None:
    if name := roles.get("split"):
        return columns.split_codes(table.data[name], table.where(name))
    masks = [name for name in columns.MASKS if name in roles]
    flags = {name: columns.to_numbers(table.data[name], table.where(name)) != 0 for name in masks}
    return columns.split_from_masks(flags, table.place) if masks else None


def _join(parts: list[Column], first: Table, name: str) -> Column:
    # A column of nothing but nulls has whatever type its writer fell back on.
    tables = [pa.table({name: pa.nulls(len(c)) if c.null_count == len(c) else c}) for c in parts]
    try:
        return columns.plain_type(pa.concat_tables(tables, promote_options="permissive")[name])
    except pa.ArrowException as error:
        raise HalographError(
            f"The rows of {first.path} and those after it disagree about a column's type: {error}"
        ) from None


def _by_node(labels: Column, numbers: np.ndarray) -> Column:
    offsets = np.append(0, np.cumsum(np.bincount(numbers)))
    items = labels.take(np.argsort(numbers, kind="stable")).combine_chunks()
    return pa.LargeListArray.from_arrays(offsets, items)


def _choose_columns(table: Table, options: ImportOptions) -> dict[str, str]:
    id_column = table.find(names.ID, "--id", options.id) or table.names[0]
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
    table: Table, options: ImportOptions, taken: set[str], encodings: list[Encoding] | None
) -> tuple[list[Survey], dict[str, list[str]]]:
    """The columns that may be features, and those left out, by the reason."""
    if encodings is not None:
        return [], {}
    if options.features is not None:
        asked = [name.strip() for name in options.features.split(",") if name.strip()]
        chosen = [table.require(name, "--features") for name in asked]
        if clash := [name for name in chosen if name in taken]:
            raise HalographError(
                f"{clash[0]!r} holds the ids, the labels or the split. Take it out of --features."
            )
        return [Survey(name, is_asked=True) for name in chosen], {}

    surveys = []
    left_out: dict[str, list[str]] = {}
    for name in (name for name in table.names if name not in taken):
        if plain_name(name) in _LABEL_LIKE:
            reason = "named like a label; see --label and --features"
        elif _ID_LIKE.fullmatch(names.without_type(name)) or _SPLIT_LIKE.fullmatch(
            plain_name(name)
        ):
            reason = "named like an id or a split; see --split and --features"
        else:
            surveys.append(Survey(name, is_asked=False))
            continue
        left_out.setdefault(reason, []).append(name)
    return surveys, left_out


def _settle(
    surveys: list[Survey], options: ImportOptions, left_out: dict[str, list[str]], notes: Any
) -> list[Encoding]:
    encodings, gaps = [], []
    for survey in surveys:
        if isinstance(encoding := survey.encoding(options.scale), Encoding):
            encodings.append(encoding)
            gaps += [survey] * bool(survey.gaps)
        elif options.features is None:
            left_out.setdefault(encoding, []).append(survey.name)
        else:
            raise HalographError(
                f"{options.nodes_name}, column {survey.name!r} has {encoding}. Take it out of "
                "--features."
            )
    if gaps:
        count, where = sum(each.gaps for each in gaps), list_names([each.name for each in gaps])
        notes[f"Gaps filled with the mean, or with no category: {count:,}, in {where}."] = None
    return encodings


def _encode(rows: _Rows, encodings: list[Encoding], options: ImportOptions) -> Iterator[np.ndarray]:
    step = max(1, _ENCODED_VALUES // max(1, sum(len(each.values) for each in encodings)))
    for table in rows if encodings else ():
        known = set(table.names)
        own = [
            e.column if e.column in known else table.require(e.column, "a feature")
            for e in encodings
        ]
        given = [table.pointed(name, options.decimal) for name in own]
        for start in range(0, len(table.data), step):
            parts = []
            for encoding, column in zip(encodings, given, strict=True):
                where = lambda row: table.where(encoding.column)(start + row)  # noqa: B023, E731
                parts.append(encoding.encode(column.slice(start, step), where))
            yield np.hstack(parts)
