"""Ids, which come back exactly as they were written."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.tables.dtypes import Column, Where, is_text, matches

MAX_NODES = 2**35
MAX_BARE_NODES = 2**24  # More nodes than this need an edge for every 32.
_ID_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
_BYTES_TYPES = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_binary_view,
    pa.types.is_fixed_size_binary,
)
_UUID_TYPES = (pa.uuid(), pa.binary(16))
_FLOAT = r"-?(0|[1-9]\d*)[.,]0+|-?\d[.,]\d+[eE]\+\d\d"


def to_ids(column: Column, where: Where, noun: str = "id") -> Column:
    """int64 where that loses nothing, or else strings."""
    column = _spelt_out(column)
    if is_text(column):
        empty = pc.equal(column, "").fill_null(True)
    else:
        empty = column.is_null(nan_is_null=True)
    if (row := pc.index(empty, True).as_py()) >= 0:
        raise HalographError(f"{where(row)}: the {noun} is empty. Fill it in, or remove the row.")
    if is_text(column):
        return column
    if not any(kind(column.type) for kind in _ID_TYPES):
        raise HalographError(f"{where(0)}: ids are integers or strings, not {column.type}.")
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy()
        exact = (numbers == np.trunc(numbers)) & (abs(numbers) < 2 ** np.finfo(numbers.dtype).nmant)
        if not exact.all():
            row = int(exact.argmin())
            raise HalographError(
                f"{where(row)}: the id {numbers[row]} is a float, and may have been rounded. "
                "Save ids as integers or strings."
            )
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column.cast(pa.large_string())


def _spelt_out(column: Column) -> Column:
    """UUIDs in their usual form, and other bytes as the text that they are, or else in hex."""
    if column.type in _UUID_TYPES:
        values = column.cast(pa.binary(16)).to_pylist()
        texts = [value and str(uuid.UUID(bytes=value)) for value in values]
    elif any(kind(column.type) for kind in _BYTES_TYPES):
        texts = [value and _text_or_hex(value) for value in column.to_pylist()]
    else:
        return column
    return pa.chunked_array([pa.array(texts, pa.large_string())])


def _text_or_hex(value: bytes) -> str:
    try:
        text = value.decode()
    except UnicodeDecodeError:
        return value.hex()
    return text if text.isprintable() else value.hex()


def without_point_zero(ids: Column) -> Column:
    """int64 if all are whole floats, as pandas saves integers with a gap, and `savetxt` any."""
    if not is_text(ids) or not all(matches(some, _FLOAT).all() for some in (ids[:1], ids)):
        return ids
    numbers = pc.replace_substring(ids, ",", ".").cast(pa.float64())
    values = np.asarray(numbers)
    is_exact = (values == np.trunc(values)) & (abs(values) < 2**53)
    return numbers.cast(pa.int64()) if is_exact.all() else ids


def as_integers(text: Column) -> Column:
    """`text` as int64 if each value would be printed the same again (so not 007), else as it is."""
    if not is_text(text):
        return text
    try:
        text[:100].cast(pa.int64())  # A cast is slow to fail.
        integers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text
    same = pc.all(pc.equal(integers.cast(text.type), text), min_count=0).as_py()
    return integers if same else text


def join_ids(columns: list[Column]) -> pa.ChunkedArray:
    """One column from several: of strings, if any of them is."""
    kind = pa.large_string() if any(len(c) and is_text(c) for c in columns) else pa.int64()
    columns = [column.cast(kind) for column in columns if len(column)]
    return pa.chunked_array([chunk for c in columns for chunk in getattr(c, "chunks", [c])], kind)


def first_repeat(ids: pa.Array) -> tuple[int, int] | None:
    """The rows of the first id that occurs twice."""
    first = pc.index_in(ids, ids).to_numpy()
    repeats = np.flatnonzero(first != np.arange(len(ids)))
    return (int(first[repeats[0]]), int(repeats[0])) if len(repeats) else None


def check_spelling(ids: Column, other: Column, where: Where) -> None:
    """Refuse floats that are too long to be exact, against integers at the edges' other end."""
    if is_text(ids) and not is_text(other) and len(ids) and matches(ids, _FLOAT).all():
        raise HalographError(
            f"{where(0)}: the ids here are floats such as {ids[0].as_py()}, and may have been "
            "rounded. Save them as integers."
        )


def are_among(ids: Column, others: Column) -> np.ndarray:
    """bool [n]. 7 is among "7"."""
    kind = pa.large_string() if is_text(ids) or is_text(others) else pa.int64()
    return pc.is_in(ids.cast(kind), others.cast(kind)).to_numpy(zero_copy_only=False)


def check_declared(source: object, nodes: int, edges: int | None = None) -> None:
    """Refuse a header's count of nodes before anything is made of that size."""
    most = MAX_NODES if edges is None else min(MAX_NODES, max(MAX_BARE_NODES, 32 * edges))
    if nodes > most:
        beside = "" if edges is None else f" for {edges:,} edges"
        raise HalographError(
            f"{source} declares {nodes:,} nodes, over the limit of {most:,}{beside}. "
            "Check its header."
        )


def prefixed(prefix: str, ids: Column) -> Column:
    if not prefix:
        return ids
    text = pa.large_string()
    return pc.binary_join_element_wise(pa.scalar(prefix, text), ids.cast(text), pa.scalar("", text))


def within(graphs: Column, ids: Column) -> Column:
    """`3/0` for node 0 of graph 3."""
    text = pa.large_string()
    return pc.binary_join_element_wise(graphs.cast(text), ids.cast(text), pa.scalar("/", text))
