"""The row of totals that a spreadsheet puts above or below a table."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from halograph.importing.nodes.rows import NodeRows
from halograph.importing.options import ImportOptions
from halograph.importing.tables import dtypes
from halograph.importing.tables.table import Table

_TOTAL = (
    r"(?i)|(grand |overall )?(totals?|sum|all|mean|average|gesamt(ergebnis|summe)?|summe|"
    r"total général|totale|totaal|suma|итого|всего|合计|合計|总计)( \(.*\))?:?"
)
_ROUNDING = 5e-3


class RowsWithoutTotals(NodeRows):
    """Such a row has an id that says so or is empty, and sums or averages the rest of its file.

    So a company named Total stays.
    """

    def __init__(self, options: ImportOptions, id_column: str) -> None:
        super().__init__(options)
        self._id, self._decimal = id_column, options.decimal
        self._verdicts: dict[tuple[Path, int], bool] = {}  # By file and line.
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Table]:
        for table in super().__iter__():
            start = int(self._is_total(table, 0))
            stop = len(table.data) - self._is_total(table, len(table.data) - 1)
            if stop - start == len(table.data):
                yield table
            elif start < stop:
                yield replace(table, data=table.data[start:stop], lines=table.lines[start:stop])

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
        column = table.pointed(name, self._decimal)
        if pa.types.is_nested(column.type) or not dtypes.looks_numeric(column):
            return np.full(len(column), np.nan)
        return dtypes.read_numbers(column)[0]
