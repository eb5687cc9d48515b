"""`NodeModel`: a built-in model as a module of PyG's layers, which runs in plain PyG too."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.embedding.table import ShardedEmbedding
from halograph.models.architecture import Architecture, Edges, Step, at_once
from halograph.models.catalog import MODELS, NORMS
from halograph.models.plain import PlainArchitecture
from halograph.models.typed import TypedArchitecture
from halograph.sharded.edge_index import ShardEdges
from halograph.store.sets import EdgeType

_VECTORS = "_vectors"  # The submodule's name in checkpoints.


class NodeModel(nn.Module):
    """A model of `halograph train`. A run's summary.json has its arguments.

    From `x` [nodes, in_channels] and `edge_index` [2, edges] it gives [nodes, out_channels]. `gcn`,
    `appnp` and `gcn2` also take `edge_weight` [edges], as `sage` does if it is `weighted`, and
    `rgcn` takes `edge_type` [edges]. `output_scale` [2, out_channels] is a factor and an offset for
    each output, and makes the result float64.

    For a typed graph, `in_channels` has the width of each set of nodes. The model then takes PyG's
    `x_dict` and `edge_index_dict`, and gives [nodes of the set `on`, out_channels]. Each `dated`
    set also needs its rows' `age` [nodes], and a `learnt` set's x are a run's vectors.

    >>> model = hg.NodeModel("gin", in_channels=8, hidden_channels=16, out_channels=3, num_layers=2)
    >>> model(torch.randn(4, 8), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([4, 3])
    >>> buys, sizes = ("user", "buys", "item"), {"hidden_channels": 16, "out_channels": 3}
    >>> model = hg.NodeModel(
    ...     "sage", in_channels={"user": 8, "item": 2},
    ...     edge_types=[buys], on="item", num_layers=1, **sizes
    ... )
    >>> x_dict = {"user": torch.randn(4, 8), "item": torch.randn(2, 2)}
    >>> model(x_dict, {buys: torch.tensor([[0, 1, 3], [0, 0, 1]])}).shape
    torch.Size([2, 3])
    """

    def __init__(
        self,
        kind: str,
        *,
        in_channels: int | Mapping[str, int],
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
        edge_types: Sequence[Sequence[str]] = (),
        on: str | None = None,
        dated: Sequence[str] = (),
        learnt: Sequence[str] = (),
        aggr: str = "mean",
        dense_layers: int = 1,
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
        if attention_dropout and kind == "hgt":
            raise HalographError("hgt has no dropout on its attention weights.")
        self.edge_input: str | None = None  # The array of a plain store's edges that it takes.
        path, own = MODELS[kind].typed, dict[str, object]()
        if not isinstance(in_channels, Mapping):
            if edge_types or on or dated or learnt or (aggr, dense_layers) != ("mean", 1):
                raise HalographError(
                    "edge_types, on, dated, learnt, aggr and dense_layers are for a typed graph, "
                    "whose in_channels is a dict with the width of each set of nodes."
                )
            path = MODELS[kind].architecture
            own = {"num_relations": num_relations, "weighted": weighted}
            if weighted or MODELS[kind].edge_input == "edge_type":
                self.edge_input = "edge_weight" if weighted else "edge_type"
        elif path is None:
            able = ", ".join(name for name, each in MODELS.items() if each.typed)
            raise HalographError(f"A typed graph takes the models {able}, and not {kind}.")
        elif weighted:
            raise HalographError("A typed graph's models take no edge weights.")
        else:
            own = {"edge_types": edge_types, "on": on, "dated": dated, "learnt": learnt}
            own |= {"aggr": aggr, "dense_layers": dense_layers}
        self.architecture: Architecture[Any] = resolve_name(f"halograph.models.{path}")(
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
            output_scale=output_scale,
            **own,
        )
        for name, part in vars(self.architecture).items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)

    def forward(
        self,
        x: Tensor | Mapping[str, Tensor],
        edge_index: Tensor | Mapping[EdgeType, Tensor],
        edge_weight: Tensor | None = None,
        edge_type: Tensor | None = None,
        *,
        age: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        architecture = self.architecture
        if isinstance(architecture, TypedArchitecture):
            if not (isinstance(x, Mapping) and isinstance(edge_index, Mapping)):
                raise HalographError("This model takes an x_dict and an edge_index_dict.")
            return _on_dicts(architecture, x, edge_index, age or {})
        assert isinstance(architecture, PlainArchitecture)
        if isinstance(x, Mapping) or isinstance(edge_index, Mapping):
            raise HalographError("This model is for a plain graph, and takes no dicts.")
        if self.edge_input == "edge_weight" and edge_weight is None:
            raise HalographError("This model was trained with edge weights. Pass edge_weight=.")
        edge_input = edge_weight if edge_type is None else edge_type
        extra = [] if edge_input is None else [edge_input]
        # Only a layer that gives the outputs may skip rows: a norm after it may read them all.
        inner = ShardEdges(edge_index.adjacency) if type(edge_index) is ShardEdges else edge_index
        output_layer = len(architecture.convs) - 1 if architecture.last is None else None

        def schedule(
            number: int, step: Step[Tensor], x: Tensor, x_0: Tensor
        ) -> tuple[Tensor, Tensor]:
            return step(x, x_0, Edges(edge_index if number == output_layer else inner, extra))

        return architecture.run(x, schedule)


def _on_dicts(
    architecture: TypedArchitecture,
    x_dict: Mapping[str, Tensor],
    edge_index_dict: Mapping[EdgeType, Tensor],
    age_dict: Mapping[str, Tensor],
) -> Tensor:
    """An edge type that is left out has no edges."""
    names = architecture.node_types
    if missing := [names[n] for n in architecture.reach[0] if names[n] not in x_dict]:
        raise HalographError(
            f"x has no {missing[0]!r}. Give it [nodes, {architecture.in_channels[missing[0]]}]."
        )
    xs = {n: x_dict[names[n]] for n in architecture.reach[0]}
    none = torch.empty((2, 0), dtype=torch.int64, device=x_dict[architecture.on].device)
    edges = Edges([edge_index_dict.get((s, r, t), none) for s, r, t in architecture.edge_types])
    inputs = architecture.inputs(xs, [age_dict.get(name) for name in names])
    return architecture.run(inputs, at_once(edges))


def vectors_of(model: NodeModel) -> ShardedEmbedding | None:
    """The nodes' learnt inputs, which `vectors.add_vectors` gives it."""
    return getattr(model, _VECTORS, None)


def attach_vectors(model: NodeModel, vectors: ShardedEmbedding | None) -> None:
    model.add_module(_VECTORS, vectors)
