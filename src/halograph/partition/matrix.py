"""Placing the rows and columns of any sparse matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from halograph.base.indices import index_dtype
from halograph.partition.blocks import cut_blocks
from halograph.partition.costs import NODE_COST
from halograph.partition.plan import Pattern
from halograph.partition.runs import even_runs
from halograph.partition.selection import Selection

# Lets one worker compute an order [size] for all: share(size, compute).
Share = Callable[[int, Callable[[], np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class MatrixLayout:
    """A matrix in block order. A square one has the same order and owners on both sides."""

    pattern: Pattern
    entries: np.ndarray  # The user's index of each entry of `pattern`.
    row_order: np.ndarray  # The user's index of each row.
    column_order: np.ndarray
    row_owner: np.ndarray
    column_owner: np.ndarray

    def rows_of(self, worker: int) -> tuple[Pattern, np.ndarray]:
        """A worker's rows, and the user's index of their entries."""
        own = Selection(self.pattern.indptr, np.flatnonzero(self.row_owner == worker))
        return Pattern(own.indptr, own.entries(self.pattern.columns)), own.entries(self.entries)


def lay_out(
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
    num_workers: int,
    *,
    share: Share,
    row_cost: float = NODE_COST,
) -> MatrixLayout:
    """Order and place the matrix whose entries are at `rows` and `columns` [entries]."""
    # A rectangular matrix is cut as a bipartite graph, with a node per row and per column.
    offset = 0 if shape[0] == shape[1] else shape[0]
    size = offset + shape[1]

    def block_order() -> np.ndarray:
        graph, _ = _by_row(rows, columns.astype(index_dtype(size)) + offset, size)
        return cut_blocks(*graph)[0]

    order = share(size, block_order)
    is_row, is_column = order < shape[0], order >= offset
    row_order, column_order = order[is_row], order[is_column] - offset
    rows, columns = _inverse(row_order)[rows], _inverse(column_order)[columns]
    _, by_column = _by_row(columns, rows, shape[1])
    pattern, by_row = _by_row(rows[by_column], columns[by_column], shape[0])

    lengths = np.zeros(size + 1, np.int64)
    lengths[1:][is_row] = np.diff(pattern.indptr)
    owner = even_runs(np.cumsum(lengths), num_workers, row_cost)
    return MatrixLayout(
        pattern, by_column[by_row], row_order, column_order, owner[is_row], owner[is_column]
    )


def _by_row(rows: np.ndarray, columns: np.ndarray, num_rows: int) -> tuple[Pattern, np.ndarray]:
    """Sort entries by row, stably and keeping duplicates. Also gives where each came from."""
    # Transposing a matrix with one entry per column is scipy's counting sort.
    steps = np.arange(len(rows) + 1, dtype=index_dtype(len(rows) + 1))
    by_row = scipy.sparse.csc_matrix((columns, rows, steps), (num_rows, len(rows))).tocsr()
    return Pattern(by_row.indptr.astype(np.int64), by_row.data), by_row.indices


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(order), index_dtype(len(order)))
    inverse[order] = np.arange(len(order))
    return inverse
