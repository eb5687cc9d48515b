"""`NodeModel`: a built-in model as a module of PyG's layers, which runs in plain PyG too."""

from collections.abc import Sequence
from pkgutil import resolve_name

from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.embedding.table import ShardedEmbedding
from halograph.models.architecture import Architecture, Edges, Step
from halograph.models.catalog import MODELS, NORMS
from halograph.sharded.edge_index import ShardEdges

_VECTORS = "_vectors"  # The submodule's name in checkpoints.


class NodeModel(nn.Module):
    """A model of `halograph train`. A run's summary.json has its arguments.

    From `x` [nodes, in_channels] and `edge_index` [2, edges] it gives [nodes, out_channels]. `gcn`,
    `appnp` and `gcn2` also take `edge_weight` [edges], as `sage` does if it is `weighted`, and
    `rgcn` takes `edge_type` [edges]. `output_scale` [2, out_channels] is a factor and an offset for
    each output, and makes the result float64.

    >>> model = hg.NodeModel("gin", in_channels=8, hidden_channels=16, out_channels=3, num_layers=2)
    >>> model(torch.randn(4, 8), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([4, 3])
    """

    def __init__(
        self,
        kind: str,
        *,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        heads: int = 1,
        norm: str = "none",
        residual: bool = False,
        num_relations: int = 1,
        weighted: bool = False,
        output_scale: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        if kind not in MODELS or norm not in NORMS:
            raise HalographError(
                f"NodeModel takes a kind among {', '.join(MODELS)} and a norm among "
                f"{', '.join(NORMS)}, not {kind!r} and {norm!r}."
            )
        if heads < 1 or hidden_channels % heads:
            raise HalographError(f"{heads} heads cannot share {hidden_channels} hidden_channels.")
        if weighted and not MODELS[kind].takes_weights:
            raise HalographError(f"{kind} takes no edge weights, so it cannot be weighted.")
        # The array of the store's edges that a run passes to it.
        self.edge_input = "edge_type" if MODELS[kind].edge_input == "edge_type" else None
        if weighted:
            self.edge_input = "edge_weight"
        make = resolve_name(f"halograph.models.{MODELS[kind].architecture}")
        self.architecture: Architecture = make(
            in_channels=in_channels,
            hidden_channels=hidden_channels,
            out_channels=out_channels,
            num_layers=num_layers,
            dropout=dropout,
            input_dropout=input_dropout,
            attention_dropout=attention_dropout,
            heads=heads,
            norm=norm,
            residual=residual,
            num_relations=num_relations,
            weighted=weighted,
            output_scale=output_scale,
        )
        for name, part in vars(self.architecture).items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_type: Tensor | None = None,
    ) -> Tensor:
        if self.edge_input == "edge_weight" and edge_weight is None:
            raise HalographError("This model was trained with edge weights. Pass edge_weight=.")
        architecture = self.architecture
        edge_input = edge_weight if edge_type is None else edge_type
        extra = [] if edge_input is None else [edge_input]
        # Only a layer that gives the outputs may skip rows: a norm after it may read them all.
        inner = ShardEdges(edge_index.adjacency) if type(edge_index) is ShardEdges else edge_index
        output_layer = len(architecture.convs) - 1 if architecture.last is None else None

        def at_once(number: int, step: Step, x: Tensor, x_0: Tensor) -> tuple[Tensor, Tensor]:
            return step(x, x_0, Edges(edge_index if number == output_layer else inner, extra))

        return architecture.run(x, at_once)


def vectors_of(model: NodeModel) -> ShardedEmbedding | None:
    """The nodes' learnt inputs, which a run appends to their features."""
    return getattr(model, _VECTORS, None)


def attach_vectors(model: NodeModel, vectors: ShardedEmbedding | None) -> None:
    model.add_module(_VECTORS, vectors)
