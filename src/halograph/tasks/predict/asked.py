"""Which nodes to predict for, and at what times."""

import numpy as np

from halograph.base.errors import HalographError
from halograph.importing.label_table import AskedSet, id_column_of, read_ids
from halograph.importing.options import ImportOptions
from halograph.importing.scratch import pieces
from halograph.importing.tables.times import format_time, parse_time
from halograph.runs import run_folder
from halograph.runs.snapshot import Snapshot
from halograph.store.format import Store
from halograph.store.sets import ALWAYS
from halograph.tasks.jobs import Asked


def find_asked(
    store: Store | None, run: Snapshot, reading: ImportOptions, at: str | None
) -> Asked | None:
    """None is every node of the run's set, at no time. A run of `embed` has no `store`.

    `reading.nodes` is the file of ids, if there is one.
    """
    summary, ids = run.summary, reading.nodes
    if ids is None and not summary.is_timed:
        return None
    nodes, found, times = _asked_set(store, run), None, None
    if ids is not None:
        rows = read_ids(reading, nodes)
        found, times = rows.nodes, rows.times
        for note in rows.notes:
            print(f"Note: {note}")
        if times is not None and at is not None:
            raise HalographError(f"{ids} has a time for each id. Leave out --at, or that column.")
        if times is not None or not summary.is_timed:
            return Asked(found, times)

    kind, are_events = nodes.time_kind, summary.asks_events
    assert store is not None
    assert kind is not None
    if at is None and are_events and nodes.times is not None:
        found = np.flatnonzero(nodes.times != ALWAYS) if found is None else found
        if not len(found):
            raise HalographError(f"The set {nodes.name!r} has no events. Give its rows.")
        return Asked(found, nodes.times[found])
    time = _newest(store) if at is None else parse_time(at, kind, "--at")
    exists = np.ones(len(nodes.ids), bool) if nodes.times is None else nodes.times <= time
    found = np.flatnonzero(exists) if found is None else found
    if not len(found):
        raise HalographError(f"No node of {nodes.name!r} exists yet at {at}. Choose a later --at.")
    if nodes.times is not None and len(unborn := found[~exists[found]]):
        raise HalographError(
            f"{ids}: {nodes.ids[unborn[0]].as_py()!r} does not exist yet at {at}: its row is of "
            f"{format_time(nodes.times[unborn[0]], kind)}. Remove it, or choose a later --at."
        )
    if at is None:
        print(f"Predicting at {format_time(time, kind)}, the newest time in the data; see --at.")
    elif are_events:
        print("Note: The run learnt on events at their own times. Without --at, it asks at those.")
    return Asked(found, np.full(len(found), time))


def _asked_set(store: Store | None, run: Snapshot) -> AskedSet:
    if store is None:
        column = id_column_of(run.summary.reading or {}, "node")
        return AskedSet("node", run.ids(run_folder.EMBEDDINGS), column)
    number = run.summary.node_set
    node_set, times = store.sets.nodes[number], store.nodes("time")
    column = id_column_of(store.origin, node_set.name)
    if not run.summary.is_timed:
        return AskedSet(node_set.name, store.ids(number), column)
    own = store.position[node_set.first : node_set.first + node_set.count]
    times = times[own] if times is not None and node_set.is_dated else None
    return AskedSet(node_set.name, store.ids(number), column, store.sets.time_kind, times)


def _newest(store: Store) -> int:
    arrays = [each for each in (store.nodes("time"), store.edges("time")) if each is not None]
    newest = max((int(part.max()) for each in arrays for (part,) in pieces(each)), default=ALWAYS)
    if newest == ALWAYS:
        raise HalographError("No row of this graph has a time. Choose one with --at.")
    return newest
