"""A store's arrays as spread tensors."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.runtime import buffers
from halograph.sharded.shard import read_rows
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.edges import SpreadEdges
from halograph.spread.layout import Layout
from halograph.spread.tensor import Function, Spread, named, rule
from halograph.store.format import Store


class Stored(Spread):
    """Its rows are read when first needed, so a script that runs on batches never holds them."""

    array_name: str
    adjacency: ShardAdjacency
    as_read: weakref.ref[Tensor] | None

    def __new__(cls, name: str, adjacency: ShardAdjacency, rows: Layout) -> "Stored":
        store = adjacency.store
        array = store.nodes(name) if rows is rows.nodes else store.edges(name)
        assert array is not None
        shape = (rows.total, *array.shape[1:])
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        stored = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=group.device())
        stored.array_name, stored.adjacency, stored.as_read = name, adjacency, None
        stored.rows, stored.axis, stored.whole_shape = rows, 0, torch.Size(shape)
        return stored

    def make_local(self) -> Tensor:
        adjacency, name = self.adjacency, self.array_name
        if (array := adjacency.store.nodes(name)) is None:
            local = adjacency.edge_rows(name)
            assert local is not None
        else:
            local = read_rows(adjacency.store, array, adjacency.own.rows).to(group.device())
        if name == "x" and adjacency.is_current:
            adjacency.features = local
        buffers.release()  # On a GPU, the host's copy is idle now.
        adjacency.store.drop_pages()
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


def stored_name(tensor: object, store: Store) -> str | None:
    """The array of `store` that `tensor` still equals, if any."""
    if isinstance(tensor, Stored) and tensor.adjacency.store is store and tensor.is_unchanged:
        return tensor.array_name
    return None


@rule(*named("clone"), Tensor.__deepcopy__, first=True)
def unread_copy(func: Function, x: Tensor, memo: object = None) -> Any:
    """So that `data.clone()` reads nothing, and its edges keep their plans."""
    if not (isinstance(x, Stored | SpreadEdges) and x.rows.graph and x.is_unchanged):
        return NotImplemented
    if isinstance(x, Stored):
        copy: Tensor = Stored(x.array_name, x.adjacency, x.rows)
    else:
        copy = SpreadEdges(x.adjacency, x.rows)
    x.rows.graph.note(copy)
    return copy
