"""The built-in models by name. It needs no torch, so that `--help` is quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltInModel:
    edge_input: str | None = None  # The array of the edges that its layers take.
    pyg_class: str | None = None  # The class in torch_geometric.nn.models that loads its weights.
    has_weighted_layer: bool = False  # For edges with weights, its layers are of another class.
    attends: bool = False
    one_width: bool = False  # Its graph layers cannot change the width.
    layers: int = 2  # By default.

    @property
    def takes_weights(self) -> bool:
        return self.edge_input == "edge_weight" or self.has_weighted_layer


MODELS = {
    "gcn": BuiltInModel("edge_weight", "GCN"),
    "sage": BuiltInModel(None, "GraphSAGE", has_weighted_layer=True),
    "gat": BuiltInModel(attends=True),
    "gatv2": BuiltInModel(attends=True),
    "gin": BuiltInModel(),
    "appnp": BuiltInModel("edge_weight", one_width=True, layers=10),
    "gcn2": BuiltInModel("edge_weight", one_width=True, layers=8),
    "rgcn": BuiltInModel("edge_type"),
}
NORMS = ("none", "batch", "layer", "graph", "pair")
