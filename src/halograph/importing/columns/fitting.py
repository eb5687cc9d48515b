"""The encoding of a column of each kind, from its survey."""

from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.encodings import (
    Categories,
    Cycles,
    Dates,
    Encoding,
    Lags,
    Numbers,
    Tags,
    Text,
)
from halograph.importing.columns.survey import FREQUENT, Survey
from halograph.importing.tables import dates, lists, words

MAX_CATEGORIES = 256  # Unasked. The most frequent are kept.
MAX_TAGS = 1024
MAX_ASKED_VALUES = 10_000
MAX_BUCKETS = 1024
_BUCKETS_PER_WORD = 16  # So that few of a small vocabulary collide.
_TEXT_NORM = 4.0
_LIMIT = 10.0  # Standard deviations.
_HEAVY = 10  # The kurtosis from which a tail is tamed. A normal distribution's is 3.
_MODEST = (0.01, 30)  # Numbers whose largest is within these do a model no harm.
_ORDERS = {f"date:{order}": order for order in dates.ORDERS}  # By the kind that names one.
_LEAST_SPREAD = 1e-13  # Of the mean. Less is the rounding of a constant column.


def fit(kind: str, survey: Survey, *, is_asked: bool, scale: bool | None) -> Encoding:
    """`is_asked` is whether the user named the column. `scale` is the option's value."""
    if survey.is_empty:
        raise HalographError(f"{survey.where(0)}: the column has no values.")
    has_gaps = survey.filled < survey.rows
    encoding: Encoding
    if kind == "number":
        encoding, has_gaps = _number(survey, scale), len(survey.known) < survey.rows
    elif kind == "vector":
        x = lists.to_matrix(survey.column, survey.where)
        encoding, has_gaps = _vector(survey, x, scale), bool(np.isnan(x).any())
    elif kind == "category":
        values = _frequent(survey, MAX_ASKED_VALUES if is_asked else MAX_CATEGORIES)
        encoding = Categories(column=survey.name, values=values, folds=survey.folds)
    elif kind == "tags":
        values = _frequent(survey.items or survey, MAX_ASKED_VALUES if is_asked else MAX_TAGS)
        encoding = Tags(column=survey.name, values=values, separators=survey.separators)
    elif kind == "text":
        wanted = _BUCKETS_PER_WORD * max(1, survey.words.distinct)
        buckets = min(MAX_BUCKETS, 1 << (wanted - 1).bit_length())
        encoding = Text(column=survey.name, buckets=buckets, norm=_TEXT_NORM)
    else:
        order = _ORDERS.get(kind) or (survey.date_orders[0] if survey.date_orders else "dmy")
        seconds = dates.read_dates(survey.column, survey.where, order)
        if survey.context.period.seconds is None or dates.are_times_of_day(seconds):
            encoding, has_gaps = _dates(survey, seconds, order), bool(np.isnan(seconds).any())
        else:
            encoding, has_gaps = _lags(survey, order, scale, hides_later=not is_asked)
    return replace(encoding, flags_gaps=has_gaps and scale is not False)


def cycles(column: str, seconds: np.ndarray) -> Cycles:
    """Of a table's own times, float64 [n]. A cycle that has not come round twice is a trend."""
    seconds = seconds[~np.isnan(seconds)]
    return Cycles(column=column, periods=_periods(seconds, turns=2) if len(seconds) else [])


