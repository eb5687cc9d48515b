"""The ids of a node table: which column holds them, and their numbers."""

import numpy as np

from halograph.errors import HalographError
from halograph.readers import names
from halograph.readers.id_map import IdMap
from halograph.readers.ids import as_integers, to_ids
from halograph.readers.node_rows import NodeRows
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table


def choose_id(table: Table, options: ImportOptions) -> dict[str, str]:
    """The column of each role that names a node, by the first rows. None of them is a feature."""
    return {"id": table.find(names.ID, "--id", options.id) or table.names[0]}


def number_nodes(
    table: Table, roles: dict[str, str], id_map: IdMap, rows: NodeRows | None
) -> np.ndarray:
    """Given the `rows` that it is among, no id may come twice."""
    name = roles["id"]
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
