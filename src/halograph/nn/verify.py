"""Checking a model on shards against the same model in plain PyG."""

import copy
import inspect
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.job import working
from halograph.cluster.launch import launch
from halograph.importing.build import build
from halograph.nn.parallelize import parallelize, walk_modules
from halograph.sampling.hop_counter import float_tensors
from halograph.sharded import reductions
from halograph.spread.shard import Shard
from halograph.store.graph import Graph

_NODES, _EDGES, _TOLERANCE = 101, 503, 1e-8


class _Event(NamedTuple):
    place: str  # What is to blame if these tensors are the first to differ.
    tensors: list[Tensor]


def verify(
    make_model: Callable[[], nn.Module],
    *,
    in_channels: int | None = None,
    data: Data | None = None,
    workers: int = 3,
) -> None:
    """Raise an error that names the first place where the model differs on shards.

    The model runs in float64 and evaluation mode, once in plain PyG and once on `workers` new CPU
    workers, or those that run this call. Each module's inputs and outputs are compared, and then
    the gradients.

    Args:
        make_model: Returns the model, not yet parallelized.
        in_channels: The width of x, by default that of the model's first layer.
        data: A small graph in place of the random one. Each argument of the model's `forward`
            gets the attribute of its name; a lone argument gets the whole graph.
            The random one has `x` [101, in_channels] and `edge_index` [2, 503], with
            `edge_weight`, `edge_type` and `edge_attr`.

    >>> from torch_geometric.nn import GCN
    >>> hg.verify(lambda: GCN(8, 16, num_layers=2), workers=2)  # doctest: +SKIP
    """
    if isinstance(make_model, nn.Module):
        raise HalographError("hg.verify takes a function that makes the model: lambda: MyModel().")
    if (group.num_workers() if working() else workers) < 2:
        raise HalographError("hg.verify needs at least two workers: one has the whole graph.")
    data = _random_graph(make_model(), in_channels) if data is None else data
    with tempfile.TemporaryDirectory() as folder:
        graph = build(Path(folder, "store"), data.edge_index, num_nodes=data.num_nodes)
        if working():
            return _compare(make_model, graph, data)
        return launch(_compare, make_model, graph, data, workers=workers, device="cpu", threads=1)


def _random_graph(model: nn.Module, in_channels: int | None) -> Data:
    """Directed, with duplicates, self-loops and an isolated node."""

    def first(*names: str) -> int | None:
        sizes = (getattr(module, name, None) for module in model.modules() for name in names)
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)

    random = torch.Generator().manual_seed(0)
    width = in_channels or first("in_channels", "in_features", "channels") or 8
    data = Data(
        x=torch.randn(_NODES, width, generator=random),
        edge_index=torch.randint(_NODES - 1, (2, _EDGES), generator=random),
        edge_weight=torch.rand(_EDGES, generator=random) + 0.1,
        edge_type=torch.randint(first("num_relations") or 1, (_EDGES,), generator=random),
    )
    if edge_dim := first("edge_dim"):
        data.edge_attr = torch.randn(_EDGES, edge_dim, generator=random)
    return data


