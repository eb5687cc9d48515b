"""The names that people and programs give to columns."""

import difflib
import re
from collections.abc import Iterable, Sequence


def _spellings(*stems: str) -> set[str]:
    return {stem + ending for stem in stems for ending in ("", "id", "node", "nodeid")}


SOURCE = _spellings("source", "src", "from") | {"startid", "node1", "id1", "head"}
TARGET = _spellings("target", "dst", "dest", "destination", "tgt", "to")
TARGET |= {"endid", "node2", "id2", "tail"}
WEIGHT = {"weight", "weights", "edgeweight"}
ID = {"id", "nodeid"}
ROW_NUMBER = {"", "index", "indexlevel0", "unnamed0"}  # As pandas and R save it.
GRAPH = {"graph", "graphid", "graphidx", "graphindex", "gid", "molid", "moleculeid"}

# Neo4j and Neptune write `movieId:ID(Movie)`, `age:int` and `scores:Double[]`.
_ROLE = re.compile(r"(?i).*:(ID|START_ID|END_ID|LABEL|TYPE)(?:\((.*)\))?(?:\{.*\})?")
_TYPE = re.compile(
    r"(?i):(int|long|float|double|bool|boolean|byte|short|char|string|date|datetime)"
    r"(\(\w+\))?(\[\])?$"
)


def plain_name(name: str) -> str:
    """Lower-case letters and digits only, so that `Node_ID` and `node id` are one name."""
    role = _ROLE.fullmatch(name)
    return re.sub(r"[\W_]", "", role[1] if role else without_type(name)).lower()


def name_words(name: str) -> list[str]:
    """In lower case, so that `zipCode`, `ZIP_CODE` and `zip code` have the same two."""
    spaced = re.sub(r"([a-z\d])([A-Z])", r"\1 \2", without_type(name))
    return re.findall(r"[^\W_]+", spaced.lower())


def without_type(name: str) -> str:
    return _TYPE.sub("", name)


def id_space(name: str) -> str | None:
    role = _ROLE.fullmatch(name)
    return role[2] if role else None


def names_ends(row: Sequence[str]) -> bool:
    names = {plain_name(name) for name in row}
    return bool(names & SOURCE and names & TARGET)


def names_ids(row: Sequence[str]) -> bool:
    return any(plain_name(name) in ID for name in row)


def list_names(names: Sequence[object], limit: int = 12) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence to end a message with, if one of `names` is like `name`."""
    by_lower = {each.lower(): each for each in names}
    close = difflib.get_close_matches(name.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
