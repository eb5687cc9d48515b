"""Reading some rows of a sparse matrix, and nothing else of it."""

import numpy as np


class Selection:
    """The ascending `rows` of a matrix with this `indptr`, less entries of a positive `without`."""

    def __init__(
        self, indptr: np.ndarray, rows: np.ndarray, without: np.ndarray | None = None
    ) -> None:
        self.rows = rows
        self.indptr = np.concatenate([[0], np.cumsum(indptr[rows + 1] - indptr[rows])])
        # Placements are mostly long runs of rows, and a run's entries are one slice.
        breaks = np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1)
        self._starts, self._stops = indptr[rows[breaks[:-1]]], indptr[rows[breaks[1:] - 1] + 1]
        self._kept: np.ndarray | None = None
        if without is not None:
            self._kept = self.entries(without) <= 0
            self.indptr -= np.searchsorted(np.flatnonzero(~self._kept), self.indptr)

    def entries(self, array: np.ndarray) -> np.ndarray:
        """A copy of these rows' part of `array` [all entries, ...]."""
        runs = zip(self._starts.tolist(), self._stops.tolist(), strict=True)
        entries = np.concatenate([array[:0], *(array[start:stop] for start, stop in runs)])
        return entries if self._kept is None else entries[self._kept]
