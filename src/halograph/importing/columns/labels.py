"""A label column: classes, several labels a node, or regression targets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.label_rules import (
    KINDS,
    NEGATIVE_MARKERS,
    UNLABELLED,
    marks_no_label,
    sole_negative,
)
from halograph.importing.columns.rules import decide
from halograph.importing.columns.survey import Survey
from halograph.importing.tables import dtypes, lists, words
from halograph.importing.tables.dtypes import Column
from halograph.importing.tables.ids import as_integers
from halograph.importing.tables.names import list_names
from halograph.store.labels import LabelKind

MAX_LABEL_CELLS = 1 << 34
_MOST_ROUNDING = 1e-4  # Of a target's standard deviation.


@dataclass(frozen=True)
class Spelling:
    """How a column writes its labels, so that later rows can be read in the same way."""

    markers: list[str] = field(default_factory=list)  # Of no label.
    folds: bool = True
    separators: str = lists.BETWEEN_WORDS
    are_flags: bool = False


@dataclass(frozen=True)
class NodeLabels:
    """A class that only rows after the fitted period have is number `width`."""

    kind: LabelKind
    y: np.ndarray  # int64 [N], int8 [N, K], or floats [N] or [N, K]; -1 or NaN if unlabelled
    values: pa.Array | None  # Each class or label as written.
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def width(self) -> int:
        return self.y[:1].size if self.values is None else len(self.values)

    @property
    def labelled(self) -> np.ndarray:
        """bool [N]"""
        y = self.y.reshape(len(self.y), -1)
        return np.asarray(~(np.isnan(y) if self.kind == "regression" else y < 0).any(1))

    def padded(self, rows: int) -> np.ndarray:
        """`y`, and so many more rows without a label."""
        none = np.nan if self.kind == "regression" else -1
        return np.concatenate([self.y, np.full((rows, *self.y.shape[1:]), none, self.y.dtype)])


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
    survey, markers = survey_of(_without(_without(column, ""), unlabelled)), []
    if unlabelled != "":
        for marker in marks_no_label(survey):
            survey = survey_of(_without(survey.column, marker))
            markers.append(marker)
    notes = [*map(_marker_note, markers)]
    if not survey.filled:
        raise HalographError(f"{survey.where(0)}: no node has a label. Choose another --label.")
    found, why = (kind, "") if kind else decide(KINDS, survey) or ("class", "")
    if why:
        notes.append(f"The label's kind is {found}, since {why}; see --label-kind.")
    if unlabelled is None and decide(UNLABELLED[found], survey):
        markers.append(f"{sole_negative(survey):g}")
        survey = survey_of(pc.if_else(survey.numbers < 0, None, survey.column))
        notes.append(_marker_note(markers[-1]))
    if found == "multilabel":
        labels = _several(survey, check_room)
    elif found == "regression":
        labels = _targets(survey)
    elif survey.is_bracketed and survey.holds_flags:
        labels = _one_hot(survey)
    elif lists.holds_lists(survey.column):
        raise HalographError(f"{survey.where(0)}: a list is not one class. Leave out --label-kind.")
    else:
        y, values = _numbered(survey, survey.context.has_types)
        labels = NodeLabels("class", y, values, Spelling(folds=survey.folds))
    return replace(labels, spelling=replace(labels.spelling, markers=markers)), notes


def read_later(
    early: NodeLabels,
    survey_of: Callable[[Column], Survey],
    column: Column,
    unlabelled: str | None,
) -> tuple[np.ndarray, list[str]]:
    """The `y` of further rows, each by itself and as the `early` ones were read. Also notes."""
    spelling = early.spelling
    for marker in ("", unlabelled, *spelling.markers):
        column = _without(column, marker)
    if early.kind != "class" or spelling.are_flags:
        column = words.without_gaps(column)
    survey = survey_of(column)
    if not survey.filled:
        return replace(early, y=early.y[:0]).padded(len(column)), []
    if early.kind == "regression":
        y = _later_matrix(survey, early) if early.y.ndim > 1 else _numbers(survey)
        if unlabelled is None and not (early.y < 0).any():
            y = np.where(np.isin(y, NEGATIVE_MARKERS), np.nan, y)
        return y.astype(early.y.dtype), []
    if spelling.are_flags:
        flags = _flags(_later_matrix(survey, early))
        return flags if early.kind == "multilabel" else _marked_class(survey, flags), []
    assert early.values is not None
    known = early.values.cast(pa.large_string()).to_pylist()
    if early.kind == "class":
        y, new = _later_classes(survey, known, spelling.folds, finds_gaps=unlabelled != "")
        fate = "No model can predict them, so they count as wrong"
    else:
        cells = lists.to_lists(column, survey.where, spelling.separators)
        items, lengths, _ = lists.flatten(cells, survey.where)
        items = words.without_gaps(items).cast(pa.large_string())
        label = words.find(items, known, folds=spelling.folds)
        y, new = _marked(lengths, label, len(known)), items.filter(label < 0).drop_null()
        fate = "They are left out"
    if not len(new):
        return y, []
    shown = list_names(pc.unique(new).to_pylist(), 5)
    return y, [f"Labels that no row before the validation time has: {shown}. {fate}."]


def _later_matrix(survey: Survey, early: NodeLabels) -> np.ndarray:
    y = lists.to_matrix(survey.column, survey.where)
    if y.size and y.shape[1] != early.width:
        raise HalographError(
            f"{survey.first(survey.is_filled)} has {y.shape[1]} items, but the earlier labels "
            f"have {early.width}. Give all the same length."
        )
    return y if y.size else np.full((survey.rows, early.width), np.nan)


def _later_classes(
    survey: Survey, known: list[str], folds: bool, *, finds_gaps: bool
) -> tuple[np.ndarray, Column]:
    """int64 [n], and the values that are new."""
    if pa.types.is_nested(survey.column.type):
        raise HalographError(f"{survey.where(0)}: a list is not one class, as the earlier are.")
    text = survey.column.cast(pa.large_string())
    y = words.find(text, known, folds=folds).astype(np.int64)
    is_new = (y < 0) & survey.is_filled
    if finds_gaps:  # The newest rows may be the first whose label is not known yet.
        negative = "|".join(rf"{marker}(\.0+)?" for marker in NEGATIVE_MARKERS)
        is_new &= ~dtypes.matches(text, f"{dtypes.MISSING}|{dtypes.UNKNOWN_NUMBER}|{negative}")
    return np.where(is_new, len(known), y), text.filter(is_new)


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
        y = _numbers(survey)
    return NodeLabels("regression", _narrowed(y), None)


def _numbers(survey: Survey) -> np.ndarray:
    return dtypes.to_numbers(survey.plain_numbers, survey.where, allow_missing=True, exact=True)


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


def _flags(flags: np.ndarray) -> np.ndarray:
    """int8 [n, K]. A row with any gap is unlabelled."""
    return np.where(np.isnan(flags).any(1, keepdims=True), -1, flags).astype(np.int8)


def _one_hot(survey: Survey) -> NodeLabels:
    flags = _flags(lists.to_matrix(survey.column, survey.where))
    if (y := _marked_class(survey, flags)).max() < 0:
        raise HalographError(f"{survey.where(0)}: no node has a label. Choose another --label.")
    return NodeLabels("class", y, pa.array(np.arange(flags.shape[1])), Spelling(are_flags=True))


def _marked_class(survey: Survey, flags: np.ndarray) -> np.ndarray:
    if (several := (ones := (flags == 1).sum(1)) > 1).any():
        raise HalographError(f"{survey.first(several)} is not one class. Leave out --label-kind.")
    return np.where(ones == 1, flags.argmax(1), -1)


def _several(survey: Survey, check_room: Callable[[int], None]) -> NodeLabels:
    if survey.items is None:
        raise HalographError(
            f"{survey.where(0)}: several labels need lists or text, not {survey.column.type}."
        )
    if survey.holds_flags:
        flags = _flags(lists.to_matrix(survey.column, survey.where))
        return NodeLabels("multilabel", flags, None, Spelling(are_flags=True))
    label, values = _numbered(survey.items, has_types=False)
    if not 0 < len(values) * survey.rows <= MAX_LABEL_CELLS:
        raise HalographError(
            f"{survey.where(0)}: the lists name {len(values):,} labels for {survey.rows:,} nodes, "
            f"but the product must be from 1 to {MAX_LABEL_CELLS:,}. Check --label, or drop rare "
            "labels."
        )
    check_room(2 * survey.rows * len(values))  # With a copy.
    spelling = Spelling(folds=survey.items.folds, separators=survey.separators)
    return NodeLabels("multilabel", _marked(survey.lengths, label, len(values)), values, spelling)


def _marked(lengths: np.ndarray, label: np.ndarray, width: int) -> np.ndarray:
    """int8 [n, width], from each row's count of items [n], and each item's label or -1."""
    y = np.zeros((len(lengths), width), np.int8)
    y[lists.row_of_items(lengths)[label >= 0], label[label >= 0]] = 1
    y[lengths < 0] = -1
    return y
