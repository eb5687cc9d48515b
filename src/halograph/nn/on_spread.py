"""A layer's kernel on spread tensors: its inputs are unwrapped once, and its result is wrapped."""

from functools import partial

from torch import Tensor
from torch_geometric.nn import MessagePassing

from halograph.nn.cached import FirstCall
from halograph.nn.forward_pass import Arguments, Method
from halograph.nn.layers import table
from halograph.nn.layers.table import Inputs, Layer
from halograph.nn.recompute import recomputed
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.edges import SpreadEdges
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Spread


def run_on_spread(conv: MessagePassing, layer: Layer, own: Method, inputs: Inputs) -> Tensor | None:
    """None if the kernel does not serve this call."""
    first = getattr(conv, layer.cache) if layer.cache else None
    is_first_again = isinstance(first, FirstCall) and first.is_repeated_by(inputs)
    edges = _served_edges(conv, layer, inputs) if first is None or is_first_again else None
    if edges is None:
        if layer.cache and isinstance(first, FirstCall):
            setattr(conv, layer.cache, None)
            first.replay(conv, own, inputs)
        return None
    if layer.cache and conv.cached and first is None and not isinstance(edges.adjacency, Hop):
        setattr(conv, layer.cache, FirstCall(conv, inputs))
    out = Spread(run_kernel(conv, layer, _unwrapped(inputs, edges)), edges.rows.nodes)
    return getattr(conv, layer.then)(out) if layer.then else out


def run_kernel(conv: MessagePassing, layer: Layer, inputs: Inputs) -> Tensor:
    """On local rows and `ShardEdges`."""
    if not layer.recomputes:
        return layer.forward(conv, **inputs)
    adjacency = inputs["edge_index"].adjacency
    return recomputed(conv, adjacency, partial(layer.forward, conv), Arguments((), inputs))


def _served_edges(conv: MessagePassing, layer: Layer, inputs: Inputs) -> SpreadEdges | None:
    edges = inputs["edge_index"]
    if not (isinstance(edges, SpreadEdges) and edges.is_unchanged):
        return None
    device = edges.adjacency.nodes.index.device
    has_rows = table.has_rows(layer, inputs, edges.rows.nodes.total, edges.rows.total, device)
    return edges if has_rows and table.serves(layer, conv, inputs) else None


def _unwrapped(inputs: Inputs, edges: SpreadEdges) -> Inputs:
    local, nodes = inputs | {"edge_index": ShardEdges(edges.adjacency)}, edges.rows.nodes
    for name, given in inputs.items():
        if given is None:
            continue
        if name in table.EDGE_INPUTS:
            local[name] = local_rows(given, edges.rows)
        elif name in table.NODE_INPUTS and isinstance(given, tuple):
            source, target = given
            local[name] = local_rows(source, nodes)
            if target is not source:
                local[name] = local[name], None if target is None else local_rows(target, nodes)
        elif name in table.NODE_INPUTS:
            local[name] = local_rows(given, nodes)
    return local
