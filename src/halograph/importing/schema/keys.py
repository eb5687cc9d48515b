"""Foreign keys as edges, and the times that undated rows get through them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from halograph.base.errors import HalographError
from halograph.base.indices import index_dtype
from halograph.importing.contents import EdgeRows
from halograph.importing.edges.ends import read_keys
from halograph.importing.edges.numbered import Arrays, NodeIds
from halograph.importing.scratch import ArrayWriter, Scratch, pieces
from halograph.importing.tables.dtypes import MISSING, Column, is_text, matches
from halograph.importing.tables.table import Table
from halograph.store.sets import ALWAYS

MOST_STEPS = 100  # From a row to one with a time, along keys.


@dataclass
class Key:
    column: str
    to: str  # The set's name.
    arrays: Arrays  # source and target
    dropped: int = 0


def read_key_columns(
    tables: Iterable[Table],
    keys: dict[str, str],
    sets: dict[str, NodeIds],
    unknown_nodes: str | None,
    check_room: Callable[[], None],
    scratch: Scratch,
) -> list[Key]:
    """`tables` have a row for each node, and `keys` the set that each column names."""
    found = [Key(column, to, {}) for column, to in keys.items()]
    writers = [{end: ArrayWriter(scratch) for end in ("source", "target")} for _ in found]
    index, done = index_dtype(scratch.most_nodes), 0
    for table in tables if keys else ():
        for key, writer in zip(found, writers, strict=True):
            rows, ids = read_keys(table, key.column)
            numbers = sets[key.to].map.numbers(ids, add=sets[key.to].listed is None)
            if len(strays := _strays(ids, numbers)):
                if unknown_nodes == "add":
                    numbers[strays] = sets[key.to].map.numbers(ids.take(strays), add=True)
                elif unknown_nodes == "drop":
                    key.dropped += len(strays)
                else:
                    place = table.where(key.column)(int(rows[strays[0]]))
                    error = sets[key.to].unknown(place, ids[int(strays[0])].as_py())
                    raise HalographError(f"{error}{_better_set(ids, key.to, sets)}")
            writer["source"].add((done + rows[numbers >= 0]).astype(index))
            writer["target"].add(numbers[numbers >= 0].astype(index))
            check_room()
        done += len(table.data)
    for key, writer in zip(found, writers, strict=True):
        key.arrays |= {end: each.finish(np.empty(0, index)) for end, each in writer.items()}
    return found


def inherit_times(
    times: dict[str, np.ndarray], counts: dict[str, int], keys: Sequence[EdgeRows]
) -> dict[str, np.ndarray]:
    """Those of undated sets whose `keys` lead to dated rows: each row's is the latest of those.

    Else a product would see the lines of orders that are yet to be placed.
    """
    found: dict[str, np.ndarray] = {}
    for _ in range(MOST_STEPS):
        changed = None
        for key in keys:
            named = times.get(key.target_set, found.get(key.target_set))
            if key.source_set in times or named is None:
                continue
            if key.source_set not in found:
                found[key.source_set], changed = np.full(counts[key.source_set], ALWAYS), key
            own = found[key.source_set]
            for source, target in pieces(key.source, key.target):
                if (is_later := named[target] > own[source]).any():
                    own[source[is_later]], changed = named[target[is_later]], key
        if changed is None:
            return found
    raise HalographError(
        f"The rows of {changed and changed.source_set!r} take their times from rows that are over "
        f"{MOST_STEPS} keys away. Give the set a column of times, or time = false."
    )


def _strays(ids: Column, numbers: np.ndarray) -> np.ndarray:
    """The rows of unknown ids. NULL and the like are missing keys, unless a row has that id."""
    unknown = np.flatnonzero(numbers < 0)
    return unknown[~matches(ids.take(unknown), MISSING)] if is_text(ids) else unknown


def _better_set(ids: Column, name: str, sets: dict[str, NodeIds]) -> str:
    """A hint, if just one other table has all these ids."""
    distinct = ids.unique()
    fitting = [other for other, each in sets.items() if other != name and each.lists(distinct)]
    return f" The set {fitting[0]!r} has these ids." if len(fitting) == 1 else ""
