"""From a store, the one that importing its tables with other encodings would have given."""

import shutil
from pathlib import Path
from typing import Any

from halograph.importing.columns.period import Period
from halograph.importing.contents import NodeRows
from halograph.importing.nodes.kept import COLUMNS, KeptColumns
from halograph.importing.nodes.sets import fit_set, set_origin
from halograph.importing.scratch import Scratch
from halograph.importing.writing.write import write_with_sets
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.store.sets import FOREVER


def needs_refit(store: Store, before: int) -> bool:
    return store.origin.get("fitted_before", before) != before and bool(_with_columns(store))


def refit(store: Store, folder: Path, before: int) -> Graph:
    """A store in the new `folder`, fitted on the rows `before` a time. It links to `store`."""
    return _fitted(store, folder, before, dict.fromkeys(_with_columns(store)))


def needs_replay(store: Store, like: dict[str, Any]) -> bool:
    """Whether its encodings differ from those in `like`, another store's `origin`."""
    return bool(_differing(store, like))


def replay(store: Store, folder: Path, like: dict[str, Any]) -> Graph:
    """A store in the new `folder`, with the encodings in `like`. Sets that change lose their y."""
    return _fitted(store, folder, like.get("fitted_before", FOREVER), _differing(store, like))


def _with_columns(store: Store) -> list[int]:
    numbers = range(len(store.sets.nodes))
    return [number for number in numbers if store.node_values(number, COLUMNS) is not None]


def _differing(store: Store, like: dict[str, Any]) -> dict[int, dict[str, Any] | None]:
    found: dict[int, dict[str, Any] | None] = {}
    for number in _with_columns(store):
        name = store.sets.nodes[number].name
        ours, theirs = set_origin(store.origin, name), set_origin(like, name)
        if ours["encodings"] != theirs.get("encodings", ours["encodings"]):
            found[number] = theirs
    return found


def _fitted(
    store: Store, folder: Path, before: int, likes: dict[int, dict[str, Any] | None]
) -> Graph:
    """`likes` has the number of each set that changes, and any encodings that it is to replay."""
    store.verify()
    folder.mkdir()
    scratch = Scratch(folder / "scratch", None)
    scratch.folder.mkdir()
    _write(store, folder, before, likes, scratch)
    shutil.rmtree(scratch.folder)
    graph = Graph(folder)
    graph._store.is_verified = True
    return graph


def _write(
    store: Store,
    folder: Path,
    before: int,
    likes: dict[int, dict[str, Any] | None],
    scratch: Scratch,
) -> None:
    """No scratch file is mapped once this returns."""
    origin, changed = store.origin | {"sets": dict(store.origin["sets"])}, {}
    times, kind = store.nodes("time"), store.sets.time_kind
    if kind is not None:
        origin["fitted_before"] = before
    for number, like in likes.items():
        node_set, ids = store.sets.nodes[number], store.ids(number)
        own = store.position[node_set.first : node_set.first + node_set.count]
        period = Period(
            times[own] if times is not None and node_set.is_dated else None, kind, before
        )
        kept = KeptColumns(store.node_values(number, COLUMNS))
        earlier = origin["sets"][node_set.name]
        fitted = fit_set(kept, ids, earlier, period, scratch, like, total=node_set.count)
        origin["sets"][node_set.name] = fitted.origin
        changed[number] = NodeRows(
            name=node_set.name,
            count=node_set.count,
            arrays=fitted.arrays,
            values={name: each for name, each in fitted.values.items() if name != COLUMNS},
            labels=fitted.labels,
        )
    write_with_sets(folder, store, changed, origin, scratch)
