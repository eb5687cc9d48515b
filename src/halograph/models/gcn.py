"""GCN: a sum over neighbours, normalised by the degrees of both ends."""

from torch_geometric.nn import GCNConv

from halograph.models.architecture import Architecture


class GCN(Architecture):
    pyg_class = "GCN"

    def make_conv(self, number: int, inputs: int, outputs: int) -> GCNConv:
        return GCNConv(inputs, outputs)
