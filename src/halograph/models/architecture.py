"""The protocol of the built-in models, and the one loop over their layers:

    x = x_0 = encode(features)            row by row
    x = layer(number, x, x_0, edges)      for each graph layer
    outputs = decode(x)                   row by row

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
from halograph.kernels.ops.dropout import relu_dropout_
from halograph.models.moments import needs_sums
from halograph.nn.forward_pass import current_pass
from halograph.nn.layers.linear import apply_linear
from halograph.nn.layers.table import LAYERS
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.keys import next_key


class Edges(NamedTuple):
    """What one layer runs on."""

    inputs: Sequence[Tensor]  # `edge_index`, and then any weights or types.
    hop: Hop | None = None  # If the layer is to give the rows of this hop's targets only.

    def targets_of(self, x: Tensor) -> Tensor:
        return x if self.hop is None else x[: len(self.hop.nodes)]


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

    def encode(self, x: Tensor) -> Tensor:
        x = self.drop_inputs(x)
        return x if self.first is None else self.activate(apply_linear(self.first, x))

    def layer(self, number: int, x: Tensor, x_0: Tensor, edges: Edges) -> Tensor:
        sources = (x, edges.targets_of(x_0)) if self.reads_x_0 else (x,)
        out = self.convs[number](*sources, *edges.inputs)
        if number < len(self.norms):
            out = self.activate(self.normalize(number, out))
        return out + (x if len(x) == len(out) else x[: len(out)]) if self.residual else out

    def decode(self, x: Tensor) -> Tensor:
        return x if self.last is None else apply_linear(self.last, x)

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
            x = x_0 = self.encode(x)
        if edges.hop is None or self.has_kernel(self.convs[number]):
            x = self.layer(number, x, x_0, edges)
        else:  # The general route gives a row for each source.
            untrimmed = ShardEdges(Hop(edges.hop.sample, edges.hop.number, len(x), len(x)))
            x = edges.targets_of(self.layer(number, x, x_0, Edges([untrimmed, *edges.inputs[1:]])))
        return self.decode(x) if number == len(self.convs) - 1 else x, x_0

    def drop_inputs(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.input_dropout, self.convs.training) if self.input_dropout else x

    def normalize(self, number: int, x: Tensor) -> Tensor:
        """Only the step of this `number` may call it."""
        return (self._other_norm or self.norms[number])(x)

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

    def activate(self, x: Tensor) -> Tensor:
        """In place, and then dropout."""
        current, training = current_pass(), self.convs.training
        if not (training and self.dropout and current and current.adjacency is not None):
            return F.dropout(self.activation(x), self.dropout, training)
        nodes = current.adjacency.nodes.index
        return self.activation_with_dropout(x, nodes, next_key(), self.dropout)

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


def _norm(name: str, width: int) -> nn.Module:
    batch = partial(pyg.BatchNorm, allow_single_element=True)  # A last batch may have one seed.
    kinds = {"batch": batch, "layer": nn.LayerNorm, "graph": pyg.GraphNorm}
    return pyg.PairNorm() if name == "pair" else kinds.get(name, nn.Identity)(width)
