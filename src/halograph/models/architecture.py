"""The protocol of the built-in models, and the one loop over their layers:

    x = x_0 = encode(features, edges)     row by row
    x = layer(number, x, x_0, edges)      for each graph layer
    outputs = decode(x, edges)            row by row

A model is a subclass with a line in `catalog.MODELS`. It must say how to `make_conv`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.kernels.ops.dropout import dropout, relu_dropout_
from halograph.models.moments import needs_sums
from halograph.models.norms import on_local_rows
from halograph.models.through_spread import through_spread
from halograph.nn.layers.linear import apply_linear
from halograph.nn.layers.table import LAYERS
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.rows import Rows
from halograph.spread.keys import next_key


class Edges(NamedTuple):
    """What one layer runs on. With `ShardEdges`, all rows are plain local tensors. Otherwise they
    are whole or spread, and only torch's own functions may take them."""

    edge_index: Tensor
    inputs: Sequence[Tensor] = ()  # Any weights or types.

    @property
    def local(self) -> Adjacency | None:
        return self.edge_index.adjacency if type(self.edge_index) is ShardEdges else None

    @property
    def sources(self) -> Rows | None:
        """The local rows that go into the layer."""
        return None if self.local is None else self.local.inputs

    @property
    def targets(self) -> Rows | None:
        return None if self.local is None else self.local.nodes

    def targets_of(self, x: Tensor) -> Tensor:
        return x if self.local is None else self.local.targets_of(x)


# A step takes x and x_0 through one layer. A schedule runs the step of a layer's number on the
# whole graph, on a hop of a batch, or a chunk of nodes at a time.
Step = Callable[[Tensor, Tensor, Edges], tuple[Tensor, Tensor]]
Schedule = Callable[[int, Step, Tensor, Tensor], tuple[Tensor, Tensor]]
Norm = Callable[[Tensor], Tensor]


