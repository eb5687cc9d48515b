"""A graph layer on a batch.

On a batch from a `Graph`, each layer's kernel has a hop of its own. Its neighbours are drawn anew,
so a seed's result depends on no other seed, and no row crosses workers. On a batch from a `Data`,
every layer runs on all edges, as in PyG. So does one without a kernel on either kind, since it may
count degrees or propagate several times, and one whose input has no known depth.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch_geometric.nn import MessagePassing

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.nn.arguments import Arguments
from halograph.nn.layers import table
from halograph.nn.layers.table import Inputs, Layer
from halograph.sampling.hop import Hop
from halograph.sampling.merged import Merged, MergedEdges
from halograph.sampling.spread_batch import BatchEdges, BatchNodes, SpreadBatch, refuse_all_hops
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Spread

Kernel = Callable[[Inputs], Tensor]  # On local rows and `ShardEdges`.


def by_kernel(conv: MessagePassing, layer: Layer, inputs: Inputs, kernel: Kernel) -> Spread | None:
    """None unless the call is on a batch's own edges, and the kernel serves it."""
    edges = inputs["edge_index"]
    if not (isinstance(edges, BatchEdges | MergedEdges) and edges.is_unchanged):
        return None
    given = inputs
    if isinstance(edges, BatchEdges):
        inputs = _padded(inputs)
    sizes = (edges.rows.nodes.total, edges.rows.total)
    if not (
        table.serves(layer, conv, inputs) and table.has_rows(layer, inputs, *sizes, group.device())
    ):
        return None
    steps = conv.K if layer.on_hops else 1
    if isinstance(edges, MergedEdges):
        route: _Route = _OnAllEdges(edges.merged)
    elif (depth := _depth_after(conv, edges.batch, inputs, steps)) is not None:
        _check_enough_rows(conv, edges.batch, given["x"], depth, steps)
        route = _OnHops(edges.batch, depth - steps)
    else:
        return None
    local = table.local_inputs(inputs, route.nodes, edges.rows)
    if isinstance(edges, MergedEdges) and _lacks_degrees(conv, layer, edges.merged, local):
        return None
    if layer.on_hops and steps != 1:
        out = layer.on_hops(conv, local["x"], partial(_next_hop, route, local.get("edge_weight")))
        return _trimmed(Spread(out, route.nodes), given["x"])
    x = local["x"]
    source, hop, own = route.step(x[0] if isinstance(x, tuple) else x)
    local |= {name: local[name][own] for name in table.EDGE_INPUTS if local.get(name) is not None}
    local |= {"x": (source, x[1]) if isinstance(x, tuple) else source, "edge_index": hop}
    return _trimmed(Spread(kernel(local), route.nodes), given["x"])


def _is_trimmed(x: object) -> bool:
    """As `x[:n]` is, with n the number of nodes within some hops of the seeds."""
    rows = x.rows if isinstance(x, Spread) and x.axis == 0 else None
    return isinstance(rows, BatchNodes) and rows.is_trimmed


def _padded(inputs: Any) -> Any:
    """With zeros for the nodes that were cut off, which the remaining results do not read."""

    def padded(x: Any) -> Any:
        if not _is_trimmed(x):
            return x
        nodes = x.rows.nodes.at_depth(x.rows.depth)
        return Spread(
            F.pad(x.local, (0, 0) * (x.dim() - 1) + (0, nodes.count - x.rows.count)), nodes
        )

    return tree_map(padded, inputs) if any(map(_is_trimmed, tree_leaves(inputs))) else inputs


def _ends(x: Any) -> tuple[Any, Any]:
    """The sources' rows and the targets', of a layer's x."""
    source, target = x if isinstance(x, tuple | list) else (x, None)
    return source, source if target is None else target


def _trimmed(out: Any, x: object) -> Spread:
    """A layer's result for all nodes, cut to the targets that its `x` has."""
    if not _is_trimmed(target := _ends(x)[1]):
        return out
    return Spread(out.local[: target.rows.count], target.rows.at_depth(out.rows.depth))


def _check_enough_rows(
    conv: MessagePassing, batch: SpreadBatch, x: object, depth: int | None, steps: int
) -> None:
    """Sources must reach as far as the remaining hops do. Targets may be any fewer."""
    source, sample = _ends(x)[0], batch.sample
    least = sample.num_nodes[-1 if depth is None else sample.num_hops - depth + steps]
    if _is_trimmed(source) and group.all_reduce_any(source.rows.count < least):
        raise HalographError(
            f"{type(conv).__name__} got too few of this batch's nodes for the neighbours that it "
            "reads. Pass all rows, and select from the result."
        )


