"""R-GCN: a mean over neighbours, and a weight matrix, for each type of edge."""

from torch_geometric.nn import RGCNConv

from halograph.models.architecture import Architecture


class RGCN(Architecture):
    only_sums = True

    def make_conv(self, number: int, inputs: int, outputs: int) -> RGCNConv:
        return RGCNConv(inputs, outputs, self.num_relations)