def _compare(make_model: Callable[[], nn.Module], graph: Graph, data: Data) -> None:
    # Nodes dealt out in turn cut most edges, and leave no two workers the same number.
    shares = np.arange(1, group.num_workers() + 1)
    owners = np.random.default_rng(0).choice(len(shares), graph.num_nodes, p=shares / shares.sum())
    shard = Shard(graph, placement=owners)
    data = data.clone().apply(lambda t: t.double() if t.is_floating_point() else t)
    data = data.to(group.device())
    own = Data(**{name: _own_part(shard, data, name) for name in data.keys()})  # noqa: SIM118

    plain = make_model().to(group.device(), torch.float64).eval()
    for module in plain.modules():
        module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
    with torch.no_grad():
        _call(plain, data)  # Gives lazy parameters their shapes.
    model = parallelize(copy.deepcopy(plain))
    plain.load_state_dict(model.state_dict())  # Worker 0's.
    expected_out, expected = _record(plain, data)
    out, events = _record(model, own)
    for theirs, ours in zip(expected, events, strict=False):
        pairs = zip(ours.tensors, theirs.tensors, strict=False)
        agrees = ours.place == theirs.place and all(_same(shard, data, *pair) for pair in pairs)
        _require(agrees, theirs.place)

    outs = zip(float_tensors(out), float_tensors(expected_out), strict=True)
    if trained := [(ours, whole) for ours, whole in outs if whole.requires_grad]:
        # An output that every worker holds whole counts once.
        parts = [1 / group.num_workers() if a.shape == b.shape else 1 for a, b in trained]
        losses = (part * a.sin().sum() for (a, _), part in zip(trained, parts, strict=True))
        reductions.sum(torch.stack(list(losses))).backward()
        torch.stack([whole.sin().sum() for _, whole in trained]).sum().backward()
        for (name, a), b in zip(model.named_parameters(), plain.parameters(), strict=True):
            same = a.grad is None if b.grad is None else _same(shard, data, a.grad, b.grad)
            _require(same, f"the gradient of `{name}`")


def _own_part(shard: Shard, data: Data, name: str) -> object:
    if name == "edge_index":
        return shard.edge_index
    if not isinstance(data[name], Tensor):
        return data[name]
    if data.is_edge_attr(name):
        return data[name][shard.e_id]
    return shard.scatter(data[name]) if data.is_node_attr(name) else data[name]


def _call(model: nn.Module, data: Data) -> object:
    parameters = list(inspect.signature(model.forward).parameters.values())
    if len(parameters) == 1 and parameters[0].name not in data:
        if parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            return model(data.x, data.edge_index)
        return model(data)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in data]:
        raise HalographError(
            f"hg.verify has no `{missing[0]}` to give the model. Pass data=Data(...), a small "
            "graph with an attribute for each argument of its forward."
        )
    return model(**{p.name: data[p.name] for p in named if p.name in data})


def _record(model: nn.Module, data: Data) -> tuple[object, list[_Event]]:
    """The model's output, and what went into and came out of each module, in order."""
    events: list[_Event] = []
    running: list[str] = []

    def watch(label: str, module: nn.Module) -> None:
        def enter(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            if running:
                place = f"{running[-1]}, before it calls {label}"
                events.append(_Event(place, _copies([*args, *kwargs.values()])))
            running.append(label)

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(
            lambda _, __, out: events.append(_Event(running.pop(), _copies(out)))
        )

    for name, module, in_layer in walk_modules(model):
        if not in_layer:  # A graph layer counts as one: its kernel calls few of its parts.
            watch(f"`{name}` ({type(module).__name__})" if name else type(module).__name__, module)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This model reads edge_index")  # We will see.
            return _call(model, data), events
    except HalographError as error:
        if not running:
            raise
        raise HalographError(f"The model fails on shards in {running[-1]}. {error}") from error


def _copies(values: object) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in float_tensors(values)]


def _same(shard: Shard, data: Data, ours: Tensor | None, whole: Tensor) -> bool:
    """Rows that are neither the nodes', the edges' nor the same everywhere cannot be compared."""
    if ours is None:
        return False
    if ours.shape != whole.shape:
        sizes = {(shard.num_nodes, data.num_nodes): shard.n_id}
        sizes[shard.num_edges, data.num_edges] = shard.e_id
        if (index := sizes.get(ours.shape[:1] + whole.shape[:1])) is None:  # type: ignore[arg-type]
            return True
        whole = whole[index]
    return ours.shape == whole.shape and ours.allclose(whole, _TOLERANCE, _TOLERANCE, True)


def _require(agrees: bool, place: str) -> None:
    if group.all_reduce_any(not agrees):
        raise HalographError(
            f"On shards, the model first differs from plain PyG in {place}. Look there for a "
            "reduction over nodes, such as x.mean(0), or for a degree counted from edge_index: "
            "either sees one worker's part of the graph."
        )
