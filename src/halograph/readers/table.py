"""A run of a file's rows, which know where they came from."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from halograph.errors import HalographError
from halograph.readers.columns import Column, Where, with_decimal_points
from halograph.readers.names import list_names, plain_name, without_type

MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Table:
    """The columns of a text file are strings, named "1", "2", ... until a header is taken."""

    path: Path
    data: pa.Table
    lines: np.ndarray | range  # [rows]: the line of each, or its row in a file without lines
    named: bool = True
    from_text: bool = False
    comments: Sequence[str] = ()  # Those above the first row.
    commented_names: Sequence[str] = ()  # The last comment, if it has a field for each column.
    decimal_commas: bool = False  # Whether the file has shown any.
    # By a column's place: the refusal that its earlier rows earn, if the file has decimal commas.
    thousands: Mapping[int, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return self.data.column_names

    def place(self, row: int) -> str:
        return place(self.path, self.lines, row)

    def where(self, column: str) -> Where:
        return lambda row: f"{self.place(row)}, column {column!r}"

    def row(self, row: int) -> list[str]:
        return [column[row].as_py() for column in self.data.columns]

    def pointed(self, name: str, decimal: str | None) -> Column:
        """A column that may hold numbers, with points for any decimal commas."""
        if decimal == "," or (decimal is None and self.decimal_commas):
            if self.thousands and (refusal := self.thousands.get(self.names.index(name))):
                raise HalographError(refusal)
            return with_decimal_points(self.data[name], self.where(name))
        return self.data[name]

    def notes_given(self, decimal: str | None) -> list[str]:
        """`notes`, and any guess that `pointed` makes."""
        guess = f"In {self.path.name}, a number such as 1,5 was read as 1.5; see --decimal."
        return [*self.notes, *[guess] * (decimal is None and self.decimal_commas)]

    def with_names(self, names: Sequence[str]) -> "Table":
        for name, count in Counter(names).items():
            if count > 1:
                raise HalographError(f"{self.path} has two columns named {name!r}. Rename one.")
        return replace(self, data=self.data.rename_columns(list(names)), named=True)

    def with_header(self) -> "Table":
        """Take the first row as the names of the columns."""
        names = self.row(0)
        if "" in names[1:]:  # pandas leaves its index, the first column, unnamed.
            raise HalographError(
                f"{self.place(0)}: the header has no name for column {names.index('', 1) + 1}. "
                "Name it, or if this line is a title, start it with '# '."
            )
        return replace(self, data=self.data.slice(1), lines=self.lines[1:]).with_names(names)

    def followed_by(self, rest: Iterator["Table"]) -> Iterator["Table"]:
        """This, and then the rest of its file under the same names."""
        yield self
        for table in rest:
            yield table.with_names(self.names) if self.named else table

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
        if name == "last" and not self.named:
            return self.names[-1]
        alike = [n for n in self.names if name.lower() in (n.lower(), without_type(n).lower())]
        if len(alike) != 1:
            raise HalographError(
                f"{self.path} has no column {name!r} ({flag}). "
                f"Its columns are {list_names(self.names)}."
            )
        return alike[0]


def place(path: Path, lines: np.ndarray | range, row: int) -> str:
    if isinstance(lines, range):
        return f"{path}, row {lines.start + row}"
    return f"{path}, line {lines[row]}"


def check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise HalographError(
            f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Put wide features in a list column of a Parquet file."
        )
