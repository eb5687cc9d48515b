"""Sums over neighbours, with what is constant kept from one pass to the next."""

from collections.abc import Callable, Hashable

import scipy.sparse
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr, sum_dtype
from halograph.kernels.ops.dense import compute_dtype, project_each, project_sum
from halograph.kernels.ops.maximum import maximum, spmm_max, variant_of
from halograph.kernels.ops.product import Terms
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.device_plan import LocalPlan
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.maximum import maximum_in_parts, partial_cost
from halograph.sharded.product import Product
from halograph.sharded.root_weight import product_with_root_weight, sums_and_targets

SUMS = ("add", "sum", "mean")
EXTREMES = ("max", "min")
_LEAST_SPARSE_WIDTH = 256
ENTRY_COST = 10  # Of a sparse product, in entries of a dense one, on a CPU.


class NeighbourSum:
    """A linear map over a shard's edges. `key` and `edge_weight` identify its `terms`."""

    def __init__(
        self,
        edges: ShardEdges,
        key: Hashable,
        edge_weight: Tensor | None,
        terms: Callable[[], Terms],
    ) -> None:
        self._edges, self._key, self._edge_weight, self.terms = edges, key, edge_weight, terms

    def __call__(self, x: Tensor) -> Tensor:
        """[nodes, width] to [nodes, width]. The result may be kept: do not change it in place."""
        if not self.is_constant(x):
            return self._product(self._edges.targets)(x)
        return self._edges.adjacency.cache.get(
            ("features", self._key), [self._edge_weight, x], lambda: self._product(None)(x)
        )

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, root_weight: Tensor | None = None
    ) -> Tensor:
        """self(x) @ weight.T + x @ root_weight.T + bias, summing at the narrower width."""
        weights = [weight] if root_weight is None else [weight, root_weight]
        if self._edges.adjacency.is_trimmed:  # There are far fewer sums than sources.
            if x.requires_grad and (product := self._product(None)).is_constant:
                both = sums_and_targets(product, x)
            else:
                both = self(x), self._edges.adjacency.targets_of(x)
            return project_sum(both[: len(weights)], weights, bias)
        narrows = self.is_constant(x) and weight.size(0) <= x.size(1)
        if narrows and (sparse := as_sparse(self._edges.adjacency, x)) is not None:
            projected, *root = (sparse(each.t()) for each in weights)
            product = self._product(self._edges.targets)
            return product(projected, add_to=root[0] if root else None, bias=bias)
        # In a tie the bias goes with the dense product, which gives its gradient for nothing.
        tied = x.size(1) == weight.size(0) and root_weight is None
        if self.is_constant(x) or tied or x.size(1) < weight.size(0):
            return project_sum([self(x), x][: len(weights)], weights, bias)
        product = self._product(self._edges.targets)
        if root_weight is not None and product.is_constant:
            return product_with_root_weight(product, x, weight, root_weight, bias)
        projected, *root = project_each(x, weights)
        return product(projected, add_to=root[0] if root else None, bias=bias)

    def is_constant(self, x: Tensor) -> bool:
        """Whether the sum over x is kept."""
        trainable = self._edge_weight is not None and self._edge_weight.requires_grad
        return x is self._edges.adjacency.features and not x.requires_grad and not trainable

    def _product(self, targets: Tensor | None) -> Product:
        adjacency = self._edges.adjacency
        return adjacency.cache.get(
            self._key,
            [self._edge_weight, targets],
            lambda: adjacency.product(self.terms(), targets),
        )


def plain_sum(edges: ShardEdges, aggr: str, x: Tensor, edge_weight: Tensor | None) -> NeighbourSum:
    """The sum or the mean of the weighted neighbours."""
    dtype, is_mean = sum_dtype(x.dtype), aggr == "mean"

    def terms() -> Terms:
        degree = edges.adjacency.in_degree.clamp(min=1).to(dtype)
        values = None if edge_weight is None else edge_weight.to(dtype)
        return Terms(values, row_scale=degree.reciprocal() if is_mean else None)

    return NeighbourSum(edges, ("plain", is_mean, dtype), edge_weight, terms)


def gcn_sum(
    edges: ShardEdges, x: Tensor, edge_weight: Tensor | None, *, improved: bool, self_loops: bool
) -> NeighbourSum:
    """The sum under PyG's `gcn_norm`, with the whole graph's degrees."""
    dtype = sum_dtype(x.dtype)
    return NeighbourSum(
        edges,
        ("gcn", _loop_weight(edge_weight, improved, self_loops), dtype),
        edge_weight,
        lambda: gcn_terms(edges.adjacency, edge_weight, improved, self_loops, dtype),
    )


