"""The `edge_index` that a shard issues."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.base.errors import HalographError
from halograph.sharded.adjacency import Adjacency


class ShardEdges(Tensor):
    """[2, edges], with owned nodes numbered first and the halo after.

    It tells layers which shard they are on. They need none of its 16 bytes per edge, so the
    numbers are only made if something else reads them. What is computed from it
    is a plain tensor.
    """

    adjacency: Adjacency
    targets: Tensor | None  # If a mask, a layer may leave the rows outside it wrong.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, adjacency: Adjacency, targets: Tensor | None = None, size: int | None = None
    ) -> "ShardEdges":
        shape, device = (2, size or adjacency.num_edges), adjacency.nodes.index.device
        edges = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.int64, device=device)
        edges.adjacency, edges.targets = adjacency, targets
        return edges

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], ShardEdges):
            raise HalographError(
                "This edge_index cannot be changed in place. Build a store with the edges that "
                "you want, or switch edges off with an edge_weight of zero."
            )
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return type(args[0])(args[0].adjacency, args[0].targets)
        args, kwargs = tree_map_only(ShardEdges, lambda edges: edges.plain(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def plain(self) -> Tensor:
        return self.adjacency.halo.edge_index

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> "ShardEdges":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={list(self.shape)})"
