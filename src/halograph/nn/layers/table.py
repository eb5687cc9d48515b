"""Which modules can run on a shard, and by which route. docs/models.md has the same table."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, aggr
from torch_geometric.nn.aggr.fused import FusedAggregation

from halograph.base.errors import HalographError
from halograph.nn import norms
from halograph.nn.layers import attention, linear, propagation, relational
from halograph.nn.neighbours import EXTREMES, SUMS


class Layer(NamedTuple):
    """How a class of layers runs on our kernels. The general route has what they do not serve."""

    forward: Callable[..., Tensor]  # Takes the layer, and the arguments of its own forward.
    aggrs: tuple[str, ...] = ("add", "sum")
    fits: Callable[[MessagePassing, Mapping[str, object]], bool] | None = None  # Those arguments.
    normalizes: bool = False  # Its own forward calls `gcn_norm`, unless it has normalize=False.
    recomputes: bool = False  # Under a memory budget. A sum keeps no more than its input anyway.
    on_hops: Callable[..., Tensor] | None = None  # On a batch, if it takes a hop for each of K.


LAYERS: dict[type, Layer] = {
    pyg.GCNConv: Layer(linear.gcn, normalizes=True),
    pyg.SAGEConv: Layer(linear.sage, SUMS + EXTREMES),
    pyg.GraphConv: Layer(linear.graph, SUMS + EXTREMES),
    linear.WeightedMeanConv: Layer(linear.weighted_mean),
    pyg.GINConv: Layer(linear.gin, SUMS + EXTREMES),
    pyg.GCN2Conv: Layer(propagation.gcn2, normalizes=True),
    pyg.APPNP: Layer(propagation.appnp, normalizes=True, on_hops=propagation.appnp_on_hops),
    pyg.SGConv: Layer(propagation.sg, normalizes=True, on_hops=propagation.sg_on_hops),
    pyg.LGConv: Layer(propagation.lg, normalizes=True),
    pyg.RGCNConv: Layer(relational.rgcn, SUMS),
    pyg.GATConv: Layer(attention.gat, fits=attention.gat_fits, recomputes=True),
    pyg.GATv2Conv: Layer(attention.gatv2, fits=attention.gatv2_fits, recomputes=True),
    pyg.TransformerConv: Layer(attention.transformer, fits=attention.dot_fits, recomputes=True),
}

NORMS: dict[type, Callable[..., Tensor]] = {
    pyg.BatchNorm: norms.pyg_batch_norm,
    pyg.LayerNorm: norms.layer_norm,
    pyg.GraphNorm: norms.graph_norm,
    pyg.PairNorm: norms.pair_norm,
}

# PyG's modules that treat each row by itself, or only call other modules.
_ROW_WISE = (
    *(pyg.Linear, pyg.MLP, pyg.JumpingKnowledge, pyg.MessageNorm, pyg.Sequential, nn.Sequential),
    *(pyg.GCN, pyg.GraphSAGE, pyg.GAT, pyg.GIN, pyg.PNA, pyg.EdgeCNN, pyg.DeepGCNLayer),
)
# Aggregations that ignore the order of the edges, which on a shard is not the user's.
_UNORDERED = (
    *(aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation),
    *(aggr.MulAggregation, aggr.VarAggregation, aggr.StdAggregation, aggr.SoftmaxAggregation),
    *(aggr.PowerMeanAggregation, aggr.MedianAggregation, aggr.QuantileAggregation),
    *(aggr.MultiAggregation, FusedAggregation, aggr.DegreeScalerAggregation),
    *(aggr.AttentionalAggregation, aggr.DeepSetsAggregation, aggr.VariancePreservingAggregation),
)
_NEVER = {
    pyg.MeshCNNConv: "it relies on the order of the edges",
    pyg.FastRGCNConv: "it may pick weights by node number. RGCNConv has the same parameters",
    pyg.SuperGATConv: "it samples edges of the whole graph",
}
SEQUENCE_MODELS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase)
_STEPS = {"message", "aggregate", "update", "edge_update"}
_MESSAGE_HOOKS = re.compile(r"_(propagate|message|aggregate|edge_update)\w*_hooks")
_WHOLE_GRAPH_FUNCTIONS = {"gcn_norm", "get_laplacian", "knn", "knn_graph"}


def check(name: str, module: nn.Module, *, in_layer: bool) -> None:
    """Refuse a module that no route can run. `in_layer`: it is part of a graph layer."""
    if isinstance(module, MessagePassing):
        if module.flow != "source_to_target":
            reason = f"it has flow={module.flow!r}. Build the store with the edges reversed"
            raise refusal(name, module, reason)
        if type(module) in _NEVER:
            raise refusal(name, module, _NEVER[type(module)])
        if type(module) not in LAYERS and (called := _whole_graph_calls(type(module))):
            raise refusal(name, module, f"its {min(called)} needs the whole graph")
    elif isinstance(module, aggr.Aggregation) and in_layer:
        rounds_by_place = getattr(module, "interpolation", None) == "nearest"
        if rounds_by_place or type(module) not in _UNORDERED:
            raise refusal(name, module, "its result may depend on the order of the edges")
    elif _mixes_rows(module):
        raise refusal(name, module, "it would see one worker's nodes, and not the whole graph")


def _whole_graph_calls(layer: type) -> set[str]:
    """From its bytecode: a user's layer declares nothing, and these calls cannot be intercepted."""
    kinds = layer.mro()[: layer.mro().index(MessagePassing)]
    methods = [f for kind in kinds for f in vars(kind).values() if inspect.isfunction(f)]
    functions = [f for f in map(inspect.unwrap, methods) if inspect.isfunction(f)]
    return _WHOLE_GRAPH_FUNCTIONS.intersection(n for f in functions for n in f.__code__.co_names)


