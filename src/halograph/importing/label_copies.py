"""Features that give away a label table's answer, which import could not know."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns import leaks
from halograph.importing.columns.encodings import Categories, Encoding, Numbers, from_json
from halograph.importing.columns.survey import Context, Survey
from halograph.importing.label_table import LabelTable
from halograph.importing.nodes.sets import set_origin
from halograph.store.format import Store

_MOST_NODES = 4096
_ROUNDING = 1e-6  # Of a number that is known again from its feature, beside the largest.


def refuse_copies(store: Store, number: int, table: LabelTable) -> None:
    """Of the set `number`. An export holds a node's present state, so its last label counts."""
    node_set, x = store.sets.nodes[number], store.of_nodes(number, "x")
    origin = set_origin(store.origin, node_set.name)
    try:
        labels = table.labels()[0]
    except HalographError:  # Reading them by their period says whether that matters.
        return
    rows = np.flatnonzero(labels.labelled)
    if x is None or not len(rows):
        return
    if table.times is not None:
        rows = rows[np.argsort(table.times[rows], kind="stable")[::-1]]
    rows = rows[np.unique(table.nodes[rows], return_index=True)[1]]
    rows = rows[:: -(-len(rows) // _MOST_NODES)]
    places = store.rows(store.position[node_set.first + table.nodes[rows]])
    context, start = Context(labels=leaks.known_labels(labels, rows)), 0
    asked_for = origin.get("table", {}).get("kinds", {})
    for each in from_json(origin.get("encodings", [])):
        start += each.width
        is_single = isinstance(each, Numbers | Categories) and each.cell_size == 1
        if not is_single or asked_for.get(each.column):
            continue
        survey = _survey(each, x[places, start - each.width : start], context)
        if leaks.copies_label(survey) or leaks.determines_label(survey):
            skip = f"--column '{each.column}=skip'"
            if "schema" in store.origin:
                skip = f'column = {{ {each.column} = "skip" }} in [nodes.{node_set.name}]'
            raise HalographError(
                f"The nodes' column {each.column!r} gives the label {table.label!r} away. Import "
                f"the graph with {skip}."
            )


def _survey(encoding: Encoding, x: np.ndarray, context: Context) -> Survey:
    column = encoding.decode(x)
    if pa.types.is_floating(column.type):  # So that a zero is one again.
        largest = pc.max(pc.abs(column)).as_py() or 1
        column = pc.if_else(pc.less(pc.abs(column), largest * _ROUNDING), 0.0, column)
    return Survey(encoding.column, column, str, context)
