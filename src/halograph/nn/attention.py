"""Layers that attend to their neighbours: GATConv, GATv2Conv and TransformerConv."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GATConv
from torch_geometric.utils import add_self_loops, remove_self_loops

from halograph.kernels import tall
from halograph.kernels.attention import WIDEST_HEAD, Operands, Options, attention
from halograph.kernels.csr import Csr
from halograph.kernels.dense import project_each, project_sum
from halograph.kernels.take import take
from halograph.nn.linear import apply_linear, weight_of
from halograph.nn.passes import current_pass
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges

_LEAST_SCORES = 16  # The narrowest weight that `tall` multiplies.


def gat_fits(conv: Any, inputs: dict[str, Any]) -> bool:
    return (
        isinstance(inputs["x"], Tensor)
        and inputs.get("return_attention_weights") is None
        and conv.aggr in ("add", "sum")
        and conv.out_channels <= WIDEST_HEAD
    )


def gatv2_fits(conv: Any, inputs: dict[str, Any]) -> bool:
    return gat_fits(conv, inputs) and (inputs.get("edge_attr") is None or conv.lin_edge is not None)


def transformer_fits(conv: Any, inputs: dict[str, Any]) -> bool:
    return gat_fits(conv, inputs) and (inputs.get("edge_attr") is None) == (conv.lin_edge is None)


def gat(
    conv: Any, x: Tensor, edge_index: ShardEdges, edge_attr: Tensor | None = None, **_: Any
) -> Tensor:
    halo, targets_of = edge_index.adjacency.halo, edge_index.adjacency.targets_of
    weight = weight_of(conv.lin_src if conv.lin is None else conv.lin, x)
    target_weight = weight_of(conv.lin_dst, x) if conv.lin is None else weight
    # A score is linear in x, so it needs no pass over the projected rows.
    scoring = torch.cat([_fold(conv.att_dst, target_weight), _fold(conv.att_src, weight)])
    if tall.suits(x, len(weight)):  # Too narrow a weight would send both products to torch.
        scoring = F.pad(scoring, (0, 0, 0, max(0, _LEAST_SCORES - len(scoring))))
    value, scores = project_each(x, [weight, scoring])
    query, key, _unused = scores.split([conv.heads, conv.heads, len(scoring) - 2 * conv.heads], 1)
    bias = None
    if edge_attr is not None and conv.lin_edge is not None:
        edge_attr = _edge_features(conv, edge_index.adjacency, edge_attr, conv.add_self_loops)
        bias = edge_attr @ _fold(conv.att_edge, weight_of(conv.lin_edge, edge_attr)).t()
    ones = x.new_ones(1, conv.heads)
    operands = Operands(targets_of(query), halo.extend(key), halo.extend(value), ones, bias)
    return _with_residual(conv, x, edge_index, operands)


def gatv2(
    conv: Any, x: Tensor, edge_index: ShardEdges, edge_attr: Tensor | None = None, **_: Any
) -> Tensor:
    left = apply_linear(conv.lin_l, x)
    targets_of = edge_index.adjacency.targets_of
    right = targets_of(left) if conv.share_weights else apply_linear(conv.lin_r, targets_of(x))
    left = edge_index.adjacency.halo.extend(left)
    operands = Operands(right, left, left, conv.att.flatten(1))
    operands = _with_features(conv, edge_index, operands, edge_attr, conv.add_self_loops)
    return _with_residual(conv, x, edge_index, operands)


def transformer(
    conv: Any, x: Tensor, edge_index: ShardEdges, edge_attr: Tensor | None = None, **_: Any
) -> Tensor:
    extend, target = edge_index.adjacency.halo.extend, edge_index.adjacency.targets_of(x)
    query = apply_linear(conv.lin_query, target) / math.sqrt(conv.out_channels)
    key, value = (extend(apply_linear(lin, x)) for lin in (conv.lin_key, conv.lin_value))
    operands = _with_features(conv, edge_index, Operands(query, key, value), edge_attr, loops=False)
    out = _attend(conv, edge_index, operands, loops=False)
    if not conv.root_weight:
        return out
    root = apply_linear(conv.lin_skip, target)
    if conv.lin_beta is None:
        return out.add_(root)
    gate = conv.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
    return torch.lerp(out, root, gate)


def _edge_features(conv: Any, adjacency: Adjacency, edge_attr: Tensor, loops: bool) -> Tensor:
    """[entries, features], with those of the new loops filled in."""
    edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
    if not loops:
        return edge_attr
    others, nodes = remove_self_loops(adjacency.halo.edge_index, edge_attr), len(adjacency.nodes)
    _, edge_attr = add_self_loops(*others, fill_value=conv.fill_value, num_nodes=nodes)
    return take(edge_attr, _looped(adjacency).order)


def _with_features(
    conv: Any, edges: ShardEdges, operands: Operands, edge_attr: Tensor | None, loops: bool
) -> Operands:
    if edge_attr is None:
        return operands
    features = _edge_features(conv, edges.adjacency, edge_attr, loops)
    conv.lin_edge(features[:0])  # Fills in a lazy weight, or refuses a wrong width or type.
    return operands._replace(features=features, projection=conv.lin_edge.weight.t())


def _with_residual(conv: Any, x: Tensor, edges: ShardEdges, operands: Operands) -> Tensor:
    out = _attend(conv, edges, operands, conv.add_self_loops, conv.bias)
    if conv.res is None:
        return out
    return out.add_(project_sum([edges.adjacency.targets_of(x)], [weight_of(conv.res, x)], None))


def _attend(
    conv: Any, edges: ShardEdges, operands: Operands, loops: bool, bias: Tensor | None = None
) -> Tensor:
    """[nodes, heads x channels], or the heads' mean, plus `bias`."""
    adjacency, current = edges.adjacency, current_pass()
    assert current is not None
    slope = getattr(conv, "negative_slope", 0.0)
    options = Options(conv.heads, slope, additive=isinstance(conv, GATConv))
    if conv.training and conv.dropout:
        ids = _ids_with_loops(adjacency) if loops else adjacency.edges.index
        options = options._replace(ids=ids, key=current.next_key(), p=conv.dropout)
    csr = _looped(adjacency).csr if loops else adjacency.halo.csr
    if edges.targets is not None:
        csr, operands, options = _into_targets(edges, loops, csr, operands, options)
    if conv.concat or conv.heads == 1:
        return attention(csr, operands, options, bias)
    out = attention(csr, operands, options).unflatten(1, (conv.heads, -1)).mean(1)
    return out if bias is None else out.add_(bias)


