"""Which column holds a table's ids, and which columns name another table's rows."""

import re
from collections import defaultdict
from collections.abc import Collection
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.drafting.tables import Sampled
from halograph.importing.tables.ids import are_among
from halograph.importing.tables.names import (
    ID,
    ROW_NUMBER,
    SOURCE,
    TARGET,
    name_words,
    names_ends,
    plain_name,
)

_KEY_WORDS = {"id", "key", "uid", "uuid", "guid", "pk", "fk"}
_CODE_WORDS = _KEY_WORDS | {"code", "no", "nr", "number", "ref"}
_OWN_KIND = {"parent", "manager", "supervisor", "reports", "referrer", "referred", "reply"}
_PARTIES = {"payer", "payee", "sender", "receiver", "recipient", "beneficiary", "buyer", "seller"}
_PARTIES |= {"orig", "dest", "from", "to", "caller", "callee", "follower", "followee"}
_TRIED = 2000  # Of a column's distinct values, where its name does not point to the table.
_MOST, _NEARLY_ALL = 0.5, 0.95
_SPAN = 0.9  # Of a table's largest id, which a column of small integers must reach.
_MANY = 10  # Integers, which a count seldom shares with a table's ids by chance.
_FEW = 5  # Values, which any table might hold by chance.


class Naming(IntEnum):
    """How far a column's name speaks for its being a key of some table."""

    NOTHING = 0
    ANY_KEY = 1  # buyer_id
    IN_PART = 2  # home_team_id, for teams; parent_id, for its own table
    IN_FULL = 3  # team_id, for teams


class Match(NamedTuple):
    target: Sampled
    naming: Naming
    share: float  # Of the column's values, those among the target's ids.


class Key(NamedTuple):
    target: str | None  # The name of a set, or None if it was left a feature.
    doubt: str = ""
    has_strays: bool = False


def singular(word: str) -> str:
    """Not always the English word, but the same for its two forms."""
    if word.endswith(("ss", "us")):
        return word
    return re.sub(r"(?<=..)(ies|ie|y|es|e|s)$", "", word)


def noun_of(name: str) -> list[str]:
    """The words of a table's or a column's name, without those that say `id`."""
    words = name_words(name)
    if len(words) == 1 and (glued := re.fullmatch(r"(.{3,})(id|key)", words[0])):
        words = [glued[1]]
    return [word for word in words if word not in _CODE_WORDS]


def is_named_key(name: str) -> bool:
    words = name_words(name)
    return bool(_KEY_WORDS & {*words[:1], *words[-1:]})


@cache
def _stem(name: str) -> str:
    return singular("".join(noun_of(name)))


def find_ids(tables: list[Sampled]) -> dict[Sampled, tuple[str | None, str]]:
    """Each table's column, and any doubt. Of several with one `txn_id`, only one owns it."""

    def claim(table: Sampled) -> tuple[bool, int, int]:
        name = found[table][0] or ""
        return _stem(name) == _stem(table.name), table.rows, len(table.names)

    found = {table: _find_id(table, tables) for table in tables}
    rivals = defaultdict(list)
    for table, (name, _) in found.items():
        if name is not None and plain_name(name) not in ID and noun_of(name):
            rivals[plain_name(name)].append(table)
    for each in rivals.values():
        owner, *others = sorted(each, key=claim, reverse=True)
        values = [other.ids[found[other][0] or ""][:_TRIED] for other in others]
        for other, is_held in zip(others, owner.has(found[owner][0] or "", values), strict=True):
            if is_held.mean() >= _MOST:
                found[other] = None, ""
    return found


def _find_id(table: Sampled, tables: list[Sampled]) -> tuple[str | None, str]:
    others = [other for other in tables if other is not table]
    unique = [n for n in table.names if table.is_unique(n) and plain_name(n) not in ROW_NUMBER]
    named = [
        name
        for name in table.names
        if plain_name(name) in ID or (is_named_key(name) and _stem(name) == _stem(table.name))
    ]
    if fitting := [name for name in named if name in unique]:
        return fitting[0], ""
    if named:
        return None, f"{named[0]!r} is named as its id, but its values repeat or have gaps"
    first = next((name for name in table.names if plain_name(name) not in ROW_NUMBER), None)
    if first not in unique or first is None or any(_stem(first) == _stem(o.name) for o in others):
        return None, ""
    if is_named_key(first) or _stem(first) == _stem(table.name):
        return first, ""
    survey, is_shared = table.columns[first], any(first in other.names for other in others)
    if survey.date_orders or (survey.is_numeric and not is_shared):
        return None, ""
    return first, f"{first!r} was taken as the id, since it comes first and its values differ."


def find_keys(ids: dict[Sampled, str | None]) -> dict[Sampled, dict[str, Key]]:
    """For each table, what each column that looks like a foreign key names."""
    columns = [(t, name) for t in ids for name in t.ids if name not in (ids[t], *t.dates)]
    matches: dict[tuple[Sampled, str], list[Match]] = {column: [] for column in columns}
    alone = {column: _naming_alone(*column) for column in columns}
    for target, id_column in ids.items():
        if id_column is None:
            continue
        naming = {
            (t, name): _naming(name, target.name, id_column, t is target) or alone[t, name]
            for t, name in columns
        }
        tried = {
            (t, name): t.ids[name][: None if naming[t, name] >= Naming.IN_PART else _TRIED]
            for t, name in columns
            if naming[t, name]
            or _are_words(t.ids[name])
            or _fills(t.ids[name], target.ids[id_column])
        }
        for column, is_held in zip(tried, target.has(id_column, [*tried.values()]), strict=True):
            matches[column].append(Match(target, naming[column], float(is_held.mean())))
    keys: dict[Sampled, dict[str, Key]] = {table: {} for table in ids}
    for (table, name), candidates in matches.items():
        if (key := _decide(table, name, candidates, ids)) is not None:
            keys[table][name] = key
    return keys


