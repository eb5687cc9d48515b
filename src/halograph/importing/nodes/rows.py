"""The rows of a node table, under its header and without a spreadsheet's row of totals."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.options import ImportOptions
from halograph.importing.readers.joining import read_parts
from halograph.importing.tables import dtypes, names
from halograph.importing.tables.names import list_names
from halograph.importing.tables.table import Table, with_first_rows

_TOTAL = (
    r"(?i)|(grand |overall )?(totals?|sum|all|mean|average|gesamt(ergebnis|summe)?|summe|"
    r"total général|totale|totaal|suma|итого|всего|合计|合計|总计)( \(.*\))?:?"
)
_ROUNDING = 5e-3


class NodeRows:
    """The tables of all parts, none empty. Each pass reads the files again."""

    def __init__(self, options: ImportOptions, *, may_be_empty: bool = False) -> None:
        self._options, self._may_be_empty = options, may_be_empty

    def __iter__(self) -> Iterator[Table]:
        start = None
        for table in filter(lambda table: len(table.data), self._named()):
            start = start or table
            if set(table.names) != set(start.names):
                raise HalographError(
                    f"{table.path} has the columns {list_names(table.names)}, but {start.path} "
                    f"has {list_names(start.names)}. Give every part the same header."
                )
            yield table
        if start is None and not self._may_be_empty:
            self._refuse_empty()

    def header(self) -> Table:
        """The first table that has rows, or else an empty one with the columns."""
        first = None
        for table in self._named():
            if len(table.data):
                return table
            first = first or table
        return first or self._refuse_empty()

    def _named(self) -> Iterator[Table]:
        model = None
        parts = read_parts(self._options.nodes, "nodes", encoding=self._options.encoding)
        for first, rest in with_first_rows(parts):
            if not first.named and names.names_ids(first.commented_names):
                first = first.with_names(first.commented_names)
            elif not first.named:
                first = _name_part(first, model) if model else _name_columns(first, self._options)
            model = model or first
            yield from first.followed_by(rest)

    def _refuse_empty(self) -> NoReturn:
        raise HalographError(
            f"{self._options.nodes_name} has no nodes. Give a header, and then a row for each."
        )

    def place(self, row: int) -> str:
        for table in self:
            if row < len(table.data):
                break
            row -= len(table.data)
        return table.place(row)


class RowsWithoutTotals(NodeRows):
    """Such a row has an id that says so or is empty, and sums or averages the rest of its file.

    So a company named Total stays.
    """

    def __init__(
        self, options: ImportOptions, id_column: str, *, may_be_empty: bool = False
    ) -> None:
        super().__init__(options, may_be_empty=may_be_empty)
        self._id, self._decimal = id_column, options.decimal
        self._verdicts: dict[tuple[Path, int], bool] = {}  # By file and line.
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Table]:
        for table in super().__iter__():
            start = int(self._is_total(table, 0))
            stop = len(table.data) - self._is_total(table, len(table.data) - 1)
            if start < stop:
                yield table.take(np.s_[start:stop])

    def _is_total(self, table: Table, row: int) -> bool:
        cell = table.data[self._id][row : row + 1]
        if not (cell.null_count or (dtypes.is_text(cell) and dtypes.matches(cell, _TOTAL)[0])):
            return False
        key = table.path, int(table.lines[row])
        if key not in self._verdicts:
            self._verdicts[key] = self._sums_others(table, row)
            if self._verdicts[key]:
                self.notes.append(f"A row of totals in {table.path.name} was left out.")
        return self._verdicts[key]

    def _sums_others(self, table: Table, row: int) -> bool:
        own = {name: self._numbers(table, name)[row] for name in table.names if name != self._id}
        own = {name: value for name, value in own.items() if abs(value) > 0}
        values = np.array([*own.values()])
        sums, counts, nonzero = -values, -np.ones(len(own)), -np.ones(len(own))
        for other in super().__iter__() if own else ():
            if other.path == table.path:
                numbers = np.stack([self._numbers(other, name) for name in own])
                sums, counts = sums + np.nansum(numbers, 1), counts + (~np.isnan(numbers)).sum(1)
                nonzero += (abs(numbers) > 0).sum(1)
        is_sum = np.isclose(values, sums, _ROUNDING, 0) & (nonzero > 1)
        # A constant column equals its mean in every row.
        are_means = len(own) > 0 and np.allclose(values * counts, sums, _ROUNDING, 0)
        return bool(is_sum.any() or (are_means and (counts > 1).all()))

    def _numbers(self, table: Table, name: str) -> np.ndarray:
        column = table.plain_numbers(name, self._decimal)
        if pa.types.is_nested(column.type) or not dtypes.looks_numeric(column):
            return np.full(len(column), np.nan)
        return dtypes.read_numbers(column)[0]


def _name_columns(table: Table, options: ImportOptions) -> Table:
    row, own = table.row(0), table.own_names
    asked = [name for name in (options.id, options.label) if name]
    asked = asked or [name.strip() for name in (options.features or "").split(",")]
    by_number = set(asked) <= {*table.names, "last"}
    has_numbers = any(re.fullmatch(dtypes.NUMBER, name) for name in row)
    if names.names_ids(row) or (options.header and by_number):
        return table.with_header()
    starts_with_number = bool(re.fullmatch(dtypes.NUMBER, row[0]))
    # As in pandas' ",0,1". But "ann,0" is a row.
    is_counting = row[1 : len(own)] in (own[:-1], ["0", *own[:-2]]) and not starts_with_number
    is_header = not row[0] or (is_counting and len(own) > 2)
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
    words = {name for name in model.own_names if name and not re.fullmatch(dtypes.NUMBER, name)}
    is_named = row == model.names or words & set(row) or len(row) != len(model.names)
    if (model.named and is_named) or names.names_ids(row) or names.names_ends(row):
        return table.with_header()
    return table.with_names(model.names) if model.named else table
