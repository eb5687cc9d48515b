"""The rows of a node table, under its header."""

import re
from collections.abc import Iterator

from halograph.base.errors import HalographError
from halograph.importing.options import ImportOptions
from halograph.importing.readers.files import read_parts
from halograph.importing.tables import dtypes, names
from halograph.importing.tables.names import list_names
from halograph.importing.tables.table import Table


class NodeRows:
    """The tables of all parts, none empty. Each pass reads the files again."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options

    def __iter__(self) -> Iterator[Table]:
        start = model = None
        for first, rest in read_parts(
            self._options.nodes, "nodes", encoding=self._options.encoding
        ):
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
    if names.names_ids(table.commented_names):
        return table.with_names(table.commented_names)
    words = {name for name in model.own_names if name and not re.fullmatch(dtypes.NUMBER, name)}
    is_named = row == model.names or words & set(row) or len(row) != len(model.names)
    if (model.named and is_named) or names.names_ids(row) or names.names_ends(row):
        return table.with_header()
    return table.with_names(model.names) if model.named else table
