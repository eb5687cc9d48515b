"""Giving each call of a graph layer its own hop of a batch.

Neighbours are drawn anew for each layer, so a node's result depends on no other seed of the batch,
and so not on which seeds share a worker.
"""

import inspect
from functools import partial

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import PairTensor

from halograph.base.errors import HalographError
from halograph.nn.arguments import Arguments, Method, is_checkpointed
from halograph.nn.layers.table import LAYERS
from halograph.sampling.batch import BatchEdges
from halograph.sampling.hop import Hop, Sample
from halograph.sharded.edge_index import ShardEdges


def run_on_hops(conv: MessagePassing, own: Method, sample: Sample, call: Arguments) -> object:
    """Call `conv.forward` again, with the next hop's edges and edge rows for the batch's."""
    if is_checkpointed():  # The backward pass would call the layers in another order.
        raise HalographError(
            "On a batch, graph layers cannot run under torch's checkpoint. Use a smaller batch, or "
            "a memory budget: hg.launch(memory=)."
        )
    signature = inspect.signature(own)
    inputs = signature.bind(*call.args, **call.kwargs).arguments
    layer = LAYERS.get(type(conv))
    if layer and layer.on_hops and conv.K != 1 and conv.aggr in layer.aggrs:
        next_hop = partial(_next_hop, conv, sample, inputs.get("edge_weight"))
        return layer.on_hops(conv, inputs["x"], next_hop)
    hop = _hop_for(conv, sample, inputs.get("x", next(iter(inputs.values()))), inputs)

    def for_hop(name: str, value: object) -> object:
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

    names = [*signature.parameters, *[""] * len(call.args)]
    args = [for_hop(name, value) for name, value in zip(names, call.args, strict=False)]
    return conv.forward(*args, **{name: for_hop(name, v) for name, v in call.kwargs.items()})


def _hop_for(conv: MessagePassing, sample: Sample, x: Tensor | PairTensor, given: object) -> Hop:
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


def _next_hop(
    conv: MessagePassing, sample: Sample, weight: Tensor | None, x: Tensor
) -> tuple[ShardEdges, Tensor | None]:
    if weight is not None and weight.shape != (len(sample.edges),):
        raise _not_per_edge(conv, "edge_weight", weight, sample)
    hop = _hop_for(conv, sample, x, [x])
    return ShardEdges(hop), None if weight is None else weight[hop.range]


def _not_per_edge(conv: MessagePassing, name: str, value: Tensor, sample: Sample) -> HalographError:
    return HalographError(
        f"{type(conv).__name__} takes an {name} with one row for each of this batch's "
        f"{len(sample.edges):,} edges, but got shape {list(value.shape)}."
    )
