"""RGCNConv: one sum over neighbours for each type of edge."""

from typing import Any

import torch
from torch import Tensor

from halograph.errors import HalographError
from halograph.kernels.csr import sum_dtype
from halograph.kernels.dense import project_each, project_sum
from halograph.kernels.product import Terms
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.product import Product


def rgcn(conv: Any, x: Tensor, edge_index: ShardEdges, edge_type: Tensor | None = None) -> Tensor:
    adjacency = edge_index.adjacency
    if edge_type is None or edge_type.shape != (adjacency.num_edges,):
        raise HalographError("RGCNConv needs a type for each edge. Pass shard.edge_type.")
    source, target = (x, x) if isinstance(x, Tensor) else x
    variant = (conv.num_relations, conv.aggr == "mean", sum_dtype(source.dtype))
    products = adjacency.kept.get(
        ("relations", variant), [edge_type], lambda: _products(adjacency, edge_type, *variant)
    )
    out = None
    if conv.root is not None:
        out = project_sum([adjacency.targets_of(target)], [conv.root.t()], None)
    # Projecting first keeps no sum per relation for the backward pass.
    for relation, (product, weight) in enumerate(zip(products, _weights(conv), strict=True)):
        bias = None if relation else conv.bias
        if adjacency.is_trimmed:  # Here the sums are far fewer than the sources.
            projected = project_sum([product(source)], [weight.t()], bias)
            out = projected if out is None else out + projected
        else:
            out = product(project_each(source, [weight.t()])[0], add_to=out, bias=bias)
    assert out is not None
    return out


def _weights(conv: Any) -> list[Tensor]:
    """[inputs, outputs] for each relation."""
    if conv.num_bases is not None:
        return list(torch.tensordot(conv.comp, conv.weight, dims=1))
    if conv.num_blocks is not None:
        return [torch.block_diag(*blocks) for blocks in conv.weight]
    return list(conv.weight)


def _products(
    adjacency: Adjacency, edge_type: Tensor, relations: int, is_mean: bool, dtype: torch.dtype
) -> list[Product]:
    products = []
    for routes, degree in adjacency.routes_by_type(edge_type, relations):
        scale = degree.clamp(min=1).to(dtype).reciprocal() if is_mean else None
        products.append(Product(routes, Terms(row_scale=scale)))
    return products
