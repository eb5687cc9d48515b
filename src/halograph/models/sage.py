"""GraphSAGE: the mean of the neighbours, beside a node's own row."""

from torch_geometric.nn import MessagePassing, SAGEConv

from halograph.models.architecture import Architecture
from halograph.nn.layers.linear import WeightedMeanConv


class GraphSAGE(Architecture):
    only_sums = True

    @property
    def pyg_class(self) -> str | None:
        return None if self.weighted else "GraphSAGE"

    def make_conv(self, number: int, inputs: int, outputs: int) -> MessagePassing:
        return (WeightedMeanConv if self.weighted else SAGEConv)(inputs, outputs)
