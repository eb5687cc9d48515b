"""A label column: classes, several labels a node, or regression targets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError
from halograph.readers import columns
from halograph.readers.columns import Column, Where
from halograph.readers.ids import as_integers
from halograph.readers.options import LabelKind

MAX_LABEL_CELLS = 1 << 34
_MOST_ROUNDING = 1e-4  # Of a target's standard deviation.


@dataclass(frozen=True)
class NodeLabels:
    kind: LabelKind
    y: np.ndarray  # int64 [N], int8 [N, K], or floats [N] or [N, K]; -1 or NaN if unlabelled
    values: pa.Array | None  # Each class or label as written.
    note: str | None = None

    @property
    def width(self) -> int:
        return self.y[:1].size if self.values is None else len(self.values)


def read_labels(
    column: Column,
    where: Where,
    check_room: Callable[[int], None],
    *,
    kind: str | None,
    unlabelled: str | None,
    from_text: bool,
) -> NodeLabels:
    """`kind` overrides the guess. The strings of a typed file are never taken for numbers."""
    column = blank_to_null(column, unlabelled, from_text)
    # Blanks separate numbers, but may be part of a name.
    words = columns.is_text(column) and not columns.matches(column, r"[\d\W eE]*").all()
    separators = r"\s*[,;|]\s*|'\s+'" if words else r"[,;|\s]+"
    column = columns.parse_lists(column, separators, always=kind == "multilabel")
    if column.null_count == len(column):
        raise HalographError(f"{where(0)}: no node has a label. Choose another --label.")
    if columns.is_list(column):
        return _from_lists(column, where, kind, check_room)
    if kind == "multilabel":
        raise HalographError(f"{where(0)}: several labels need lists or text, not {column.type}.")
    if kind == "regression" or (kind is None and _holds_floats(column, from_text)):
        y = _narrowed(columns.to_numbers(column, where, allow_missing=True, exact=True))
        known = y[~np.isnan(y)]
        hint = "The labels are floats, so this is regression. If not, add --label-kind class."
        whole = kind is None and (known == np.round(known)).all()
        return NodeLabels("regression", y, None, hint if whole else None)

    classes, values = _encode(as_integers(column) if from_text else column, where)
    note = None
    if values[0].as_py() == -1:
        note = "The label -1 is a class. If it means no label, add --unlabelled=-1."
    elif (
        kind is None and pa.types.is_integer(values.type) and len(values) > max(50, len(column) / 4)
    ):
        note = "Each integer label is a class. For quantities, add --label-kind regression."
    return NodeLabels("class", classes, values, note)


def blank_to_null(column: Column, unlabelled: str | None, from_text: bool) -> Column:
    if columns.is_list(column) or pa.types.is_nested(column.type):
        return column
    if columns.is_text(column):
        # Among words, NA may be North America.
        numeric = from_text and columns.looks_numeric(column)
        blank = columns.matches(column, columns.MISSING if numeric else "")
    else:
        blank = column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if unlabelled is not None and (columns.is_text(column) or columns.looks_numeric(column)):
        named = pc.equal(column.cast(pa.large_string()), unlabelled).fill_null(False)
        blank = blank | named.to_numpy(zero_copy_only=False)
    return pc.if_else(blank, None, column)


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


def _holds_floats(column: Column, from_text: bool) -> bool:
    if columns.is_text(column):
        fractions = columns.matches(column, r"[^\pL]*(\d*[.,]\d+|\d[eE][+-]?\d+)+[^\pL]*")
        return from_text and bool(fractions.any()) and columns.looks_numeric(column)
    return pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)


def _encode(column: Column, where: Where) -> tuple[np.ndarray, pa.Array]:
    """Each value's index [n] (-1 if null) among the sorted distinct values, and those."""
    try:
        values = pc.unique(column).drop_null().sort()
        return pc.index_in(column, values).fill_null(-1).to_numpy().astype(np.int64), values
    except pa.ArrowException:
        raise HalographError(
            f"{where(0)}: labels are numbers, strings or lists of those, not {column.type}."
        ) from None


def _from_lists(
    lists: Column, where: Where, kind: str | None, check_room: Callable[[int], None]
) -> NodeLabels:
    if kind == "class":
        raise HalographError(f"{where(0)}: a list is not one class. Leave out --label-kind.")
    items, lengths, item_where = columns.flatten(lists, where)
    present = lengths >= 0
    written = columns.is_text(items)
    if written:
        items = as_integers(pc.utf8_trim(items, "'\" "))

    one_length = lengths.max() > 1 and (lengths[present] == lengths.max()).all()
    if kind != "regression" and one_length and _holds_flags(items):
        flags = columns.to_matrix(lists, where, allow_missing=True)
        return NodeLabels("multilabel", np.nan_to_num(flags, nan=-1).astype(np.int8), None)
    if kind == "regression" or (kind is None and _holds_floats(items, written)):
        y = _narrowed(columns.to_matrix(lists, where, allow_missing=True))
        return NodeLabels("regression", y, None)

    items = blank_to_null(items, None, from_text=False)
    label, values = _encode(items, item_where)
    if not 0 < len(values) * len(lists) <= MAX_LABEL_CELLS:
        raise HalographError(
            f"{where(0)}: the lists name {len(values):,} labels for {len(lists):,} nodes, but the "
            f"product must be from 1 to {MAX_LABEL_CELLS:,}. Check --label, or drop rare labels."
        )
    check_room(2 * len(lists) * len(values))  # With a copy.
    y = np.zeros((len(lists), len(values)), np.int8)
    node = np.repeat(np.arange(len(lists)), np.maximum(lengths, 0))
    y[node[label >= 0], label[label >= 0]] = 1
    y[~present] = -1
    return NodeLabels("multilabel", y, values)


def _holds_flags(items: Column) -> bool:
    """Whether lists hold a 0 or 1 for every label, not the names of some."""
    if not columns.looks_numeric(items):
        return False
    distinct = pc.unique(items).cast(pa.large_string())
    return bool(columns.matches(distinct, r"(?i)[01](\.0*)?|true|false").all())