def _are_words(ids: pa.Array) -> bool:
    return not pa.types.is_integer(ids.type) and len(ids) >= _FEW


def _naming(name: str, target: str, id_column: str, is_own: bool) -> Naming:
    """By the names of a column, of a table and of its ids. `is_own` if that is the column's."""
    has_own_name = plain_name(id_column) not in ID
    if _stem(name) == _stem(target) or (has_own_name and plain_name(name) == plain_name(id_column)):
        return Naming.IN_FULL
    words, nouns = noun_of(name), {_stem(target), *[_stem(id_column)] * has_own_name}
    nouns |= {singular(word) for word in name_words(target)[-1:]}  # As in dim_customer.
    # `from_account` holds accounts, but `order_count` holds no orders.
    if nouns.intersection(map(singular, words if is_named_key(name) else words[-1:])):
        return Naming.IN_PART
    return Naming.IN_PART if is_own and _OWN_KIND.intersection(words) else Naming.NOTHING


def _naming_alone(table: Sampled, name: str) -> Naming:
    is_key = is_named_key(name) or _is_end(table, name) or _is_party(table, name)
    return Naming.ANY_KEY if is_key else Naming.NOTHING


def _is_party(table: Sampled, name: str) -> bool:
    """As `payer` is beside `payee`, if some rows of the one are those of the other."""
    parties = [each for each in table.ids if _PARTIES.intersection(noun_of(each)[-1:])]
    if name not in parties or len(own := table.ids[name]) < _FEW:
        return False
    return any(are_among(own, table.ids[other]).any() for other in parties if other != name)


def _is_end(table: Sampled, name: str) -> bool:
    """As in a plain file of edges."""
    return names_ends(table.names) and plain_name(name) in SOURCE | TARGET


def _decide(
    table: Sampled, name: str, matches: list[Match], ids: dict[Sampled, str | None]
) -> Key | None:
    values = table.ids[name]
    named = [m for m in matches if m.naming >= Naming.IN_PART and m.share >= _MOST]
    fitting = [m for m in matches if m.share >= _NEARLY_ALL and m.naming < Naming.IN_PART]
    if not _are_words(values):
        fitting = [m for m in fitting if _spans(values, m.target.ids[ids[m.target] or ""])]
        # A table of small integers may hold those of a count, but text matches for a reason.
        if not named and len(fitting) == 1 and not fitting[0].naming:
            return Key(None, f"if {name!r} names {fitting[0].target.name!r}, add it to `keys`")
    if named or len(fitting) == 1:
        best, *others = sorted(named or fitting, key=lambda m: (-m.naming, -m.share))
        doubts = [] if named else [f"only its values say that {name!r} names these rows"]
        if others and others[0][1:] == best[1:]:
            doubts.append(f"{name!r} fits {others[0].target.name!r} as well")
        if best.share < 1:
            doubts.append(
                f"{1 - best.share:.1%} of the values of {name!r} are not in {best.target.name!r}, "
                "and will give no edge"
            )
        return Key(best.target.name, "; ".join(doubts), best.share < 1)
    if _is_end(table, name):
        return Key(_new_set("node", ids), f"no one table holds the ids in {name!r}")
    if missed := [m for m in matches if m.naming == Naming.IN_FULL and m.target is not table]:
        found = f"{missed[0].share:.0%} of its values are ids of {missed[0].target.name!r}"
        return Key(None, f"{name!r} is named as a key, but {found}")
    if _is_party(table, name):
        return Key(_new_set("party", ids), f"no one table holds the ids in {name!r}")
    if not is_named_key(name):
        return None
    is_shared = sum(plain_name(name) in map(plain_name, other.names) for other in ids) > 1
    joins_rows = is_shared or (ids[table] is None and len(values) < table.columns[name].filled)
    if not fitting and noun_of(name) and joins_rows:
        return Key(_new_set("_".join(noun_of(name)), ids), f"no table holds the ids in {name!r}")
    return Key(None, f"{name!r} is named as a key, but no one table fits it")


def _new_set(name: str, tables: Collection[Sampled]) -> str:
    """A set without a file must not take a table's name."""
    return _new_set(f"{name}_ids", tables) if any(name == t.name for t in tables) else name


def _fills(values: pa.Array, ids: pa.Array) -> bool:
    """Whether integers without a telling name are about as many as the ids, and as large."""
    return len(ids) >= len(values) >= _MOST * len(ids) >= _MANY and _spans(values, ids)


def _spans(values: pa.Array, ids: pa.Array) -> bool:
    if not (pa.types.is_integer(values.type) and pa.types.is_integer(ids.type)):
        return False
    return len(values) >= _FEW and pc.max(values).as_py() >= _SPAN * pc.max(ids).as_py()
