"""Which column says from when a table's row exists."""

from typing import NamedTuple

import numpy as np

from halograph.importing.columns.survey import Survey
from halograph.importing.drafting.tables import Sampled
from halograph.importing.tables import dates
from halograph.importing.tables.names import list_names
from halograph.importing.tables.times import unix_microseconds

_OF_A_LIFE = {"dob", "birth", "birthday", "birthdate", "born", "founded"}
_AFTERWARDS = {"last", "latest", "end", "ended", "until", "to", "due", "expiry", "expires"}
_AFTERWARDS |= {"updated", "modified", "deleted", "closed", "cancelled", "canceled", "refunded"}
_AFTERWARDS |= {"loaded", "exported", "synced", "snapshot"}
_COUNTED = {"timestamp", "ts", "time", "unixtime", "epoch", "step", "timestep", "createdat"}
_OF_A_MOMENT = _COUNTED | {"unix", "at", "date", "datetime", "created", "utc"}
_SERIALS = 32_874, 51_136  # The days from 1990 to 2039, as spreadsheets number them.
_FILLED = 0.9  # Of a column's rows, from which its gaps are slips.


class Time(NamedTuple):
    column: str | None
    doubt: str = ""
    is_unix: bool = False


def find_time(table: Sampled, id_column: str | None, *, is_leaf: bool, by_numbers: bool) -> Time:
    """A graph has one kind of time, so numbers count only where no table has dates.

    A leaf names other tables' rows and none names its own, so a late time for it does no harm.
    """
    surveys = [s for s in table.columns.values() if not _OF_A_LIFE.intersection(s.name_words)]
    surveys = [s for s in surveys if s.name != id_column]
    counted = [s for s in surveys if s.is_numeric and s.plain_name in _COUNTED]
    dated = [s for s in surveys if s.name in table.dates or _is_unix(s)]
    found = counted if by_numbers else dated
    if not found:
        doubts = [f"{s.name!r} holds numbers, but other tables hold dates" for s in counted]
        doubts += [
            f"if {s.name!r} holds a spreadsheet's day numbers, save them as dates"
            for s in surveys
            if s.is_numeric and _SERIALS[0] <= s.known.min() < s.known.max() <= _SERIALS[1]
        ]
        return Time(None, next(iter(doubts), ""))
    full = [s for s in found if s.filled == s.rows]
    timely = [s for s in found if not _AFTERWARDS.intersection(s.name_words)]
    # Without a time, its later rows would show from the start.
    usable = [s for s in timely if s in full] or [s for s in timely if s.filled >= _FILLED * s.rows]
    if not (usable := usable or (full if is_leaf else [])):
        names = list_names([s.name for s in found])
        return Time(None, f"{names} may have gaps, or tell of something later than the row")
    chosen = min(usable, key=lambda s: np.nanmean(s.numbers if by_numbers else _seconds(s)))
    doubts, is_unix = [], not by_numbers and chosen.name not in table.dates
    if len(usable) > 1:
        others = list_names([s.name for s in usable if s is not chosen])
        doubts.append(f"{chosen.name!r} was taken since it is earlier than {others}")
    if chosen not in timely:
        doubts.append(f"{chosen.name!r} may be later than its row, which stays hidden until then")
    if chosen not in full:
        doubts.append(f"fill the gaps in {chosen.name!r} or remove their rows, or import will stop")
    if by_numbers:
        doubts.append(f"only its name says that {chosen.name!r} holds times")
    elif is_unix:
        doubts.append(f"{chosen.name!r} is read as Unix times")
    elif len(chosen.date_orders) > 1:
        doubts.append(
            "its dates may start with the day or the month, so add "
            f'column = {{ {chosen.name!r} = "date:dmy" }}, or the same with "date:mdy"'
        )
    return Time(chosen.name, "; ".join(doubts), is_unix)


def _is_unix(survey: Survey) -> bool:
    is_named = survey.is_numeric and bool(_OF_A_MOMENT.intersection(survey.name_words))
    return is_named and not np.isnan(unix_microseconds(survey.known)).any()


def _seconds(survey: Survey) -> np.ndarray:
    if not survey.date_orders:
        return unix_microseconds(survey.numbers) / 1e6
    return dates.to_seconds(survey.column, survey.date_orders[0])