def _number(survey: Survey, scale: bool | None) -> Numbers:
    x = survey.known if len(survey.known) else np.zeros(1)
    as_it_is = Numbers(column=survey.name, values=[x.mean().item()], exact=True)
    is_sparse = x.min() == 0 and 2 * np.count_nonzero(x) < len(x)
    if scale is False:
        return as_it_is
    # A row outside the sample may hold anything.
    is_modest = _MODEST[0] <= x.max() <= _MODEST[1]
    if np.isin(x, (0, 1)).all() or (is_sparse and is_modest and not scale):
        return replace(as_it_is, limit=_MODEST[1])
    if is_sparse and not scale:  # Its zeros stay zeros.
        return replace(as_it_is, values=[0.0], tail=[0.0, np.median(x[x > 0]).item()])
    encoding = replace(as_it_is, limit=_LIMIT)
    if np.mean(((x - x.mean()) / _spread(x)) ** 4) > _HEAVY:
        origin = np.median(x).item()
        unit = np.median(abs(x - origin)[x != origin]).item()
        x = np.arcsinh((x - origin) / unit)
        encoding = replace(encoding, values=[origin], tail=[origin, unit])
    return replace(encoding, centres=[x.mean().item()], scales=[_spread(x).item()])


def _vector(survey: Survey, x: np.ndarray, scale: bool | None) -> Numbers:
    """`x` is [n, width], with NaN for gaps."""
    known = ~np.isnan(x)
    means = x.sum(0, np.float64, where=known) / np.maximum(known.sum(0), 1)
    encoding = Numbers(column=survey.name, values=means.tolist(), exact=True)
    # An embedding or a bag of words is left alone, but a year beside an income is not.
    is_dense = 2 * np.count_nonzero(x) > x.size
    is_large = is_dense and abs(x).sum(0, np.float64, where=known).max() > _MODEST[1] * len(x)
    are_flags = ((x == 0) | (x == 1) | ~known).all()
    if are_flags or not (is_large if scale is None else scale):
        return encoding
    return replace(encoding, scales=_spread(np.where(known, x, means)).tolist())


def _spread(x: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 if it is constant."""
    spread = x.std(0, np.float64)
    return np.where(spread > _LEAST_SPREAD * abs(x.mean(0, np.float64)), spread, 1)


def _frequent(survey: Survey, most: int) -> list[str]:
    """Its values in order: all, or if they are too many, the most frequent."""
    if not survey.is_plain:
        raise HalographError(
            f"{survey.where(0)}: expected words or numbers, not {survey.column.type}. "
            "Choose another kind with --column."
        )
    chosen = np.arange(survey.distinct)
    if survey.distinct > most:
        frequent = np.count_nonzero(survey.counts >= FREQUENT) or most
        chosen = np.argsort(-survey.counts, kind="stable")[: min(most, frequent)]
    values = survey.values.take(chosen)
    order = pc.sort_indices(words.folded(values) if survey.is_text and survey.folds else values)
    return list(values.take(order).cast(pa.large_string()).to_pylist())


def _dates(survey: Survey, seconds: np.ndarray, order: dates.Order) -> Dates:
    seconds = seconds[~np.isnan(seconds)] if not np.isnan(seconds).all() else np.zeros(1)
    return Dates(
        column=survey.name,
        order=order,
        centre=seconds.mean().item(),
        scale=_spread(seconds).item(),
        periods=_periods(seconds, turns=0.5),
        limit=_LIMIT,
    )


def _periods(seconds: np.ndarray, turns: float) -> list[int]:
    """Only the cycles within which they vary, and of which they span more than so many `turns`."""
    days = seconds[seconds % dates.DAY == 0].astype("M8[s]")
    is_daily = len(days) == len(seconds)
    is_monthly = is_daily and (days == days.astype("M8[M]")).all()
    is_yearly = is_daily and (days == days.astype("M8[Y]")).all()
    varies = {dates.YEAR: not is_yearly, dates.WEEK: not is_monthly, dates.DAY: not is_daily}
    return [each for each in varies if varies[each] and np.ptp(seconds) > turns * each]


def _lags(
    survey: Survey, order: dates.Order, scale: bool | None, *, hides_later: bool
) -> tuple[Lags, bool]:
    """Also whether there are gaps."""
    unscaled = Lags(column=survey.name, values=[0.0], order=order, hides_later=hides_later)
    days = unscaled.at(survey.column, survey.where, survey.context.period)
    numbers = _number(Survey(survey.name, days, survey.where), scale)
    return replace(unscaled, **asdict(numbers)), days.null_count > 0
