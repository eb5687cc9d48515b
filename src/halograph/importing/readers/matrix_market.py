"""Matrix Market files. Entry (i, j) is an edge from node i to node j, counted from 1.

scipy's reader holds the whole matrix, allocates what a header declares, and refuses some line ends.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.readers.lines import Lines
from halograph.importing.readers.protocol import NO_IDS, Edges, File
from halograph.importing.readers.text import read_rows
from halograph.importing.tables.dtypes import Column, to_indices, to_numbers
from halograph.importing.tables.ids import check_declared, prefixed

MAGIC = (b"%%MatrixMarket", b"%MatrixMarket")
_BANNER = re.compile(
    rb"(?i)\s*%%?MatrixMarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern|complex)"
    rb"\s+(general|symmetric|skew-symmetric|hermitian)[ \t]*\n"
)
_COMMENTS = re.compile(rb"(?:[ \t]*+(?:%[^\n]*+)?\n)*+")


def read(file: File) -> Iterator[Edges]:
    path, blocks = file.path, file.lines()
    block = next(blocks, Lines(b"", 1))
    if not (banner := _BANNER.match(block.data)):
        raise HalographError(
            f"{path}, line 1: a Matrix Market file starts with a line such as "
            "'%%MatrixMarket matrix coordinate real general'."
        )
    layout, kind, symmetry = (word.decode().lower() for word in banner.groups())
    if kind == "complex":
        raise HalographError(f"{path} has complex values, but an edge's weight is a real number.")
    is_dense, is_skew = layout == "array", symmetry == "skew-symmetric"
    sizes, blocks = read_header(path, chain([block], blocks), range(3 - is_dense, 4 - is_dense))
    height, width = sizes[:2]
    if (symmetry != "general" and height != width) or (is_dense and kind == "pattern"):
        raise HalographError(f"{path}: no {height} x {width} {layout} is {kind} and {symmetry}.")
    # A dense matrix is listed by columns, and only from the diagonal down if it has a symmetry.
    triangle = height * (height + 1) // 2 - is_skew * height
    expected = sizes[2] if not is_dense else height * width if symmetry == "general" else triangle
    check_declared(path, height + width * (height != width), expected)
    sides = ("", "") if height == width else ("row ", "column ")

    def ids(side: int, indices: np.ndarray) -> Column:
        return prefixed(sides[side], pa.array(indices + 1))

    count, fields = 0, 1 if is_dense else 2 + (kind != "pattern")
    for table in read_rows(path, blocks, " ", fields):
        entries, name = np.arange(len(table.data)), str(fields)
        if count + len(entries) > expected:
            raise HalographError(
                f"{table.place(expected - count)}: the header declares only {expected:,} entries."
            )
        weight = None if kind == "pattern" else to_numbers(table.data[name], table.where(name))
        if weight is not None and is_dense:
            entries = np.flatnonzero(weight)
            rows, columns = _dense_places(count + entries, height, symmetry)
        else:
            rows = to_indices(table.data["1"], table.where("1"), 1, height)
            columns = to_indices(table.data["2"], table.where("2"), 1, width)
        count += len(table.data)
        is_mirrored = (rows != columns) & (symmetry != "general")
        given, entries = len(entries), np.append(entries, entries[is_mirrored])
        rows, columns = np.append(rows, columns[is_mirrored]), np.append(columns, rows[is_mirrored])
        if weight is not None:
            weight = weight[entries]
            weight[given:] *= -1 if is_skew else 1
        where = lambda row, table=table, entries=entries: table.place(entries[row])  # noqa: E731
        yield Edges(ids(0, rows), ids(1, columns), where, weight)
    if count < expected:
        raise HalographError(f"{path} declares {expected:,} entries, but ends after {count:,}.")
    yield from declared_nodes(height, sides[0])
    if height != width:
        yield from declared_nodes(width, sides[1])
        note = "The matrix is not square, so its nodes are 'row 1', ... and 'column 1', ...."
        yield Edges(NO_IDS, NO_IDS, str, notes=[note])


def declared_nodes(count: int, prefix: str = "") -> Iterator[Edges]:
    """Batches without edges that name the nodes 1 to `count`, so that none is lost."""
    for start in range(0, count, 2**20):
        ids = prefixed(prefix, pa.array(np.arange(start, min(start + 2**20, count)) + 1))
        yield Edges(NO_IDS, NO_IDS, str, unlinked=(ids, NO_IDS))


def read_header(
    path: Path, blocks: Iterator[Lines], lengths: range
) -> tuple[list[int], Iterator[Lines]]:
    """The numbers on the first line that is no comment, and all that follows it."""
    for block in blocks:
        comments = _COMMENTS.match(block.data)
        assert comments is not None
        if (block := block.after(comments.end())).data:
            end = block.data.index(b"\n") + 1
            words = block.data[:end].split(maxsplit=lengths[-1])
            if len(words) in lengths and all(re.fullmatch(rb"\d{1,30}", word) for word in words):
                return [int(word) for word in words], chain([block.after(end)], blocks)
            raise HalographError(
                f"{path}, line {block.first}: expected the header's {lengths[0]} counts, not "
                f"{block.data[: end - 1].decode()[:60]!r}."
            )
    raise HalographError(f"{path} ends before its header.")


def _dense_places(entries: np.ndarray, height: int, symmetry: str) -> tuple[np.ndarray, np.ndarray]:
    if symmetry == "general":
        return entries % height, entries // height
    skipped = int(symmetry == "skew-symmetric")
    # Every column before an entry's has one at least, which bounds what a header can allocate.
    lengths = height - skipped - np.arange(min(height, entries.max(initial=0) + 1))
    starts = np.cumsum(lengths) - lengths
    columns = np.searchsorted(starts, entries, "right") - 1
    return entries - starts[columns] + columns + skipped, columns
