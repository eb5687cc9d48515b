"""Node columns as features. One pass over the table surveys a column, and a second encodes it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError
from halograph.readers import columns
from halograph.readers.columns import Column, Where
from halograph.readers.splits import PARTS

MAX_CATEGORIES = 100  # Unasked.
MAX_ASKED_CATEGORIES = 10_000
_MAX_CATEGORY_BYTES = 60  # Unasked. Longer values are free text.
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d(:.*)?"
_PLAIN_TYPES = (pa.bool_(), pa.float32(), pa.float64())
_LEAST_SPREAD = 1e-13  # Of the mean. Less is the rounding of a constant column.
_LEAST_COPIED = 20  # Labels. Fewer may agree with a column by chance.
HOLDS_SPLIT = "holds a split; see --split and --features"


@dataclass
class Gaps:
    """By column, the values that an encoding had to do without. A store keeps these, as JSON."""

    missing: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)  # Categories that the encoding lacks.


@dataclass(frozen=True)
class Encoding:
    """How one column becomes features. A store keeps these, as JSON."""

    column: str
    kind: Literal["numbers", "categories"]
    values: list[Any]  # For each feature, what fills a gap, or its category.
    scales: list[float] | None = None  # What divides a number after its mean is taken off.
    exact: bool = False  # Whether numbers are scaled before they are rounded to float32.

    def encode(self, column: Column, where: Where, gaps: Gaps) -> np.ndarray:
        """float32 [n, len(values)]. A category that is missing or new has only zeros."""
        if self.kind == "categories":
            text = _as_text(column)
            found = pc.index_in(text, pa.array(self.values, pa.large_string()))
            gaps.missing[self.column] += text.null_count
            gaps.unseen[self.column] += found.null_count - text.null_count
            codes = found.fill_null(-1).to_numpy()
            return (codes[:, None] == np.arange(len(self.values))).astype(np.float32)
        numbers, means = _as_matrix(column, self.column, where), np.array(self.values)
        if numbers is None:
            numbers = np.full((len(column), len(means)), np.nan, np.float32)
        numbers = numbers if self.exact else numbers.astype(np.float32, copy=False)
        if numbers.shape[1] != len(means):
            raise HalographError(
                f"{where(0)}: the lists from here have {numbers.shape[1]} items, not {len(means)}. "
                "Give all the same length."
            )
        if (missing := np.isnan(numbers)).any():
            gaps.missing[self.column] += int(missing.sum())
            numbers = np.where(missing, means, numbers)
        if self.scales is not None:
            numbers = (numbers - means) / self.scales
        return numbers.astype(np.float32, copy=False)

    def agrees(self, other: "Encoding", has_gaps: bool) -> bool:
        """Whether both give a column the same features. Unscaled, only its gaps meet the mean."""
        shapes = [(e.column, e.kind, len(e.values), e.scales is None) for e in (self, other)]
        if shapes[0] != shapes[1] or self.kind == "categories":
            return shapes[0] == shapes[1] and self.values == other.values
        if self.scales is None or other.scales is None:
            return not has_gaps or np.allclose(self.values, other.values, 1e-6)
        shift = np.subtract(self.values, other.values) / self.scales
        return np.allclose(shift, 0, atol=1e-4) and np.allclose(self.scales, other.scales, 1e-4, 0)


class Survey:
    """What a column holds. `is_asked` is whether the user named it as a feature."""

    def __init__(self, name: str, is_asked: bool) -> None:
        self.name, self._is_asked = name, is_asked
        self.gaps = self._rows = self._filled = self._numeric = 0
        self._error: HalographError | None = None  # The first value that is no number.
        self._moments: np.ndarray | None = None  # [3, width]: counts, means, squared deviations
        self._are_flags = True
        self._labels_of: dict[str, set[Any]] | None = {}  # By category; None if too many.
        self._empty = 0
        self._is_mixed = False  # Whether some value has two labels.
        self._copied: int | None = None if is_asked else 0  # Labels that it equals, if all.

    def add(self, column: Column, where: Where, labels: Column | None) -> None:
        self._rows += len(column)
        try:
            numbers = _as_matrix(column, self.name, where)
        except HalographError as error:
            self._error = self._error or error
            items = _parsed(column, self.name)
            items = columns.flatten(items, where)[0] if columns.is_list(items) else items
            filled, numeric = columns.count_numeric(items)
        else:
            filled = numeric = 0 if numbers is None else self._add_numbers(numbers, where)
            self._compare(numbers, labels, where)
        self._filled, self._numeric = self._filled + filled, self._numeric + numeric
        self._add_categories(column, labels)

    def encoding(self, scale: bool) -> Encoding | str:
        """Or why it is left out."""
        if not self._filled:
            return "no values"
        if 2 * self._numeric >= self._filled:
            if self._error:
                raise HalographError(f"{self._error} Or leave the column out, with --features.")
            assert self._moments is not None
            if self._copies_label():
                return "a copy of the label; see --features"
            counts, means, squares = self._moments
            self.gaps = int(self._rows * len(counts) - counts.sum())
            spread = np.sqrt(squares / self._rows)
            scales = np.where(spread > _LEAST_SPREAD * abs(means), spread, 1).tolist()
            is_scaled = scale and not self._are_flags
            return Encoding(
                self.name, "numbers", means.tolist(), scales if is_scaled else None, True
            )
        if not self._labels_of:
            return "neither numbers nor a few categories"
        values, self.gaps = sorted(self._labels_of), self._empty
        doubt = None if self._is_asked else self._doubt(values)
        return doubt or Encoding(self.name, "categories", values)

    def gives_label_away(self) -> bool:
        """Whether it has a few values, each with one label, and nobody asked for it."""
        labels = [*(self._labels_of or {}).values()]
        if self._is_asked or self._is_mixed or 2 * len(labels) > self._rows - self._empty:
            return False
        return len(set().union(*labels)) > 1

    def _copies_label(self) -> bool:
        """Whether its numbers are the label's, or a code for each class."""
        if self._copied is not None and self._copied >= _LEAST_COPIED:
            return True
        if self._filled < _LEAST_COPIED or not self.gives_label_away():
            return False
        labels = [own for own in (self._labels_of or {}).values() if own]
        return len(set().union(*labels)) == len(labels)

    def _compare(self, numbers: np.ndarray | None, labels: Column | None, where: Where) -> None:
        if self._copied is None or numbers is None or labels is None:
            return
        try:
            targets = _as_matrix(labels, "", where)
        except HalographError:  # They are names.
            self._copied = None
            return
        if targets is None:
            return
        if targets.shape != numbers.shape:
            self._copied = None
            return
        known = ~np.isnan(numbers + targets)
        kind = np.float32 if np.float32 in (numbers.dtype, targets.dtype) else np.float64
        is_same = np.array_equal(numbers[known].astype(kind), targets[known].astype(kind))
        self._copied = self._copied + int(known.any(1).sum()) if is_same else None

    def _doubt(self, values: list[str]) -> str | None:
        is_long = max(len(value.encode()) for value in values) > _MAX_CATEGORY_BYTES
        is_date = columns.matches(pa.array(values), _DATE).any()
        if is_long or is_date or not 1 < len(values) <= (self._rows - self._empty) / 2:
            return "neither numbers nor a few categories"
        if {value.lower() for value in values} <= set(PARTS):
            return HOLDS_SPLIT
        return "gives the label away; see --features" if self.gives_label_away() else None

    def _add_numbers(self, numbers: np.ndarray, where: Where) -> int:
        known = ~np.isnan(numbers)
        counts = known.sum(0)
        means = numbers.sum(0, np.float64, where=known) / np.maximum(counts, 1)
        squares = np.square(numbers - means).sum(0, where=known)
        self._are_flags = self._are_flags and bool(((numbers == 0) | (numbers == 1))[known].all())
        if self._moments is None:
            self._moments = np.stack([counts, means, squares])
        elif len(counts) != self._moments.shape[1]:
            self._error = self._error or HalographError(
                f"{where(0)}: the lists from here have {len(counts)} items, but the first has "
                f"{self._moments.shape[1]}. Give all the same length."
            )
        else:
            before, step = self._moments[0], means - self._moments[1]
            share = counts / np.maximum(before + counts, 1)
            self._moments += np.stack([counts, step * share, squares + step**2 * before * share])
        return int(counts.sum())

    def _add_categories(self, column: Column, labels: Column | None) -> None:
        most = MAX_ASKED_CATEGORIES if self._is_asked else MAX_CATEGORIES
        if self._labels_of is None or column.null_count == len(column):
            self._empty += len(column)
            return
        is_plain = columns.is_text(column) or column.type in _PLAIN_TYPES
        is_few = (is_plain or pa.types.is_integer(column.type)) and (
            len(pc.unique(column[: 4 * most])) <= most + 2
        )
        if not is_few or len(distinct := pc.unique(column)) > most + 2:
            self._labels_of = None
            return
        for value in distinct.cast(pa.large_string()).to_pylist():
            if value:
                self._labels_of.setdefault(value, set())
        if distinct.null_count or "" in distinct.to_pylist():
            self._empty += _as_text(column).null_count
        if labels is not None and not pa.types.is_nested(labels.type) and not self._is_mixed:
            pairs = pa.table({"value": _as_text(column), "label": labels}).drop_null()
            pairs = pairs.group_by(pairs.column_names, use_threads=False).aggregate([])
            # More pairs than values are mixed already.
            for value, label in zip(*pairs[: most + 3].to_pydict().values(), strict=True):
                self._labels_of[value].add(label)
            self._is_mixed = any(len(own) > 1 for own in self._labels_of.values())
        if len(self._labels_of) > most:
            self._labels_of = None


def _as_text(column: Column) -> Column:
    text = column.cast(pa.large_string())
    return pc.if_else(pc.equal(text, ""), None, text)


def _parsed(column: Column, name: str) -> Column:
    """Neo4j and Neptune mark a column of lists in its name, and write them as `1;2`."""
    return columns.parse_lists(column, r"[,;\s]+", always=name.endswith("[]"))


def _as_matrix(column: Column, name: str, where: Where) -> np.ndarray | None:
    """[n, width] with NaN for gaps, or None if there are only gaps."""
    if (column := _parsed(column, name)).null_count == len(column):
        return None
    if columns.is_list(column):
        numbers = columns.to_matrix(column, where, allow_missing=True)
    else:
        numbers = columns.to_numbers(column, where, allow_missing=True, exact=True)[:, None]
    return None if np.isnan(numbers).all() else numbers
