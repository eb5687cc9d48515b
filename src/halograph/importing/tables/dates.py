"""Dates and times, as seconds since 1970."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.tables import dtypes
from halograph.importing.tables.dtypes import SECONDS, Column, Where, is_text, matches

Order = Literal["dmy", "mdy"]  # Of a date such as 01/02/2024.
ORDERS: tuple[Order, ...] = ("dmy", "mdy")
HOUR, DAY, WEEK, YEAR = 3600, 86_400, 604_800, 31_556_952

_PARTS = (
    r"^(?:[A-Z][a-z]{2,5}(?:day)?, )?(?P<day>.*?)"
    r"(?:(?:^|,? +|T)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|[A-Z]{2,3}[TC])?"
    r" ?(?:(?P<zone>[+-]\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_MONTH = r"[A-Za-z]{3,9}\.?"
# `{}` is the day and the month in their order. A version number such as 1.2.10 is no date.
_FORMATS = {
    r"\d{4}[-/.]\d\d?[-/.]\d\d?": "%Y %m %d",
    r"\d\d?[-/.] ?\d\d?[-/.] ?\d{4}": "{} %Y",
    r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d": "{} %y",
    rf"\d\d?\.?[- ]{_MONTH}[-, ]+\d{{4}}": "%d %b %Y",
    rf"\d\d?[- ]{_MONTH}[- ]\d\d": "%d %b %y",
    rf"{_MONTH} \d\d?,? \d{{4}}": "%b %d %Y",
    rf"{_MONTH}[- ]\d{{4}}": "%b %Y",
    r"\d{4}-\d\d": "%Y %m",
    r"(19|20)\d{6}": "%Y%m%d",
}
_EARLIEST, _LATEST = -1968 * YEAR, 8000 * YEAR
_PIVOT, _CENTURY = 70 * YEAR, 36_525 * DAY  # A year of two digits lies between 1940 and 2039.


def is_temporal(column: Column) -> bool:
    kinds = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time)
    return any(kind(column.type) for kind in kinds)


def read_dates(column: Column, where: Where, order: Order) -> np.ndarray:
    """float64 [n], NaN for a gap: a word, zeros, or the years that databases write for `never`."""
    if not (is_temporal(column) or is_text(column) or pa.types.is_integer(column.type)):
        raise HalographError(f"{where(0)}: expected dates, not {column.type}.")
    seconds = to_seconds(column, order)
    if (bad := strays(column, seconds)).any():
        raise HalographError(
            f"{dtypes.quote_first(bad, column, where)} is not a date like the others. Write "
            "it as in 2024-01-31, or give the column another kind with --column."
        )
    return _without_never(seconds)


def read_loosely(column: Column, order: Order) -> np.ndarray:
    """As `read_dates`, but whatever is no date is a gap."""
    return _without_never(to_seconds(column, order))


def strays(column: Column, seconds: np.ndarray) -> np.ndarray:
    """bool [n]: the values that are neither dates nor gaps, given their `to_seconds`."""
    if is_temporal(column) or not np.isnan(seconds).any():
        return np.zeros(len(column), bool)
    return np.isnan(seconds) & ~matches(column.cast(pa.large_string()), r"[^1-9]*")


def are_times_of_day(seconds: np.ndarray) -> bool:
    """A zone may move one into the day before, or the next."""
    return not (abs(seconds) >= 2 * DAY).any()


def _without_never(seconds: np.ndarray) -> np.ndarray:
    return np.where((seconds < _EARLIEST) | (seconds > _LATEST), np.nan, seconds)


def to_seconds(column: Column, order: Order) -> np.ndarray:
    """float64 [n], NaN where a value is no date. A time of day alone falls on the first day."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"), safe=False)
    if is_temporal(column):
        ticks = column.cast(pa.int32() if pa.types.is_time32(column.type) else pa.int64())
        return _floats(ticks) * SECONDS[column.type.unit]
    if not (is_text(column) or pa.types.is_integer(column.type)):
        return np.full(len(column), np.nan)
    parts = pc.extract_regex(column.cast(pa.large_string()), _PARTS)

    def part(name: str) -> np.ndarray:
        text = pc.struct_field(parts, name)
        return _floats(pc.if_else(pc.equal(text, ""), None, text))

    hour, half = part("hour"), pc.struct_field(parts, "half")
    hour = np.where(matches(half, ""), hour, hour % 12 + 12 * matches(half, "[Pp]."))
    zone = part("zone") + np.copysign(np.nan_to_num(part("zone_minute")) / 60, part("zone"))
    time = (hour - np.nan_to_num(zone)) * HOUR + part("minute") * 60 + np.nan_to_num(part("second"))
    day = pc.struct_field(parts, "day")
    seconds = np.where(matches(day, ""), time, _days(day, order) + np.nan_to_num(time))
    return np.where(hour > 24, np.nan, seconds)


def _days(text: Column, order: Order) -> np.ndarray:
    distinct = pc.unique(text)
    seconds = np.full(len(distinct), np.nan)
    plain = pc.replace_substring_regex(distinct, r"[-/., ]+", " ")
    for pattern, form in _FORMATS.items():
        if (fits := matches(distinct, pattern)).any():
            form = form.format("%d %m" if order == "dmy" else "%m %d")
            days = pc.strptime(plain.filter(fits), form, "s", error_is_null=True)
            found = _floats(days.cast(pa.int64()))
            seconds[fits] = found - _CENTURY * (found >= _PIVOT) if "%y" in form else found
    return seconds[pc.index_in(text, distinct).to_numpy()]


def _floats(column: Column) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
