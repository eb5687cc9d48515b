"""Node tables: ids, features, labels and the split."""

import re
import unicodedata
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
from halograph.readers.labels import NodeLabels, blank_to_null, read_labels
from halograph.readers.names import list_names, plain_name
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table

_SPLIT = {"split"}
# Features that leak the answer give a fine score and a useless model.
_LABEL_LIKE = {"label", "labels", "class", "target", "y"}
_SPLIT_LIKE = re.compile(r"(split|fold)s?\d*|(is|in)?(train|val|valid|test)(masks?\d*)?")
_ID_LIKE = re.compile(
    r"(?i:(.*[\W_])?(id|idx)|node|vertex|index|__index_level_\d+__|unnamed: \d+|)|.*[a-z]I[dD]"
)
_TOTAL = r"(?i)(grand )?totals?:?"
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
    numbers, labels, splits, known = [], [], [], None
    notes: dict[str, None] = {}
    for table in rows:
        notes |= dict.fromkeys(table.notes_given(options.decimal))
        numbers.append(_number(table, roles["id"], id_map, None if is_pairs else rows))
        if (split := _read_split(table, roles)) is not None:
            splits.append(split)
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
        encodings = _settle(surveys, options, left_out, notes)
    said = [f"Node columns left out: {list_names(n)} ({why})." for why, n in left_out.items()]
    split = np.concatenate(splits) if splits else None
    x = _encode(rows, encodings, options)
    return Nodes(id_map.ids(), x, found, split, roles, encodings, [*said, *notes])


class _Rows:
    """The tables of all parts, none empty. Each pass reads the files again."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options

    def __iter__(self) -> Iterator[Table]:
        start = model = None
        for first, rest in read_parts(self._options.nodes, "nodes"):
            if not first.named:
                first = _name_part(first, model) if model else _name_columns(first, self._options)
            model = model or first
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
    asked = [name for name in (options.id, options.label) if name]
    asked = asked or [name.strip() for name in (options.features or "").split(",")]
    by_number = set(asked) <= {*table.names, "last"}
    has_numbers = any(re.fullmatch(columns.NUMBER, name) for name in row)
    if names.names_ids(row) or (options.header and by_number):
        return table.with_header()
    starts_with_number = bool(re.fullmatch(columns.NUMBER, row[0]))
    # As in pandas' ",0,1". But "ann,0" is a row.
    is_counting = row[1:] in (table.names[:-1], ["0", *table.names[:-2]]) and not starts_with_number
    is_header = not row[0] or (is_counting and len(row) > 2)
    if by_number and (options.header is False or (has_numbers and not is_header)):
        return table
    if starts_with_number:
        raise HalographError(
            f"{table.place(0)}: a node table starts with a header, not with {list_names(row, 4)}. "
            "Add one, such as id,label, or name a column by its number, as in --label 3 or "
            "--label last."
        )
    return table.with_header()


def _name_part(table: Table, model: Table) -> Table:
    """A later part may lack the header."""
    row = table.row(0)
    if names.names_ids(table.commented_names):
        return table.with_names(table.commented_names)
    words = {name for name in model.names if name and not re.fullmatch(columns.NUMBER, name)}
    is_named = row == model.names or words & set(row) or len(row) != len(model.names)
    if (model.named and is_named) or names.names_ids(row) or names.names_ends(row):
        return table.with_header()
    return table.with_names(model.names) if model.named else table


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
    encodings, gaps, telling = [], [], []
    for survey in surveys:
        if isinstance(encoding := survey.encoding(options.scale), Encoding):
            encodings.append(encoding)
            gaps += [survey] * bool(survey.gaps)
            if encoding.kind == "categories" and (alike := _spelt_alike(encoding.values)):
                notes[f"In {survey.name!r}, {list_names(alike)} are separate categories."] = None
            telling += [survey.name] * survey.gives_label_away()
        elif options.features is None:
            left_out.setdefault(encoding, []).append(survey.name)
        else:
            raise HalographError(
                f"{options.nodes_name}, column {survey.name!r} has {encoding}. Take it out of "
                "--features."
            )
    if telling:
        notes[f"Features that give the label away: {list_names(telling)}; see --features."] = None
    if gaps:
        count, where = sum(each.gaps for each in gaps), list_names([each.name for each in gaps])
        notes[f"Gaps filled with the mean, or with no category: {count:,}, in {where}."] = None
    return encodings


def _spelt_alike(values: list[str]) -> list[str]:
    """The first two that differ only in letter case, Unicode form or a final point."""
    seen: dict[str, str] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
        if seen.setdefault(plain, value) != value:
            return [seen[plain], value]
    return []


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
