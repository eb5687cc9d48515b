"""The general route: any `MessagePassing` layer, with its own `message`, `aggregate` and `update`.

The layer sees this worker's rows, and edges whose sources are numbered over owned nodes and the
halo. Where PyG would gather `x_j` from `x`, it gathers from `x` with the halo's rows appended.
Only that gathering overlaps the transfer. `message` must get all edges in one call, since it may
normalise over them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_geometric import backend
from torch_geometric.nn import MessagePassing

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.nn.forward_pass import Method, current_pass
from halograph.nn.layers.table import LAYERS
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.source_rows import Sources, start_gather

# The methods through which a layer reaches its neighbours.
METHODS = ("propagate", "edge_updater", "_collect")


def run_forward(conv: MessagePassing, own: Method, /, *args: object, **kwargs: object) -> object:
    """The layer's own forward, on the current pass's edges."""
    current = current_pass()
    assert current is not None
    assert current.adjacency is not None
    adjacency = current.adjacency
    outer, numbers_read = current.general_edges, adjacency.numbers_read
    current.general_edges, segment_matmul = adjacency, backend.use_segment_matmul
    try:
        # With pyg-lib, RGCNConv would choose how many exchanges to make by this worker's sizes.
        backend.use_segment_matmul = False
        out = own(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if group.num_workers() > 1 and _index_beyond(len(adjacency.inputs), current.failed_on):
            raise cannot_reach(conv, "it indexes node rows by edge_index itself") from error
        raise
    finally:
        current.general_edges, backend.use_segment_matmul = outer, segment_matmul
    # These only add or drop loops and edges, which is exact unless they hand the numbers out.
    if type(conv) in LAYERS and isinstance(out, Tensor):
        adjacency.numbers_read = numbers_read
    return out


def _index_beyond(nodes: int, arguments: object) -> bool:
    """Whether a function got rows for so many nodes, and an index beyond them, as the halo's are.
    A GPU can be asked nothing after such an index."""
    tensors = [t for t in tree_leaves(arguments) if isinstance(t, Tensor) and t.is_cpu]
    is_beyond = any(t.dtype == torch.int64 and (t >= nodes).any() for t in tensors)
    return is_beyond and any(nodes in t.shape for t in tensors)


def cannot_reach(conv: MessagePassing, what: str) -> HalographError:
    return HalographError(
        f"{type(conv).__name__} cannot run on a shard: {what}. A layer reaches other workers' "
        "nodes only through the `_j` arguments of `message` and `edge_update`. Compute degrees "
        "and the like on the whole graph, and pass them in as node rows."
    )


def collect(
    conv: MessagePassing,
    adjacency: Adjacency,
    names: Collection[str],
    edge_index: object,
    size: list[int | None],
    given: dict[str, Any],
) -> dict[str, Any]:
    """In place of `MessagePassing._collect`."""
    nodes, halo = len(adjacency.nodes), adjacency.halo
    if isinstance(edge_index, ShardEdges):
        edge_index = halo.edge_index
    elif not isinstance(edge_index, Tensor) or edge_index.is_sparse or edge_index.dim() != 2:
        raise cannot_reach(conv, "it passes messages over something other than an edge_index")
    elif edge_index.numel() and int(edge_index[1].max()) >= nodes:
        raise cannot_reach(conv, "it sends messages to nodes that are not this worker's")

    if {"edge_index", "edge_index_j", "size_j"}.intersection(names):
        adjacency.numbers_read += 1

    pairs, travelling = {}, {}
    for name in sorted({name[:-2] for name in names if name.endswith(("_i", "_j"))} & set(given)):
        source, target = given[name] if isinstance(given[name], tuple | list) else [given[name]] * 2
        if f"{name}_j" not in names or not isinstance(source, Tensor):
            source = None
        elif source.size(conv.node_dim) != len(adjacency.inputs):
            raise cannot_reach(conv, f"its `{name}` has no row for each of this worker's nodes")
        elif _can_travel_meanwhile(conv, adjacency, source):
            travelling[f"{name}_j"], source = start_gather(halo.exchange, source), None
        else:
            source = _with_halo(conv, adjacency, source)
        pairs[name] = (source, target)
    size[:] = halo.csr.shape[1], nodes
    collected = MessagePassing._collect(conv, names, edge_index, size, given | pairs)
    if travelling:
        sources = (
            halo.sources if edge_index is halo.edge_index else Sources.of(edge_index[0], nodes)
        )
        collected |= {name: gather(sources) for name, gather in travelling.items()}
    # A method may take `x` itself beside `x_j`.
    return collected | {name: given[name] for name in pairs if name in names}


def _can_travel_meanwhile(conv: MessagePassing, adjacency: Adjacency, rows: Tensor) -> bool:
    """The halo of a shard's constant features is kept instead."""
    is_kept = rows is adjacency.features and not rows.requires_grad
    is_matrix = rows.dim() == 2 and conv.node_dim in (0, -2) and rows.is_floating_point()
    return adjacency.halo.crosses_workers and is_matrix and not is_kept


def _with_halo(conv: MessagePassing, adjacency: Adjacency, rows: Tensor) -> Tensor:
    dim, halo = conv.node_dim, adjacency.halo
    if rows is adjacency.features and group.num_workers() > 1:
        return adjacency.cache.get("halo", [rows], lambda: halo.extend(rows))
    return halo.extend(rows.movedim(dim, 0)).movedim(0, dim)
