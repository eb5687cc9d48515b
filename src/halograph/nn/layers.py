"""Which modules can run on a shard, and how."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import nn

from halograph.errors import HalographError
from halograph.nn import linear, norms
from halograph.nn.neighbours import EXTREMES, SUMS

# Each sharded forward, and the aggregations that it serves.
_CONVOLUTIONS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    pyg.GCNConv: (linear.gcn, ("add", "sum")),
    pyg.SAGEConv: (linear.sage, SUMS + EXTREMES),
}

_MESSAGE_HOOKS = re.compile(r"_(propagate|message|aggregate|edge_update)\w*_hooks")

# PyG's modules that treat each row by itself, or only call other modules.
_ROW_WISE = (
    pyg.Linear,
    pyg.MLP,
    pyg.JumpingKnowledge,
    pyg.Sequential,
    pyg.GCN,
    pyg.GraphSAGE,
    pyg.DeepGCNLayer,
    pyg.MessageNorm,
)


def sharded_forward(name: str, module: nn.Module) -> Callable[..., Any] | None:
    """What replaces this module's forward on a shard, or None if its own is right there."""
    kind = type(module)
    if kind in _CONVOLUTIONS:
        forward, aggregations = _CONVOLUTIONS[kind]
        for option, served in (
            ("aggr", aggregations),
            ("flow", ("source_to_target",)),
            ("node_dim", (-2, 0)),
        ):
            if (value := getattr(module, option)) not in served:
                raise _refusal(name, module, f"it has {option}={value!r}, not one of {served}")
        return forward
    if kind is pyg.BatchNorm:
        return norms.pyg_batch_norm
    if isinstance(module, pyg.MessagePassing):
        supported = " and ".join(layer.__name__ for layer in _CONVOLUTIONS)
        raise _refusal(name, module, f"the supported graph layers are {supported}")
    if _mixes_rows(module):
        raise _refusal(name, module, "it would see one worker's nodes, and not the whole graph")
    return None


def check_unaltered(conv: nn.Module, *, replaced: bool) -> None:
    """A sharded forward makes no messages and reads its projections' weights directly."""
    hooks = [value for name, value in vars(conv).items() if _MESSAGE_HOOKS.fullmatch(name)]
    projections = [child for name, child in conv.named_children() if name.startswith("lin")]
    if replaced or any(hooks) or conv.explain:
        raise _refusal("", conv, "it has message hooks, an explainer or a forward of its own")
    for lin in projections:
        hooked = lin._forward_hooks or (lin._forward_pre_hooks and not hasattr(lin, "_hook"))
        if hooked or not isinstance(lin, pyg.Linear):
            raise _refusal("", conv, "its Linear has been replaced, or has hooks")


def check_row_wise(module: nn.Module, args: tuple[Any, ...]) -> None:
    """These take a matrix as one sequence, which would be one worker's nodes."""
    is_sequence = isinstance(
        module, nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.RNNBase
    )
    if is_sequence and args and isinstance(args[0], torch.Tensor) and args[0].dim() == 2:
        raise _refusal("", module, "it would run along one worker's nodes, not the whole graph")


def _mixes_rows(module: nn.Module) -> bool:
    if isinstance(module, torch.nn.SyncBatchNorm):
        return True
    if isinstance(module, pyg.LayerNorm):
        return module.mode != "node"
    from_pyg = any(kind.__module__.startswith("torch_geometric.nn") for kind in type(module).mro())
    return from_pyg and not isinstance(module, _ROW_WISE)


def _refusal(name: str, module: nn.Module, reason: str) -> HalographError:
    where = f" (`{name}`)" if name else ""
    return HalographError(f"hg.parallelize cannot run {type(module).__name__}{where}: {reason}.")
