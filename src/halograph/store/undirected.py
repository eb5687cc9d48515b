"""Giving each joined pair of nodes one edge each way."""

from dataclasses import replace

import numpy as np

from halograph.errors import HalographError
from halograph.readers.columns import Where
from halograph.store.write import Contents


def make_undirected(contents: Contents, where: Where) -> Contents:
    """Each pair's first edge, in the order given, and then their reverses. A loop stays single."""
    source, target = contents.source, contents.target
    shape = (contents.num_nodes, contents.num_nodes)
    pair = np.ravel_multi_index((np.minimum(source, target), np.maximum(source, target)), shape)
    types = contents.edges.get("edge_type")  # A pair may be joined once by each.
    order = np.argsort(pair, kind="stable") if types is None else np.lexsort((types, pair))
    repeated = np.diff(pair[order], prepend=-1) == 0
    if types is not None:
        repeated &= np.diff(types[order], prepend=-1) == 0
    del pair

    for name, values in contents.edges.items():
        earlier, later = order[np.flatnonzero(repeated) - 1], order[repeated]
        differs = (values[earlier] != values[later]).any(axis=tuple(range(1, values.ndim)))
        if differs.any():
            one, other = int(earlier[differs][0]), int(later[differs][0])
            raise HalographError(
                f"{where(one)} and {where(other)} join the same nodes, but with {name} "
                f"{values[one]} and {values[other]}. Merge them, or leave out --undirected."
            )

    forward = np.sort(order[~repeated])
    backward = forward[source[forward] != target[forward]]
    kept = np.concatenate([forward, backward])
    return replace(
        contents,
        source=np.concatenate([source[forward], target[backward]]),
        target=np.concatenate([target[forward], source[backward]]),
        edges={name: values[kept] for name, values in contents.edges.items()},
    )
