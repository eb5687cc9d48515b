"""The layers that have kernels, and which calls those serve. docs/models.md has the same table."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from halograph.nn.arguments import Arguments
from halograph.nn.layers import attention, linear, propagation, relational
from halograph.nn.neighbours import EXTREMES, SUMS
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows

Inputs = dict[str, Any]  # The arguments of a layer's forward, by their names.

# Those with a row for each node, and those with one for each edge, with their most dimensions.
NODE_INPUTS = ("x", "x_0")
EDGE_INPUTS = {"edge_weight": 1, "edge_type": 1, "edge_attr": 2}


class Layer(NamedTuple):
    """How a class of layers runs on our kernels."""

    forward: Callable[..., Tensor]  # Takes the layer, and its `Inputs` with local rows.
    aggrs: tuple[str, ...] = ("add", "sum")
    fits: Callable[[MessagePassing, Mapping[str, object]], bool] | None = None  # Those inputs.
    normalizes: bool = False  # Its own forward calls `gcn_norm`, unless it has normalize=False.
    takes_pairs: bool = False  # As x: the sources' rows, and the targets' or None.
    then: str | None = None  # The user's own module within it, which takes the result.
    cache: str | None = None  # The attribute that it fills if it is `cached`.
    recomputes: bool = False  # Under a memory budget. A sum keeps no more than its input anyway.
    on_hops: Callable[..., Tensor] | None = None  # On a batch, if it takes a hop for each of K.


_NORMED = "_cached_edge_index"
LAYERS: dict[type, Layer] = {
    pyg.GCNConv: Layer(linear.gcn, normalizes=True, cache=_NORMED),
    pyg.SAGEConv: Layer(linear.sage, SUMS + EXTREMES, takes_pairs=True),
    pyg.GraphConv: Layer(linear.graph, SUMS + EXTREMES, takes_pairs=True),
    linear.WeightedMeanConv: Layer(linear.weighted_mean),
    pyg.GINConv: Layer(linear.gin, SUMS + EXTREMES, takes_pairs=True, then="nn"),
    pyg.GCN2Conv: Layer(propagation.gcn2, normalizes=True, cache=_NORMED),
    pyg.APPNP: Layer(
        propagation.appnp, normalizes=True, cache=_NORMED, on_hops=propagation.appnp_on_hops
    ),
    pyg.SGConv: Layer(
        propagation.sg, normalizes=True, cache="_cached_x", on_hops=propagation.sg_on_hops
    ),
    pyg.LGConv: Layer(propagation.lg, normalizes=True),
    pyg.RGCNConv: Layer(relational.rgcn, SUMS, fits=relational.fits),
    pyg.GATConv: Layer(attention.gat, fits=attention.gat_fits, recomputes=True),
    pyg.GATv2Conv: Layer(attention.gatv2, fits=attention.gatv2_fits, recomputes=True),
    pyg.TransformerConv: Layer(attention.transformer, fits=attention.dot_fits, recomputes=True),
}

_STEPS = {"message", "aggregate", "update", "edge_update"}
_message_hooks = attrgetter(
    *(
        f"_{step}_forward_{kind}"
        for step in ("propagate", "message", "aggregate", "edge_update")
        for kind in ("pre_hooks", "hooks")
    )
)


def bind(kind: type, call: Arguments) -> Inputs | None:
    """None if the call does not fit that layer's forward."""
    names, required = _parameters(kind)
    inputs = dict(zip(names, call.args, strict=False)) | call.kwargs
    is_whole = len(inputs) == len(call.args) + len(call.kwargs)
    return inputs if is_whole and required <= inputs.keys() <= set(names) else None


@cache
def _parameters(kind: Any) -> tuple[list[str], set[str]]:
    _, *found = inspect.signature(kind.forward).parameters.values()
    return [p.name for p in found], {p.name for p in found if p.default is p.empty}


def serves(layer: Layer, conv: MessagePassing, inputs: Inputs) -> bool:
    """A kernel makes no messages and reads its projections' weights directly, so it cannot serve
    hooks on either."""
    if conv.aggr not in layer.aggrs or (layer.fits and not layer.fits(conv, inputs)):
        return False
    parts = [
        part for name, part in conv._modules.items() if part is not None and name != layer.then
    ]
    return is_as_made(conv, parts) and not any(map(is_altered, parts))


def is_as_made(conv: MessagePassing, parts: list[nn.Module]) -> bool:
    """Whether it passes its messages in the usual way, and it and these have their own weights."""
    if conv.node_dim not in (-2, 0) or conv.flow != "source_to_target" or conv.explain:
        return False
    if any(_message_hooks(conv)) or not _STEPS.isdisjoint(vars(conv)):
        return False
    # Only parameters get their gradients averaged, and `functional_call` may swap them out.
    weights = (weight for part in (conv, *parts) for weight in part._parameters.values())
    return all(w is None or isinstance(w, nn.Parameter) for w in weights)


def has_rows(layer: Layer, inputs: Inputs, nodes: int, edges: int, device: torch.device) -> bool:
    """Whether the inputs are dense tensors on that device, for so many nodes and edges."""
    for name in NODE_INPUTS:
        given = [inputs[name]] if name in inputs else []
        if layer.takes_pairs and given and isinstance(given[0], tuple) and len(given[0]) == 2:
            given = [given[0][0]] if given[0][1] is None else [*given[0]]
        if not all(is_dense(x, nodes, 2, 2, device) and x.is_floating_point() for x in given):
            return False
    if inputs.get("size") not in (None, (nodes, nodes), [nodes, nodes]):
        return False
    return all(
        inputs.get(name) is None or is_dense(inputs[name], edges, 1, most_dims, device)
        for name, most_dims in EDGE_INPUTS.items()
    )


def is_dense(x: object, rows: int, least_dims: int, most_dims: int, device: torch.device) -> bool:
    if not isinstance(x, Tensor) or not least_dims <= x.dim() <= most_dims:
        return False
    return x.size(0) == rows and x.layout == torch.strided and x.device == device


def is_altered(part: nn.Module) -> bool:
    """Whether a layer's Linear or aggregation may do other than PyG's own does."""
    return is_hooked(part) or not type(part).forward.__module__.startswith("torch_geometric")


def is_hooked(part: nn.Module) -> bool:
    """Whether a parallelized module may do other than its class does."""
    hooked = part._forward_hooks or (part._forward_pre_hooks and not hasattr(part, "_hook"))
    return bool(hooked) or getattr(part.forward, "own", part.forward) is not None


def local_inputs(inputs: Inputs, nodes: Layout, edges: Layout) -> Inputs:
    """Collective: with this worker's rows of those `nodes` and `edges`."""
    local = dict(inputs)
    for name, given in inputs.items():
        if given is None:
            continue
        if name in EDGE_INPUTS:
            local[name] = local_rows(given, edges)
        elif name in NODE_INPUTS and isinstance(given, tuple):
            source, target = given
            local[name] = local_rows(source, nodes)
            if target is not source:
                local[name] = local[name], None if target is None else local_rows(target, nodes)
        elif name in NODE_INPUTS:
            local[name] = local_rows(given, nodes)
    return local
