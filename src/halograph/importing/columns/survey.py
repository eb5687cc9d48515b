"""What a column's values are like. Each fact is worked out when a rule first asks for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.columns.period import Period
from halograph.importing.tables import dates, dtypes, lists, words
from halograph.importing.tables.dtypes import Column, Where
from halograph.importing.tables.names import name_words, plain_name

FREQUENT = 5  # Rows, from which a value can teach a model anything.
_GLANCE = 64  # Values that spare a search of all, where they show that it is in vain.
_MOST_ITEMS = 1 << 22  # That sparse vectors are unpacked to.
_COMMONEST = 256


@dataclass(frozen=True)
class KnownLabels:
    is_regression: bool
    codes: np.ndarray  # int64 [n]: the same for the same label, and -1 for none
    columns: np.ndarray  # [n, K]: targets, or 0 and 1 for the largest classes; NaN for no label


@dataclass(frozen=True)
class Context:
    """What stands beside a surveyed column. Each array has an entry for each of its rows."""

    has_types: bool = False  # Whether the file tells numbers from text.
    counters: list[np.ndarray] = field(default_factory=list)  # Row numbers, and integer ids.
    labels: KnownLabels | None = None
    column: Callable[[str], "Survey | None"] = lambda _: None  # Another, by its plain name.
    period: Period = field(default_factory=Period)
    # For each column of dates that tell of the future, bool [n]: the rows that have one.
    later_dates: Callable[[], list[np.ndarray]] = list


class Survey:
    """`as_numbers` gives the column with numbers spelt plainly, if its file has another way.

    With `finds_gaps`, values such as `NA` count as gaps.
    """

    def __init__(
        self,
        name: str,
        column: Column,
        where: Where,
        context: Context | None = None,
        as_numbers: Callable[[], Column] | None = None,
        *,
        finds_gaps: bool = True,
    ) -> None:
        self.name, self.where, self.context = name, where, context or Context()
        self.plain_name, self.name_words = plain_name(name), name_words(name)
        if size := lists.sparse_size(column):  # The rest count as gaps.
            column = pc.if_else(np.arange(len(column)) * size <= _MOST_ITEMS, column, None)
        self._as_numbers = as_numbers
        self.column = words.without_gaps(column) if finds_gaps else column
        self.is_text, self.rows = dtypes.is_text(column), len(column)
        self.filled = self.rows - self.column.null_count

    @property
    def is_filled(self) -> np.ndarray:
        """bool [n]"""
        return self.column.is_valid().to_numpy(zero_copy_only=False)

    def share(self, pattern: str) -> float:
        """Of the filled values, those that fit `pattern`."""
        if not self.is_text or not self.filled:
            return 0
        return float(dtypes.matches(self.column.drop_null(), pattern).mean())

    def first(self, rows: np.ndarray) -> str:
        return dtypes.quote_first(rows, self.column, self.where)

    # Its distinct values.

    @cached_property
    def is_plain(self) -> bool:
        """Whether each cell has one number, boolean or text."""
        return self.is_text or dtypes.looks_numeric(self.column)

    @cached_property
    def folds(self) -> bool:
        """Whether case does not count. In letters and in genotypes, it is the point."""
        is_short = self.share(r"\D\D?") == 1  # The pattern of all letters is slow to compile.
        return not is_short or self.share(r"\pL\pL?") < 1

    @cached_property
    def _groups(self) -> tuple[np.ndarray, pa.Array]:
        if self.is_plain:
            return words.group_spellings(self.column, folds=self.folds)
        if self.items is None or not self.items.is_plain:
            return np.full(self.rows, -1), pa.array([])
        # Equal lists get equal sums.
        rows = lists.row_of_items(self.lengths)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        items = self.items.codes + 1 if self.items.is_text else np.nan_to_num(self.items.numbers)
        sums = np.bincount(rows, items * np.sqrt(places + np.pi), self.rows)
        return words.group_spellings(pa.array(sums, mask=self.lengths < 0))

    @property
    def codes(self) -> np.ndarray:
        """int64 [n]: each row's place in `values`, or -1 for a gap."""
        return self._groups[0]

    @property
    def values(self) -> pa.Array:
        """The distinct ones, each in its commonest spelling."""
        return self._groups[1]

    @cached_property
    def counts(self) -> np.ndarray:
        """int64 [values]"""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @property
    def distinct(self) -> int:
        return len(self.values)

    @property
    def fits_categories(self) -> bool:
        """Whether a few values fill most of its rows."""
        return 2 * np.sort(self.counts)[-_COMMONEST:].sum() >= self.filled

    @property
    def is_empty(self) -> bool:
        """Also if it has only empty lists."""
        return not self.filled or (
            self.is_bracketed and self.items is not None and not self.items.filled
        )

    @property
    def is_constant(self) -> bool:
        return self.distinct == 1 and self.filled == self.rows

    @property
    def repeats(self) -> bool:
        """Whether its values recur enough for a model to learn from them."""
        frequent_share = self.counts[self.counts >= FREQUENT].sum() / max(1, self.filled)
        return 2 * self.distinct <= self.filled or frequent_share >= 0.2

    # Its numbers.

    @cached_property
    def plain_numbers(self) -> Column:
        """The column, with any numbers spelt plainly."""
        if not (self.is_text and self._as_numbers):
            return self.column
        return pc.if_else(self.column.is_valid(), self._as_numbers(), None)

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_plain:
            return np.full(self.rows, np.nan), self.is_filled
        return dtypes.read_numbers(self.plain_numbers)

    @property
    def numbers(self) -> np.ndarray:
        """float64 [n], NaN where a value is missing or no number."""
        return self._numbers[0]

    @property
    def strays(self) -> np.ndarray:
        """bool [n]: the values that are no numbers, and stand for no gap."""
        return self._numbers[1]

    @cached_property
    def known(self) -> np.ndarray:
        """float64: `numbers` without the NaNs."""
        return self.numbers[~np.isnan(self.numbers)]

    @cached_property
    def is_numeric(self) -> bool:
        return self.is_plain and len(self.known) > 0 and not self.strays.any()

    @cached_property
    def is_whole(self) -> bool:
        return self.is_numeric and bool((self.known == np.round(self.known)).all())

    @cached_property
    def is_flag(self) -> bool:
        return self.is_numeric and bool(((self.known == 0) | (self.known == 1)).all())

    # Its dates.

    @cached_property
    def date_orders(self) -> list[dates.Order]:
        """Those in which it holds dates, the likelier first. It is one, unless they differ."""
        if dates.is_temporal(self.column):
            return ["dmy"]
        glance = self.column.drop_null()[:_GLANCE]
        if all(np.isnan(dates.to_seconds(glance, order)).all() for order in dates.ORDERS):
            return []
        found = {order: dates.to_seconds(self.column, order) for order in dates.ORDERS}
        counts = {order: np.count_nonzero(~np.isnan(found[order])) for order in found}
        # A word such as `Never` is a gap.
        if (most := max(counts.values())) < 0.95 * self.filled * (self.share(r".*[1-9].*") or 1):
            return []
        orders = [order for order in counts if counts[order] == most]
        is_clear = (
            np.array_equal(found["dmy"], found["mdy"], equal_nan=True) or self.share(r"\d+\..*") > 0
        )
        if len(orders) == 1 or is_clear:  # Dates with points start with the day.
            return orders[:1]
        days = {order: found[order][~np.isnan(found[order])].astype("M8[s]") for order in orders}
        monthly = [o for o in orders if (days[o].astype("M8[M]") == days[o].astype("M8[D]")).all()]
        return monthly[:1] or orders

    @cached_property
    def date_readings(self) -> list[np.ndarray]:
        """Its dates as float64 [n] seconds, in each order that fits. Times of day are none."""
        found = [dates.read_loosely(self.column, order) for order in self.date_orders]
        return [seconds for seconds in found if not dates.are_times_of_day(seconds)]

    # Its lists.

    @cached_property
    def is_bracketed(self) -> bool:
        """Whether its type, its name or its brackets say that it holds lists."""
        if not self.is_text:
            return lists.holds_lists(self.column)
        filled = self.column.drop_null()
        is_all = lists.is_bracketed(filled[:_GLANCE]).all() and lists.is_bracketed(filled).all()
        return bool(is_all) or self.name.endswith("[]")  # As Neo4j and Neptune mark them.

    @cached_property
    def separators(self) -> str:
        """Blanks separate numbers, but may be part of a name."""
        of_numbers = self.share(r"(?i)(\w+\()?([\d\W]|\de|nan?|null|np\.\w+|dtype=[\w.]+)*") == 1
        return lists.BETWEEN_NUMBERS if of_numbers else lists.BETWEEN_WORDS

    @cached_property
    def _items(self) -> tuple["Survey | None", np.ndarray]:
        if not (self.is_text or lists.holds_lists(self.column)):
            return None, np.full(self.rows, -1)
        found = lists.to_lists(self.column, self.where, self.separators)
        items, lengths, where = lists.flatten(found, self.where)
        return Survey(self.name, items, where), lengths

    @property
    def items(self) -> "Survey | None":
        """The items of all rows, if it were read as lists."""
        return self._items[0]

    @property
    def lengths(self) -> np.ndarray:
        """int [n]: how many items each row has, or -1 for a gap."""
        return self._items[1]

    @cached_property
    def even_share(self) -> float:
        """Of the lists that have items, those of the commonest length."""
        lengths = self.lengths[self.lengths > 0]
        return np.bincount(lengths, minlength=1).max() / max(1, len(lengths))

    @cached_property
    def _holds_several(self) -> bool:
        """Whether its cells are lists, and not numbers or words."""
        if self.is_numeric or self.share(lists.INTERVAL) > 0.5:
            return False
        if not (self.is_bracketed or self.is_text) or self.items is None:
            return False
        return self.items.is_plain and (self.is_bracketed or self.lengths.max() > 1)

    @cached_property
    def holds_vectors(self) -> bool:
        """Lists of one length. Those of fractions are meant to be, even if a few are not."""
        if not self._holds_several or self.items is None:
            return False
        if len(self.items.known) <= 20 * self.items.strays.sum():
            return False
        if self.items.is_whole:
            return self.even_share >= 0.95
        return self.is_bracketed or np.median(self.lengths[self.lengths > 0]) > 1

    @cached_property
    def holds_flags(self) -> bool:
        """Lists with a 0 or 1 for every tag, and not the names of some."""
        is_even = self.holds_vectors and self.lengths.max() > 1
        return is_even and self.items is not None and self.items.is_flag

    @cached_property
    def holds_tags(self) -> bool:
        """Without brackets, its items must take turns, which those of `Paris, France` do not."""
        if not self._holds_several or self.items is None:
            return False
        if self.items.is_numeric:
            return self.items.is_whole and (self.is_bracketed or self.items.repeats)
        if self.is_bracketed:
            return True
        is_first = np.diff(lists.row_of_items(self.lengths), prepend=-1) > 0
        in_turn = np.intersect1d(self.items.codes[is_first], self.items.codes[~is_first])
        return 5 * len(in_turn) >= self.items.distinct and self.items.distinct < self.distinct

    # Its words.

    @cached_property
    def words(self) -> "Survey":
        cells = self.column if self.is_plain or self.items is None else self.items.column
        found = words.split_words(cells)[0] if dtypes.is_text(cells) else pa.nulls(0)
        return Survey(self.name, dtypes.plain_type(found), self.where, finds_gaps=False)
