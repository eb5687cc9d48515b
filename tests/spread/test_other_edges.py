import pytest
import torch
from spreading import plain, random_layout, spread

import halograph as hg
from halograph.kernels.ops.product import Terms
from halograph.spread.operands import local_rows
from halograph.spread.other_edges import USES_BY_RULES, adjacency_of

NODES, EDGES = 9, 40


def once_planned(edge_index, nodes):
    assert not any(adjacency_of(edge_index, nodes) is not None for _ in range(USES_BY_RULES))
    return adjacency_of(edge_index, nodes)


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_edges_that_last_get_an_adjacency(run, workers):
    def job():
        for seed in range(4):
            torch.manual_seed(seed)
            nodes = random_layout(NODES, seed)
            whole, x, weights = (
                torch.randint(NODES, (2, EDGES)),
                torch.randn(NODES, 2),
                torch.rand(EDGES),
            )
            given = spread(whole, random_layout(EDGES, 7, nodes), 1) if seed % 2 else whole
            edges = once_planned(given, nodes)
            assert adjacency_of(given, nodes) is edges is adjacency_of(edges, nodes)
            assert torch.equal(plain(edges).cpu(), whole)

            product = edges.adjacency.product(
                Terms(local_rows(weights.to(hg.device()), edges.rows))
            )
            sums = torch.zeros(NODES, 2).index_add(0, whole[1], x[whole[0]] * weights[:, None])
            torch.testing.assert_close(product(spread(x, nodes).local), spread(sums, nodes).local)
            sources = edges.adjacency.halo.extend(nodes.index)[edges.adjacency.halo.edge_index[0]]
            assert torch.equal(sources, edges.local[0])
            assert (
                hg.sum(torch.tensor(len(edges.adjacency.loops[0]))) == whole[0].eq(whole[1]).sum()
            )

    run(job, workers=workers)


def test_a_change_starts_the_count_again_and_a_move_does_not(run):
    def job():
        nodes, edge_index = random_layout(NODES), torch.randint(NODES - 1, (2, EDGES))
        once_planned(edge_index, nodes)
        edge_index += 1
        assert torch.equal(plain(once_planned(edge_index, nodes)).cpu(), edge_index)
        nodes.successor = random_layout(NODES, 1)
        assert adjacency_of(edge_index, nodes.current).rows.nodes is nodes.current
        assert once_planned(edge_index + 1, nodes) is None  # Not between these nodes.

    run(job)
