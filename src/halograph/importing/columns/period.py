"""The rows that a table's columns are fitted on."""

from dataclasses import dataclass, replace

import numpy as np

from halograph.store.sets import ALWAYS, FOREVER, TimeKind

_TICKS = 1e6  # Of a date, in a second.


@dataclass(frozen=True, eq=False)
class Period:
    """Those before a time. `kind` and `before` are the store's, also where a table has no times."""

    times: np.ndarray | None = None  # int64 [rows]
    kind: TimeKind | None = None
    before: int = FOREVER

    def is_early(self, rows: int) -> np.ndarray:
        """bool [rows]"""
        return np.ones(rows, bool) if self.times is None else self.times < self.before

    def take(self, rows: np.ndarray | slice) -> "Period":
        return self if self.times is None else replace(self, times=self.times[rows])

    @property
    def seconds(self) -> np.ndarray | None:
        """float64 [rows], if the times are dates. NaN for a row without one."""
        if self.times is None or self.kind != "date":
            return None
        return np.where(self.times == ALWAYS, np.nan, self.times / _TICKS)

    @property
    def last_second(self) -> float:
        """`before`, if it is a date."""
        return self.before / _TICKS if self.kind == "date" else np.inf
