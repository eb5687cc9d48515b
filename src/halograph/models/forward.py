"""A parallelized `NodeModel` on a shard or on a batch, computing only the rows that are read."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.kernels.ops.take import take
from halograph.models.architecture import Edges, Step
from halograph.models.node_model import NodeModel, vectors_of
from halograph.nn.wrapped import WrappedMethod
from halograph.sampling.hop import Hop, Sample, StoreHop
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.shard import LocalShard


def inputs_of(model: NodeModel, x: Tensor | None, n_id: Tensor, *, padded: bool = False) -> Tensor:
    """Collective: these nodes' features, and then their learnt vectors. If `padded`, -1 is none."""
    parts = [] if x is None else [x.to(next(model.parameters()).dtype)]
    if (vectors := vectors_of(model)) is not None:
        parts.append(vectors._padded(n_id) if padded else vectors(n_id))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def on_shard(model: NodeModel, shard: LocalShard, mask: Tensor | None = None) -> Tensor:
    """[nodes, outputs], or only the rows in `mask` [nodes], for less work."""
    name, edges = model.edge_input, ShardEdges(shard.adjacency, targets=mask)
    x = inputs_of(model, shard.x, shard.n_id)
    out = in_pass(model, partial(model, x, edges, name and getattr(shard, name)))
    return out if mask is None else select(shard, out, mask)


def select(shard: LocalShard, rows: Tensor, mask: Tensor) -> Tensor:
    """rows[mask], without the wait for a GPU that counting the mask would take each time."""
    index = shard.adjacency.cache.get("index", [mask], lambda: mask.nonzero().flatten())
    return take(rows, index)


def calibrate(model: NodeModel, shard: LocalShard, learnt: int, on_train_mask: bool) -> None:
    """Collective, before the model has its `learnt` numbers for each node: zeros stand for them."""

    def forward(model: NodeModel, probe: LocalShard) -> Tensor:
        if not learnt:
            return on_shard(model, probe, probe.train_mask if on_train_mask else None)
        weight, name = next(model.parameters()), model.edge_input
        x = weight.new_zeros((probe.num_nodes, learnt), requires_grad=True)
        x = x if probe.x is None else torch.cat([probe.x, x], 1)
        return model(x, probe.edge_index, name and getattr(probe, name))

    with group.lockstep():
        shard.calibrate(model, forward)


def reads_in_place(model: NodeModel, source: Source) -> bool:
    """Whether the first layer can take its features straight from this source's store."""
    weight, architecture = next(model.parameters()), model.architecture
    counts_maps = weight.is_cpu and current_worker().memory  # As a CPU's budget does.
    return (
        isinstance(source, Sampler)
        and f"torch.{source.metadata.dtype}" == str(weight.dtype)
        and architecture.only_sums
        and vectors_of(model) is None
        and not (architecture.first or architecture.input_dropout or counts_maps)
    )


def on_sample(model: NodeModel, sample: Sample) -> Tensor:
    """[seeds, outputs]"""
    last = len(model.architecture.convs) - 1
    outer = None if sample.features is None else StoreHop(sample, sample.features)

    def by_hops(number: int, step: Step, x: Tensor, x_0: Tensor) -> tuple[Tensor, Tensor]:
        hop = outer if outer and number == 0 else sample.trimmed(last - number)
        return step(x, x_0, edges_of(model, hop))

    if outer:
        x = outer.x
    else:
        x = inputs_of(model, sample.array("x"), sample.nodes.index, padded=sample.is_padded)
    return in_pass(model, partial(model.architecture.run, x, by_hops), fits=sample.is_padded)


def in_pass(model: NodeModel, run: Callable[[], Tensor], *, fits: bool = False) -> Tensor:
    """As a forward pass that a GPU can capture: its keys take no tickets."""
    assert isinstance(model.forward, WrappedMethod)
    return model.forward.in_pass(run, fits=fits)


def edges_of(model: NodeModel, hop: Hop) -> Edges:
    extra = [hop.sample[model.edge_input][hop.range]] if model.edge_input else []
    return Edges(ShardEdges(hop), extra)
