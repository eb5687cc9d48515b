"""`hg.distribute`."""

import copy
import os
import zlib
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData

from halograph.base.errors import HalographError
from halograph.cluster import group, job, machine
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers
from halograph.sharded.shard import LocalShard, labels_of
from halograph.splits.nodes import Split
from halograph.spread.edges import SpreadEdges
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.moving import MovingGraph
from halograph.spread.operands import local_rows
from halograph.spread.sparse import SpreadMatrix
from halograph.spread.stored import Stored
from halograph.spread.tensor import Spread
from halograph.store.format import Store
from halograph.store.graph import Graph


def distribute(data: Data | Graph | str | os.PathLike[str], *, strict: bool = False) -> Data:
    """Collective: a PyG `Data` whose node and edge tensors are spread over the workers.

    They have the whole graph's shape and your order, and each worker holds only its own rows, on
    its device. So the rest of a script stays as it is. Start it with `halograph launch`.

    Args:
        data: A `Data` that is the same on all workers, and is left unchanged. Or a store or its
            path, of which each worker reads only its part.
        strict: Whether an operation that must gather a whole tensor on every worker is an error.

    >>> from torch_geometric.data import Data
    >>> data = hg.distribute(Data(torch.eye(3), torch.tensor([[0, 1], [1, 2]])))
    >>> data.x.shape
    torch.Size([3, 3])
    """
    _refuse_separate_copies()
    if isinstance(data, str | os.PathLike):
        data = Graph(data)
    if isinstance(data, HeteroData):
        raise HalographError(
            "hg.distribute does not take a HeteroData yet. Pass data.to_homogeneous()."
        )
    if not isinstance(data, Data | Graph):
        raise HalographError(
            "hg.distribute takes a PyG Data, a Graph or a store's path, not "
            f"{type(data).__name__}. Of a data set, pass one graph, as in dataset[0]."
        )
    torch.compiler.set_stance("force_eager")  # The compiler would trace into rules and collectives.
    current_worker().has_distributed = True
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(data, Graph):
            return _of_store(data._store, Gathers(strict))
        return _of_data(data, Gathers(strict))


def _refuse_separate_copies() -> None:
    if not job.working() and (place := job.outside_place()) and place.num_workers > 1:
        raise HalographError(
            f"This process is one of {place.num_workers} that torchrun or srun has started, and "
            "each would train a copy of its own. Start the script as `torchrun ... -m halograph "
            "launch SCRIPT`, or as `srun halograph launch SCRIPT`."
        )


def _of_store(store: Store, gathers: Gathers) -> Data:
    graph = MovingGraph(store, gathers)
    edges = graph.edge_index()
    tensors: dict[str, Any] = {"x": None, "edge_index": edges}
    for name in ("x", "edge_attr", "y", "edge_weight", "edge_type"):
        is_of_edges = name.startswith("edge_")
        if (store.edges if is_of_edges else store.nodes)(name) is not None:
            rows = edges.rows if is_of_edges else edges.rows.nodes
            tensors[name] = Stored(name, graph.adjacency, rows)
    if store.nodes("y") is not None or store.nodes("split") is not None:
        labels = labels_of(store, graph.adjacency.own.rows, Split(group.seed()))
        for name in LocalShard.MASKS:
            tensors[name] = Spread(labels[name].to(group.device()), edges.rows.nodes)
    store.drop_pages()
    data = Data(**tensors, num_nodes=store.num_nodes if tensors["x"] is None else None)
    return _adopted(data, graph)


def _of_data(data: Data, gathers: Gathers) -> Data:
    num_nodes = int(data.num_nodes or 0)
    advice = "Load the same on all, and seed whatever draws random numbers, as the launch does."
    content = {name: _digest(value) for name, value in data.items()} | {"nodes": num_nodes}
    group.require_same("graphs", content, advice)
    given = data.edge_index
    if isinstance(given, SpreadEdges) and given.is_unchanged and _is_whole_graph(given, num_nodes):
        graph, edges = given.rows.nodes.current.graph, given
        assert isinstance(graph, MovingGraph)
        graph.gathers.strict |= gathers.strict
    else:
        graph = MovingGraph(machine.structure_of(_edges_in(data), num_nodes), gathers)
        edges = graph.edge_index()
    result, placed = copy.copy(data), {id(given): edges} if given is not None else {}
    for name, value in data.items():
        if id(value) not in placed:  # One tensor may have two names.
            placed[id(value)] = _placed(name, value, data.__cat_dim__(name, value), edges.rows)
        result[name] = placed[id(value)]
    return _adopted(result, graph)


