"""One call of a graph layer: checking what it was given, and choosing its route."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric import backend

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.nn import general
from halograph.nn.forward_pass import ForwardPass, current_pass
from halograph.nn.layers import table
from halograph.nn.on_batch import run_on_hops
from halograph.nn.recompute import recomputed
from halograph.sampling.batch import BatchEdges
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.rows import is_marked

_SEVERAL_STEPS = (
    "A layer of this model propagates several times, but gets one hop of a batch. If each step "
    "reads the one before, the later ones lack neighbours, and the result depends on the number of "
    "workers. Make each step a layer."
)


def run_forward(
    conv: Any,
    own: Callable[..., Any],
    current: ForwardPass,
    args: Any,
    kwargs: Any,
    *,
    replaced: bool,
) -> Any:
    """`own` is the layer's forward, which the user has `replaced` or not."""
    given = [*args, *kwargs.values()]
    edges = _issued(conv, given, current)
    if edges is None:
        return own(*args, **kwargs)
    if isinstance(edges, BatchEdges):
        return run_on_hops(conv, own, edges.adjacency.sample, args, kwargs)
    adjacency = current.adjacency = edges.adjacency
    if type(conv) in table.KERNELS and not replaced:
        inputs = inspect.signature(own).bind(*args, **kwargs).arguments
        _check_inputs(conv, adjacency, inputs)
        if (forward := table.kernel_for(conv, inputs)) is not None:
            if not hasattr(conv, "heads"):  # A sum keeps no more than its input anyway.
                return forward(conv, **inputs)
            return recomputed(conv, current, lambda named: forward(conv, **named), inputs)
    if type(conv) in table.KERNELS:
        table.check_general(conv)

    if any(map(_is_other_edge_index, given)):
        raise general.cannot_reach(
            conv, "it was given a second set of edges, which no shard issued"
        )
    return recomputed(conv, current, partial(_run_general, conv, own), args, kwargs)


def _run_general(conv: Any, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    current = current_pass()
    assert current is not None
    assert current.adjacency is not None
    adjacency = current.adjacency
    outer, numbers_read = current.layer_shard, adjacency.numbers_read
    current.layer_shard, segment_matmul = adjacency, backend.use_segment_matmul
    try:
        # With pyg-lib, RGCNConv would choose how many exchanges to make by this worker's sizes.
        backend.use_segment_matmul = False
        out = own(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if group.num_workers() > 1 and "out of bounds" in str(error):
            raise general.cannot_reach(conv, "it indexes node rows by edge_index itself") from error
        raise
    finally:
        current.layer_shard, backend.use_segment_matmul = outer, segment_matmul
    # These only add or drop loops and edges, which is exact unless they hand the numbers out.
    if type(conv) in table.KERNELS and isinstance(out, Tensor):
        adjacency.numbers_read = numbers_read
    return out


def _is_other_edge_index(argument: Any) -> bool:
    is_plain = isinstance(argument, Tensor) and not isinstance(argument, ShardEdges)
    return is_plain and argument.dtype == torch.int64 and argument.dim() == 2 and len(argument) == 2


def run_method(
    conv: Any, method: str, own: Callable[..., Any], current: ForwardPass, args: Any, kwargs: Any
) -> Any:
    """One of `general.METHODS`, which may also be called from outside the layer's forward."""
    edges = _issued(conv, [*args, *kwargs.values()], current)
    if isinstance(edges, BatchEdges):
        raise HalographError(
            f"On a batch, {type(conv).__name__} must get edge_index as an argument of its forward."
        )
    adjacency = current.layer_shard if edges is None else edges.adjacency
    if adjacency is None:
        return own(*args, **kwargs)
    if method == "propagate" and isinstance(adjacency, Hop) and not current.repeats:
        adjacency.propagations += 1
        if adjacency.propagations > 1 and type(conv) not in table.KERNELS:
            current.warn_once(_SEVERAL_STEPS)
    return general.run(method, own, conv, adjacency, *args, **kwargs)


def _issued(conv: Any, given: list[Any], current: ForwardPass) -> ShardEdges | None:
    """The shard's edge_index among a call's arguments. Another will do only on a whole graph, or
    where a layer on the general route has derived it."""
    layer = type(conv).__name__
    found = (getattr(argument, "edge_index", argument) for argument in given)
    edges = next((edges for edges in found if isinstance(edges, ShardEdges)), None)
    on_shard = group.num_workers() > 1 or current.has_shard_rows or any(map(is_marked, given))
    if edges is None and on_shard and current.layer_shard is None:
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


def _check_inputs(conv: Any, adjacency: Adjacency, inputs: dict[str, Any]) -> None:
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
        rows = inputs.get(name)
        if rows is not None and (
            rows.shape[:1] != (adjacency.num_edges,) or rows.dim() > most_dims
        ):
            raise HalographError(
                f"{layer} takes an {name} with one row for each of this shard's "
                f"{adjacency.num_edges:,} edges, but got shape {list(rows.shape)}. "
                f"Pass shard.{name}, or {name}[shard.e_id.cpu()] moved to hg.device()."
            )
        current_worker().gradients.mark_sharded(rows)