def extreme(edges: ShardEdges, aggr: str, x: Tensor, edge_weight: Tensor | None) -> Tensor:
    """The maximum or the minimum of the weighted neighbours."""
    adjacency = edges.adjacency

    def compute() -> Tensor:
        out = _maximum(adjacency, x if aggr == "max" else -x, edge_weight)
        return out if aggr == "max" else -out

    is_features = x is adjacency.features
    return adjacency.cache.get(aggr, [edge_weight, x], compute) if is_features else compute()


def as_sparse(adjacency: Adjacency, x: Tensor) -> Product | None:
    """Collective: the product with a shard's constant features x, if they are mostly zeros, as
    bags of words are, so that it and a sum over the edges cost less than one dense product."""
    if isinstance(adjacency, Hop) or not may_be_sparse(x):
        return None

    def make() -> Product | None:
        own = [int(x.count_nonzero()) + adjacency.num_edges, x.numel()]
        entries, dense = group.all_gather(own).sum(1)
        return None if ENTRY_COST * entries > dense else sparse_product(x)

    return adjacency.cache.get("sparse features", [x], make)


def may_be_sparse(x: Tensor) -> bool:
    """Whether a sparse product could beat a dense one, by all but the numbers in x."""
    is_plain = x.is_cpu and compute_dtype(x) == x.dtype and x.itemsize >= 4
    return is_plain and x.size(1) >= _LEAST_SPARSE_WIDTH


def sparse_product(x: Tensor) -> Product:
    """right -> x @ right"""
    matrix = scipy.sparse.csr_array(x.numpy())
    csr = Csr(matrix.indptr, matrix.indices, x.size(1), x.device)
    return Product(LocalPlan(csr), Terms(torch.from_numpy(matrix.data)))


def _maximum(adjacency: Adjacency, x: Tensor, edge_weight: Tensor | None) -> Tensor:
    halo, cache, variant = adjacency.halo, adjacency.cache, variant_of(x, edge_weight)
    if not adjacency.runs_in_parts(variant, lambda: spmm_max.has_kernel(*variant)):
        return maximum(halo.csr, halo.extend(x), edge_weight)
    cost = partial_cost(x.dtype)
    parts = cache.get(("maximum", cost), [], lambda: halo.parts(halo.pattern, cost))
    if edge_weight is None:
        return maximum_in_parts(parts, x, None)
    values = cache.get(("values", cost), [edge_weight], lambda: parts.split_values(edge_weight))
    return maximum_in_parts(parts, x, values)


def _loop_weight(edge_weight: Tensor | None, improved: bool, self_loops: bool) -> float | None:
    """PyG gives an added loop its weight of two only when there are edge weights."""
    return (2.0 if improved and edge_weight is not None else 1.0) if self_loops else None


def gcn_terms(
    adjacency: Adjacency,
    edge_weight: Tensor | None,
    improved: bool,
    self_loops: bool,
    dtype: torch.dtype,
) -> Terms:
    fill = _loop_weight(edge_weight, improved, self_loops)
    if isinstance(adjacency, Hop):
        return adjacency.gcn_terms(edge_weight, fill, dtype)
    values = None if edge_weight is None else edge_weight.to(dtype)
    degree, diagonal = adjacency.in_degree.to(dtype), None
    if fill is not None:
        # Each node ends with one loop: its last given one, or else a new one of weight `fill`.
        nodes, loops = adjacency.loops
        diagonal = torch.full_like(degree, fill)
        if values is None:
            diagonal = diagonal - torch.bincount(nodes, minlength=len(degree))
        else:
            last = adjacency.cache.get("last loops", [], lambda: _last_of_each(nodes))
            given = values[loops]
            diagonal = diagonal.index_put((nodes[last],), given.detach()[last])
            # This adds zero. It gives the overwritten loops a gradient too, as PyG does.
            diagonal = diagonal.index_add(0, nodes, given - given.detach())
            values = values.index_fill(0, loops, 0)
    if values is not None:
        degree = torch.segment_reduce(values, "sum", lengths=adjacency.in_degree, unsafe=True)
    if diagonal is not None:
        degree = degree + diagonal
    isolated = degree == 0
    scale = degree.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)
    return Terms(values, scale, scale, None if diagonal is None else diagonal * scale * scale)


def _last_of_each(nodes: Tensor) -> Tensor:
    return nodes.diff(append=nodes.new_full((1,), -1)).nonzero().flatten()
