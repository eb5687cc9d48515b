"""Features that give away a label table's answer, which import could not know."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns import leaks
from halograph.importing.columns.encodings import Categories, Encoding, Numbers, from_json
from halograph.importing.columns.survey import Context, KnownLabels, Survey
from halograph.importing.label_table import LabelTable
from halograph.importing.nodes.sets import set_origin
from halograph.importing.schema.model import in_schema_terms, title
from halograph.importing.tables.names import plain_name
from halograph.store.format import Store
from halograph.store.sets import FOREVER

_MOST_NODES = 4096
_ROUNDING = 1e-6  # Of a number that is known again from its feature, beside the largest.


def refuse_copies(store: Store, number: int, table: LabelTable) -> None:
    """Of the set `number`. An export holds a node's present state, so its last label counts."""
    node_set = store.sets.nodes[number]
    try:
        labels = table.labels()[0]
    except HalographError:  # Reading them by their period says whether that matters.
        return
    if not len(rows := np.flatnonzero(labels.labelled)):
        return
    if table.times is not None:
        rows = rows[np.argsort(table.times[rows], kind="stable")[::-1]]
    rows = rows[np.unique(table.nodes[rows], return_index=True)[1]]
    rows = rows[:: -(-len(rows) // _MOST_NODES)]
    positions = store.position[node_set.first + table.nodes[rows]]
    if column := _find_copy(store, number, positions, leaks.known_labels(labels, rows)):
        skip = f"--column '{column}=skip'"
        if "schema" in store.origin:
            skip = f"{in_schema_terms(skip)} in {title('nodes', node_set.name)}"
        raise HalographError(
            f"The nodes' column {column!r} gives the label {table.label!r} away. Import the graph "
            f"with {skip}."
        )
    if table.times is None and node_set.is_dated:  # An event sees no row that names it.
        return
    times = np.full(len(rows), FOREVER) if table.times is None else table.times[rows]
    for relation, edges in enumerate(store.sets.edges):
        if not edges.is_key or edges.target != number or edges.source == number:
            continue
        latest = _latest_neighbours(store, relation, positions, times)
        if not (has_one := latest >= 0).any():
            continue
        known = leaks.known_labels(labels, rows[has_one])
        if column := _find_copy(store, edges.source, latest[has_one], known, table.label):
            section = title("nodes", store.sets.nodes[edges.source].name)
            raise HalographError(
                f"The labels are in the graph too, as the column {column!r} of {section}, so each "
                "prediction would see its answer. Remove that section from the schema, or add "
                + in_schema_terms(f"--column '{column}=skip' to it.")
            )


def _latest_neighbours(
    store: Store, relation: int, positions: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """int64 [n]: the position of each node's last one up to its time, or -1."""
    types, edge_times = store.edges("edge_type"), store.edges("time")
    assert types is not None
    found = np.full(len(positions), -1)
    for row, (position, time) in enumerate(zip(positions, times, strict=True)):
        first, last = store.indptr[position : position + 2]
        start, stop = first + np.searchsorted(types[first:last], [relation, relation + 1])
        if edge_times is not None:
            stop = start + np.searchsorted(edge_times[start:stop], time, "right")
        if start < stop:
            found[row] = store.source[stop - 1]
    return found


def _find_copy(
    store: Store, number: int, positions: np.ndarray, labels: KnownLabels, name: str | None = None
) -> str | None:
    """A column of these nodes, of any `name` or this one, that the user did not ask for."""
    if (x := store.of_nodes(number, "x")) is None:
        return None
    origin = set_origin(store.origin, store.sets.nodes[number].name)
    places, start = store.rows(positions), 0
    asked_for = origin.get("table", {}).get("kinds", {})
    for each in from_json(origin.get("encodings", [])):
        start += each.width
        is_single = isinstance(each, Numbers | Categories) and each.cell_size == 1
        is_named = name is None or plain_name(each.column) == plain_name(name)
        if is_single and is_named and not asked_for.get(each.column):
            survey = _survey(each, x[places, start - each.width : start], Context(labels=labels))
            if leaks.copies_label(survey) or leaks.determines_label(survey):
                return each.column
    return None


def _survey(encoding: Encoding, x: np.ndarray, context: Context) -> Survey:
    column = encoding.decode(x)
    if pa.types.is_floating(column.type):  # So that a zero is one again.
        largest = pc.max(pc.abs(column)).as_py() or 1
        column = pc.if_else(pc.less(pc.abs(column), largest * _ROUNDING), 0.0, column)
    return Survey(encoding.column, column, str, context)
