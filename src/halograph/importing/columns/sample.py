"""The rows of a node table on which its columns are surveyed, and their encodings fitted."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import pyarrow as pa

from halograph.importing.columns.labels import NodeLabels
from halograph.importing.columns.leaks import known_labels
from halograph.importing.columns.survey import Context, Survey
from halograph.importing.tables import dtypes
from halograph.importing.tables.dtypes import Column, Where
from halograph.importing.tables.names import plain_name
from halograph.importing.tables.table import Table

MOST_ROWS = 1 << 16  # Of the labelled rows, and of the others.
MOST_BYTES = 16 << 20  # Likewise.
_WIDE_BYTES = MOST_BYTES // MOST_ROWS  # A cell.


class Samples:
    """One of the wide columns and one of the rest, so an embedding costs the others no rows."""

    def __init__(self, first: Table, names: Collection[str], decimal: str | None) -> None:
        self._first, self._decimal = first, decimal
        wide = {name for name in names if first.data[name].nbytes > _WIDE_BYTES * len(first.data)}
        self._samples = [_Sample(own) for own in (wide, set(names) - wide) if own]

    def add(self, table: Table, labelled: np.ndarray) -> None:
        """`labelled` is bool [rows]."""
        for sample in self._samples:
            sample.add(table, labelled)

    def surveyor(
        self, place: Where, ids: pa.Array, labels: NodeLabels | None
    ) -> Callable[[str], Survey]:
        """After all rows: what gives a column's survey, by its name."""
        samples = {name: sample for sample in self._samples for name in sample.names}
        by_plain_name = {plain_name(name): name for name in samples}

        def other(name: str) -> Survey | None:
            return survey(by_plain_name[name]) if name in by_plain_name else None

        @cache
        def context(sample: _Sample) -> Context:
            sample.finish()
            counters = [sample.rows]
            if pa.types.is_integer(ids.type):
                counters.append(ids.take(sample.rows).to_numpy())
            known = known_labels(labels, sample.rows) if labels else None
            return Context(self._first.has_types, counters, known, other)

        def survey(name: str) -> Survey:
            sample, what = samples[name], f"{self._first.path}, column {name!r}"
            own = context(sample)

            def plain() -> Column:
                parts = [table.plain_numbers(name, self._decimal) for table in sample.tables]
                return dtypes.join_parts(parts, what)

            def where(row: int) -> str:
                return f"{place(int(sample.rows[row]))}, column {name!r}"

            column = dtypes.join_parts([table.data[name] for table in sample.tables], what)
            return Survey(name, column, where, own, plain)

        return survey


class _Sample:
    """All rows of a small table, and an even share of a large one, however it is sorted.

    A row is kept while the hash of its number is below a bound, which is halved whenever too many
    are. Labelled rows have a bound of their own, since few may be, and they alone can show a leak.
    """

    def __init__(self, names: set[str]) -> None:
        self.names = names
        self.tables: list[Table] = []  # With nulls in the other columns.
        self.rows = np.empty(0, np.int64)  # The number of each that is kept.
        self._labelled = np.empty(0, np.int8)
        self._bounds = np.ones(2)  # For the other rows, and for the labelled ones.
        self._seen = 0

    def add(self, table: Table, labelled: np.ndarray) -> None:
        nulls = pa.nulls(len(labelled))
        given = zip(table.names, table.data.columns, strict=True)
        data = pa.table(
            [column if name in self.names else nulls for name, column in given], table.names
        )
        self.tables.append(replace(table, data=data))
        self.rows = np.append(self.rows, np.arange(self._seen, self._seen + len(labelled)))
        self._labelled = np.append(self._labelled, labelled.astype(np.int8))
        self._seen += len(labelled)
        hashes = _hashed(self.rows)
        most = min(MOST_ROWS, max(2, MOST_BYTES * len(labelled) // max(1, data.nbytes)))
        while True:
            kept = hashes < self._bounds[self._labelled]
            too_many = np.bincount(self._labelled[kept], minlength=2) > most
            if not too_many.any():
                break
            self._bounds[too_many] /= 2
        masks = np.split(kept, np.cumsum([len(each.data) for each in self.tables])[:-1])
        tables = [each.take(mask) for each, mask in zip(self.tables, masks, strict=True)]
        self.tables = [table for table in tables if len(table.data)]
        self.rows, self._labelled = self.rows[kept], self._labelled[kept]

    def finish(self) -> None:
        """Join each file's batches, so that a column costs a few calls and not one a batch."""
        files = groupby(self.tables, lambda table: (table.path, table.data.schema))
        self.tables = [_joined([*tables]) for _, tables in files]


def _hashed(rows: np.ndarray) -> np.ndarray:
    """float64 [n] from 0 to 1. Multiples of the golden ratio spread evenly, with no period."""
    return rows * ((5**0.5 - 1) / 2) % 1


def _joined(tables: list[Table]) -> Table:
    data = pa.concat_tables([table.data for table in tables])
    return replace(tables[-1], data=data, lines=np.concatenate([table.lines for table in tables]))
