"""What kind a label column is, and which of its values mean no label."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.readers import columns, lists
from halograph.readers.rules import AMBIGUOUS, Rule
from halograph.readers.survey import FREQUENT, Survey

_FEW = 20  # Whole numbers, up to which they are classes.
_QUANTITIES = {
    *("price", "cost", "amount", "sales", "revenue", "income", "salary", "spend", "value"),
    *("count", "num", "total", "quantity", "score", "rating", "age", "year", "duration", "days"),
    *("size", "weight", "height", "length", "views", "clicks", "likes", "citations", "degree"),
}
_CLASSES = {"label", "class", "category", "type", "code", "id", "group", "cluster", "community"}
_MARKERS = r"NA|N/A|n/a|#N/A|<NA>|NaN|nan|NULL|null|\\N|\?"
_REGIONS = r"(?i)EU|EMEA|APAC|LATAM|EUW|SA|OC|AF|Asia|Europe"
_NEGATIVE_MARKERS = (-1, -9, -99, -100, -999, -9999)


def marks_no_label(s: Survey) -> list[str]:
    """The values that programs write for a gap, unless they fit in with the other classes."""
    if not s.is_text:
        return []
    values = pc.unique(s.column).drop_null()
    is_gap = columns.matches(values, f"{columns.MISSING}|{columns.UNKNOWN_NUMBER}")
    others = values.filter(~is_gap)
    if not is_gap.any() or columns.matches(others, rf"{columns.NUMBER}|\[.*\]").all():
        return list(values.filter(is_gap).to_pylist())
    is_marker = columns.matches(values, _MARKERS)
    if columns.matches(others, _REGIONS).any():  # North America.
        is_marker &= ~columns.matches(values, "NA")
    if not columns.matches(others, r"\p{Lu}.*").all():  # Beside `Mild` and `Severe` it is a class.
        is_marker |= columns.matches(values, "None")
    return list(values.filter(is_marker).to_pylist())


def sole_negative(s: Survey) -> float | None:
    """The one value below zero, if programs write it for no label."""
    negative = np.unique(s.known[s.known < 0]) if s.is_numeric else np.empty(0)
    return float(negative[0]) if len(negative) == 1 and negative[0] in _NEGATIVE_MARKERS else None


def _has_values(s: Survey, *values: int) -> bool:
    return s.is_numeric and np.array_equal(np.unique(s.known), values)


def _stands_out(s: Survey) -> bool:
    """Whether that value is far from a regression's other targets, or the commonest."""
    if (marker := sole_negative(s)) is None:
        return False
    count = int(np.count_nonzero(s.known == marker))
    return marker <= -99 or FREQUENT <= count == s.counts.max()


def _is_one_hot(s: Survey) -> bool:
    if not s.holds_flags or s.items is None or not s.is_bracketed:
        return False
    return np.bincount(lists.row_of_items(s.lengths), s.items.numbers == 1).max() == 1


def _holds_fractions(s: Survey) -> bool:
    """Also if a few values are no numbers, which are then refused."""
    return 2 * len(s.known) > s.filled and bool((s.known != np.round(s.known)).any())


def _holds_targets(s: Survey) -> bool:
    if not s.holds_vectors or s.items is None:
        return False
    return not s.items.is_whole or _is_written_as_floats(s.items)


def _is_written_as_floats(s: Survey) -> bool:
    return pa.types.is_floating(s.column.type) or s.share(r".*\.0+") > 0.5


def _is_quantity(s: Survey) -> bool:
    is_named = bool(_QUANTITIES.intersection(s.name_words)) and not _CLASSES & {*s.name_words}
    return is_named and not s.is_flag and (s.distinct > _FEW or _is_written_as_floats(s))


def _numbers_classes(s: Survey) -> bool:
    """Whether they run from 0 or 1, with hardly any left out."""
    known = s.known[s.known >= 0]
    return len(known) > 0 and known.min() <= 1 and known.max() <= 1.25 * s.distinct


KINDS = [
    Rule("class", "strings", lambda s: s.beside.has_types and s.is_numeric and s.is_text),
    Rule("regression", "fractions", _holds_fractions),
    Rule("class", "one 1 in each list", _is_one_hot),
    Rule("multilabel", "lists of 0 and 1", lambda s: s.holds_flags),
    Rule("regression", "lists of fractions", _holds_targets),
    Rule("multilabel", "lists", lambda s: s.is_bracketed or s.holds_tags),
    Rule("class", "words", lambda s: not s.is_numeric),
    Rule("regression", "named as a quantity", _is_quantity),
    Rule("class", "few", lambda s: s.distinct <= _FEW and not _is_written_as_floats(s)),
    Rule("class", "few", lambda s: s.distinct <= _FEW and (s.repeats or _numbers_classes(s))),
    Rule("regression", "they do not recur", lambda s: not s.repeats),
    Rule("class", "counted", lambda s: _numbers_classes(s) or _CLASSES & {*s.name_words}),
    Rule(
        AMBIGUOUS,
        lambda s: (
            f"{s.where(0)}: the labels are {s.distinct:,} whole numbers, which may be classes or "
            "quantities. Add --label-kind class or --label-kind regression."
        ),
        lambda s: True,
    ),
]

# By the label's kind: whether `sole_negative` means no label.
UNLABELLED: dict[str, list[Rule[Survey]]] = {
    "class": [
        Rule(
            AMBIGUOUS,
            lambda s: (
                f"{s.first(s.numbers < 0)} may be a class beside 0 and 1, or mean no label. For no "
                "label add --unlabelled=-1, and for a class --unlabelled ''."
            ),
            lambda s: _has_values(s, -1, 0, 1),
        ),
        Rule("gap", "beside classes", lambda s: sole_negative(s) and not _has_values(s, -1, 1)),
    ],
    "regression": [Rule("gap", "it stands out", _stands_out)],
    "multilabel": [],
}
