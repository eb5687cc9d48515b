"""What kind a label column is, and which of its values mean no label."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.columns.rules import AMBIGUOUS, Rule
from halograph.importing.columns.survey import FREQUENT, Survey
from halograph.importing.tables import dtypes, lists

_FEW = 20  # Whole numbers, up to which they are classes.
_ROWS_A_CLASS = 10  # On average. With fewer, whole numbers are hardly classes.
QUANTITIES = {
    *("price", "cost", "amount", "sales", "revenue", "income", "salary", "spend", "value"),
    *("count", "num", "n", "total", "quantity", "score", "rating", "population", "distance"),
    *("age", "year", "years", "months", "days", "hours", "minutes", "duration", "tenure"),
    *("size", "weight", "height", "length", "temp", "temperature", "degree"),
    *("views", "clicks", "likes", "citations", "orders", "visits"),
}
_CLASSES = {"label", "class", "category", "type", "code", "id", "group", "cluster", "community"}
_CLASSES |= {"topic", "subject", "venue", "genre", "field", "region", "country", "segment"}
_MARKERS = r"NA|N/A|n/a|#N/A|<NA>|NaN|nan|NULL|null|\\N|\?"
_REGIONS = r"(?i)EU|EMEA|APAC|LATAM|EUW|SA|OC|AF|Asia|Europe"
NEGATIVE_MARKERS = (-1, -9, -99, -100, -999, -9999)


def marks_no_label(s: Survey) -> list[str]:
    """The values that programs write for a gap, unless they fit in with the other classes."""
    if not s.is_text:
        return []
    values = pc.unique(s.column).drop_null()
    is_gap = dtypes.matches(values, f"{dtypes.MISSING}|{dtypes.UNKNOWN_NUMBER}")
    others = values.filter(~is_gap)
    if not is_gap.any() or dtypes.matches(others, rf"{dtypes.NUMBER}|\[.*\]").all():
        return list(values.filter(is_gap).to_pylist())
    is_marker = dtypes.matches(values, _MARKERS)
    if dtypes.matches(others, _REGIONS).any():  # North America.
        is_marker &= ~dtypes.matches(values, "NA")
    if not dtypes.matches(others, r"\p{Lu}.*").all():  # Beside `Mild` and `Severe` it is a class.
        is_marker |= dtypes.matches(values, "None")
    return list(values.filter(is_marker).to_pylist())


def sole_negative(s: Survey) -> float | None:
    """The one value below zero, if programs write it for no label."""
    negative = np.unique(s.known[s.known < 0]) if s.is_numeric else np.empty(0)
    return float(negative[0]) if len(negative) == 1 and negative[0] in NEGATIVE_MARKERS else None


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
    """With no need: pandas turns whole numbers into floats for the sake of a gap."""
    are_floats = pa.types.is_floating(s.column.type) or s.share(r".*\.0+") > 0.5
    return are_floats and s.filled == s.rows


def _is_quantity(s: Survey) -> bool:
    is_named = bool(QUANTITIES.intersection(s.name_words)) and not _CLASSES & {*s.name_words}
    return is_named and not s.is_flag and (s.distinct > _FEW or _is_written_as_floats(s))


def _are_counted(s: Survey) -> bool:
    """Whether they run from 0 or 1, with hardly any left out."""
    known = s.known[s.known != sole_negative(s)]
    return len(known) > 0 and 0 <= known.min() <= 1 and known.max() <= 1.25 * s.distinct


def _are_few(s: Survey) -> bool:
    is_tiny = s.filled < _ROWS_A_CLASS and not _is_written_as_floats(s)
    return s.distinct <= _FEW and (s.repeats or _are_counted(s) or is_tiny)


def _are_named_classes(s: Survey) -> bool:
    if _CLASSES.intersection(s.name_words):
        return s.repeats
    is_neutral = s.plain_name in ("y", "target") or s.plain_name.isdigit()
    return is_neutral and _are_counted(s) and s.filled >= FREQUENT * s.distinct


def _are_scattered(s: Survey) -> bool:
    return s.filled < _ROWS_A_CLASS * s.distinct


def _are_codes(s: Survey) -> bool:
    """Numbers that a file with types holds as strings."""
    is_string = s.context.has_types and s.is_numeric and s.is_text
    return is_string and (s.distinct <= _FEW or not _are_scattered(s)) and not _is_quantity(s)


# A reason is printed, so it stands only where the kind may surprise.
KINDS: list[Rule[Survey]] = [
    Rule("class", "", _are_codes),
    Rule("regression", "", _holds_fractions),
    Rule("class", "no list has more than one 1", _is_one_hot),
    Rule("multilabel", "", lambda s: s.holds_flags),
    Rule("regression", "", _holds_targets),
    Rule("multilabel", "", lambda s: s.is_bracketed),
    Rule("multilabel", "a cell may name several", lambda s: s.holds_tags),
    Rule("class", "", lambda s: not s.is_numeric),
    Rule("regression", "it is named as a quantity", _is_quantity),
    Rule("class", "", lambda s: _are_few(s) or _are_named_classes(s)),
    Rule("regression", "its whole numbers seldom recur", _are_scattered),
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
