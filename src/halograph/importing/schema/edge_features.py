"""The features of edges, which are fitted and encoded as a node table's columns are."""

from typing import Any

import numpy as np
import pyarrow as pa

from halograph.importing.columns.period import Period
from halograph.importing.nodes.feature_columns import candidates
from halograph.importing.nodes.kept import Keeper
from halograph.importing.nodes.sets import fit_set
from halograph.importing.options import ImportOptions
from halograph.importing.scratch import Scratch
from halograph.importing.tables.table import Table

_EDGE_BYTES = 48  # To choose the rows that are sampled.


class EdgeFeatures:
    """`like` is an earlier store's record of these edges, whose encodings are replayed."""

    def __init__(
        self, options: ImportOptions, like: dict[str, Any] | None, scratch: Scratch
    ) -> None:
        self._options, self._like, self._scratch = options, like, scratch
        self._keeper: Keeper | None = None
        self._kinds: dict[str, str | None] = {}
        self._count = 0

    def add(self, table: Table) -> None:
        """A row for each edge."""
        if self._keeper is None:
            self._kinds = candidates(table, self._options, {})
            self._keeper = Keeper(table, self._kinds, self._scratch)
        self._keeper.add(table)
        self._count += len(table.data)

    def fit(self, period: Period) -> tuple[np.ndarray | None, dict[str, Any]]:
        """float32 [edges, features] if there are any, and what a store's `origin` says of them."""
        if self._keeper is None:
            like = self._like or {}
            width = sum(like.get("feature_columns", {}).values())
            return np.empty((0, width), np.float32) if width else None, like
        self._scratch.require(_EDGE_BYTES * self._count, "Fitting the features of these edges")
        options = {name: getattr(self._options, name) for name in ("features", "scale", "decimal")}
        table = {"rows": self._count, "kinds": self._kinds, "options": options, "notes": []}
        fitted = fit_set(
            self._keeper.finish(),
            pa.nulls(self._count),
            {"node_columns": {}, "table": table},
            period,
            self._scratch,
            self._like,
        )
        said = {name: fitted.origin[name] for name in ("feature_columns", "encodings", "notes")}
        return fitted.arrays.get("x"), said
