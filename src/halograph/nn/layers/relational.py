"""RGCNConv: one sum over neighbours for each type of edge, and one exchange for all of them."""

from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor
from torch_geometric.nn import RGCNConv

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.dense import project_each, project_sum
from halograph.kernels.ops.product import Terms
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.async_exchange import AsyncExchange, Parcel
from halograph.sharded.cut_edges import CutEdges
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.product import Product

# The last few relations' local sums run behind the exchange. Each keeps a matrix until then.
_HELD_BACK = 4


def fits(conv: RGCNConv, inputs: Mapping[str, object]) -> bool:
    return inputs.get("edge_type") is not None


def rgcn(conv: RGCNConv, x: Tensor, edge_index: ShardEdges, edge_type: Tensor) -> Tensor:
    adjacency = edge_index.adjacency
    variant = (conv.num_relations, conv.aggr == "mean", sum_dtype(x.dtype))
    products, cut = adjacency.cache.get(
        ("relations", variant), [edge_type], lambda: _products(adjacency, edge_type, *variant)
    )

    def with_relation(out: Tensor | None, relation: int, rows: Tensor) -> Tensor:
        """Adds its local edges. The first also brings the root and the bias."""
        if relation == 0 and conv.root is not None:
            out = project_sum([adjacency.targets_of(x)], [conv.root.t()], None)
        product, bias = products[relation], None if relation else conv.bias
        if not adjacency.is_trimmed:
            return product(rows, add_to=out, bias=bias)
        projected = project_sum([product(rows)], [weights[relation].t()], bias)
        return projected if out is None else out + projected

    weights, out, sent, held = _weights(conv), None, None, deque[tuple[int, Tensor]]()
    for relation, weight in enumerate(weights):
        # Projecting first keeps no sum per relation for the backward pass. But in a trimmed hop
        # the sums are far fewer than the sources.
        rows = x if adjacency.is_trimmed else project_each(x, [weight.t()])[0]
        held.append((relation, rows))
        if cut is not None:
            sent = cut.send[relation](rows, add_to=sent)
        del rows
        if cut is None or len(held) > _HELD_BACK:
            out = with_relation(out, *held.popleft())
    if cut is not None and sent is not None:
        transfer = AsyncExchange({"cut": Parcel(cut.exchange, sent)})
        while held:
            out = with_relation(out, *held.popleft())
        out = cut.remote(transfer.wait()["cut"], add_to=out)
    assert out is not None
    return out


def _weights(conv: RGCNConv) -> list[Tensor]:
    """[inputs, outputs] for each relation."""
    if conv.num_bases is not None:
        return list(torch.tensordot(conv.comp, conv.weight, dims=1))
    if conv.num_blocks is not None:
        return [torch.block_diag(*blocks) for blocks in conv.weight]
    return list(conv.weight)


def _products(
    adjacency: Adjacency, edge_type: Tensor, relations: int, is_mean: bool, dtype: torch.dtype
) -> tuple[list[Product], CutEdges | None]:
    """Each relation's product over its local edges, and the cut edges of all."""
    products, scales = [], []
    one = torch.ones(1, dtype=dtype, device=edge_type.device)
    for plan, degree in adjacency.plans_by_type(edge_type, relations):
        scale = degree.clamp(min=1).to(dtype).reciprocal() if is_mean else None
        products.append(Product(plan, Terms(row_scale=scale)))
        scales.append(one.expand(len(degree)) if scale is None else scale)
    return products, adjacency.cut_edges(edge_type, scales)
