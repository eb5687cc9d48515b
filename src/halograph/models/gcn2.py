"""GCNII: each layer mixes in the first rows, and its weights stay near the identity."""

from torch_geometric.nn import GCN2Conv

from halograph.models.architecture import Architecture


class GCN2(Architecture):
    reads_x_0 = True

    def make_conv(self, number: int, inputs: int, outputs: int) -> GCN2Conv:
        return GCN2Conv(self.hidden_channels, alpha=0.1, theta=0.5, layer=number + 1)
