"""Which columns of a node table are features, and reading them."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from halograph.errors import HalographError
from halograph.readers import names
from halograph.readers.features import Encoding, Gaps, Survey
from halograph.readers.names import list_names, plain_name
from halograph.readers.node_rows import NodeRows
from halograph.readers.options import ImportOptions
from halograph.readers.table import Table

# Features that leak the answer give a fine score and a useless model.
_LABEL_LIKE = {"label", "labels", "class", "target", "y"}
_SPLIT_LIKE = re.compile(r"(split|fold)s?\d*|(is|in)?(train|val|valid|test)(masks?\d*)?")
_ID_LIKE = re.compile(
    r"(?i:(.*[\W_])?(id|idx)|node|vertex|index|__index_level_\d+__|unnamed: \d+|)|.*[a-z]I[dD]"
)
_ENCODED_VALUES = 1 << 22  # At a time.


def choose_features(
    table: Table, options: ImportOptions, taken: set[str], encodings: list[Encoding] | None
) -> tuple[list[Survey], dict[str, list[str]]]:
    """The columns that may be features, and those left out, by the reason."""
    if encodings is not None:
        return [], {}
    if options.features is not None:
        asked = [name.strip() for name in options.features.split(",") if name.strip()]
        chosen = [table.require(name, "--features") for name in asked]
        if clash := [name for name in chosen if name in taken]:
            raise HalographError(
                f"{clash[0]!r} holds the ids, the labels or the split. Take it out of --features."
            )
        return [Survey(name, is_asked=True) for name in chosen], {}

    surveys = []
    left_out: dict[str, list[str]] = {}
    for name in (name for name in table.names if name not in taken):
        plain = plain_name(name)
        if plain in _LABEL_LIKE:
            reason = "named like a label; see --label and --features"
        elif _ID_LIKE.fullmatch(names.without_type(name)) or _SPLIT_LIKE.fullmatch(plain):
            reason = "named like an id or a split; see --split and --features"
        else:
            surveys.append(Survey(name, is_asked=False))
            continue
        left_out.setdefault(reason, []).append(name)
    return surveys, left_out


def settle(
    surveys: list[Survey], options: ImportOptions, left_out: dict[str, list[str]], notes: Any
) -> list[Encoding]:
    encodings, gaps, telling = [], [], []
    for survey in surveys:
        if isinstance(encoding := survey.encoding(options.scale), Encoding):
            encodings.append(encoding)
            gaps += [survey] * bool(survey.gaps)
            if encoding.kind == "categories" and (alike := _spelt_alike(encoding.values)):
                notes[f"In {survey.name!r}, {list_names(alike)} are separate categories."] = None
            telling += [survey.name] * survey.gives_label_away()
        elif options.features is None:
            left_out.setdefault(encoding, []).append(survey.name)
        else:
            raise HalographError(
                f"{options.nodes_name}, column {survey.name!r} has {encoding}. Take it out of "
                "--features."
            )
    if telling:
        notes[f"Features that give the label away: {list_names(telling)}; see --features."] = None
    if gaps:
        count, where = sum(each.gaps for each in gaps), list_names([each.name for each in gaps])
        notes[f"Gaps filled with the mean, or with no category: {count:,}, in {where}."] = None
    return encodings


def _spelt_alike(values: list[str]) -> list[str]:
    """The first two that differ only in letter case, Unicode form or a final point."""
    seen: dict[str, str] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
        if seen.setdefault(plain, value) != value:
            return [seen[plain], value]
    return []


def encode(
    rows: NodeRows, encodings: list[Encoding], options: ImportOptions, gaps: Gaps
) -> Iterator[np.ndarray]:
    """float32 [n, features] each. `gaps` are counted on the way."""
    step = max(1, _ENCODED_VALUES // max(1, sum(len(each.values) for each in encodings)))
    for table in rows if encodings else ():
        known = set(table.names)
        own = [
            e.column if e.column in known else table.require(e.column, "a feature")
            for e in encodings
        ]
        given = [table.pointed(name, options.decimal) for name in own]
        for start in range(0, len(table.data), step):
            part = replace(table, lines=table.lines[start:])  # For the places in messages.
            pairs = zip(encodings, given, strict=True)
            yield np.hstack(
                [e.encode(c.slice(start, step), part.where(e.column), gaps) for e, c in pairs]
            )
