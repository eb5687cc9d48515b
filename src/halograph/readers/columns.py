"""Giving a table's columns their meaning: numbers and lists.

Text files are read as strings and typed by each column's role, so that `007` can be an id in one
column and a number in the next.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError

Where = Callable[[int], str]  # Names the place of a row, for an error message.
Column: TypeAlias = pa.Array | pa.ChunkedArray

INTEGER = r"[+-]?\d+"
NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
MISSING = r"(?i)|na|n/a|#n/a|nan|null|none|<na>|nat|\\N"

# Also 1,5 and $1 000 and (3%): a column of such values is refused, not taken for text.
_NUMBER_LIKE = r"[(+\-\x{2212}\p{Sc} ]*[.,]?\d[\d.,' \x{a0}\x{202f}]*([eE][+-]?\d+)?[)%\p{Sc} -]*"
_BOOLEAN = r"(?i)true|false"
_LIST = r"(?s)\[.*\]"
_BEYOND_FLOAT32 = np.float64(2**128 - 2**103)  # The least that rounds to infinity.


def plain_type(column: Column) -> Column:
    """Without dictionary encoding, and with one type for all strings."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.string(), pa.string_view(), pa.null()):
        column = column.cast(pa.large_string())
    return column


def is_text(column: Column) -> bool:
    return pa.types.is_large_string(column.type)


def is_list(column: Column) -> bool:
    kinds = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(kind(column.type) for kind in kinds)


def matches(text: Column, pattern: str) -> np.ndarray:
    """bool [n]: whether the whole of each value fits `pattern`. A null counts as empty."""
    found = pc.match_substring_regex(text.fill_null(""), f"^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


def is_filled(text: Column) -> np.ndarray:
    """bool [n], for text without nulls. Arrow is slow to take a Python string to compare with."""
    return pc.binary_length(text).to_numpy() > 0


def holds_any(text: Column, characters: bytes) -> bool:
    """Whether any value has one of these bytes. It is far quicker than `matches`."""
    for chunk in filter(len, getattr(text, "chunks", [text])):
        _, offsets, data = chunk.buffers()
        start, stop = np.frombuffer(offsets, np.int64)[[chunk.offset, chunk.offset + len(chunk)]]
        values = data[start:stop].to_pybytes() if stop > start else b""
        if any(character in values for character in characters):
            return True
    return False


def count_numeric(column: Column) -> tuple[int, int]:
    """The values that are not missing, and those of them that look like numbers or booleans."""
    if not is_text(column):
        filled = len(column) - column.null_count
        return filled, filled * looks_numeric(column)
    numeric = matches(column, f"{_NUMBER_LIKE}|{_BOOLEAN}").sum()
    return int(np.count_nonzero(~matches(column, MISSING))), int(numeric)


def looks_numeric(column: Column) -> bool:
    """Whether a column is meant to hold numbers or booleans, even if a few values do not."""
    if is_text(column):
        filled, numeric = count_numeric(column)
        return 0 < filled <= 2 * numeric
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(kind(column.type) for kind in kinds)


def to_numbers(
    column: Column, where: Where, *, allow_missing: bool = False, exact: bool = False
) -> np.ndarray:
    """float32 [n], finite but for NaN where a value is missing.

    With `exact` they are float64, unless the column has fewer bits: for what is yet to be scaled.
    """
    given = column
    if is_text(column):
        column = _parse_numbers(column, where)
    elif not looks_numeric(column):
        raise HalographError(f"{where(0)}: expected numbers, not {column.type}.")
    is_wide = exact and column.type not in (pa.float16(), pa.float32())
    kind = pa.float64() if is_wide else pa.float32()
    numbers = column.cast(kind, safe=False).to_numpy(zero_copy_only=False)
    bad = abs(numbers) >= _BEYOND_FLOAT32
    bad = bad if allow_missing else bad | np.isnan(numbers)
    if bad.any():
        row = int(bad.argmax())
        if np.isnan(numbers[row]):
            raise HalographError(f"{where(row)}: the value is missing. Fill it in.")
        raise HalographError(f"{where(row)}: {given[row].as_py()} is beyond float32. Rescale it.")
    return numbers


def to_indices(text: Column, where: Where, first: int, count: int) -> np.ndarray:
    """int64 [n] from 0, for the numbers of `count` things that are counted from `first`."""
    try:
        indices = text.cast(pa.int64()).to_numpy() - first
    except pa.ArrowInvalid:
        bad = ~matches(text, r"\d{1,18}")
    else:
        if not (bad := (indices < 0) | (indices >= count)).any():
            return indices
    row = int(bad.argmax())
    raise HalographError(
        f"{where(row)}: {str(text[row])[:60]!r} is not a whole number from {first} to "
        f"{first + count - 1:,}, as the header requires."
    )


def _parse_numbers(text: Column, where: Where) -> Column:
    try:
        text[:100].cast(pa.float64())  # A cast is slow to fail.
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        pass
    missing = matches(text, MISSING)
    bad = ~(missing | matches(text, f"{NUMBER}|{_BOOLEAN}"))
    if bad.any():
        row = int(bad.argmax())
        raise HalographError(
            f"{where(row)}: {text[row].as_py()[:60]!r} is not a number. Write numbers as in "
            "-1234.5, with no units, and with one decimal mark in a column."
        )
    text = pc.replace_substring(
        pc.replace_substring(pc.utf8_lower(text), "true", "1"), "false", "0"
    )
    return pc.if_else(missing, None, text).cast(pa.float64())


def parse_lists(column: Column, separators: str = r"[,\s]+", *, always: bool = False) -> Column:
    """Text such as `[1, 2]` as lists of strings; any other column as it is, unless `always`."""
    if not is_text(column) or not (always or holds_any(column, b"[")):
        return column
    missing = matches(column, "")
    if not always and (missing.all() or not (missing | matches(column, _LIST)).all()):
        return column
    inner = pc.utf8_trim(column, "[] \t\n")
    lists = pc.split_pattern_regex(inner, separators)
    lists = pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)
    return pc.if_else(missing, None, lists)


def flatten(lists: Column, where: Where) -> tuple[Column, np.ndarray, Where]:
    """The items of a list column, each row's length [n] (-1 if null), and an item's place."""
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    ends = np.cumsum(np.maximum(lengths, 0))
    items = plain_type(pc.list_flatten(lists))
    return items, lengths, lambda item: where(int(np.searchsorted(ends, item, side="right")))


def to_matrix(lists: Column, where: Where, *, allow_missing: bool = False) -> np.ndarray:
    """[n, K] from lists of K numbers, which are `exact` as in `to_numbers`."""
    items, lengths, item_where = flatten(lists, where)
    present = lengths >= 0
    if not (allow_missing or present.all()):
        raise HalographError(f"{where(int(present.argmin()))}: the list is missing. Fill it in.")
    width = max(0, lengths[present.argmax()])
    if (uneven := present & (lengths != width)).any():
        row = int(uneven.argmax())
        raise HalographError(
            f"{where(row)}: the list has {lengths[row]} items, but the first has {width}. "
            "Give all the same length."
        )
    numbers = to_numbers(items, item_where, allow_missing=allow_missing, exact=True)
    numbers = numbers.reshape(np.count_nonzero(present), width)
    if present.all():
        return numbers
    matrix = np.full((len(lists), width), np.nan, numbers.dtype)
    matrix[present] = numbers
    return matrix
