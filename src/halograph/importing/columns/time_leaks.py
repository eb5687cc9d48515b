"""In a graph with times: columns that tell of the future, or only of how late it is."""

import numpy as np

from halograph.importing.columns.survey import FREQUENT, Survey

_LEAST_ROWS = 20  # Fewer may agree by chance.
_SLIPS = 0.01  # Of a column's dates, those that may lie after their row's by mistake.
_DRIFT = 0.95  # The correlation of ranks from which a column is the time by another name.


def lies_after_row(survey: Survey) -> bool:
    """Whether it has dates such as `refunded_at`, which were written after the rest of the row."""
    own = survey.context.period.seconds
    if own is None or not (readings := survey.date_readings):
        return False
    return all((each > own).sum() > _SLIPS * survey.filled for each in readings)


def lies_after_period(survey: Survey) -> bool:
    """Whether an undated table has dates such as `last_order`, from the time that is held out."""
    period = survey.context.period
    if period.times is not None or period.kind != "date" or not (readings := survey.date_readings):
        return False
    return all((each >= period.last_second).any() for each in readings)


def tells_future(survey: Survey) -> bool:
    return lies_after_row(survey) or lies_after_period(survey)


def comes_with_later_date(survey: Survey) -> bool:
    """Whether it shows just which rows have such a date, as `refund` and `status` may."""
    for has_date in survey.context.later_dates():
        if not FREQUENT <= has_date.sum() <= survey.rows - FREQUENT or survey.rows < _LEAST_ROWS:
            continue
        groups = [survey.is_filled]
        if survey.is_numeric:
            groups.append(abs(survey.numbers) > 0)
        if survey.is_plain and FREQUENT * survey.distinct <= survey.rows:
            groups.append(survey.codes)
        if any(not np.isin(each[has_date], each[~has_date]).any() for each in groups):
            return True
    return False


def drifts(survey: Survey) -> bool:
    """Whether it only rises or falls with the time. Its later values are then all new."""
    period = survey.context.period
    if period.times is None:
        return False
    if readings := survey.date_readings:
        own = period.seconds
        values = readings[0] if own is None else own - readings[0]
    elif survey.is_numeric:
        values = survey.numbers
    else:
        return False
    known = ~np.isnan(values)
    values, times = _ranks(values[known]), _ranks(period.times[known])
    if len(values) < _LEAST_ROWS or not (np.ptp(values) and np.ptp(times)):
        return False
    order = np.argsort(times)
    steps, ties = np.diff(values[order]), np.diff(times[order]) == 0
    # As a year does, whose few values correlate less.
    is_stepwise = not steps[ties].any() and ((steps >= 0).all() or (steps <= 0).all())
    return bool(is_stepwise or abs(np.corrcoef(values, times)[0, 1]) >= _DRIFT)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[group]
