import pytest
import torch
import torch.nn.functional as F
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric.data import Data

import halograph as hg
from halograph.cluster.worker import current_worker
from halograph.spread.layout import Layout
from halograph.spread.rules.look_ups import look_up
from halograph.spread.tensor import Spread

NODES, EDGES = 9, 23


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def layouts(seed):
    torch.manual_seed(seed)
    nodes = random_layout(NODES, seed)
    return nodes, random_layout(EDGES, seed + 1, nodes)


def indexed(x, dim, index):
    if isinstance(index, Spread):
        return look_up(x, dim, index)
    return x[(slice(None),) * dim + (index,)]


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_look_ups_equal_plain_torch(run, workers):
    def job():
        for seed in range(4):
            nodes, edges = layouts(seed)
            ids = spread(torch.randint(NODES, (EDGES,)), edges)
            pairs = spread(torch.randint(-NODES, NODES, (2, EDGES)), edges, 1)
            each = spread(torch.randint(NODES, (EDGES, 2)), edges)
            wide = ids.like(ids.local[:, None].expand(-1, 3))
            for place in (spread, lambda x, *_: x.detach().to(hg.device()).requires_grad_()):
                x, deep = place(drawn(NODES, 3), nodes), place(drawn(2, NODES, 3), nodes, 1)
                assert_as_plain(lambda x, i: x.index_select(0, i), x, ids)
                assert_as_plain(lambda x, i: torch.index_select(x, -2, i), deep, ids)
                assert_as_plain(lambda x, i: indexed(x, 1, i), deep, pairs)
                assert_as_plain(torch.take, place(drawn(NODES), nodes), pairs)
                assert_as_plain(lambda x, i: F.embedding(i, x), x, each)
                assert_as_plain(lambda x, i: x.gather(0, i), x, each)
                assert_as_plain(lambda x, i, wide=wide: x.gather(0, like(i, wide)), x, wide)
            of_edges = spread(torch.randint(EDGES, (NODES,)), nodes)
            assert_as_plain(torch.take, spread(drawn(EDGES), edges), of_edges)
            assert_as_plain(torch.take, spread(torch.rand(NODES) < 0.5, nodes), ids)

    def like(given, original):
        """A copy of an index is no longer expanded."""
        return original if isinstance(given, Spread) else given

    run(job, workers=workers)


def test_an_id_out_of_range_raises_on_every_worker(run):
    def job():
        nodes, edges = layouts(0)
        for x in (spread(drawn(NODES, 2), nodes), drawn(NODES, 2).to(hg.device())):
            for wrong in (NODES, -1):
                ids = spread(torch.tensor([wrong] + [0] * (EDGES - 1)), edges)
                with pytest.raises(IndexError, match=f"index {wrong} is out of range"):
                    x.index_select(0, ids)

    run(job)


def test_a_foreign_row_travels_once_and_its_plan_is_kept_until_the_ids_change(run):
    def job():
        nodes, edges = layouts(0)
        whole, pairs = torch.randn(NODES, 1000), torch.randint(NODES, (2, EDGES))
        x, local = spread(whole, nodes), spread(pairs, edges, 1).local
        sent = current_worker().group.bytes_sent

        def bytes_of_a_look_up():
            before = sent.total()
            rows = x.index_select(0, Spread(local[0], edges))
            assert torch.equal(rows.local.cpu(), whole[local[0].cpu()])
            return int(hg.sum(torch.tensor(sent.total() - before)))

        for _ in range(2):
            foreign = set(local[0].tolist()) - set(nodes.index.tolist())
            rows = 4000 * int(hg.sum(torch.tensor(len(foreign))))
            assert bytes_of_a_look_up() > rows == bytes_of_a_look_up()
            if hg.rank() == 1:
                local[0] = (local[0] + 1) % NODES

    run(job)


def test_closed_edges_need_no_other_worker(run):
    def job():
        nodes, _ = layouts(0)
        edges = Layout(nodes.count, NODES, lambda: nodes.index, nodes=nodes)
        edges.is_closed = True
        x = spread(torch.arange(NODES), nodes)
        if hg.rank() == 0:
            ids = Spread(nodes.index.flip(0), edges)
            rows = x.index_select(0, ids)
            assert torch.equal(x.index_add(0, ids, rows).local, 2 * nodes.index)
            foreign = min(set(range(NODES)) - set(nodes.index.tolist()))
            with pytest.raises(hg.HalographError, match="another worker's part"):
                x.index_select(0, ids.like(torch.full_like(ids.local, foreign)))

    run(job)


def test_the_halo_of_the_features_is_kept_until_they_change(run):
    def job():
        torch.manual_seed(0)
        whole = Data(torch.randn(30, 1000), torch.randint(30, (2, 90)))
        data, sent = hg.distribute(whole), current_worker().group.bytes_sent
        for _ in range(2):
            data.x[data.edge_index[0]]
            before = sent.total()
            rows = data.x[data.edge_index[0]]
            assert sent.total() == before
            assert torch.equal(plain(rows).cpu(), whole.x[whole.edge_index[0]])
            data.x += 1
            whole.x += 1

    run(job)
