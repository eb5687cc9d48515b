"""The times of rows as a store has them: int64, of one kind."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.tables import dates, dtypes
from halograph.importing.tables.dates import ORDERS, Order
from halograph.importing.tables.dtypes import INTEGER, MISSING, Column, is_text, matches
from halograph.importing.tables.table import Table
from halograph.store.sets import ALWAYS, FOREVER, TimeKind

KIND_NAMES = {"date": "dates", "integer": "whole numbers", "decimal": "decimal numbers"}
_EXAMPLES = {
    "date": "a date such as 2024-01-31 or 2024-01-31 14:30:00+01:00",
    "integer": "a whole number of at most 18 digits",
    "decimal": "a number of at most 12 digits before the point",
}
_MILLION = 1_000_000
_MOST = 2**62  # So that the difference of two times fits.
_GLANCE = 64
_PACKED = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_TWO_ORDERS = r"(\w+, )?\d\d?[-/] ?\d\d?[-/].*"  # Dates with points start with the day.
_CLOCK = r"\d\d?:.*"
_NAMED_ZONE = r".*:\d\d(\.\d+)? ?([AaPp][Mm])? ?[A-Z]{2,3}[TC]"
# Only names that mean one offset everywhere. CST, IST and BST do not.
_ZONES = {"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "JST": 9, "KST": 9}


@dataclass(frozen=True)
class TimeColumn:
    """How to read one. A date without a zone is in UTC. Without an `order`, each must show it."""

    name: str
    kind: TimeKind
    order: Order | None = None
    decimal: str | None = None

    @property
    def told(self) -> str:
        """Its kind, as --column would give it."""
        if self.kind != "date":
            return "number"
        return f"date:{self.order}" if self.order else "date"

    def read(self, table: Table) -> np.ndarray:
        """int64 [rows]"""
        column, where = table.data[self.name], table.where(self.name)
        times = self._ticks(table)
        if not (bad := times == ALWAYS).any():
            return times
        row = int(bad.argmax())
        if not _filled(column[row : row + 1]):
            raise HalographError(
                f"{where(row)}: the time is missing. Fill it in, or remove the row."
            )
        if self.kind == "date" and self.order is None and _fits_both(column[row : row + 1])[0]:
            raise HalographError(
                f"{dtypes.quote_first(bad, column, where)} may start with the day or with the "
                f"month. Add --column '{self.name}=date:dmy' or --column '{self.name}=date:mdy'."
            )
        raise HalographError(
            f"{dtypes.quote_first(bad, column, where)} is not a time like the others. "
            f"Write {_EXAMPLES[self.kind]}."
        )

    def _ticks(self, table: Table) -> np.ndarray:
        """With `ALWAYS` for what is no time."""
        if self.kind == "date":
            return _dates(table.data[self.name], self.order)
        return _numbers(table.plain_numbers(self.name, self.decimal), self.kind)


def find_time_column(
    tables: Iterable[Table],
    name: str,
    *,
    told: str | None = None,
    decimal: str | None = None,
    kind: TimeKind | None = None,
) -> TimeColumn:
    """`told` is its kind by --column, and `kind` that of a store's times. It reads what it must."""
    told = None if told == "skip" else told  # That is said of its hours and days as features.
    if told not in (None, "number", "date", "date:dmy", "date:mdy"):
        raise HalographError(f"{name!r} holds the times, so --column cannot call it {told}.")
    order = next((each for each in ORDERS if told == f"date:{each}"), None)
    are_dates = None if told is None else told != "number"
    found = kind
    for table in tables:
        name = table.require(name, "--time")
        if not len(filled := _filled(table.data[name])):
            TimeColumn(name, "date").read(table)  # It refuses the first gap.
            continue
        if are_dates is None:
            are_dates = _are_dates(filled, kind)
        if kind is not None and are_dates != (kind == "date"):
            raise HalographError(
                f"{table.path}, column {name!r} holds {'dates' if are_dates else 'numbers'}, but "
                f"the graph's times are {KIND_NAMES[kind]}. Write all times one way."
            )
        if not are_dates:
            numbers = dtypes.read_numbers(table.plain_numbers(name, decimal))[0]
            found = kind or ("decimal" if (numbers % 1 > 0).any() else "integer")
            if kind or found == "decimal" or pa.types.is_integer(filled.type):
                break
            continue
        found = "date"
        if order or not is_text(filled) or not (unclear := matches(filled, _TWO_ORDERS)).any():
            break
        dmy, mdy = (np.sum(_microseconds(filled.filter(unclear), o) != ALWAYS) for o in ORDERS)
        if dmy != mdy:
            order = "dmy" if dmy > mdy else "mdy"
            break
    return TimeColumn(name, found or "date", order, decimal)


def parse_time(text: str, kind: TimeKind, flag: str) -> int:
    """The value of the option `flag`, for a graph with times of this kind."""
    column = pa.chunked_array([[text.strip()]], pa.large_string())
    if kind == "date":
        column = pc.replace_substring_regex(column, r"^(\d{4})$", r"\1-01-01")
    (time,) = _dates(column, None) if kind == "date" else _numbers(column, kind)
    if time == ALWAYS:
        is_open = kind == "date" and _fits_both(column)[0]
        why = "may start with the day or with the month" if is_open else "is not one"
        raise HalographError(
            f"The graph's times are {KIND_NAMES[kind]}, and {flag} {text!r} {why}. "
            f"Write {_EXAMPLES[kind]}."
        )
    return int(time)


