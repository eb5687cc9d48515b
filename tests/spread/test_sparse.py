import copy
from functools import partial

import pytest
import torch
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, GraphConv, SAGEConv
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import spmm, to_torch_csr_tensor

import halograph as hg
from halograph.spread.other_edges import USES_BY_RULES

NODES, EDGES = 9, 40

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, device=hg.device(), requires_grad=True)


def graph(seed):
    """x, and the indices and values of entries, some of which repeat."""
    torch.manual_seed(seed)
    nodes = random_layout(NODES, seed)
    edges = random_layout(EDGES, seed + 1, nodes)
    indices = spread(torch.randint(NODES - 1, (2, EDGES)), edges, 1)
    return spread(drawn(NODES, 3), nodes), indices, spread(drawn(EDGES), edges)


def often(product, x):
    """The last ones run on the kernels."""
    return [product(x) for _ in range(USES_BY_RULES + 2)]


def products(x, indices, values):
    a = torch.sparse_coo_tensor(indices, values, (NODES, NODES))
    csr, coalesced = a.to_sparse_csr(), a.t().coalesce()
    return [
        often(lambda x: torch.sparse.mm(a, x), x),
        often(lambda x: a.t() @ x, x),
        often(lambda x: spmm(csr, x, "mean"), x),
        torch.sparse.mm(
            torch.sparse_coo_tensor(indices, values, (20, NODES), check_invariants=True), x
        ),
        coalesced.indices(),
        coalesced.values(),
        csr.crow_indices(),
        csr.col_indices(),
    ]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_matrix_of_spread_entries_equals_plain_torch(run, workers):
    def job():
        for seed in (2, 3):
            x, indices, values = graph(seed)
            assert_as_plain(products, x, indices, values)
        assert_as_plain(products, drawn(NODES, 2), indices, drawn(EDGES))
        assert_as_plain(products, x, indices, spread(plain(values).detach(), values.rows))

    run(job, workers=workers)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_plain_matrix_gathers_no_rows(run, workers):
    def job():
        x, indices, values = graph(0)
        indices, values = plain(indices), plain(values).detach().requires_grad_()
        assert_as_plain(products, x, indices, values)
        for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            a = torch.sparse_coo_tensor(indices, values.detach(), (NODES, NODES))
            a = a.to_sparse(layout=layout)
            assert_as_plain(lambda x, a=a: often(lambda x: a @ x, x), x)
            assert_as_plain(lambda x, a=a: a.mul_(2) @ x / a.to_dense().max(), x)
            assert_as_plain(lambda x, a=a: a @ x, spread(drawn(NODES), x.rows))

    run(job, workers=workers)


def test_other_functions_see_the_whole_matrix(run):
    def changed(x, indices, values):
        a = torch.sparse_coo_tensor(indices, values.detach().clone(), (NODES, NODES)).t()
        a.mul_(2)
        return a @ x

    def dense(x, indices, values):
        a = torch.sparse_coo_tensor(indices, values, (NODES, NODES + 1))
        return a.to_dense(), a.t().to_dense(), a.to_sparse_csr().t().detach().to_dense()

    def through_pyg(x, indices, values):
        return spmm(to_torch_csr_tensor(indices, values, NODES), x)

    def job():
        for function in (changed, dense, through_pyg):
            assert_as_plain(function, *graph(0), gathers=None)
        x, indices, values = graph(0)
        with pytest.raises(IndexError, match="index 7 is out of range"):
            torch.sparse_coo_tensor(indices, values, (7, NODES)) @ x

    run(job)


def test_layers_take_a_sparse_adjacency(run):
    def job():
        torch.manual_seed(0)
        edge_index = torch.randint(30, (2, 90)).unique(dim=1)
        whole = ToSparseTensor()(Data(torch.randn(30, 3), edge_index))
        data = hg.distribute(whole)
        for kind in (SAGEConv, GraphConv, partial(GCNConv, add_self_loops=False), GCNConv, GATConv):
            conv = kind(3, 2)
            twin = hg.parallelize(copy.deepcopy(conv).to(hg.device()))
            for _ in range(USES_BY_RULES + 1):
                got, expected = twin(data.x, data.adj_t), conv(whole.x, whole.adj_t)
                torch.testing.assert_close(plain(got).cpu(), expected)
            # The other two add loops, and so sort the entries.
            assert data.x.rows.gathers.count == 0 or kind in (GCNConv, GATConv)

    run(job)
