"""Norms over the nodes, on rows that are not just the whole graph's."""

from collections.abc import Callable
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halograph.nn.arguments import Arguments
from halograph.sampling.spread_batch import nodes_with_copies
from halograph.spread.operands import local_rows
from halograph.spread.plain_rows import as_own_rows
from halograph.spread.tensor import Spread

NORMS = (
    nn.modules.batchnorm._BatchNorm,
    *(pyg.BatchNorm, pyg.DiffGroupNorm, pyg.GraphNorm, pyg.GraphSizeNorm, pyg.InstanceNorm),
    *(pyg.LayerNorm, pyg.MeanSubtractionNorm, pyg.PairNorm),
)


def run_norm(norm: nn.Module, forward: Callable[..., Any], call: Arguments) -> Any:
    """Collective: over all workers' rows if they are plain, and over each node of a batch once."""
    x = call.values[0] if call.values and _takes_statistics(norm) else None

    if (own := as_own_rows(x)) is not None:
        return local_rows(_on_rows(forward, call, own.like), own.rows)
    if isinstance(x, Spread) and x.axis == 0 and (nodes := nodes_with_copies(x)):
        once = nodes.distinct
        out = _on_rows(forward, call, lambda rows: once.spread(local_rows(rows, nodes)))
        return x.like(once.of_reached(out))
    return forward(*call.args, **call.kwargs)


def _on_rows(forward: Callable[..., Any], call: Arguments, turn: Callable[[Tensor], Tensor]) -> Any:
    """Beside x there may be a vector with each row's graph."""
    rows = call.values[0].shape[:1]  # type: ignore[attr-defined]
    args, kwargs = tree_map_only(Tensor, lambda x: turn(x) if x.shape[:1] == rows else x, call)
    return forward(*args, **kwargs)


def _takes_statistics(norm: nn.Module) -> bool:
    if isinstance(norm, pyg.BatchNorm):
        norm = norm.module
    if isinstance(norm, nn.modules.batchnorm._BatchNorm):
        return norm.training or not norm.track_running_stats
    return getattr(norm, "mode", "graph") == "graph"
