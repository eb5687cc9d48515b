"""Several values in one cell, as programs and databases write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.tables import dtypes
from halograph.importing.tables.dtypes import Column, Where, is_text, matches, to_numbers

BETWEEN_NUMBERS = r"[,;|\s]+"
BETWEEN_WORDS = r"\s*[,;|]\s*|'\s+'"  # NumPy writes ['a b' 'c'].
MAX_SPARSE_SIZE = 2**20

# [1, 2] and (1, 2), Postgres' {1,2}, R's c(1, 2), and array([1, 2], dtype=float32).
_OPENING = r"(?:(?:c|array|tensor)\()?[\[{(]|c\("
_CLOSING = r"[\]})](?:(?:, \w+=[\w.':]+)*\))?"
INTERVAL = r"\([^(\[]*\]|\[[^(\]]*\)"  # pandas names a bin (0, 18].
_SPARSE = r"\((?P<size>\d{1,9}), ?\[(?P<indices>[\d, ]*)\], ?\[(?P<values>[^\]]*)\]\)"
_SPARK_FIELDS = ["type", "size", "indices", "values"]


def is_bracketed(text: Column) -> np.ndarray:
    """bool [n]"""
    return matches(text, rf"(?s)(?:{_OPENING}).*{_CLOSING}") & ~matches(text, INTERVAL)


def holds_lists(column: Column) -> bool:
    """Whether its type says so."""
    if pa.types.is_struct(column.type):
        return [field.name for field in column.type] in (_SPARK_FIELDS, ["list"])
    kinds = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(kind(column.type) for kind in kinds)


def sparse_size(column: Column) -> int:
    """The most items that one of Spark's sparse vectors stands for, or 0 if there is none."""
    vectors = _spark_vectors(column)
    sizes = None if vectors is None else pc.struct_field(vectors, "size").cast(pa.int64())
    return 0 if sizes is None else pc.max(sizes).as_py() or 0


def to_lists(column: Column, where: Where, separators: str = BETWEEN_NUMBERS) -> Column:
    """A column of lists. A lone value is a list of one."""
    if (vectors := _spark_vectors(column)) is not None:
        return _densified(vectors, where)
    if holds_lists(column):
        return pc.struct_field(column, "list") if pa.types.is_struct(column.type) else column
    if pa.types.is_nested(column.type):
        raise HalographError(f"{where(0)}: expected lists, not {column.type}.")
    brackets = rf"(?s)^(?:{_OPENING})\s*(.*?)\s*{_CLOSING}$"
    inner = pc.replace_substring_regex(column.cast(pa.large_string()), brackets, r"\1")
    inner = pc.replace_substring_regex(inner, r"np\.\w+\(([^)]*)\)", r"\1")  # NumPy 2's scalars.
    lists = pc.split_pattern_regex(pc.utf8_trim(inner, ",;| "), separators)
    return pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)


def flatten(lists: Column, where: Where) -> tuple[Column, np.ndarray, Where]:
    """The items of a list column, each row's length [n] (-1 if null), and an item's place."""
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    ends = np.cumsum(np.maximum(lengths, 0))
    items = pc.list_flatten(lists)
    if pa.types.is_struct(items.type) and items.type.num_fields == 1:  # BigQuery's `element`.
        items = pc.struct_field(items, 0)
    items = dtypes.plain_type(items)
    if is_text(items):
        items = pc.utf8_trim(items, "'\" ")
    return items, lengths, lambda item: where(int(np.searchsorted(ends, item, side="right")))


def row_of_items(lengths: np.ndarray) -> np.ndarray:
    """int64 [items]"""
    return np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0))


def to_matrix(column: Column, where: Where) -> np.ndarray:
    """[n, K] from lists of K numbers, `exact` as in `to_numbers`. An empty list is a row of NaN."""
    items, lengths, item_where = flatten(to_lists(column, where), where)
    present = lengths > 0
    width = int(lengths[present.argmax()]) if present.any() else 0
    if (uneven := present & (lengths != width)).any():
        row = int(uneven.argmax())
        raise HalographError(
            f"{where(row)}: the list has {lengths[row]} items, but the first has {width}. "
            "Give all the same length."
        )
    if is_text(items) and (item := pc.index(items, "...").as_py()) >= 0:
        raise HalographError(
            f"{item_where(item)}: the list was cut short at '...' when it was saved, as NumPy "
            "prints long arrays. Save the table as Parquet, or the arrays by .tolist()."
        )
    numbers = to_numbers(items, item_where, allow_missing=True, exact=True)
    numbers = numbers.reshape(np.count_nonzero(present), width)
    if present.all():
        return numbers
    matrix = np.full((len(column), width), np.nan, numbers.dtype)
    matrix[present] = numbers
    return matrix


def _spark_vectors(column: Column) -> Column | None:
    """Structs of a size, indices and values. In text, a sparse one is `(5,[0,2],[1.5,2.5])`."""
    if pa.types.is_struct(column.type):
        return column if [field.name for field in column.type] == _SPARK_FIELDS else None
    if not is_text(column) or not pc.any(pc.starts_with(column, "(")).as_py():
        return None
    if not (is_sparse := matches(column, _SPARSE)).any():
        return None
    sparse = pc.extract_regex(column, _SPARSE)
    size, indices, values = (pc.struct_field(sparse, name) for name in _SPARK_FIELDS[1:])
    texts = (indices, pc.if_else(is_sparse, values, column))
    lists = (to_lists(text, str) for text in texts)
    return pc.make_struct(size, *lists, field_names=_SPARK_FIELDS[1:])


def _densified(vectors: Column, where: Where) -> Column:
    values, lengths, value_where = flatten(pc.struct_field(vectors, "values"), where)
    sizes = pc.struct_field(vectors, "size").cast(pa.int64()).fill_null(-1).to_numpy()
    is_sparse = sizes >= 0
    if not is_sparse.any():
        return pc.struct_field(vectors, "values")
    indices, counts, index_where = flatten(pc.struct_field(vectors, "indices"), where)
    given = to_numbers(indices, index_where, exact=True)[is_sparse[row_of_items(counts)]]
    bad = is_sparse & ((counts != lengths) | (sizes > MAX_SPARSE_SIZE))
    sizes, rows = np.where(is_sparse, sizes, lengths), row_of_items(lengths)
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    if not bad.any():
        places[is_sparse[rows]] = np.clip(given, -1, MAX_SPARSE_SIZE)
        bad[rows[(places < 0) | (places >= sizes[rows])]] = True
    if bad.any():
        raise HalographError(
            f"{where(int(bad.argmax()))}: a sparse vector needs a value for each index, indices "
            f"below its size, and a size of {MAX_SPARSE_SIZE:,} at most."
        )
    offsets = np.append(0, np.cumsum(np.maximum(sizes, 0)))
    dense = np.zeros(offsets[-1])
    dense[offsets[rows] + places] = to_numbers(values, value_where, allow_missing=True, exact=True)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=pa.array(sizes < 0))
