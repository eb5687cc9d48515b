"""One file's rows, which know where they came from."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from halograph.errors import HalographError
from halograph.readers.columns import Where


@dataclass(frozen=True)
class Table:
    """The columns of a text file are strings, named "1", "2", ... until a header is taken."""

    path: Path
    data: pa.Table
    named: bool
    lines: np.ndarray | None = None  # [rows], the line of each in a text file
    comments: Sequence[str] = ()  # Those above the first row.
    commented_names: Sequence[str] = ()  # The last comment, if it has a field for each column.

    @property
    def names(self) -> list[str]:
        return self.data.column_names

    def place(self, row: int) -> str:
        if self.lines is None:
            return f"{self.path}, row {row + 1}"
        return f"{self.path}, line {self.lines[row]}"

    def where(self, column: str) -> Where:
        return lambda row: f"{self.place(row)}, column {column!r}"

    def row(self, row: int) -> list[str]:
        return [column[row].as_py() for column in self.data.columns]

    def with_names(self, names: Sequence[str]) -> "Table":
        for index, name in enumerate(names):
            if name in names[:index]:
                raise HalographError(f"{self.path} has two columns named {name!r}. Rename one.")
        return replace(self, data=self.data.rename_columns(list(names)), named=True)

    def with_header(self) -> "Table":
        """Take the first row as the names of the columns."""
        assert self.lines is not None
        names = self.row(0)
        if "" in names[1:]:  # pandas leaves its index, the first column, unnamed.
            raise HalographError(
                f"{self.place(0)}: the header has no name for column {names.index('', 1) + 1}. "
                "Name it, or if this line is a title, start it with '# '."
            )
        return replace(self, data=self.data.slice(1), lines=self.lines[1:]).with_names(names)

    def find(self, usual: Collection[str], flag: str, chosen: str | None) -> str | None:
        """The column that the user chose with `flag`, or else the one with a usual name."""
        if chosen is not None:
            return self.require(chosen, flag) if chosen else None
        found = [name for name in self.names if plain_name(name) in usual]
        if len(found) > 1:
            raise HalographError(
                f"{self.path} has the columns {list_names(found)}. Choose one with {flag}."
            )
        return found[0] if found else None

    def require(self, name: str, flag: str) -> str:
        if name in self.names:
            return name
        alike = [other for other in self.names if other.lower() == name.lower()]
        if len(alike) != 1:
            raise HalographError(
                f"{self.path} has no column {name!r} ({flag}). "
                f"Its columns are {list_names(self.names)}."
            )
        return alike[0]


def plain_name(name: str) -> str:
    """Lower-case letters and digits only, so that `Node_ID` and `node id` are one name."""
    return re.sub(r"[\W_]", "", name).lower()


def list_names(names: Sequence[object], limit: int = 12) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def place_in_parts(parts: Sequence[Table]) -> Where:
    """Names the place of a row that is counted through all of `parts`, without holding them."""
    starts = np.cumsum([0, *(len(part.data) for part in parts)])
    places = [replace(part, data=pa.table({})).place for part in parts]

    def where(row: int) -> str:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return places[part](row - int(starts[part]))

    return where
