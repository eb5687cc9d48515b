"""Layers that attend to their neighbours: GATConv, GATv2Conv and TransformerConv."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from halograph.kernels.attention import WIDEST_HEAD, Operands, Options, attention
from halograph.kernels.csr import Csr
from halograph.kernels.dense import add_bias, project_each, project_sum
from halograph.nn.linear import weight_of
from halograph.nn.passes import current_pass
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges


def gat_fits(conv: Any, inputs: dict[str, Any]) -> bool:
    return (
        isinstance(inputs["x"], Tensor)
        and inputs.get("return_attention_weights") is None
        and conv.aggr in ("add", "sum")
        and conv.out_channels <= WIDEST_HEAD
    )


def fits_without_edge_features(conv: Any, inputs: dict[str, Any]) -> bool:
    """These layers add a whole vector for each edge, which the kernel has no place for."""
    return gat_fits(conv, inputs) and inputs.get("edge_attr") is None


def gat(
    conv: Any, x: Tensor, edge_index: ShardEdges, edge_attr: Tensor | None = None, **_: Any
) -> Tensor:
    halo = edge_index.adjacency.halo
    weight = weight_of(conv.lin_src if conv.lin is None else conv.lin, x)
    target_weight = weight_of(conv.lin_dst, x) if conv.lin is None else weight
    # A score is linear in x, so it needs no pass over the projected rows.
    scoring = torch.cat([_fold(conv.att_dst, target_weight), _fold(conv.att_src, weight)])
    value, scores = project_each(x, [weight, scoring])
    query, key = scores.chunk(2, dim=1)
    bias = None
    if edge_attr is not None and conv.lin_edge is not None:
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        if conv.add_self_loops:
            others = remove_self_loops(halo.edge_index, edge_attr)
            _, edge_attr = add_self_loops(*others, fill_value=conv.fill_value, num_nodes=len(x))
            edge_attr = edge_attr[_looped(edge_index.adjacency).order]
        bias = edge_attr @ _fold(conv.att_edge, weight_of(conv.lin_edge, edge_attr)).t()
    ones = x.new_ones(1, conv.heads)
    operands = Operands(query, halo.extend(key), halo.extend(value), ones, bias)
    return _finish(conv, x, _attend(conv, edge_index.adjacency, operands, conv.add_self_loops))


def gatv2(conv: Any, x: Tensor, edge_index: ShardEdges, **_: Any) -> Tensor:
    left = _linear(conv.lin_l, x)
    right = left if conv.share_weights else _linear(conv.lin_r, x)
    left = edge_index.adjacency.halo.extend(left)
    operands = Operands(right, left, left, conv.att.flatten(1))
    return _finish(conv, x, _attend(conv, edge_index.adjacency, operands, conv.add_self_loops))


def transformer(conv: Any, x: Tensor, edge_index: ShardEdges, **_: Any) -> Tensor:
    extend = edge_index.adjacency.halo.extend
    query = _linear(conv.lin_query, x) / math.sqrt(conv.out_channels)
    key, value = (extend(_linear(lin, x)) for lin in (conv.lin_key, conv.lin_value))
    out = _attend(conv, edge_index.adjacency, Operands(query, key, value), loops=False)
    if not conv.root_weight:
        return out.clone()  # The backward pass needs `out`, and the caller may change its own.
    root = _linear(conv.lin_skip, x)
    if conv.lin_beta is None:
        return out + root
    gate = conv.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
    return torch.lerp(out, root, gate)


def _attend(conv: Any, adjacency: Adjacency, operands: Operands, loops: bool) -> Tensor:
    """[nodes, heads x channels], or the heads' mean."""
    options, current = Options(conv.heads, getattr(conv, "negative_slope", 0.0)), current_pass()
    assert current is not None
    if conv.training and conv.dropout:
        ids = _ids_with_loops(adjacency) if loops else adjacency.edges.index
        options = options._replace(ids=ids, key=current.next_key(), p=conv.dropout)
    csr = _looped(adjacency).csr if loops else adjacency.halo.csr
    out = attention(csr, operands, options)
    return out if conv.concat or conv.heads == 1 else out.unflatten(1, (conv.heads, -1)).mean(1)


def _finish(conv: Any, x: Tensor, out: Tensor) -> Tensor:
    if conv.res is not None:
        return project_sum([x], [weight_of(conv.res, x)], conv.bias).add_(out)
    return out.clone() if conv.bias is None else add_bias(out, conv.bias)


def _linear(lin: Any, x: Tensor) -> Tensor:
    return project_sum([x], [weight_of(lin, x)], lin.bias)


def _fold(att: Tensor, weight: Tensor) -> Tensor:
    """[heads, inputs]: what scores a row as `att` [1, heads, c] scores its projection."""
    return (att[0, :, :, None] * weight.unflatten(0, att.shape[1:])).sum(1)


class _Looped(NamedTuple):
    """The edges without their self-loops, and with one new loop for each node."""

    csr: Csr
    places: np.ndarray  # [nodes]: where each loop goes among the other edges.

    @property
    def order(self) -> Tensor:
        """[entries]: each entry's place in a list of the other edges and then the new loops."""
        others = len(self.csr.columns) - len(self.places)
        order = np.insert(np.arange(others), self.places, others + np.arange(len(self.places)))
        return torch.from_numpy(order).to(self.csr.device)


def _looped(adjacency: Adjacency) -> _Looped:
    def make() -> _Looped:
        csr, loops = adjacency.halo.csr, adjacency.loops[1].cpu().numpy()
        indptr = adjacency.own.indptr - np.searchsorted(loops, adjacency.own.indptr)
        others, nodes = np.delete(csr.columns.cpu().numpy(), loops), np.arange(len(indptr))
        columns = np.insert(others, indptr[1:], nodes[:-1])
        return _Looped(Csr(indptr + nodes, columns, csr.shape[1], csr.device), indptr[1:])

    return adjacency.kept.get("looped", [], make)


def _ids_with_loops(adjacency: Adjacency) -> Tensor:
    def make() -> Tensor:
        is_other = torch.ones_like(adjacency.edges.index, dtype=torch.bool)
        is_other[adjacency.loops[1]] = False
        loop_ids = adjacency.nodes.index + adjacency.store.num_edges
        return torch.cat([adjacency.edges.index[is_other], loop_ids])[_looped(adjacency).order]

    return adjacency.kept.get("looped ids", [], make)