def _into_targets(
    edges: ShardEdges, loops: bool, csr: Csr, operands: Operands, options: Options
) -> tuple[Csr, Operands, Options]:
    """Without the entries of the rows that nobody reads."""
    kept, targets = edges.adjacency.kept, edges.targets
    assert targets is not None

    def entries() -> Tensor:
        return targets.repeat_interleave(csr.indptr.diff()).nonzero().flatten()

    def rows() -> Csr:
        mask, lengths = targets.cpu().numpy(), csr.indptr.diff().cpu().numpy()
        indptr = np.concatenate([[0], np.cumsum(lengths * mask)])
        columns = csr.columns.cpu().numpy()[np.repeat(mask, lengths)]
        return Csr(indptr, columns, csr.shape[1], csr.device)

    def of(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return take(tensor, kept.get(("attended entries", loops), [targets], entries))

    fewer = kept.get(("attended", loops), [targets], rows)
    operands = operands._replace(bias=of(operands.bias), features=of(operands.features))
    return fewer, operands, options._replace(ids=of(options.ids))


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
        indptr = adjacency.indptr - np.searchsorted(loops, adjacency.indptr)
        others, nodes = np.delete(csr.columns.cpu().numpy(), loops), np.arange(len(indptr))
        columns = np.insert(others, indptr[1:], nodes[:-1])
        return _Looped(Csr(indptr + nodes, columns, csr.shape[1], csr.device), indptr[1:])

    return adjacency.kept.get("looped", [], make)


def _ids_with_loops(adjacency: Adjacency) -> Tensor:
    def make() -> Tensor:
        is_other = torch.ones_like(adjacency.edges.index, dtype=torch.bool)
        is_other[adjacency.loops[1]] = False
        loop_ids = adjacency.nodes.index + adjacency.edges.total
        return torch.cat([adjacency.edges.index[is_other], loop_ids])[_looped(adjacency).order]

    return adjacency.kept.get("looped ids", [], make)
