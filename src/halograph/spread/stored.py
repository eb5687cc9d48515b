"""A store's arrays as spread tensors."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.runtime import buffers
from halograph.sharded.shard import read_rows
from halograph.spread.edges import SpreadEdges
from halograph.spread.layout import Layout
from halograph.spread.placed import PlacedEdges, PlacedUnion
from halograph.spread.tensor import Function, Spread, named, rule
from halograph.store.format import Store


class Stored(Spread):
    """Its rows are read when first needed, so a script that runs on batches never holds them."""

    array_name: str
    number: int  # Of its set of nodes or edges.
    union: PlacedUnion
    as_read: weakref.ref[Tensor] | None

    def __new__(cls, name: str, number: int, union: PlacedUnion, rows: Layout) -> "Stored":
        array = array_of(union.store, name, number, rows)
        assert array is not None
        shape = (rows.total, *array.shape[1:])
        is_decimal = name == "time" and union.sets.time_kind == "decimal"
        dtype = torch.float64 if is_decimal else torch.from_numpy(np.empty(0, array.dtype)).dtype
        stored = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=group.device())
        stored.array_name, stored.number, stored.union, stored.as_read = name, number, union, None
        stored.rows, stored.axis, stored.whole_shape = rows, 0, torch.Size(shape)
        return stored

    def make_local(self) -> Tensor:
        union, name, store = self.union, self.array_name, self.union.store
        array = array_of(store, name, self.number, self.rows)
        assert array is not None
        if self.rows is self.rows.nodes:
            own = union.adjacency.own.rows[union.node_places(self.number)]
            local = read_rows(store, array, own if name == "time" else store.rows(own))
        elif store.sets.is_plain:
            local = union.adjacency.edge_rows(name)  # type: ignore[assignment]
        else:
            local = read_rows(store, array, self.rows.index.cpu().numpy())
        if local.dtype != self.dtype:  # A store holds a decimal time in millionths.
            local = local.double() / 1e6
        local = local.to(group.device())
        if name == "x" and union.adjacency.is_current:
            union.set_features(self.number, local)
        buffers.release()  # On a GPU, the host's copy is idle now.
        store.drop_pages()
        torch._C._autograd._unsafe_set_version_counter((local,), (0,))  # However it was made.
        self.as_read = weakref.ref(local)
        return local

    @property
    def is_unchanged(self) -> bool:
        """Whether the store has these numbers, and they need no gradient."""
        if "local" not in vars(self):
            return True
        local = self.local
        if self.as_read is None or local.requires_grad:
            return False
        return local._version == 0 and local is self.as_read()


def array_of(store: Store, name: str, number: int, rows: Layout) -> np.ndarray | None:
    """That of the set of nodes or edges whose layout is `rows`. Nodes' times are the union's."""
    if rows is not rows.nodes:
        return store.edges(name) if store.sets.is_plain else store.of_edges(number, name)
    if name == "time":
        return store.nodes(name) if store.sets.nodes[number].is_dated else None
    return store.of_nodes(number, name)


def stored_name(tensor: object, store: Store) -> str | None:
    """The array of `store` that `tensor` still equals, if any, by its name in a `Sample`."""
    if not (isinstance(tensor, Stored) and tensor.union.store is store and tensor.is_unchanged):
        return None
    if tensor.array_name == "time":  # A sample's are those of all its nodes.
        return None
    return tensor.array_name if store.sets.is_plain else f"{tensor.array_name}.{tensor.number}"


@rule(*named("clone"), Tensor.__deepcopy__, first=True)
def unread_copy(func: Function, x: Tensor, memo: object = None) -> Any:
    """So that `data.clone()` reads nothing, and its edges keep their plans."""
    if not (isinstance(x, Stored | SpreadEdges | PlacedEdges) and x.rows.graph and x.is_unchanged):
        return NotImplemented
    if isinstance(x, Stored):
        copy: Tensor = Stored(x.array_name, x.number, x.union, x.rows)
    elif isinstance(x, PlacedEdges):
        copy = PlacedEdges(x.union, x.number)
    else:
        copy = SpreadEdges(x.adjacency, x.rows)
    x.rows.graph.note(copy)
    return copy
