"""The features of edges, which are encoded as a node table's columns are."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.columns.encodings import Encoding
from halograph.importing.columns.period import Period
from halograph.importing.columns.sample import Samples, surveyor
from halograph.importing.edges.numbered import EdgeFile
from halograph.importing.nodes.feature_columns import candidates, choose_encodings
from halograph.importing.options import ImportOptions
from halograph.importing.scratch import ArrayWriter, Scratch
from halograph.importing.tables.table import Table
from halograph.importing.tables.times import TimeColumn


def fit_edge_features(
    edges: EdgeFile,
    options: ImportOptions,
    time: TimeColumn | None,
    period: Period,
    scratch: Scratch,
) -> list[Encoding]:
    """On the rows before the end of `period`."""

    def early() -> Iterator[Table]:
        for table in edges.linked_rows():
            table = table if time is None else table.take(time.read(table) < period.before)
            yield from [table] * bool(len(table.data))

    def place(row: int) -> str:
        for table in early():
            if row < len(table.data):
                break
            row -= len(table.data)
        return table.place(row)

    if (first := next(early(), None)) is None:
        if next(edges.linked_rows(), None) is None:
            return []
        raise HalographError(
            f"{edges.name} has no edge before --valid-from to fit its features on. Choose a later "
            "time, or leave out --features."
        )
    kinds = candidates(first, options, {})
    samples, times = Samples(first, kinds), ArrayWriter(scratch)
    for table in early():
        samples.add(table, np.zeros(len(table.data), bool))
        if time is not None:
            times.add(time.read(table))
    period = period if time is None else replace(period, times=times.finish())
    no_ids = pa.array([], pa.large_string())
    survey_of = surveyor(
        samples.finish(), place, no_ids, None, first.has_types, options.decimal, period
    )
    return choose_encodings(kinds, survey_of, replace(options, nodes=edges.name))[0]