@dataclass(kw_only=True)
class Architecture(ABC):
    """Its fields are the arguments of a `NodeModel`, which registers the modules that it makes."""

    in_channels: int
    hidden_channels: int
    out_channels: int
    num_layers: int
    dropout: float
    input_dropout: float
    attention_dropout: float
    heads: int
    norm: str
    residual: bool
    num_relations: int
    weighted: bool
    output_scale: Sequence[Sequence[float]] | None
    precision: str = "full"  # As in a run's settings.

    reads_x_0 = False  # Then all its layers have one width.
    only_sums = False  # A layer reads its input only by plain sums, and for the targets' own rows.
    activation = staticmethod(torch.relu_)
    activation_with_dropout = staticmethod(relu_dropout_)

    def __post_init__(self) -> None:
        hidden = self.hidden_channels
        widths = [hidden] * (self.num_layers + 1)
        self.first = self.last = None
        if self.residual or self.reads_x_0:  # One width throughout, between two linear layers.
            self.first = nn.Linear(self.in_channels, hidden)
            self.last = nn.Linear(hidden, self.out_channels)
        else:
            widths[0], widths[-1] = self.in_channels, self.out_channels
        sizes = enumerate(pairwise(widths))
        self.convs = nn.ModuleList(self.make_conv(number, *size) for number, size in sizes)
        self.norms = nn.ModuleList(_norm(self.norm, hidden) for _ in range(self.num_norms))
        self._other_norm: Norm | None = None

    @abstractmethod
    def make_conv(self, number: int, inputs: int, outputs: int) -> nn.Module: ...

    def has_kernel(self, conv: pyg.MessagePassing) -> bool:
        return type(conv) in LAYERS

    @property
    def num_norms(self) -> int:
        """One for each layer that does not give the outputs."""
        return self.num_layers - (self.last is None)

    @property
    def pyg_class(self) -> str | None:
        """The class in torch_geometric.nn.models that loads its weights, if any."""
        return None

    def encode(self, x: Tensor, edges: Edges) -> Tensor:
        x = self.drop_inputs(x, edges)
        if self.first is None:
            return x
        return self.activate(linear(self.first, x, edges), edges.sources)

    def layer(self, number: int, x: Tensor, x_0: Tensor, edges: Edges) -> Tensor:
        out = self.convolve(number, (x, x_0) if self.reads_x_0 else (x,), edges)
        if number < len(self.norms):
            out = self.activate(self.normalize(number, out, edges), edges.targets)
        return out + edges.targets_of(x) if self.residual else out

    def decode(self, x: Tensor, edges: Edges) -> Tensor:
        return x if self.last is None else linear(self.last, x, edges)

    def run(self, x: Tensor, schedule: Schedule) -> Tensor:
        """The outputs, in the dtype of the features x."""
        dtype, x_0 = x.dtype, x
        with self.autocast(x.device):
            for number in range(len(self.convs)):
                x, x_0 = schedule(number, partial(self._step, number), x, x_0)
        if self.output_scale is None:
            return x.to(dtype)
        x = x.to(dtype).double()  # Fewer bits would lose a small spread around a large offset.
        factor, offset = x.new_tensor(self.output_scale)
        return x * factor + offset

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def _step(self, number: int, x: Tensor, x_0: Tensor, edges: Edges) -> tuple[Tensor, Tensor]:
        if number == 0:
            x = x_0 = self.encode(x, edges)
        x = self.layer(number, x, x_0, edges)
        return self.decode(x, edges) if number == len(self.convs) - 1 else x, x_0

    def convolve(self, number: int, rows: Sequence[Tensor], edges: Edges) -> Tensor:
        conv = self.convs[number]
        if edges.local is None or self.has_kernel(conv):
            return conv(*rows, edges.edge_index, *edges.inputs)
        return through_spread(conv, edges.local, rows, edges.inputs)

    def drop_inputs(self, x: Tensor, edges: Edges) -> Tensor:
        if not (self.input_dropout and self.convs.training):
            return x
        if edges.local is None:
            return F.dropout(x, self.input_dropout)
        return dropout(x, edges.local.inputs.index, next_key(), self.input_dropout)

    def normalize(self, number: int, x: Tensor, edges: Edges) -> Tensor:
        """Only the step of this `number` may call it."""
        if self._other_norm is not None:
            return self._other_norm(x)
        norm = self.norms[number]
        return norm(x) if edges.local is None else on_local_rows(norm, x, edges.local)

    def norm_over_nodes(self, number: int) -> nn.Module | None:
        """That step's norm, if it now takes statistics over all nodes."""
        is_one = number < len(self.norms) and needs_sums(self.norms[number])
        return self.norms[number] if is_one else None

    @contextmanager
    def normalizing_by(self, norm: Norm | None) -> Iterator[None]:
        """For a schedule that takes those statistics itself. None leaves each step its own."""
        self._other_norm = norm
        try:
            yield
        finally:
            self._other_norm = None

    def activate(self, x: Tensor, rows: Rows | None) -> Tensor:
        """In place, and then dropout. A local x has these `rows`."""
        training = self.convs.training
        if not (training and self.dropout) or rows is None:
            return F.dropout(self.activation(x), self.dropout, training)
        return self.activation_with_dropout(x, rows.index, next_key(), self.dropout)

    @property
    def has_embeddings(self) -> bool:
        return self.last is not None or len(self.convs) > 1

    def drop_last_layer(self) -> None:
        """The model then gives its embeddings: the rows that its last layer read."""
        if not self.has_embeddings:
            raise HalographError("This model has no hidden layer that sees the graph's edges.")
        if self.last is None:
            del self.convs[-1]
        self.last = self.output_scale = None


def linear(lin: pyg.Linear, x: Tensor, edges: Edges) -> Tensor:
    return lin(x) if edges.local is None else apply_linear(lin, x)


def _norm(name: str, width: int) -> nn.Module:
    batch = partial(pyg.BatchNorm, allow_single_element=True)  # A last batch may have one seed.
    kinds = {"batch": batch, "layer": nn.LayerNorm, "graph": pyg.GraphNorm}
    return pyg.PairNorm() if name == "pair" else kinds.get(name, nn.Identity)(width)
