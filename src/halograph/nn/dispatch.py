"""One call of a graph layer: checking what it was given, and choosing its route."""

from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from halograph.base.errors import HalographError
from halograph.cluster.worker import current_worker
from halograph.nn import general
from halograph.nn.forward_pass import Arguments, ForwardPass, Method
from halograph.nn.layers import table
from halograph.nn.on_batch import run_on_hops
from halograph.nn.on_spread import run_kernel, run_on_spread
from halograph.nn.recompute import recomputed
from halograph.sampling.batch import BatchEdges
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.rows import is_marked
from halograph.spread.moving import note_layer_inputs

_SEVERAL_STEPS = (
    "A layer of this model propagates several times, but gets one hop of a batch. If each step "
    "reads the one before, the later ones lack neighbours, and the result depends on the number of "
    "workers. Make each step a layer."
)


def run_forward(
    conv: MessagePassing, own: Method, current: ForwardPass, call: Arguments, *, replaced: bool
) -> object:
    """`own` is the layer's forward, which the user has `replaced` or not."""
    note_layer_inputs(call.values)
    layer = None if replaced else table.LAYERS.get(type(conv))
    inputs = layer and table.bind(type(conv), call)
    is_local = any(isinstance(getattr(x, "edge_index", x), ShardEdges) for x in call.values)
    out = run_on_spread(conv, layer, own, inputs) if layer and inputs and not is_local else None
    if out is not None:
        return out
    edges = _issued(conv, call.values, current)
    if edges is None:
        return own(*call.args, **call.kwargs)
    if isinstance(edges, BatchEdges):
        return run_on_hops(conv, own, edges.adjacency.sample, call)
    current.adjacency = edges.adjacency
    if layer and inputs:
        _check_inputs(conv, edges.adjacency, inputs)
        x = inputs["x"]
        if (not isinstance(x, Tensor) or x.dim() == 2) and table.serves(layer, conv, inputs):
            out = run_kernel(conv, layer, inputs)
            return getattr(conv, layer.then)(out) if layer.then else out
    if any(map(_is_other_edge_index, call.values)):
        reason = "it was given a second set of edges, which no shard issued"
        raise general.cannot_reach(conv, reason)
    return recomputed(conv, edges.adjacency, partial(general.run_forward, conv, own), call)


def _is_other_edge_index(argument: object) -> bool:
    if not isinstance(argument, Tensor) or isinstance(argument, ShardEdges):
        return False
    return argument.dtype == torch.int64 and argument.dim() == 2 and len(argument) == 2


def run_method(
    conv: MessagePassing, method: str, own: Method, current: ForwardPass, call: Arguments
) -> object:
    """One of `general.METHODS`, which may also be called from outside the layer's forward."""
    edges = _issued(conv, call.values, current)
    if isinstance(edges, BatchEdges):
        raise HalographError(
            f"On a batch, {type(conv).__name__} must get edge_index as an argument of its forward."
        )
    adjacency = current.general_edges if edges is None else edges.adjacency
    if adjacency is None:
        return own(*call.args, **call.kwargs)
    if method == "propagate" and isinstance(adjacency, Hop) and not current.repeats:
        adjacency.propagations += 1
        if adjacency.propagations > 1 and type(conv) not in table.LAYERS:
            current.warn_once(_SEVERAL_STEPS)
    # PyG generates two of them per class, with `_collect` written out inside. The base's call it.
    generated = (f"{kind.__module__}_{kind.__name__}_{method}" for kind in type(conv).mro())
    if method == "_collect":
        own = partial(general.collect, conv, adjacency)
    elif own.__module__ in generated:
        own = partial(getattr(MessagePassing, method), conv)
    return own(*call.args, **call.kwargs)


def _issued(conv: MessagePassing, given: list[object], current: ForwardPass) -> ShardEdges | None:
    """The shard's edge_index among a call's arguments. Another will do only on a whole graph, or
    where a layer on the general route has derived it."""
    layer = type(conv).__name__
    found = (getattr(argument, "edge_index", argument) for argument in given)
    edges = next((edges for edges in found if isinstance(edges, ShardEdges)), None)
    on_shard = current.has_shard_rows or any(map(is_marked, given))
    if edges is None and on_shard and current.general_edges is None:
        raise HalographError(
            f"{layer} got an edge_index that no shard issued, and no loader. Pass "
            "shard.edge_index or batch.edge_index as it is: not copied, cast or filtered."
        )
    if edges is not None and not edges.adjacency.is_current:
        raise HalographError(
            f"{layer} got the edge_index of a shard whose nodes have moved since. Read shard.x, "
            "shard.edge_index and the rest afresh after each shard.rebalance()."
        )
    return edges


def _check_inputs(conv: MessagePassing, adjacency: Adjacency, inputs: dict[str, Tensor]) -> None:
    layer, x = type(conv).__name__, inputs["x"]
    for name, given in inputs.items():
        if isinstance(given, Tensor) and given.device != adjacency.nodes.index.device:
            raise HalographError(f"{layer} got its {name} on {given.device}, not on hg.device().")
    source, target = x if isinstance(x, tuple | list) else (x, None)
    if source is None:
        raise HalographError(f"{layer} got no x. Build the store with features, or pass your own.")
    for rows, layout in ((source, adjacency.inputs), (target, adjacency.nodes)):
        if rows is None:
            continue
        if rows.dim() < 2 or rows.layout != torch.strided or not rows.is_floating_point():
            raise HalographError(
                f"{layer} takes a dense floating-point x of shape [nodes, features] on a shard, "
                f"not {rows.dtype} of shape {list(rows.shape)} and layout {rows.layout}."
            )
        if rows.dim() == 2:
            layout.check(rows, layer)
    for name, most_dims in (("edge_weight", 1), ("edge_attr", 2)):
        if (rows := inputs.get(name)) is None:
            continue
        if rows.shape[:1] != (adjacency.num_edges,) or rows.dim() > most_dims:
            raise HalographError(
                f"{layer} takes an {name} with one row for each of this shard's "
                f"{adjacency.num_edges:,} edges, but got shape {list(rows.shape)}. "
                f"Pass shard.{name}, or {name}[shard.e_id.cpu()] moved to hg.device()."
            )
        current_worker().gradients.mark_sharded(rows)