def _is_whole_graph(edges: SpreadEdges, num_nodes: int) -> bool:
    return edges.rows.nodes.current.graph is not None and edges.rows.nodes.total == num_nodes


def _edges_in(data: Data) -> Tensor:
    """[2, edges], which say where the nodes should be."""
    if isinstance(edges := data.edge_index, Spread):
        return edges.whole("distribute", asked=True)
    if edges is not None:
        return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
    for name in ("adj_t", "adj"):
        if _is_matrix(matrix := getattr(data, name, None)):
            ends = matrix.to_sparse_coo()._indices()
            return ends.flip(0) if name == "adj_t" else ends
    return torch.empty((2, 0), dtype=torch.int64)


def _is_matrix(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or value.layout not in (torch.sparse_coo, torch.sparse_csr):
        return False
    return value.dim() == value.sparse_dim() == 2 and not value.requires_grad


def _placed(name: str, value: Any, axis: Any, edges: Layout) -> Any:
    """An attribute, spread if it has a row for each node or edge along `axis`."""
    if not isinstance(value, Tensor):
        has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        return tree_map_only(Tensor, _on_device, value) if has_tensors else value
    if "adj" in name and _is_matrix(value) and value._nnz() == edges.total:
        entries = value.to_sparse_coo()
        pairs, numbers = _spread(entries._indices(), edges, 1), _spread(entries._values(), edges, 0)
        is_coalesced = value.is_sparse_csr or value.is_coalesced()
        return SpreadMatrix(pairs, numbers, value.shape, value.layout, is_coalesced)
    # A trainable one stays itself: its rows would not see an optimizer's steps.
    if value.requires_grad or value.layout != torch.strided or value.is_nested:
        return _on_device(value)
    if not isinstance(axis, int) or not -value.dim() <= axis < value.dim():
        return _on_device(value)
    axis %= value.dim()
    # Where nodes and edges tie, either is right, and the name tells which is quicker.
    for rows in (edges, edges.nodes) if "edge" in name else (edges.nodes, edges):
        if value.size(axis) == rows.total:
            return _spread(value, rows.current, axis)
    return _on_device(value)


def _spread(value: Tensor, rows: Layout, axis: int) -> Spread:
    if isinstance(value, Spread):
        if value.rows is rows and value.device == group.device():
            return value
        return Spread(local_rows(value, rows, axis).to(group.device()).detach(), rows, axis)
    value = value.as_tensor() if isinstance(value, EdgeIndex | Index) else value
    shape = (*value.shape[:axis], rows.count, *value.shape[axis + 1 :])
    local = buffers.empty(shape, value.dtype, value.device)
    torch.index_select(value, axis, rows.index.to(value.device), out=local)
    return Spread(local.to(group.device()), rows, axis)


def _on_device(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.to(group.device())


def _adopted(data: Data, graph: MovingGraph) -> Data:
    for _, value in data.items():
        if isinstance(value, Spread):
            graph.note(value)
    if type(data.x) is Spread and data.x.rows is graph.nodes:
        graph.adjacency.features = data.x.local
    buffers.release()
    return data


def _digest(value: object) -> str:
    """Short, and the same on workers that have the same value."""
    if group.num_workers() == 1:
        return ""
    return ", ".join(map(_digest_of_leaf, tree_leaves(value)[:100]))


def _digest_of_leaf(value: object) -> str:
    if isinstance(value, Spread | SpreadMatrix):
        return f"spread {list(value.shape)}"
    if isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested:
        entries = value.detach().to_sparse_coo().coalesce()
        return _digest([entries.indices(), entries.values()])
    if isinstance(value, Tensor) and not value.is_nested:
        numbers = value.as_tensor() if isinstance(value, EdgeIndex | Index) else value
        flat = numbers.detach().cpu().contiguous().as_strided([value.numel()], [1])
        content = flat.view(torch.uint8).numpy().data if value.numel() else b""
        return f"{list(value.shape)} {value.dtype} with checksum {zlib.crc32(content):x}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{list(value.shape)} {value.dtype} with checksum {zlib.crc32(value.tobytes()):x}"
    return repr(value) if isinstance(value, int | float) else type(value).__name__
