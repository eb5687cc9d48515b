"""What a column's values are like. Each fact is worked out when a rule first asks for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.readers import columns, dates, lists, words
from halograph.readers.columns import Column, Where
from halograph.readers.names import name_words, plain_name

FREQUENT = 5  # Rows, from which a value can teach a model anything.
_GLANCE = 64  # Values that spare a search of all, where they show that it is in vain.
_MOST_ITEMS = 1 << 22  # That sparse vectors are unpacked to.
_UNKNOWN_NUMBER = r"(?i)[-?.\x{2013}\x{2014}]+|unknown|missing|[+-]?inf(inity)?|#[A-Z/0]+[!?]"


@dataclass(frozen=True)
class Beside:
    """What stands beside a surveyed column. Each array has an entry for each of its rows."""

    names: Collection[str] = ()  # The plain names of the table's columns.
    has_types: bool = False  # Whether the file tells numbers from text.
    counters: list[np.ndarray] = field(default_factory=list)  # Row numbers and ids, as floats.
    label: "Survey | None" = None  # With nulls for the unlabelled rows.
    targets: np.ndarray | None = None  # [n, K]: a regression's, or 0 and 1 for the largest classes
    is_regression: bool = False


class Survey:
    """`as_numbers` gives the column with numbers spelt plainly, if its file has another way."""

    def __init__(
        self,
        name: str,
        column: Column,
        where: Where,
        beside: Beside | None = None,
        as_numbers: Callable[[], Column] | None = None,
    ) -> None:
        self.name, self.where, self.beside = name, where, beside or Beside()
        self.plain_name, self.name_words = plain_name(name), name_words(name)
        if size := lists.sparse_size(column):
            column, as_numbers = column[: max(1, _MOST_ITEMS // size)], None
        self._as_numbers = as_numbers or (lambda: column)
        self.column = words.without_gaps(column)
        self.is_text, self.rows = columns.is_text(column), len(column)
        self.filled = self.rows - self.column.null_count

    def share(self, pattern: str) -> float:
        """Of the filled values, those that fit `pattern`."""
        if not self.is_text or not self.filled:
            return 0
        return columns.matches(self.column.drop_null(), pattern).sum() / self.filled

    def first(self, rows: np.ndarray) -> str:
        """The place and the value of the first of these rows, bool [n], for a message."""
        row = int(rows.argmax())
        return f"{self.where(row)}: {str(self.column[row])[:60]!r}"

    # Its distinct values.

    @cached_property
    def is_plain(self) -> bool:
        """Whether each cell has one number, boolean or text."""
        return self.is_text or columns.looks_numeric(self.column)

    @cached_property
    def _groups(self) -> tuple[np.ndarray, pa.Array]:
        if self.is_plain:
            is_half = self.column.type == pa.float16()  # Arrow cannot count those.
            return words.group_spellings(self.column.cast(pa.float32()) if is_half else self.column)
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

    @cached_property
    def frequent_share(self) -> float:
        """Of the filled rows, those with a frequent value."""
        return self.counts[self.counts >= FREQUENT].sum() / max(1, self.filled)

    @property
    def repeats(self) -> bool:
        """Whether its values recur enough for a model to learn from them."""
        return 2 * self.distinct <= self.filled or self.frequent_share >= 0.2

    # Its numbers.

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_plain:
            return np.full(self.rows, np.nan), self.column.is_valid().to_numpy(False)
        return read_numbers(self._as_numbers() if self.is_text else self.column)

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
        if not self.is_text or all(np.isnan(dates.to_seconds(glance, o)).all() for o in dates.ORDERS):
            return []
        found = {order: dates.to_seconds(self.column, order) for order in dates.ORDERS}
        counts = {order: np.count_nonzero(~np.isnan(found[order])) for order in found}
        if 2 * (most := max(counts.values())) < self.filled:
            return []
        orders = [order for order in counts if counts[order] == most]
        is_clear = np.array_equal(*found.values(), equal_nan=True) or self.share(r"\d+\..*") > 0
        if len(orders) == 1 or is_clear:  # Dates with points start with the day.
            return orders[:1]
        days = {order: found[order][~np.isnan(found[order])].astype("M8[s]") for order in orders}
        monthly = [o for o in orders if (days[o].astype("M8[M]") == days[o].astype("M8[D]")).all()]
        return monthly[:1] or orders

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
        of_numbers = self.share(r"(?i)(\w+\()?([\d\W]|\de|nan?|null|dtype=[\w.]+)*") == 1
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

    # Its words.

    @cached_property
    def words(self) -> "Survey":
        found = words.split_words(self.column)[0] if self.is_text else pa.array([], pa.int64())
        return Survey(self.name, found, self.where)


def read_numbers(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """float64 [n] with NaN for what is no finite number, and bool [n]: those that are no gaps."""
    strays = np.zeros(len(column), bool)
    if not columns.is_text(column):
        numbers = column.cast(pa.float64(), safe=False)
    else:
        try:
            column[:_GLANCE].cast(pa.float64())  # A cast is slow to fail.
            numbers = column.cast(pa.float64())
        except pa.ArrowInvalid:
            is_number = columns.matches(column, columns.NUMBER)
            numbers = pc.if_else(is_number, column, None).cast(pa.float64())
            others = column.filter(~is_number)
            is_true, is_false = (columns.matches(others, f"(?i){w}") for w in ("true", "false"))
            is_gap = columns.matches(others, f"{columns.MISSING}|{_UNKNOWN_NUMBER}")
            strays[~is_number] = ~(is_true | is_false | is_gap)
            flags = pa.array(is_true * 1.0, mask=~(is_true | is_false))
            numbers = pc.replace_with_mask(numbers, pa.array(~is_number), flags)
    found = numbers.to_numpy(zero_copy_only=False)
    return np.where(np.isinf(found), np.nan, found), strays