def serves(layer: Layer, conv: MessagePassing, inputs: Mapping[str, Tensor]) -> bool:
    """A kernel makes no messages and reads its projections' weights directly, so hooks on either
    send a layer down the general route."""
    if conv.node_dim not in (-2, 0) or conv.aggr not in layer.aggrs:
        return False
    if layer.fits and not layer.fits(conv, inputs):
        return False
    x = inputs["x"]
    given = [rows for rows in (x if isinstance(x, tuple | list) else [x]) if rows is not None]
    if any(rows.dim() != 2 for rows in given):
        return False
    if conv.explain or any(v for name, v in vars(conv).items() if _MESSAGE_HOOKS.fullmatch(name)):
        return False
    parts = [part for name, part in conv.named_children() if name != "nn"]
    return not (_STEPS & vars(conv).keys() or any(map(_is_altered, parts)))


def _is_altered(part: nn.Module) -> bool:
    """Whether a layer's Linear or aggregation may do other than PyG's own does."""
    hooked = part._forward_hooks or (part._forward_pre_hooks and not hasattr(part, "_hook"))
    replaced = getattr(part.forward, "own", part.forward) is not None
    is_pygs = type(part).forward.__module__.startswith("torch_geometric")
    return bool(hooked) or replaced or not is_pygs


def check_row_wise(module: nn.Module, arguments: list[object], nodes: int | None) -> None:
    """Refuse one of `SEQUENCE_MODELS` that is given one sequence: this worker's `nodes`."""
    x = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
    batch_first = getattr(module, "self_attn", module).batch_first  # type: ignore[union-attr]
    sequence = (1, nodes) if batch_first else (nodes, 1)
    if x is not None and (x.dim() == 2 or (x.shape[:2] == sequence and nodes != 1)):
        raise refusal("", module, "it would run along one worker's nodes, not the whole graph")


def _mixes_rows(module: nn.Module) -> bool:
    from_pyg = any(kind.__module__.startswith("torch_geometric.nn") for kind in type(module).mro())
    known = isinstance(module, _ROW_WISE) or type(module) in NORMS
    return isinstance(module, nn.SyncBatchNorm) or (from_pyg and not known)


def refusal(name: str, module: nn.Module, reason: str) -> HalographError:
    where = f" (`{name}`)" if name else ""
    return HalographError(f"hg.parallelize cannot run {type(module).__name__}{where}: {reason}.")
