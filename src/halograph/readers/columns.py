"""Giving a table's columns their meaning: ids, numbers and splits.

Text files are read as strings and typed here, so that `NA`, `007` and `7` stay three ids.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError

Where = Callable[[int], str]  # Names the place of a row, for an error message.
Column = pa.Array | pa.ChunkedArray

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "0"], 0),
    **dict.fromkeys(["valid", "val", "validation", "dev", "1"], 1),
    **dict.fromkeys(["test", "testing", "2"], 2),
    **dict.fromkeys(["", "none", "na", "n/a", "nan", "null", "-1"], -1),
}


def first_repeat(ids: pa.Array) -> tuple[int, int] | None:
    """The rows of the first id that occurs twice."""
    first = pc.index_in(ids, ids).to_numpy()
    repeats = np.flatnonzero(first != np.arange(len(ids)))
    return (int(first[repeats[0]]), int(repeats[0])) if len(repeats) else None


def split_codes(column: Column, where: Where) -> np.ndarray:
    """int8 [n]: 0 train, 1 valid, 2 test, -1 none."""
    if pa.types.is_nested(column.type):
        raise HalographError(f"{where(0)}: a split is train, valid or test, not {column.type}.")
    text = column.cast(pa.large_string()).fill_null("")
    found = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), pa.array(list(_SPLIT_NAMES)))
    if found.null_count:
        row = pc.index(found.is_null(), True).as_py()
        raise HalographError(
            f"{where(row)}: {text[row].as_py()!r} is not a split. "
            "Write train, valid or test (or 0, 1, 2), or leave it empty."
        )
    return np.array(list(_SPLIT_NAMES.values()), np.int8)[found.to_numpy()]
