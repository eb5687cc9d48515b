"""Which columns of a node table are features, and reading them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.encodings import Encoding, Gaps, Numbers
from halograph.importing.columns.feature_rules import KINDS, ROLES, SKIP
from halograph.importing.columns.fitting import fit
from halograph.importing.columns.period import Period
from halograph.importing.columns.rules import decide
from halograph.importing.columns.survey import Survey
from halograph.importing.options import ImportOptions
from halograph.importing.tables.dtypes import Column, Where
from halograph.importing.tables.table import Table

_ENCODED_VALUES = 1 << 22  # At a time.
_UNKNOWN = "names, or values that do not recur; see --column"


def candidates(
    table: Table, options: ImportOptions, roles: dict[str, str]
) -> dict[str, str | None]:
    """The columns that may be features, each with the kind that the user gave it."""
    kinds = {table.require(name, "--column"): kind for name, kind in options.kinds.items()}
    taken, asked = set(roles.values()), []
    if options.features is not None:
        asked = [name.strip() for name in options.features.split(",") if name.strip()]
        asked = [table.require(name, "--features") for name in asked]
    told = [name for name, kind in kinds.items() if kind != SKIP and name != roles.get("label")]
    for flag, names in {"--features": asked, "--column": told}.items():
        if clash := [name for name in names if name in taken]:
            raise HalographError(
                f"{clash[0]!r} holds the ids, the labels or the split. Take it out of {flag}."
            )
    free = [name for name in table.names if name not in taken]
    return {name: kinds.get(name) for name in (free if options.features is None else asked + told)}


def choose_encodings(
    kinds: dict[str, str | None], survey_of: Callable[[str], Survey], options: ImportOptions
) -> tuple[list[Encoding], dict[str, list[str]]]:
    """Those of the features, and the columns that are left out, by the reason."""
    encodings: list[Encoding] = []
    left_out: dict[str, list[str]] = {}
    for name, told in kinds.items():
        survey, is_asked = survey_of(name), told is not None or options.features is not None
        if told:
            kind, why = told, "by --column"
        else:
            otherwise = ("category", "") if is_asked else (SKIP, _UNKNOWN)
            kind, why = decide(KINDS if is_asked else ROLES + KINDS, survey) or otherwise
        if kind != SKIP:
            try:
                encodings.append(fit(kind, survey, is_asked=is_asked, scale=options.scale))
            except HalographError as error:
                raise HalographError(f"{error} Or add --column '{name}=skip'.") from None
        elif is_asked and not told:
            raise HalographError(
                f"{options.nodes_name}, column {name!r} has {why}. Take it out of --features."
            )
        else:
            left_out.setdefault(why, []).append(name)
    return encodings, left_out


def encode(
    tables: Iterable[Table],
    encodings: list[Encoding],
    options: ImportOptions,
    gaps: Gaps,
    period: Period,
) -> Iterator[np.ndarray]:
    """float32 [n, features] each. `gaps` are counted on the way."""
    step, done = max(1, _ENCODED_VALUES // max(1, sum(each.width for each in encodings))), 0
    for table in tables if encodings else ():
        known, given = set(table.names), []
        for each in encodings:
            name = each.column if each.column in known else table.require(each.column, "a feature")
            given.append(
                table.plain_numbers(name, options.decimal) if is_number(each) else table.data[name]
            )
        for start in range(0, len(table.data), step):
            part = replace(table, lines=table.lines[start:])  # For the places in messages.
            rows = min(step, len(table.data) - start)
            own, done = period.take(np.s_[done : done + rows]), done + rows
            cells = (column.slice(start, step) for column in given)
            pairs = zip(encodings, cells, strict=True)
            yield np.hstack([_encoded(e, c, part.where(e.column), gaps, own) for e, c in pairs])


def is_number(encoding: Encoding) -> bool:
    """Whether its column may have amounts such as 1.200,50."""
    return encoding.kind == Numbers.kind and encoding.cell_size == 1


def describe(encodings: list[Encoding], gaps: Gaps) -> dict[str, Any]:
    """For a store's `origin`."""
    return {
        "feature_columns": {each.column: each.width for each in encodings},
        "encodings": [each.to_json() for each in encodings],
        "missing": dict(+gaps.missing),
        "unseen": dict(+gaps.unseen),
    }


def _encoded(
    encoding: Encoding, column: Column, where: Where, gaps: Gaps, period: Period
) -> np.ndarray:
    """A row after the period had no say in the column's kind, so what does not fit is a gap."""
    try:
        return encoding.encode(encoding.at(column, where, period), where, gaps)
    except HalographError:
        later = ~period.is_early(len(column))
        if not later.any() or not (misfits := later & encoding.misfits(column)).any():
            raise
    gaps.misfits[encoding.column] += int(misfits.sum())
    column = pc.if_else(misfits, None, column)
    return encoding.encode(encoding.at(column, where, period), where, gaps)
