"""Text tables that have no row for each edge: an adjacency matrix, or edges as [2, E].

Each is turned into tables of source, target and weight, and then read like any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.columns.rules import AMBIGUOUS, Rule, decide
from halograph.importing.tables import names
from halograph.importing.tables.dtypes import NUMBER, Column, matches, read_numbers, to_numbers
from halograph.importing.tables.ids import prefixed
from halograph.importing.tables.table import Table

_GLANCE = 64  # Rows.
_WIDE = 5  # Columns. A table of edges seldom has so many and no header.
_VERY_WIDE = 10


@dataclass
class _Grid:
    """`first` still has any header. `again` reads the whole file."""

    first: Table
    again: Callable[[], Iterator[Table]]

    @cached_property
    def top(self) -> list[str]:
        return self.first.row(0)

    @cached_property
    def has_index(self) -> bool:
        """Whether the first column names the rows, under an empty name or as the header does."""
        left = self.first.data.column(0)[1 : len(self.top)].to_pylist()
        return not self.top[0] or (left == self.top[1 : len(left) + 1] and self._is_word(0))

    @property
    def width(self) -> int:
        return len(self.top) - self.has_index

    @cached_property
    def has_header(self) -> bool:
        counts = self.top == [*map(str, range(self.width))] and self._rows in (3, self.width + 1)
        return self.has_index or self._is_word(-1) or (counts and self.width > 3)

    def _is_word(self, column: int) -> bool:
        return not matches(pa.array([self.top[column]], pa.large_string()), f"|{NUMBER}")[0]

    @cached_property
    def _rows(self) -> int:
        """Counted only until they are too many for a square."""
        count = len(self.first.data)
        if count <= len(self.top) + 1:
            count = 0
            for table in self.again():
                if (count := count + len(table.data)) > len(self.top) + 1:
                    break
        return count

    @property
    def height(self) -> int:
        return self._rows - self.has_header

    @cached_property
    def numbers(self) -> np.ndarray:
        """[rows, width]: the first rows, or none if they hold other things. A gap is 0."""
        cells = self.cells(self.first.data.slice(self.has_header, _GLANCE))
        numbers, strays = read_numbers(cells)
        return np.nan_to_num(numbers).reshape(self.width, -1).T[: 0 if strays.any() else None]

    def cells(self, data: pa.Table) -> Column:
        """Column after column."""
        columns = data.columns[self.has_index :]
        cells = pa.chunked_array(
            [part for each in columns for part in each.chunks], columns[0].type
        )
        return pc.replace_substring(cells, ",", ".") if self.first.decimal_commas else cells

    @property
    def is_square(self) -> bool:
        return self.height == self.width and len(self.numbers) > 0

    @cached_property
    def is_binary(self) -> bool:
        if len(self.numbers) < 1 or self.height < 3 or not np.isin(self.numbers, (0, 1)).all():
            return False
        return all(np.isin(read_numbers(self.cells(t.data))[0], (0, 1)).all() for t in self.body())

    @property
    def is_like_a_matrix(self) -> bool:
        corner = self.numbers[:, : len(self.numbers)]
        return bool(
            self.width >= _VERY_WIDE
            or (self.has_index and self._is_word(-1) and self.top[1] == self.first.row(1)[0])
            or not corner.diagonal().any()
            or (self.numbers[:, :2] % 1).any()  # No ids.
            or (self.width >= _WIDE and (corner == corner.T).all())
        )

    @property
    def lists_neighbours(self) -> bool:
        """Whether each node has one row, and all other cells name such nodes."""
        if self.has_header or self.width < 4 or len(self.numbers) < 4:
            return False
        if any(len(np.unique(column)) < 3 for column in self.numbers.T):  # Such as weights of 1.
            return False
        nodes = read_numbers(self.first.data.column(0))[0]
        return len(np.unique(nodes)) == len(nodes) and bool(np.isin(self.numbers, nodes).all())

    def body(self) -> Iterator[Table]:
        tables = self.again()
        return chain([next(tables).take(np.s_[int(self.has_header) :])], tables)


def _matrix(grid: _Grid) -> Iterator[Table]:
    """Entry (i, j) is an edge from i to j. A row of zeros gives its node an empty target."""
    labels = grid.top[grid.has_index :] if grid.has_header else [*map(str, range(grid.width))]
    targets, done = pa.array(labels, pa.large_string()), 0
    sides = ("", "") if grid.is_square else ("row ", "column ")
    for table in filter(lambda table: len(table.data), grid.body()):
        height = len(table.data)
        where = lambda cell, table=table: table.place(cell % len(table.data))  # noqa: E731
        values = to_numbers(grid.cells(table.data), where, allow_missing=True)
        values = np.nan_to_num(values).reshape(grid.width, height).T
        rows, columns = np.nonzero(np.c_[values, ~values.any(1)])
        if grid.has_index:
            sources = table.data.column(0).take(rows)
        else:
            sources = (targets if grid.is_square else pa.array(range(done + height))).take(
                done + rows
            )
        is_alone, done = columns == grid.width, done + height
        found = {
            "source": prefixed(sides[0], sources),
            "target": prefixed(sides[1], targets.take(pa.array(columns, mask=is_alone))),
        }
        if not grid.is_binary:
            found["weight"] = pa.array(values[rows, columns % grid.width])
        yield _table(table, found, np.asarray(table.lines)[rows])


def _two_rows(grid: _Grid) -> Iterator[Table]:
    rows = [(table, row) for table in grid.body() for row in range(len(table.data))]
    source, target = (pa.array(table.row(row)[grid.has_index :]) for table, row in rows)
    lines = np.full(grid.width, rows[0][0].lines[rows[0][1]])
    yield _table(grid.first, {"source": source, "target": target}, lines)


def _table(like: Table, columns: dict[str, Column], lines: np.ndarray) -> Table:
    data = pa.table({k: v.cast(pa.large_string()).fill_null("") for k, v in columns.items()})
    return Table(like.path, data, lines, True, True, like.comments, notes=like.notes)


_READERS = {"matrix": _matrix, "two rows": _two_rows}
_RULES: list[Rule[_Grid]] = [
    Rule("matrix", "a matrix, since it has only 0 and 1", lambda grid: grid.is_binary),
    Rule("matrix", "a matrix, since it is square", lambda g: g.is_square and g.is_like_a_matrix),
    Rule(
        "two rows",
        "a row of sources and a row of targets",
        lambda grid: (
            grid.width >= _WIDE
            and grid.height == len(grid.numbers) == 2
            and not (grid.numbers % 1).any()
            and not (grid.has_header and grid.top[-1] != str(grid.width - 1))
        ),
    ),
    Rule(
        AMBIGUOUS,
        lambda grid: (
            f"{grid.first.path} has {grid.width} columns of node ids. If each line has a node and "
            "then its neighbours, add --adjacency. If it is an edge, add --source 1 --target 2."
        ),
        lambda grid: grid.lists_neighbours,
    ),
]


def read_grid(first: Table, again: Callable[[], Iterator[Table]]) -> Iterator[Table] | None:
    """The edges, if the text file that starts with `first` is such a grid."""
    grid = _Grid(first, again)
    if grid.width < 3 or names.names_ends(grid.top) or names.names_ends(first.commented_names):
        return None
    if not (outcome := decide(_RULES, grid)):
        return None
    tables = _READERS[outcome[0]](grid)
    note = f"{first.path.name} was read as {outcome[1]}; --source and --target overrule that."
    start = next(tables)
    return chain([replace(start, notes=(*start.notes, note))], tables)
