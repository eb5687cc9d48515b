"""One call of a graph layer: by its kernel if that serves it, and else by its own forward.

For a kernel, spread inputs are unwrapped once, and the result is wrapped. The built-in models
have only local rows, and say so by passing `ShardEdges`.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing

from halograph.cluster import group
from halograph.nn import on_batch, typed
from halograph.nn.arguments import Arguments, Method
from halograph.nn.cached import FirstCall
from halograph.nn.layers import table
from halograph.nn.layers.table import Inputs, Layer
from halograph.nn.recompute import recomputed
from halograph.sampling.hop import Hop
from halograph.sampling.spread_batch import BatchEdges
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.edges import SpreadEdges
from halograph.spread.moving import note_layer_inputs
from halograph.spread.other_edges import adjacency_of
from halograph.spread.set_edges import SetEdges
from halograph.spread.tensor import Spread, spread_in


def run_layer(conv: MessagePassing, own: Method, call: Arguments, is_replaced: bool) -> Any:
    """`own` is the layer's forward, which the user may have replaced."""
    items = call.items
    note_layer_inputs(items)
    is_typed = not is_replaced and any(isinstance(given, SetEdges) for given in items)
    if is_typed and (out := typed.by_kernel(conv, call)) is not None:
        return out
    of_batch = [given for given in items if isinstance(given, BatchEdges)]
    layer = None if is_replaced else table.LAYERS.get(type(conv))
    if layer is not None and (inputs := table.bind(type(conv), call)) is not None:
        if isinstance(inputs["edge_index"], ShardEdges):
            return _then(conv, layer, _run_kernel(conv, layer, inputs))
        kernel = partial(_run_kernel, conv, layer)
        if (out := on_batch.by_kernel(conv, layer, inputs, kernel)) is not None:
            return _then(conv, layer, out)
        edges = None if of_batch else _edges_for_kernel(conv, layer, own, inputs)
        if edges is not None:
            local = table.local_inputs(inputs, edges.rows.nodes, edges.rows)
            local["edge_index"] = ShardEdges(edges.adjacency)
            return _then(conv, layer, Spread(kernel(local), edges.rows.nodes))
    if of_batch:
        again = partial(run_layer, conv, own, is_replaced=is_replaced)
        return on_batch.on_merged(conv, of_batch[0], call, again)
    return recomputed(conv, own, call) if spread_in(call) else own(*call.args, **call.kwargs)


def _run_kernel(conv: MessagePassing, layer: Layer, inputs: Inputs) -> Tensor:
    adjacency = inputs["edge_index"].adjacency
    # A batch is padded only if its whole step fits the budget.
    if not layer.recomputes or (isinstance(adjacency, Hop) and adjacency.sample.is_padded):
        return layer.forward(conv, **inputs)
    return recomputed(conv, partial(layer.forward, conv), Arguments((), inputs))


def _then(conv: MessagePassing, layer: Layer, out: Tensor) -> Any:
    return getattr(conv, layer.then)(out) if layer.then else out


def _edges_for_kernel(
    conv: MessagePassing, layer: Layer, own: Method, inputs: Inputs
) -> SpreadEdges | None:
    """None if the layer's own forward must run. Its cache is then as that would have left it."""
    if layer.cache is None:
        return _served_edges(conv, layer, inputs)
    first = getattr(conv, layer.cache)
    if first is None:
        edges = _served_edges(conv, layer, inputs)
        # On a shard `cached` has no effect, since its edges are new ones after a move.
        if conv.cached and edges is not None and not edges.rows.nodes.of_shard:
            setattr(conv, layer.cache, FirstCall(conv, inputs))
        return edges
    if not isinstance(first, FirstCall):
        return None
    if first.is_repeated_by(inputs) and (edges := _served_edges(conv, layer, inputs)) is not None:
        return edges
    setattr(conv, layer.cache, None)
    first.replay(conv, own, inputs)
    return None


def _served_edges(conv: MessagePassing, layer: Layer, inputs: Inputs) -> SpreadEdges | None:
    edges, x = inputs["edge_index"], inputs["x"]
    source = x[0] if isinstance(x, tuple) and x else x
    if isinstance(edges, SpreadEdges):
        nodes = edges.rows.nodes
    elif isinstance(source, Spread) and source.axis == 0 and isinstance(edges, Tensor):
        nodes = source.rows
    else:
        return None
    if edges.dim() != 2 or not table.serves(layer, conv, inputs):
        return None
    if not table.has_rows(layer, inputs, nodes.total, edges.size(1), group.device()):
        return None
    return adjacency_of(edges, nodes)
