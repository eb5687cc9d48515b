"""Sorting more rows than fit in memory, by keys whose counts are known.

Rows are dealt into runs of keys that each fit, and every run has its stretch of one file. The
caller then orders a run in memory.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from halograph.base import progress
from halograph.base.indices import index_dtype
from halograph.importing.scratch import ArrayWriter, Scratch, drop_pages
from halograph.kernels.jit import kernel

Columns = tuple[np.ndarray, ...]  # Of one length. The first holds the keys.

_RUN_BYTES = 64 << 20  # Short runs are sorted in cache,
_MOST_RUNS = 256  # but many make for small writes.


def runs(
    scratch: Scratch, parts: Iterable[Columns], indptr: np.ndarray, row_bytes: int, stage: str
) -> Iterator[tuple[range, Columns]]:
    """Each run of keys that has rows, with its rows in their given order.

    `indptr` [keys + 1] counts the rows before each key. `row_bytes` is all that the caller needs
    for a row. The keys come back counted from their run's first.
    """
    total, most = int(indptr[-1]), int(np.diff(indptr).max(initial=0))
    scratch.require(most * row_bytes, f"A node with {most:,} edges")
    wanted = max(_RUN_BYTES, total * row_bytes // _MOST_RUNS)
    fitting, bounds = max(most, min(scratch.room, wanted) // row_bytes), [0]
    while indptr[bounds[-1]] < total:
        bounds.append(int(np.searchsorted(indptr, indptr[bounds[-1]] + fitting, "right")) - 1)
    if total == 0:
        return
    if len(bounds) == 2:
        yield range(bounds[1]), tuple(map(np.concatenate, zip(*parts, strict=True)))
        return
    run_of = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds))
    ends, done = indptr[bounds[:-1]].astype(np.int64), 0
    writers: list[ArrayWriter] = []
    for columns in parts:
        writers = writers or [ArrayWriter(scratch) for _ in columns]
        starts, order = group(run_of[columns[0]], len(ends))
        for run in np.flatnonzero(np.diff(starts)):
            for writer, column in zip(writers, columns, strict=True):
                writer.add(column[order[starts[run] : starts[run + 1]]], int(ends[run]))
        ends, done = ends + np.diff(starts), done + len(order)
        progress.report(stage, done, 2 * total)
    keys, *others = (writer.finish() for writer in writers)
    for first, stop in pairwise(bounds):
        rows = slice(indptr[first], indptr[stop])
        yield range(first, stop), (keys[rows] - first, *(column[rows] for column in others))
        drop_pages(keys, *others)
        progress.report(stage, total + rows.stop, 2 * total)


def group(keys: np.ndarray, num_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's rows start [num_keys + 1], and the stable order that sorts `keys`."""
    starts = indptr_of([keys], num_keys)
    order = np.empty(len(keys), index_dtype(len(keys)))
    _place(keys, starts[:-1].copy(), order)
    return starts, order


def indptr_of(parts: Iterable[np.ndarray], num_keys: int) -> np.ndarray:
    """int64 [num_keys + 1]: how many of the keys in `parts` are smaller than each."""
    counts = np.zeros(num_keys + 1, np.int64)
    for keys in parts:
        np.add.at(counts[1:], keys, 1)
    return np.cumsum(counts, out=counts)


@kernel
def _place(keys: np.ndarray, next_place: np.ndarray, order: np.ndarray) -> None:
    for row, key in enumerate(keys):
        order[next_place[key]] = row
        next_place[key] += 1
