"""Which column says from when a table's row exists."""

from typing import NamedTuple

import numpy as np

from halograph.importing.columns.survey import Survey
from halograph.importing.drafting.tables import Sampled
from halograph.importing.tables import dates
from halograph.importing.tables.names import list_names

_OF_A_LIFE = {"dob", "birth", "birthday", "birthdate", "born", "founded"}
_AFTERWARDS = {"last", "latest", "end", "ended", "until", "to", "due", "expiry", "expires"}
_AFTERWARDS |= {"updated", "modified", "deleted", "closed", "cancelled", "canceled", "refunded"}
_AFTERWARDS |= {"loaded", "exported", "synced", "snapshot"}
_COUNTED = {"timestamp", "ts", "time", "unixtime", "epoch", "step", "timestep", "createdat"}


class Time(NamedTuple):
    column: str | None
    doubt: str = ""


def holds_dates(survey: Survey) -> bool:
    """Days, and not times of day or numbers that happen to read as one."""
    if not survey.filled or not survey.date_orders:
        return False
    return bool(np.nanmax(np.abs(_seconds(survey)), initial=0) >= dates.DAY)


def find_time(table: Sampled, *, by_numbers: bool) -> Time:
    """A graph has one kind of time, so numbers count only where no table has dates."""
    surveys = [s for s in table.columns.values() if not _OF_A_LIFE.intersection(s.name_words)]
    counted = [s for s in surveys if s.is_numeric and s.plain_name in _COUNTED]
    dated = [s for s in surveys if holds_dates(s)]
    found = counted if by_numbers else dated
    if not found:
        doubt = f"{counted[0].name!r} holds numbers, but other tables hold dates" if counted else ""
        return Time(None, doubt)
    usable = [s for s in found if s.filled == s.rows and not _AFTERWARDS & {*s.name_words}]
    if not usable:
        names = list_names([s.name for s in found])
        return Time(None, f"{names} may have gaps, or tell of something later than the row")
    chosen = min(usable, key=lambda s: np.nanmean(s.numbers if by_numbers else _seconds(s)))
    doubts = []
    if len(usable) > 1:
        others = list_names([s.name for s in usable if s is not chosen])
        doubts.append(f"{chosen.name!r} was taken since it is earlier than {others}")
    if by_numbers:
        doubts.append(f"only its name says that {chosen.name!r} holds times")
    elif len(chosen.date_orders) > 1:
        doubts.append(
            "its dates may start with the day or the month, so add "
            f'column = {{ {chosen.name!r} = "date:dmy" }}, or the same with "date:mdy"'
        )
    return Time(chosen.name, "; ".join(doubts))


def _seconds(survey: Survey) -> np.ndarray:
    return dates.to_seconds(survey.column, survey.date_orders[0])
