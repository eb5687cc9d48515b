"""GIN: a small network on the sum of a node's own row and its neighbours'."""

from torch_geometric.nn import MLP, GINConv

from halograph.models.architecture import Architecture


class GIN(Architecture):
    only_sums = True

    def make_conv(self, number: int, inputs: int, outputs: int) -> GINConv:
        return GINConv(MLP([inputs, self.hidden_channels, outputs], norm=None))