def fitted_before(valid_from: str | None, kind: TimeKind | None) -> int:
    """The end of the period that encodings are fitted on."""
    if valid_from is None:
        return FOREVER
    if kind is None:
        raise HalographError(
            "--valid-from needs a graph with times. Name their column with --time, or in a schema "
            "with `time`."
        )
    return parse_time(valid_from, kind, "--valid-from")


def times_to_arrow(times: np.ndarray, kind: TimeKind) -> pa.Array:
    """Dates are in UTC. `ALWAYS` and `FOREVER` are nulls."""
    values = times / _MILLION if kind == "decimal" else times
    array = pa.array(values, mask=(times == ALWAYS) | (times == FOREVER))
    return array.cast(pa.timestamp("us")) if kind == "date" else array


def format_time(time: int, kind: TimeKind) -> str:
    """As briefly as `parse_time` reads it back."""
    if kind == "date":
        text = str(np.datetime64(int(time), "us")).replace("T", " ")
        return re.sub(r"( 00:00:00)?\.0+$", "", text)
    return f"{Decimal(int(time)) / _MILLION:f}" if kind == "decimal" else str(time)


def unix_microseconds(numbers: np.ndarray) -> np.ndarray:
    """float64 [n]. Their size tells seconds from finer units. Outside 1973 to 2096 they are NaN."""
    found = np.full(len(numbers), np.nan)
    for per_second in (1, 1e3, 1e6, 1e9):
        fits = (numbers >= 1e8 * per_second) & (numbers < 4e9 * per_second)
        found[fits] = numbers[fits] * _MILLION / per_second
    return found


def _unix(column: Column) -> np.ndarray:
    if not (is_text(column) or dtypes.looks_numeric(column)):
        return np.full(len(column), ALWAYS)
    return _rounded(unix_microseconds(dtypes.read_numbers(column)[0]))


def _filled(column: Column) -> Column:
    if is_text(column):
        return column.filter(~matches(column, MISSING))
    return column.filter(pc.invert(column.is_null(nan_is_null=True)))


def _are_dates(filled: Column, kind: TimeKind | None) -> bool:
    """20240131 is a date, unless the graph's times are numbers. So is Unix time, if dates."""
    if not dtypes.looks_numeric(filled[:_GLANCE]):
        return True
    if kind == "date" and (_unix(filled[:_GLANCE]) != ALWAYS).all():
        return True
    if kind not in (None, "date") or not (is_text(filled) or pa.types.is_integer(filled.type)):
        return False
    dotted = r"\d+\.\d+\.\d+( .*)?"  # It passes for a number with separators.
    return bool(matches(filled.cast(pa.large_string()), f"{_PACKED}|{dotted}").mean() > 0.9)


def _numbers(column: Column, kind: TimeKind) -> np.ndarray:
    if not (is_text(column) or dtypes.looks_numeric(column)) or pa.types.is_boolean(column.type):
        return np.full(len(column), ALWAYS)
    numbers = dtypes.read_numbers(column)[0]
    if kind == "decimal":
        return _rounded(numbers * _MILLION)
    times = _rounded(np.where(numbers % 1 == 0, numbers, np.nan))
    if (long := (times != ALWAYS) & (abs(numbers) >= 2**53)).any():  # Nanoseconds since 1970.
        if is_text(column):
            long &= matches(column, INTEGER)
            column = pc.utf8_ltrim(column, "+")
        times[long] = column.filter(long).cast(pa.int64(), safe=False).to_numpy()
    return times


def _dates(column: Column, order: Order | None) -> np.ndarray:
    times = _microseconds(column, order or "dmy")
    if (unread := times == ALWAYS).any():
        times = times.copy()
        times[unread] = _unix(column.filter(unread))
    if order is None and is_text(column) and (unclear := matches(column, _TWO_ORDERS)).any():
        dmy, mdy = times[unclear], _microseconds(column.filter(unclear), "mdy")
        is_clear = (dmy == mdy) | (np.minimum(dmy, mdy) == ALWAYS)
        times[unclear] = np.where(is_clear, np.maximum(dmy, mdy), ALWAYS)
    return times


def _fits_both(column: Column) -> np.ndarray:
    return np.minimum(*(_microseconds(column, order) for order in ORDERS)) != ALWAYS


def _microseconds(column: Column, order: Order) -> np.ndarray:
    if pa.types.is_timestamp(column.type) and column.type.unit in ("us", "ns"):
        ticks = column.cast(pa.int64()).fill_null(ALWAYS).to_numpy()
        return (
            ticks if column.type.unit == "us" else np.where(ticks == ALWAYS, ticks, ticks // 1000)
        )
    if pa.types.is_time(column.type):
        return np.full(len(column), ALWAYS)
    if not is_text(column):
        return _rounded(dates.to_seconds(column, order) * _MILLION)
    for zone in (None, "UTC"):
        try:
            column[:_GLANCE].cast(pa.timestamp("us", zone))  # A cast is slow to fail.
            return _microseconds(column.cast(pa.timestamp("us", zone)), order)
        except pa.ArrowInvalid:
            continue
    seconds = dates.to_seconds(column, order)
    seconds[matches(column, _CLOCK)] = np.nan
    if (named := matches(column, _NAMED_ZONE)).any():
        zones = pc.replace_substring_regex(column.filter(named), r".*[^A-Z]([AP]M)?", "")
        distinct, rows = dtypes.distinct_text(zones)
        hours = np.array([_ZONES.get(zone, np.nan) for zone in distinct.to_pylist()])
        seconds[named] -= hours[rows] * dates.HOUR
    return _rounded(seconds * _MILLION)


def _rounded(ticks: np.ndarray) -> np.ndarray:
    fits = abs(ticks) < _MOST
    return np.where(fits, np.rint(np.where(fits, ticks, 0)).astype(np.int64), ALWAYS)
