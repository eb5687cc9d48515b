"""Text as people type it: its gaps, the spellings of one value, and its words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.tables.dtypes import MISSING, Column, is_text, matches

_GAP_BYTES = 5  # The longest of `MISSING`.
_WITHOUT_BLANKS = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"  # Each sign counts as a word.


def without_gaps(column: Column) -> Column:
    """With a null for each gap: NaN, an empty text, `NA` and the like."""
    if pa.types.is_floating(column.type):
        return pc.if_else(column.is_null(nan_is_null=True), None, column)
    if not is_text(column) or (pc.min(pc.binary_length(column)).as_py() or 0) > _GAP_BYTES:
        return column
    gaps = matches(column, MISSING)
    return pc.if_else(gaps, None, column) if gaps.any() else column


def folded(column: Column) -> Column:
    """Text that is the same for `Red` and `red.`, for Unicode's forms, and for `2` and `2.0`."""
    text = pc.utf8_lower(pc.utf8_normalize(column.cast(pa.large_string()), "NFKC"))
    text = pc.utf8_rtrim(pc.utf8_trim_whitespace(text), ".")
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def find(text: Column, values: list[str], *, folds: bool = True) -> np.ndarray:
    """int [n]: each row's place among `values`, or -1. With `folds`, in any spelling."""
    distinct, known = pc.unique(text), pa.array(values, pa.large_string())
    pair = (folded(distinct), folded(known)) if folds else (distinct, known)
    places = pc.index_in(*pair).fill_null(-1).to_numpy()
    return places[pc.index_in(text, distinct).to_numpy()]


def group_spellings(column: Column, *, folds: bool = True) -> tuple[np.ndarray, pa.Array]:
    """Each row's group [n] (-1 if null), and each group's commonest spelling."""
    if column.type == pa.float16():  # Arrow cannot count those.
        column = column.cast(pa.float32())
    counted = pc.value_counts(column.drop_null())
    by_count = pa.table({"value": counted.field("values"), "count": counted.field("counts")})
    by_count = by_count.sort_by([("count", "descending"), ("value", "ascending")])
    spellings = by_count["value"].combine_chunks()
    groups = pc.dictionary_encode(folded(spellings) if folds and is_text(column) else spellings)
    group = groups.indices.to_numpy().astype(np.int64)
    rows = pc.index_in(column, spellings).fill_null(-1).to_numpy()
    return np.append(group, -1)[rows], spellings.take(np.unique(group, return_index=True)[1])


def split_words(column: Column) -> tuple[Column, np.ndarray]:
    """The folded words of all rows, and the row of each [words]."""
    text = pc.replace_substring_regex(folded(column), _WITHOUT_BLANKS, r" \1 ")
    lists = pc.split_pattern_regex(text, r"[^\pL\pN\pM]+")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    words = pc.list_flatten(lists)
    is_word = pc.binary_length(words).to_numpy() > 0
    return words.filter(is_word), np.repeat(np.arange(len(lengths)), lengths)[is_word]
