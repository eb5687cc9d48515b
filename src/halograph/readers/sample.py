"""The rows of a node table on which its columns are surveyed, and their encodings fitted."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from halograph.readers import columns
from halograph.readers.columns import Column
from halograph.readers.survey import Beside, Survey
from halograph.readers.table import Table

MOST_ROWS = 1 << 16  # Of the labelled rows, and of the others.
MOST_BYTES = 16 << 20  # Likewise.


class Sample:
    """All rows of a small table, and an even share of a large one, however it is sorted.

    A row is kept while the hash of its number is below a bound, which is halved whenever too many
    are. Labelled rows have a bound of their own, since few may be, and they alone can show a leak.
    """

    def __init__(self, place: Callable[[int], str], decimal: str | None) -> None:
        self._place, self._decimal = place, decimal
        self._tables: list[Table] = []
        self._bounds = np.ones(2)  # For the other rows, and for the labelled ones.
        self._seen = 0
        self.rows = np.empty(0, np.int64)  # The number of each that is kept.
        self._labelled = np.empty(0, np.int8)

    def add(self, table: Table, labelled: np.ndarray) -> None:
        """`labelled` is bool [rows]."""
        self._tables.append(table)
        self.rows = np.append(self.rows, np.arange(self._seen, self._seen + len(labelled)))
        self._labelled = np.append(self._labelled, labelled.astype(np.int8))
        self._seen += len(labelled)
        hashes = _hashed(self.rows)
        most = min(MOST_ROWS, max(2, MOST_BYTES * len(labelled) // max(1, table.data.nbytes)))
        while True:
            kept = hashes < self._bounds[self._labelled]
            too_many = np.bincount(self._labelled[kept], minlength=2) > most
            if not too_many.any():
                break
            self._bounds[too_many] /= 2
        masks = np.split(kept, np.cumsum([len(each.data) for each in self._tables])[:-1])
        tables = [_filtered(*pair) for pair in zip(self._tables, masks, strict=True)]
        self._tables = [table for table in tables if len(table.data)]
        self.rows, self._labelled = self.rows[kept], self._labelled[kept]

    def finish(self) -> None:
        """Join each file's batches, so that a column costs a few calls and not one a batch."""
        files = groupby(self._tables, lambda table: (table.path, table.data.schema))
        self._tables = [_joined([*tables]) for _, tables in files]

    def survey(self, name: str, beside: Beside) -> Survey:
        def pointed() -> Column:
            return self._join([table.pointed(name, self._decimal) for table in self._tables], name)

        def where(row: int) -> str:
            return f"{self._place(int(self.rows[row]))}, column {name!r}"

        column = self._join([table.data[name] for table in self._tables], name)
        return Survey(name, column, where, beside, pointed)

    def _join(self, parts: list[Column], name: str) -> Column:
        return columns.join_parts(parts, f"{self._tables[0].path}, column {name!r}")


def _hashed(rows: np.ndarray) -> np.ndarray:
    """float64 [n] from 0 to 1. Multiples of the golden ratio spread evenly, with no period."""
    return rows * ((5**0.5 - 1) / 2) % 1


def _filtered(table: Table, kept: np.ndarray) -> Table:
    if kept.all():
        return table
    return replace(table, data=table.data.filter(kept), lines=np.asarray(table.lines)[kept])


def _joined(tables: list[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    data = pa.concat_tables([table.data for table in tables])
    return replace(tables[-1], data=data, lines=np.concatenate([table.lines for table in tables]))
