"""The tables in a folder, each known by its first rows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.survey import Survey
from halograph.importing.nodes.rows import NodeRows, RowsWithoutTotals
from halograph.importing.options import ImportOptions
from halograph.importing.tables import dtypes
from halograph.importing.tables.dtypes import Column
from halograph.importing.tables.ids import are_among, as_integers, to_ids, without_point_zero
from halograph.importing.tables.table import Table

MOST_TABLES = 500
_ROWS = 100_000  # That are surveyed of each table.
_NO_TABLE = re.compile(
    r"(?i)[._~].*|(readme|licen[cs]e|changelog)\b.*"
    r"|.*\.(toml|md|rst|pdf|html?|docx?|png|jpe?g|svg|py|ipynb|sh|sql|ya?ml|log)"
)
_ROLE_IN_NAME = re.compile(r"(?i)^(nodes|edges)[-_.]|[-_.](nodes|edges)$")


class Sampled:
    """A table's columns that may hold ids or times, as its first rows show them."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        options = ImportOptions(nodes=path, encoding=encoding)
        self.names = NodeRows(options).header().names
        self.path, self._rows = path, RowsWithoutTotals(options, self.names[0], may_be_empty=True)
        stem = re.sub(r"(\.[A-Za-z]\w{0,7})+$", "", path.name)
        self.name = _ROLE_IN_NAME.sub("", stem).replace("*", "").strip("-_. ") or stem
        parts, count = list[Table](), 0
        for table in self._rows:
            parts.append(table.take(np.s_[: _ROWS - count]))
            if (count := count + len(table.data)) >= _ROWS:
                break
        if not parts:
            raise HalographError(f"{path} has no rows.")
        self.rows = min(count, _ROWS)
        self.columns = {
            name: Survey(
                name,
                dtypes.join_parts([part.data[name] for part in parts], f"{path}, column {name!r}"),
                parts[0].where(name),
            )
            for name in self.names
            if not pa.types.is_nested(parts[0].data[name].type)
        }

    @cached_property
    def ids(self) -> dict[str, pa.Array]:
        """The distinct values of each column whose values could be ids."""
        found = {name: _as_ids(survey) for name, survey in self.columns.items()}
        return {name: pc.unique(ids) for name, ids in found.items() if ids is not None}

    @cached_property
    def dates(self) -> list[str]:
        """The columns of days, and not of times of day or numbers that happen to read as one."""
        return [
            name for name, survey in self.columns.items() if survey.filled and survey.date_readings
        ]

    def is_unique(self, name: str) -> bool:
        return name in self.ids and len(self.ids[name]) == self.rows

    def has(self, name: str, wanted: list[pa.Array]) -> list[np.ndarray]:
        """For each array of ids, which of them the whole column holds. It reads the table again."""
        found = [np.zeros(len(ids), bool) for ids in wanted]
        for table in self._rows if wanted else ():
            if (own := _as_ids(Survey(name, table.data[name], table.where(name)))) is not None:
                found = [
                    so_far | are_among(ids, own) for so_far, ids in zip(found, wanted, strict=True)
                ]
        return found


def _as_ids(survey: Survey) -> Column | None:
    if not survey.is_plain or not survey.filled or (survey.is_numeric and not survey.is_whole):
        return None
    try:
        return without_point_zero(as_integers(to_ids(survey.column.drop_null(), survey.where)))
    except HalographError:
        return None


def tables_in(folder: Path, encoding: str | None) -> tuple[list[Sampled], list[str]]:
    """Each file or folder of parts, and why any other could not be read."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise HalographError(f"{folder} {problem}. Give the folder that holds your tables.")
    paths = [path for path in sorted(folder.iterdir()) if not _NO_TABLE.fullmatch(path.name)]
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r"\d[-_\d]*(?=(\.[A-Za-z]\w*)+$)", "*", path.name)].append(path)
    if len(alike) > MOST_TABLES:
        raise HalographError(
            f"{folder} holds {len(alike):,} tables, over the limit of {MOST_TABLES}. Put the parts "
            "of one table in a folder of their own."
        )
    tables, problems = [], []
    for pattern, parts in alike.items():
        for path in _joined(folder / pattern, parts, encoding):
            try:
                tables.append(Sampled(path, encoding))
            except HalographError as error:
                problems.append(str(error))
    if not tables:
        raise HalographError(problems[0] if problems else f"The folder {folder} has no tables.")
    taken = [table.name for table in tables]
    for table in tables:
        if taken.count(table.name) > 1:
            table.name = table.path.name
    return tables, problems


def _joined(pattern: Path, parts: list[Path], encoding: str | None) -> Iterator[Path]:
    """Files such as orders_2023.csv and orders_2024.csv are one table if their columns agree."""

    def header(path: Path) -> frozenset[str]:
        return frozenset(next(iter(NodeRows(ImportOptions(nodes=path, encoding=encoding)))).names)

    try:
        is_one = len(parts) > 1 and len(set(map(header, parts))) == 1
    except HalographError:
        is_one = False
    is_exact = is_one and sorted(pattern.parent.glob(pattern.name)) == parts
    yield from [pattern] if is_exact else parts
