"""The built-in node models: stacks of PyG's layers, which run in plain PyG too."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding.table import ShardedEmbedding
from halograph.kernels import choice
from halograph.kernels.ops.attention import WIDEST_HEAD
from halograph.kernels.ops.dropout import relu_dropout_
from halograph.kernels.ops.elu import elu_dropout_
from halograph.kernels.ops.take import take
from halograph.models.catalog import MODELS, NORMS
from halograph.nn.forward_pass import current_pass
from halograph.nn.layers.linear import apply_linear
from halograph.nn.layers.weighted import WeightedMeanConv
from halograph.nn.parallelize import in_one_pass
from halograph.sampling.hop import Hop, StoreHop
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.shard import Shard

_TELEPORT = 0.1  # The share of the first rows that appnp and gcn2 mix into each layer.
_GCN2_THETA = 0.5


class NodeModel(nn.Module):
    """A model of `halograph train`. A run's summary.json has its arguments.

    It is called with `x`, `edge_index`, and the edge weights or types that its `kind` takes.
    `sage` takes weights if it is `weighted`. With an `output_scale`, the result is float64.
    """

    def __init__(
        self,
        kind: str,
        *,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        heads: int = 1,
        norm: str = "none",
        residual: bool = False,
        num_relations: int = 1,
        weighted: bool = False,
        output_scale: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        if kind not in MODELS or norm not in NORMS:
            raise HalographError(
                f"NodeModel takes a kind among {', '.join(MODELS)} and a norm among "
                f"{', '.join(NORMS)}, not {kind!r} and {norm!r}."
            )
        if heads < 1 or hidden_channels % heads:
            raise HalographError(f"{heads} heads cannot share {hidden_channels} hidden_channels.")
        if weighted and not MODELS[kind].takes_weights:
            raise HalographError(f"{kind} takes no edge weights, so it cannot be weighted.")
        # The array of the store's edges that a run passes to it.
        self._edge_input = "edge_weight" if weighted else "edge_type" if kind == "rgcn" else None
        self._kind, self._residual, self._output_scale = kind, residual, output_scale
        self._dropout, self._input_dropout = dropout, input_dropout
        self._precision = "full"  # As in the settings.
        self._vectors: ShardedEmbedding | None = None  # Learnt inputs, which `inputs_of` adds.

        # These keep one width throughout, between a linear layer at each end.
        framed = residual or MODELS[kind].one_width
        self.first = nn.Linear(in_channels, hidden_channels) if framed else None
        self.last = nn.Linear(hidden_channels, out_channels) if framed else None
        widths = [hidden_channels] * (num_layers + 1)
        if not framed:
            widths[0], widths[-1] = in_channels, out_channels
        activated = 1 if kind == "appnp" else num_layers - (not framed)
        self.convs = nn.ModuleList(
            _conv(
                kind,
                layer,
                *pair,
                hidden=hidden_channels,
                attention={
                    "heads": heads if layer < activated else 1,
                    "dropout": attention_dropout,
                },
                relations=num_relations,
                weighted=weighted,
            )
            for layer, pair in enumerate(pairwise(widths))
        )
        self.norms = nn.ModuleList(_norm(norm, hidden_channels) for _ in range(activated))

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_type: Tensor | None = None,
    ) -> Tensor:
        """[nodes, outputs]"""
        edge_input = edge_weight if edge_type is None else edge_type
        if self._edge_input == "edge_weight" and edge_weight is None:
            raise HalographError("This model was trained with edge weights. Pass edge_weight=.")
        dtype, inner = x.dtype, edge_index
        if type(edge_index) is ShardEdges:
            inner = ShardEdges(edge_index.adjacency)
            # A norm after the last layer may read every row.
            edge_index = inner if self.last is not None else edge_index
        with precision(self, x.device):
            x = first = self._encode(x)
            for layer in range(len(self.convs)):
                edges = edge_index if layer == len(self.convs) - 1 else inner
                x = self._step(layer, x, first, edges, edge_input)
            return self._decode(x, dtype)

    def _encode(self, x: Tensor) -> Tensor:
        """What comes before the first graph layer, row by row."""
        x = F.dropout(x, self._input_dropout, self.training) if self._input_dropout else x
        if self.first is None:
            return x
        x = apply_linear(self.first, x)
        if self._kind == "appnp":  # It predicts first, and then spreads the predictions.
            return apply_linear(self.last, self._activate(self.norms[0](x)))
        return self._activate(x)

    def _step(
        self, layer: int, x: Tensor, first: Tensor, edges: Tensor, edge_input: Tensor | None
    ) -> Tensor:
        """One graph layer, with what follows it. `first` is the result of `_encode`."""
        conv, extra = self.convs[layer], [] if edge_input is None else [edge_input]
        if self._kind == "appnp":
            return torch.lerp(conv(x, edges, *extra), first, _TELEPORT)
        out = conv(x, first, edges, *extra) if self._kind == "gcn2" else conv(x, edges, *extra)
        if layer < len(self.norms):
            out = self._activate(self.norms[layer](out))
        return out + (x if len(x) == len(out) else x[: len(out)]) if self._residual else out

    def _decode(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """What comes after the last graph layer, row by row."""
        x = (x if self.last is None or self._kind == "appnp" else apply_linear(self.last, x)).to(
            dtype
        )
        if self._output_scale is None:
            return x
        x = x.double()  # Fewer bits would lose a small spread around a large offset.
        factor, offset = x.new_tensor(self._output_scale)
        return x * factor + offset

    def _drop_last_layer(self) -> None:
        """The model then gives the rows that its last layer read."""
        if self._kind == "appnp" or (self.last is None and len(self.convs) == 1):
            raise HalographError("This model has no hidden layer that sees the graph's edges.")
        if self.last is None:
            del self.convs[-1]
        self.last = self._output_scale = None

    def _activate(self, x: Tensor) -> Tensor:
        current, attends = current_pass(), MODELS[self._kind].attends
        if not (self.training and self._dropout and current and current.adjacency is not None):
            return F.dropout(F.elu_(x) if attends else x.relu_(), self._dropout, self.training)
        fused = elu_dropout_ if attends else relu_dropout_
        return fused(x, current.adjacency.nodes.index, current.next_key(), self._dropout)


def inputs_of(model: NodeModel, x: Tensor | None, n_id: Tensor) -> Tensor:
    """Collective: these nodes' features, and then their learnt vectors."""
    parts = [] if x is None else [x.to(next(model.parameters()).dtype)]
    parts += [] if model._vectors is None else [model._vectors(n_id)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def on_shard(model: NodeModel, shard: Shard, mask: Tensor | None = None) -> Tensor:
    """[nodes, outputs], or only the rows in `mask` [nodes], for less work."""
    name, edges = model._edge_input, ShardEdges(shard._adjacency, targets=mask)
    out = model(inputs_of(model, shard.x, shard.n_id), edges, name and getattr(shard, name))
    return out if mask is None else select(shard, out, mask)


def calibrate(model: NodeModel, shard: Shard, learnt: int, task: str) -> None:
    """Collective, before the model has its `learnt` numbers for each node: zeros stand for them."""

    def forward(model: NodeModel, probe: Shard) -> Tensor:
        if not learnt:
            return on_shard(model, probe, probe.train_mask if task == "node" else None)
        weight, name = next(model.parameters()), model._edge_input
        x = weight.new_zeros((probe.num_nodes, learnt), requires_grad=True)
        x = x if probe.x is None else torch.cat([probe.x, x], 1)
        return model(x, probe.edge_index, name and getattr(probe, name))

    with group.lockstep():
        shard.calibrate(model, forward)


def reads_in_place(model: NodeModel, source: Source) -> bool:
    """Whether the first layer can take its features straight from this source's store."""
    weight = next(model.parameters())
    return (
        isinstance(source, Sampler)
        and choice.on_numba(weight.device)
        and f"torch.{source.metadata.dtype}" == str(weight.dtype)
        and model._kind in ("sage", "gin", "rgcn")
        and model._vectors is None
        and not (model.first or model._input_dropout or current_worker().memory)
    )


def on_batch(model: NodeModel, batch: Data, features: np.ndarray | None = None) -> Tensor:
    """[seeds, outputs]. Each layer computes only the rows that the next one reads.

    With the store's `features`, the batch is one of an `InPlaceLoader`.
    """
    dtype = next(model.parameters()).dtype

    sample = batch.edge_index.adjacency.sample
    outer = None if features is None else StoreHop(sample, features)

    def layers(x: Tensor, _: Tensor) -> Tensor:
        x = first = model._encode(x)
        for layer in range(len(model.convs)):
            number = len(model.convs) - 1 - layer
            hop = outer if outer and layer == 0 else sample.trimmed(number)
            x = step_on_batch(model, layer, hop, x, first, batch)
        return model._decode(x, dtype)

    x = outer.x if outer else inputs_of(model, batch.x, batch.n_id)
    with precision(model, x.device):
        return in_one_pass(model, layers, x, batch.edge_index)


def step_on_batch(
    model: NodeModel, layer: int, hop: Hop, x: Tensor, first: Tensor, batch: Data
) -> Tensor:
    """A layer on one hop: from the rows of its sources to those of its targets."""
    name, targets = model._edge_input, len(hop.nodes)
    channels = getattr(model.convs[layer], "out_channels", 0)
    if MODELS[model._kind].attends and channels > WIDEST_HEAD:  # On the general route.
        hop = Hop(hop.sample, hop.number, len(x), len(x))
    edge_input = batch[name][hop.range] if name else None
    first = first[: len(hop.nodes)] if MODELS[model._kind].one_width else first
    out = model._step(layer, x, first, ShardEdges(hop), edge_input)
    return out if len(out) == targets else out[:targets]


def precision(model: NodeModel, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=model._precision == "bf16")


def select(shard: Shard, rows: Tensor, mask: Tensor) -> Tensor:
    """rows[mask], without the wait for a GPU that counting the mask would take each time."""
    index = shard._adjacency.cache.get("index", [mask], lambda: mask.nonzero().flatten())
    return take(rows, index)


def _conv(
    kind: str,
    layer: int,
    inputs: int,
    outputs: int,
    *,
    hidden: int,
    attention: dict[str, Any],
    relations: int,
    weighted: bool,
) -> nn.Module:
    match kind:
        case "gat" | "gatv2":
            attend = pyg.GATConv if kind == "gat" else pyg.GATv2Conv
            return attend(inputs, outputs // attention["heads"], **attention)
        case "sage" if weighted:
            return WeightedMeanConv(inputs, outputs)
        case "gin":
            return pyg.GINConv(pyg.MLP([inputs, hidden, outputs], norm=None))
        case "appnp":
            return pyg.APPNP(K=1, alpha=0.0)
        case "gcn2":
            return pyg.GCN2Conv(hidden, _TELEPORT, _GCN2_THETA, layer + 1)
        case "rgcn":
            return pyg.RGCNConv(inputs, outputs, relations)
    return (pyg.GCNConv if kind == "gcn" else pyg.SAGEConv)(inputs, outputs)


def _norm(name: str, width: int) -> nn.Module:
    batch = partial(pyg.BatchNorm, allow_single_element=True)  # A last batch may have one seed.
    kinds = {"batch": batch, "layer": nn.LayerNorm, "graph": pyg.GraphNorm}
    return pyg.PairNorm() if name == "pair" else kinds.get(name, nn.Identity)(width)
