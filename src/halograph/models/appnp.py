"""APPNP: it predicts first, and then spreads the predictions by personalised PageRank."""

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from halograph.models.architecture import Architecture, Edges
from halograph.nn.layers.linear import apply_linear

_TELEPORT = 0.1


class APPNP(Architecture):
    reads_x_0, num_norms, has_embeddings = True, 1, False

    def make_conv(self, number: int, inputs: int, outputs: int) -> pyg.APPNP:
        return pyg.APPNP(K=1, alpha=0.0)

    def encode(self, x: Tensor) -> Tensor:
        x = apply_linear(self.first, self.drop_inputs(x))
        return apply_linear(self.last, self.activate(self.norms[0](x)))

    def layer(self, number: int, x: Tensor, x_0: Tensor, edges: Edges) -> Tensor:
        x_0 = edges.targets_of(x_0)
        return torch.lerp(self.convs[number](x, *edges.inputs), x_0, _TELEPORT)

    def decode(self, x: Tensor) -> Tensor:
        return x
