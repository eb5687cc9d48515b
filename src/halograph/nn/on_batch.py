"""Giving each call of a graph layer its own hop of a batch.

Neighbours are drawn anew for each layer, so a node's result depends on no other seed of the batch,
and so not on which seeds share a worker.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.nn.forward_pass import is_checkpointed
from halograph.nn.layers.propagation import appnp
from halograph.sampling.batch import BatchEdges
from halograph.sampling.hop import Hop, Sample
from halograph.sharded.edge_index import ShardEdges


def run_on_hops(conv: Any, own: Callable[..., Any], sample: Sample, args: Any, kwargs: Any) -> Any:
    """Call `conv.forward` again, with the next hop's edges and edge rows for the batch's."""
    if is_checkpointed():  # The backward pass would call the layers in another order.
        raise HalographError(
            "On a batch, graph layers cannot run under torch's checkpoint. Use a smaller batch, or "
            "a memory budget: hg.launch(memory=)."
        )
    signature = inspect.signature(own)
    call = signature.bind(*args, **kwargs)
    if type(conv) in (pyg.APPNP, pyg.SGConv) and conv.K != 1 and conv.aggr in ("add", "sum"):
        return _in_steps(conv, sample, call.arguments)
    x = call.arguments.get("x", next(iter(call.arguments.values())))
    hop = _hop_for(conv, sample, x, call.arguments)

    def for_hop(name: str, value: Any) -> Any:
        if isinstance(value, BatchEdges):
            return ShardEdges(hop)
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value
        # Where the batch has as many edges as nodes, only the name can tell.
        if len(value) == len(sample.edges) and (
            len(value) != len(hop.inputs) or name.startswith("edge")
        ):
            return value[hop.range]
        if name.startswith("edge"):
            raise _not_per_edge(conv, name, value, sample)
        return value

    names = [*signature.parameters, *[""] * len(args)]
    args = [for_hop(name, value) for name, value in zip(names, args, strict=False)]
    return conv.forward(*args, **{name: for_hop(name, value) for name, value in kwargs.items()})


def _hop_for(conv: Any, sample: Sample, x: Any, given: Any) -> Hop:
    source, target = x if isinstance(x, tuple | list) else (x, None)
    inputs = source.size(conv.node_dim) if isinstance(source, Tensor) else len(sample.nodes)
    nodes = inputs if target is None else target.size(conv.node_dim)
    if (number := sample.hop_counter.take(given)) < 0:
        raise HalographError(
            f"{type(conv).__name__} is graph layer {sample.hop_counter.layers} of this model, but "
            f"num_neighbors has {sample.num_hops} numbers. Give it one for each layer."
        )
    least = sample.num_nodes[number : number + 2]
    if not (least[0] <= nodes <= inputs and least[1] <= inputs <= len(sample.nodes)):
        raise HalographError(
            f"{type(conv).__name__} got {inputs:,} rows, but this batch has {len(sample.nodes):,} "
            "nodes. Pass batch.x and batch.edge_index of the same batch."
        )
    return Hop(sample, number, inputs, nodes)


def _in_steps(conv: Any, sample: Sample, inputs: dict[str, Any]) -> Tensor:
    """A layer of K steps takes K hops."""
    x = out = inputs["x"]
    is_sg, weight = isinstance(conv, pyg.SGConv), inputs.get("edge_weight")
    if weight is not None and weight.shape != (len(sample.edges),):
        raise _not_per_edge(conv, "edge_weight", weight, sample)
    step = SimpleNamespace(
        K=1,
        alpha=0.0,
        training=conv.training,
        dropout=0.0 if is_sg else conv.dropout,
        normalize=is_sg or conv.normalize,
        add_self_loops=conv.add_self_loops,
    )
    for _ in range(conv.K):
        hop = _hop_for(conv, sample, out, [out])
        out = appnp(step, out, ShardEdges(hop), None if weight is None else weight[hop.range])
        out = out if is_sg else torch.lerp(out, x, conv.alpha)
    return conv.lin(out) if is_sg else out


def _not_per_edge(conv: Any, name: str, value: Tensor, sample: Sample) -> HalographError:
    return HalographError(
        f"{type(conv).__name__} takes an {name} with one row for each of this batch's "
        f"{len(sample.edges):,} edges, but got shape {list(value.shape)}."
    )