class _OnAllEdges:
    def __init__(self, merged: Merged) -> None:
        self._merged, self.nodes = merged, merged.nodes.rows

    def step(self, x: Tensor) -> tuple[Tensor, ShardEdges, slice]:
        """From the own rows: all that the next step reads, its edges, and which those are."""
        return self._merged.with_halo(x), ShardEdges(self._merged.hop), slice(None)


class _OnHops:
    def __init__(self, batch: SpreadBatch, depth: int) -> None:
        self._sample, self._depth, self.nodes = batch.sample, depth, batch.nodes.at_depth(depth)

    def step(self, x: Tensor) -> tuple[Tensor, ShardEdges, slice]:
        self._depth += 1
        self.nodes = self.nodes.at_depth(self._depth)
        hop = Hop(self._sample, self._sample.num_hops - self._depth, len(x), len(x))
        return x, ShardEdges(hop), hop.range


_Route = _OnAllEdges | _OnHops


def _next_hop(
    route: _Route, weight: Tensor | None, x: Tensor
) -> tuple[Tensor, ShardEdges, Tensor | None]:
    x, hop, own = route.step(x)
    return x, hop, None if weight is None else weight[own]


def _lacks_degrees(conv: MessagePassing, layer: Layer, merged: Merged, local: Inputs) -> bool:
    """Collective: whether GCN's normalisation needs sums of other weights than the data's."""
    weight = local.get("edge_weight")
    if weight is None or not (layer.normalizes and getattr(conv, "normalize", True)):
        return False
    return group.all_reduce_any(not merged.hop.has_weights(weight))


def _depth_after(
    conv: MessagePassing, batch: SpreadBatch, inputs: object, steps: int
) -> int | None:
    """That of the deepest node rows among the `inputs`, plus the layer's `steps`, if known."""
    given = [x for x in tree_leaves(inputs) if _rows_of(x, batch) is batch.nodes]
    depths = [batch.nodes.depth_of(x.rows) if isinstance(x, Spread) else None for x in given]
    # Gathered rows may have been added to tagged ones. torch's checkpoint repeats earlier layers.
    if None in depths or (batch.nodes.gathers.count and backward_pass() is None):
        return None
    depth = max(filter(None, depths), default=0) + steps
    if depth > batch.sample.num_hops:
        raise HalographError(
            f"{type(conv).__name__} is graph layer {depth} of this model, but num_neighbors has "
            f"{batch.sample.num_hops} numbers. Give it one for each layer, or give the loader a "
            "Data from hg.distribute, whose batches serve any number."
        )
    return depth


def on_merged(
    conv: MessagePassing, edges: BatchEdges, call: Arguments, forward: Callable[[Arguments], Any]
) -> Any:
    """Collective: a layer's `forward` on a batch from a `Graph`, with each node there once."""
    if not edges.is_unchanged:
        refuse_all_hops(type(conv).__name__)
    batch, merged = edges.batch, edges.batch.merged
    x, call = call.kwargs.get("x", call.values[0]), _padded(call)
    deeper = batch.nodes.at_depth(_depth_after(conv, batch, call, 1))
    _check_enough_rows(conv, batch, x, deeper.depth, 1)

    def inwards(x: Tensor) -> Tensor:
        if isinstance(x, BatchEdges):
            return merged.edge_index()
        axis = x.axis if isinstance(x, Spread) else 0
        rows = _rows_of(x, batch)
        if rows is batch.edges:
            return merged.all_edges.spread(local_rows(x, rows, axis), axis)
        if rows is batch.nodes:
            return merged.nodes.spread(local_rows(x, rows, axis), axis)
        if isinstance(x, Spread):
            raise HalographError(
                f"{type(conv).__name__} got rows that are not all of this batch's nodes or edges. "
                "Pass batch.x and batch.edge_index of the same batch, and select from the result."
            )
        return x

    def outwards(out: Tensor) -> Tensor:
        axis = conv.node_dim % max(out.dim(), 1)
        if out.shape[axis : axis + 1] != (merged.nodes.rows.total,):
            return out
        return _trimmed(Spread(merged.nodes.of_reached(out, axis), deeper, axis), x)

    result = forward(tree_map_only(Tensor, inwards, call))
    if isinstance(result, Tensor):
        return outwards(result)
    # Within a further tuple are attention's edges and weights.
    return type(result)(outwards(y) if isinstance(y, Tensor) else y for y in result)


def _rows_of(x: object, batch: SpreadBatch) -> Layout | None:
    """As anywhere, a plain tensor with as many rows as a spread one beside it has those rows."""
    if not isinstance(x, Tensor):
        return None
    if isinstance(x, Spread) and batch.edges.agrees_with(x.rows):
        return batch.edges
    total = x.rows.total if isinstance(x, Spread) else len(x) if x.dim() else None
    return next((rows for rows in (batch.nodes, batch.edges) if rows.total == total), None)
