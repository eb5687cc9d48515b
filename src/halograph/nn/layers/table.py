"""Which modules can run on a shard, and by which route. docs/models.md has the same table."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch_geometric.nn as pyg
from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.nn import norms
from halograph.nn.layers import attention, linear, propagation, relational
from halograph.nn.neighbours import EXTREMES, SUMS

Fits = Callable[[Any, dict[str, Any]], bool]


class Kernel(NamedTuple):
    forward: Callable[..., Any]
    fits: Fits  # Whether it serves a layer's options and inputs. The general route has the rest.


def _aggregates(*served: str) -> Fits:
    return lambda conv, _: conv.aggr in served


_ADDS = _aggregates("add", "sum")

KERNELS: dict[type, Kernel] = {
    pyg.GCNConv: Kernel(linear.gcn, _ADDS),
    pyg.SAGEConv: Kernel(linear.sage, _aggregates(*SUMS, *EXTREMES)),
    pyg.GraphConv: Kernel(linear.graph, _aggregates(*SUMS, *EXTREMES)),
    linear.WeightedMeanConv: Kernel(linear.weighted_mean, _ADDS),
    pyg.GINConv: Kernel(linear.gin, _aggregates(*SUMS, *EXTREMES)),
    pyg.GCN2Conv: Kernel(propagation.gcn2, _ADDS),
    pyg.APPNP: Kernel(propagation.appnp, _ADDS),
    pyg.SGConv: Kernel(propagation.sg, _ADDS),
    pyg.LGConv: Kernel(propagation.lg, _ADDS),
    pyg.RGCNConv: Kernel(relational.rgcn, _aggregates(*SUMS)),
    pyg.GATConv: Kernel(attention.gat, attention.gat_fits),
    pyg.GATv2Conv: Kernel(attention.gatv2, attention.gatv2_fits),
    pyg.TransformerConv: Kernel(attention.transformer, attention.transformer_fits),
}

NORMS: dict[type, Callable[..., Any]] = {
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
_UNORDERED = re.compile(
    "(Sum|Mean|Max|Min|Mul|Var|Std|Softmax|PowerMean|Median|Quantile|Multi|Fused|DegreeScaler"
    "|Attentional|DeepSets|VariancePreserving)Aggregation"
)
_NEVER = {
    "MeshCNNConv": "it relies on the order of the edges",
    "FastRGCNConv": "it may pick weights by node number. RGCNConv has the same parameters",
    "SuperGATConv": "it samples edges of the whole graph",
}
_STEPS = {"message", "aggregate", "update", "edge_update"}
_MESSAGE_HOOKS = re.compile(r"_(propagate|message|aggregate|edge_update)\w*_hooks")
_WHOLE_GRAPH_FUNCTIONS = {"gcn_norm", "get_laplacian", "knn", "knn_graph"}


def check(name: str, module: nn.Module, *, in_layer: bool) -> None:
    """Refuse a module that no route can run. `in_layer`: it is part of a graph layer."""
    if isinstance(module, pyg.MessagePassing):
        if module.flow != "source_to_target":
            reason = f"it has flow={module.flow!r}. Build the store with the edges reversed"
            raise _refusal(name, module, reason)
        if type(module).__name__ in _NEVER:
            raise _refusal(name, module, _NEVER[type(module).__name__])
        if type(module) not in KERNELS:
            check_general(module, name)
    elif isinstance(module, pyg.aggr.Aggregation) and in_layer:
        rounds_by_place = getattr(module, "interpolation", None) == "nearest"
        if rounds_by_place or not _UNORDERED.fullmatch(type(module).__name__):
            raise _refusal(name, module, "its result may depend on the order of the edges")
    elif _mixes_rows(module):
        raise _refusal(name, module, "it would see one worker's nodes, and not the whole graph")


def check_general(conv: nn.Module, name: str = "") -> None:
    """Refuse a layer that works on the whole graph's edges before it passes any message."""
    kinds = type(conv).mro()[: type(conv).mro().index(pyg.MessagePassing)]
    methods = [f for kind in kinds for f in vars(kind).values() if inspect.isfunction(f)]
    functions = [f for f in map(inspect.unwrap, methods) if inspect.isfunction(f)]
    used = _WHOLE_GRAPH_FUNCTIONS.intersection(n for f in functions for n in f.__code__.co_names)
    if used and (type(conv) not in KERNELS or getattr(conv, "normalize", True)):
        reason = f"its {min(used)} needs the whole graph"
        if type(conv) in KERNELS:
            reason += ", and its kernel does not serve these options, hooks or inputs"
        raise _refusal(name, conv, reason)


def kernel_for(conv: Any, inputs: dict[str, Any]) -> Callable[..., Any] | None:
    """A kernel makes no messages and reads its projections' weights directly, so hooks on either
    send a layer down the general route."""
    kernel = KERNELS.get(type(conv))
    if kernel is None or conv.node_dim not in (-2, 0) or not kernel.fits(conv, inputs):
        return None
    x = inputs["x"]
    given = [rows for rows in (x if isinstance(x, tuple | list) else [x]) if rows is not None]
    if any(rows.dim() != 2 for rows in given):
        return None
    if conv.explain or any(v for name, v in vars(conv).items() if _MESSAGE_HOOKS.fullmatch(name)):
        return None
    parts = [part for name, part in conv.named_children() if name != "nn"]
    return None if _STEPS & vars(conv).keys() or any(map(_is_altered, parts)) else kernel.forward


def _is_altered(part: nn.Module) -> bool:
    """Whether a layer's Linear or aggregation may do other than PyG's own does."""
    hooked = part._forward_hooks or (part._forward_pre_hooks and not hasattr(part, "_hook"))
    replaced = getattr(part.forward, "own", part.forward) is not None
    return (
        bool(hooked) or replaced or not type(part).forward.__module__.startswith("torch_geometric")
    )


def check_row_wise(module: nn.Module, arguments: list[Any], nodes: int | None) -> None:
    """Refuse a sequence model that is given one sequence: this worker's `nodes`."""
    if not isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.RNNBase):
        return
    x = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
    batch_first = getattr(module, "self_attn", module).batch_first  # type: ignore[union-attr]
    sequence = (1, nodes) if batch_first else (nodes, 1)
    if x is not None and (x.dim() == 2 or (x.shape[:2] == sequence and nodes != 1)):
        raise _refusal("", module, "it would run along one worker's nodes, not the whole graph")


def _mixes_rows(module: nn.Module) -> bool:
    from_pyg = any(kind.__module__.startswith("torch_geometric.nn") for kind in type(module).mro())
    known = isinstance(module, _ROW_WISE) or type(module) in NORMS
    return isinstance(module, nn.SyncBatchNorm) or (from_pyg and not known)


def _refusal(name: str, module: nn.Module, reason: str) -> HalographError:
    where = f" (`{name}`)" if name else ""
    return HalographError(f"hg.parallelize cannot run {type(module).__name__}{where}: {reason}.")
