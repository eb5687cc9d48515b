"""The store that batches of a PyG `Data` or `HeteroData` are drawn from."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.importing.tables.names import nearest
from halograph.sampling.typed_inputs import on_host
from halograph.spread.stored import Stored
from halograph.spread.structure import bare_edges, graph_of, store_of
from halograph.store.format import Store
from halograph.store.sets import EdgeType, Sets

# The values that say when nodes and edges came to be, by the name of their set.
Times = dict[str | EdgeType, Any]

_OF_DATA = ("node", ("node", "to", "node"))  # The names of a `Data`'s sets.


def times_in(data: Data | HeteroData, given: dict[str, Any]) -> Times:
    """Those that a loader with these arguments goes by. Unless they name another attribute, or
    None, a `HeteroData` has the times that `hg.build` would store."""
    if (name := given.get("time_attr")) is not None:
        names = [name]
    elif "time_attr" in given or (isinstance(data, Data) and given.get("input_time") is None):
        return {}
    else:
        names = ["time", "edge_time"]
    found = {
        _set_with(data, each) if isinstance(data, Data) else part._key: part[each]
        for part in data.stores
        for each in names
        if each in part and (isinstance(data, Data) or part._key is not None)
    }
    if name is not None and not found:
        raise HalographError(
            f"time_attr={name!r} is no attribute of the data's nodes or edges."
            + nearest(str(name), data.keys())
        )
    return found


def store_with(data: Data | HeteroData, times: Times) -> Store:
    """Collective: of its edges and these times. That of a distributed graph serves if it can."""
    graph = graph_of(data)
    if graph is not None and (not times or _are_stored(times, graph.union.store)):
        return graph.union.store
    if not times:
        return store_of(data)
    if isinstance(data, HeteroData):
        bare = bare_edges(data)
    else:
        bare = HeteroData()
        bare[_OF_DATA[0]].num_nodes = int(data.num_nodes or 0)
        bare[_OF_DATA[1]].edge_index = on_host(data.edge_index)
    for key, value in times.items():
        bare[key].time = whole_times(value)
    try:
        return machine.structure_of(bare)
    except HalographError as error:
        raise HalographError(f"{error} To draw without times, pass time_attr=None.") from None


def whole_times(value: Any) -> Any:
    """Collective. A store's dates are numbers in a tensor, and become dates again."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    is_date = isinstance(value, Stored) and value.union.sets.time_kind == "date"
    return on_host(value).numpy().view("datetime64[us]") if is_date else on_host(value).detach()


def named_sets(data: Data | HeteroData, store: Store) -> Sets:
    """A store with one set of each does not keep their names."""
    sets = store.sets
    if isinstance(data, Data) or not sets.is_plain:
        return sets
    ((name, relation, _),) = data.edge_types
    return Sets((replace(sets.nodes[0], name=name),), (replace(sets.edges[0], name=relation),))


def _set_with(data: Data, name: str) -> str | EdgeType:
    if not (data.is_node_attr(name) or data.is_edge_attr(name)):
        raise HalographError(f"data.{name} must have a time for each node, or for each edge.")
    return _OF_DATA[0] if data.is_node_attr(name) else _OF_DATA[1]


def _are_stored(times: Times, store: Store) -> bool:
    """Whether they are all of the store's own, as they were."""
    sets = store.sets
    if sets.time_kind is None:
        return False
    dated: dict[str | EdgeType, int] = {s.name: n for n, s in enumerate(sets.nodes) if s.is_dated}
    dated |= {t: n for n, t in enumerate(sets.edge_types) if store.of_edges(n, "time") is not None}
    is_kept = times.keys() == dated.keys() and all(
        isinstance(value, Stored)
        and (value.union.store, value.array_name, value.number) == (store, "time", dated[key])
        and value.is_unchanged
        for key, value in times.items()
    )
    return not group.all_reduce_any(not is_kept)
