"""Gathering a node table's label column, batch by batch."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.columns.labels import NodeLabels, read_labels, read_later, seem_labelled
from halograph.importing.columns.survey import Context, Survey
from halograph.importing.options import ImportOptions
from halograph.importing.tables.decimals import DecimalMarks
from halograph.importing.tables.dtypes import Column, Where, join_parts
from halograph.importing.tables.table import Table

# What `--column` may call a label.
_KINDS = {"category": "class", "tags": "multilabel", "number": "regression", "vector": "regression"}


class LabelColumn:
    """With `by_period`, it is for `read_by_period`."""

    def __init__(
        self, name: str, first: Table, options: ImportOptions, *, by_period: bool = False
    ) -> None:
        self._name, self._first, self._options, self._by_period = name, first, options, by_period
        self._kind = options.label_kind
        for column, kind in options.kinds.items():
            if first.require(column, "--column") == name:
                if kind not in _KINDS or self._kind not in (None, _KINDS[kind]):
                    raise HalographError(
                        f"{name!r} is the label. Take it out of --column, and see --label-kind."
                    )
                self._kind = _KINDS[kind]
        # A table such as BlogCatalog's has a row for each of a node's labels.
        self.has_pairs = self._kind == "multilabel" and len(first.names) == 2
        self._written: list[Column] = []
        self._plain: list[Column] = []
        self.num_bytes = 0

    def add(self, table: Table) -> np.ndarray:
        """bool [rows]: those that seem to have a label."""
        written = plain = table.data[self._name]
        if self._kind not in ("class", "multilabel") and not self._by_period:
            plain = table.plain_numbers(self._name, self._options.decimal)
        self._written.append(written)
        self._plain.append(plain)
        self.num_bytes += written.nbytes
        return seem_labelled(written, self._options.unlabelled)

    def read(
        self, place: Where, numbers: np.ndarray, check_room: Callable[[int], None]
    ) -> tuple[NodeLabels, list[str]]:
        """Also notes. `numbers` [rows] has each row's node."""
        what = f"{self._first.path}, column {self._name!r}"
        column = join_parts(self._written, what)
        is_plain = all(map(operator.is_, self._written, self._plain))
        as_numbers = None if is_plain else cache(lambda: join_parts(self._plain, what))
        context = Context(has_types=self._first.has_types)
        if self.has_pairs and len(numbers) > numbers.max() + 1:
            column = _by_node(column, numbers)

        def where(row: int) -> str:
            return f"{place(row)}, column {self._name!r}"

        def survey_of(values: Column) -> Survey:
            return Survey(self._name, values, where, context, as_numbers, finds_gaps=False)

        unlabelled = self._options.unlabelled
        return read_labels(survey_of, column, check_room, kind=self._kind, unlabelled=unlabelled)

    def read_by_period(
        self, place: Where, early: np.ndarray, check_room: Callable[[int], None]
    ) -> tuple[NodeLabels, list[str]]:
        """As `read`, but the `early` rows, bool [rows], alone decide the kind and the classes."""
        name, path, options = self._name, self._first.path, self._options
        column = join_parts(self._written, f"{path}, column {name!r}")
        context, separator = Context(has_types=self._first.has_types), self._first.separator or ","

        def surveyor(rows: np.ndarray, marks: DecimalMarks) -> Callable[[Column], Survey]:
            def where(row: int) -> str:
                return f"{place(int(rows[row]))}, column {name!r}"

            @cache
            def plain() -> Column:
                return marks.plain_numbers(
                    column.take(rows), name, lambda: (path, 0), where, separator, options.decimal
                )

            as_numbers = None if self._kind in ("class", "multilabel") else plain
            return lambda values: Survey(name, values, where, context, as_numbers, finds_gaps=False)

        first, later, marks = np.flatnonzero(early), np.flatnonzero(~early), DecimalMarks()
        has_label = seem_labelled(column, options.unlabelled)
        if has_label.any() and not has_label[first].any():
            raise HalographError(
                f"{path}: no row before the validation time has a label in {name!r}. Choose a "
                "later --valid-from."
            )
        first, later = (first, later) if len(first) else (later, first)  # Reading refuses these.
        labels, notes = read_labels(
            surveyor(first, marks),
            column.take(first),
            check_room,
            kind=self._kind,
            unlabelled=options.unlabelled,
        )
        if not len(later):
            return labels, notes
        survey_of = surveyor(later, marks.settled())
        y = np.empty((len(early), *labels.y.shape[1:]), labels.y.dtype)
        y[first] = labels.y
        y[later], said = read_later(labels, survey_of, column.take(later), options.unlabelled)
        return replace(labels, y=y), notes + said


def _by_node(labels: Column, numbers: np.ndarray) -> Column:
    offsets = np.append(0, np.cumsum(np.bincount(numbers)))
    items = labels.take(np.argsort(numbers, kind="stable")).combine_chunks()
    return pa.LargeListArray.from_arrays(offsets, items)
