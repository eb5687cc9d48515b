"""A label column: classes, several labels a node, or regression targets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.label_rules import KINDS, UNLABELLED, marks_no_label, sole_negative
from halograph.importing.columns.rules import decide
from halograph.importing.columns.survey import Survey
from halograph.importing.tables import dtypes, lists, words
from halograph.importing.tables.dtypes import Column
from halograph.importing.tables.ids import as_integers
from halograph.store.labels import LabelKind

MAX_LABEL_CELLS = 1 << 34
_MOST_ROUNDING = 1e-4  # Of a target's standard deviation.


@dataclass(frozen=True)
class NodeLabels:
    kind: LabelKind
    y: np.ndarray  # int64 [N], int8 [N, K], or floats [N] or [N, K]; -1 or NaN if unlabelled
    values: pa.Array | None  # Each class or label as written.

    @property
    def width(self) -> int:
        return self.y[:1].size if self.values is None else len(self.values)


def seem_labelled(column: Column, unlabelled: str | None) -> np.ndarray:
    """bool [n], from these rows alone."""
    column = _without(words.without_gaps(column), unlabelled or "-1")
    return column.is_valid().to_numpy(zero_copy_only=False)


def read_labels(
    survey_of: Callable[[Column], Survey],
    column: Column,
    check_room: Callable[[int], None],
    *,
    kind: str | None,
    unlabelled: str | None,
) -> tuple[NodeLabels, list[str]]:
    """Also notes. `kind` overrules the rules, and with "" as `unlabelled`, no value marks a gap."""
    survey, notes = survey_of(_without(_without(column, ""), unlabelled)), []
    if unlabelled != "":
        for marker in marks_no_label(survey):
            survey = survey_of(_without(survey.column, marker))
            notes.append(_marker_note(marker))
    if not survey.filled:
        raise HalographError(f"{survey.where(0)}: no node has a label. Choose another --label.")
    found, why = (kind, "") if kind else decide(KINDS, survey) or ("class", "")
    if why:
        notes.append(f"The label's kind is {found}, since {why}; see --label-kind.")
    if unlabelled is None and decide(UNLABELLED[found], survey):
        marker = f"{sole_negative(survey):g}"
        survey = survey_of(pc.if_else(survey.numbers < 0, None, survey.column))
        notes.append(_marker_note(marker))
    if found == "multilabel":
        return _several(survey, check_room), notes
    if found == "regression":
        return _targets(survey), notes
    if survey.is_bracketed and survey.holds_flags:
        return _one_hot(survey), notes
    if lists.holds_lists(survey.column):
        raise HalographError(f"{survey.where(0)}: a list is not one class. Leave out --label-kind.")
    return NodeLabels("class", *_numbered(survey, survey.context.has_types)), notes


def _marker_note(marker: str) -> str:
    return f"{marker!r} was read as no label. If it is one, add --unlabelled ''."


def _without(column: Column, value: str | None) -> Column:
    """With nulls for `value`, and for NaN."""
    if pa.types.is_floating(column.type):
        column = words.without_gaps(column)
    if value is None or not (dtypes.is_text(column) or dtypes.looks_numeric(column)):
        return column
    if dtypes.is_text(column):
        is_value = pc.equal(column, value)
        if value.lstrip("-").isdigit():
            is_value = pc.or_(is_value, pc.equal(column, f"{value}.0"))
    elif value:
        is_value = pc.equal(column.cast(pa.large_string()), value.removesuffix(".0"))
    else:
        return column
    return pc.if_else(is_value.fill_null(False), None, column)


def _targets(survey: Survey) -> NodeLabels:
    if survey.is_bracketed or survey.holds_vectors:
        y = lists.to_matrix(survey.column, survey.where)
    else:
        y = dtypes.to_numbers(survey.plain_numbers, survey.where, allow_missing=True, exact=True)
    return NodeLabels("regression", _narrowed(y), None)


def _narrowed(y: np.ndarray) -> np.ndarray:
    """Targets as float32, which a user's loss expects, unless that would blur their differences."""
    narrow = y.astype(np.float32)
    for exact, rounded in zip(*(each.reshape(len(y), -1).T for each in (y, narrow)), strict=True):
        known = ~np.isnan(exact)
        exact, rounded = exact[known].astype(np.float64), rounded[known]
        varies = len(exact) and exact.min() < exact.max()
        if varies and abs(exact - rounded).max() > _MOST_ROUNDING * exact.std():
            return y
    return narrow


def _numbered(survey: Survey, has_types: bool) -> tuple[np.ndarray, pa.Array]:
    """Each value's index [n] (-1 if null) among the sorted distinct values, and those."""
    if pa.types.is_nested(survey.column.type):
        raise HalographError(
            f"{survey.where(0)}: labels are numbers, strings or lists of those, not "
            f"{survey.column.type}."
        )
    codes, values = words.group_spellings(survey.column, folds=survey.folds)
    if survey.is_text and not has_types:
        integers = as_integers(pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1"))
        values = values if dtypes.is_text(integers) else integers
    order = pc.sort_indices(values).to_numpy()
    return np.append(np.argsort(order), -1)[codes], values.take(order)


def _flags(survey: Survey) -> np.ndarray:
    """int8 [n, K]. A row with any gap is unlabelled."""
    flags = lists.to_matrix(survey.column, survey.where)
    return np.where(np.isnan(flags).any(1, keepdims=True), -1, flags).astype(np.int8)


def _one_hot(survey: Survey) -> NodeLabels:
    flags = _flags(survey)
    if (several := (ones := (flags == 1).sum(1)) > 1).any():
        raise HalographError(f"{survey.first(several)} is not one class. Leave out --label-kind.")
    if not ones.any():
        raise HalographError(f"{survey.where(0)}: no node has a label. Choose another --label.")
    y = np.where(ones == 1, flags.argmax(1), -1)
    return NodeLabels("class", y, pa.array(np.arange(flags.shape[1])))


def _several(survey: Survey, check_room: Callable[[int], None]) -> NodeLabels:
    if survey.items is None:
        raise HalographError(
            f"{survey.where(0)}: several labels need lists or text, not {survey.column.type}."
        )
    if survey.holds_flags:
        return NodeLabels("multilabel", _flags(survey), None)
    label, values = _numbered(survey.items, has_types=False)
    if not 0 < len(values) * survey.rows <= MAX_LABEL_CELLS:
        raise HalographError(
            f"{survey.where(0)}: the lists name {len(values):,} labels for {survey.rows:,} nodes, "
            f"but the product must be from 1 to {MAX_LABEL_CELLS:,}. Check --label, or drop rare "
            "labels."
        )
    check_room(2 * survey.rows * len(values))  # With a copy.
    y = np.zeros((survey.rows, len(values)), np.int8)
    y[lists.row_of_items(survey.lengths)[label >= 0], label[label >= 0]] = 1
    y[survey.lengths < 0] = -1
    return NodeLabels("multilabel", y, values)
