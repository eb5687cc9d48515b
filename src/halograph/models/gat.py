"""GAT and GATv2: attention over neighbours, with heads that share the width."""

import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing

from halograph.kernels.ops.attention import WIDEST_HEAD
from halograph.kernels.ops.dropout import elu_dropout_
from halograph.models.architecture import Architecture, Edges
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges


class GAT(Architecture):
    conv_class = GATConv
    activation = staticmethod(F.elu_)
    activation_with_dropout = staticmethod(elu_dropout_)

    def make_conv(self, number: int, inputs: int, outputs: int) -> MessagePassing:
        heads = self.heads if number < self.num_norms else 1
        return self.conv_class(inputs, outputs // heads, heads, dropout=self.attention_dropout)

    def layer(self, number: int, x: Tensor, x_0: Tensor, edges: Edges) -> Tensor:
        conv: MessagePassing = self.convs[number]
        if edges.hop is None or conv.out_channels <= WIDEST_HEAD:
            return super().layer(number, x, x_0, edges)
        # Such a head takes the general route, which gives a row for each source.
        untrimmed = Hop(edges.hop.sample, edges.hop.number, len(x), len(x))
        return edges.targets_of(super().layer(number, x, x_0, Edges([ShardEdges(untrimmed)])))


class GATv2(GAT):
    conv_class = GATv2Conv
