import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from reference import assert_equal, awkward_graph

import halograph as hg
from halograph.cluster import group
from halograph.sharded import parquet

pytestmark = pytest.mark.device

DATA = awkward_graph()
IDS = [f"node {i * 7 % 60}" for i in range(60)]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("shard") / "store", DATA, ids=IDS)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_shard_holds_its_nodes_and_the_edges_into_them(run, graph, workers):
    def check():
        shard = hg.Shard(graph)
        n_id, e_id = shard.n_id.cpu(), shard.e_id.cpu()
        assert_equal(shard.x, DATA.x[n_id])
        assert_equal(shard.gather(shard.y), DATA.y)
        assert_equal(shard.edge_weight, DATA.edge_weight[e_id])
        assert_equal(shard.edge_attr, DATA.edge_attr[e_id])
        assert_equal(shard.n_id[shard.edge_index[1]], DATA.edge_index[1, e_id])
        owned = shard.edge_index[0] < shard.num_nodes
        assert_equal(shard.n_id[shard.edge_index[0, owned]], DATA.edge_index[0, e_id[owned.cpu()]])
        return group.all_gather_json(e_id.tolist())

    edges = run(check, workers=workers)
    assert sorted(e for own in edges for e in own) == list(range(DATA.num_edges))
    assert max(map(len, edges)) < 1.6 * DATA.num_edges / workers


def test_the_drawn_split_is_the_same_on_any_workers_and_skips_unlabelled_nodes(run, tmp_path):
    graph = hg.build(tmp_path / "store", DATA, y=DATA.y.masked_fill(torch.arange(60) < 10, -1))

    def masks():
        shard = hg.Shard(graph)
        own = torch.stack([shard.train_mask, shard.val_mask, shard.test_mask], 1)
        return shard.gather(own).cpu()

    alone = run(masks, workers=1)
    assert torch.equal(run(masks, workers=3), alone)
    assert alone.sum(0).tolist() == [30, 10, 10]
    assert alone.sum(1).tolist() == [0] * 10 + [1] * 50
    assert not torch.equal(hg.launch(masks, seed=1), alone)


@pytest.mark.parametrize("workers", [1, 3])
def test_rows_fetches_any_nodes_and_returns_their_gradients(run, graph, workers):
    def check():
        shard = hg.Shard(graph)
        wanted = [torch.tensor([[59, 2], [2, 31]]), torch.tensor([], dtype=int), torch.arange(9)]
        z = shard.x.clone().requires_grad_()
        rows = shard.rows(z, wanted[hg.rank()])
        assert_equal(rows, DATA.x[wanted[hg.rank()]])
        hg.sum(rows.square()).backward()
        x = DATA.x.clone().requires_grad_()
        sum(x[n_id].square().sum() for n_id in wanted[:workers]).backward()
        assert_equal(shard.gather(z.grad), x.grad)

    run(check, workers=workers)


def test_mean_weighs_workers_of_five_one_and_no_rows(run):
    def check():
        values = torch.arange(6.0, dtype=torch.float64, device=hg.device())
        own = values.split([5, 1, 0])[hg.rank()]
        assert hg.mean(own).item() == 2.5
        assert hg.mean(own > 3).item() == pytest.approx(1 / 3)
        assert hg.sum(own > 3).item() == 2

    run(check)


def test_write_keys_rows_by_the_users_ids_in_slices(run, graph, tmp_path):
    def write():
        shard = hg.Shard(graph)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parquet, "SLICE_BYTES", 400)
            shard.write(tmp_path / "out.parquet", x=shard.x, y=shard.y, train=shard.y == 1)
        assert (tmp_path / "out.parquet").exists()

    run(write)
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table == {
        "id": IDS,
        "x": DATA.x.tolist(),
        "y": DATA.y.tolist(),
        "train": (DATA.y == 1).tolist(),
    }
    assert pq.ParquetFile(tmp_path / "out.parquet").num_row_groups > 5
    assert [path.name for path in tmp_path.iterdir()] == ["out.parquet"]


def test_changing_x_leaves_the_store_alone(graph):
    hg.Shard(graph).x.zero_()
    assert hg.Shard(graph).x.abs().sum() > 0


@pytest.mark.parametrize("array", ["source", "indptr"])
def test_a_damaged_index_never_reaches_a_kernel(tmp_path, array):
    hg.build(tmp_path / "store", DATA)
    np.load(tmp_path / f"store/edges.0.{array}.npy", mmap_mode="r+")[9] = -2000
    with pytest.raises(hg.HalographError, match=f"damaged.*{array}"):
        hg.Shard(hg.open(tmp_path / "store")).edge_index.tolist()


def test_workers_must_open_the_same_graph(run, graph, tmp_path):
    other = hg.build(tmp_path / "other", np.array([[0], [1]]))

    def check():
        with pytest.raises(hg.HalographError, match="Workers 0 and 2 have different graphs"):
            hg.Shard(other if hg.rank() == 2 else graph)

    run(check)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda shard: hg.Shard("path"), "hg.open"),
        (lambda shard: shard.gather(torch.ones(3)), "this worker's 60 rows"),
        (lambda shard: shard.rows(shard.x, [60]), "from 0 to 59"),
        (lambda shard: shard.rows(shard.x, [-1]), "from 0 to 59"),
        (lambda shard: hg.mean(shard.x.mean()), 'reduction="none"'),
        (lambda shard: shard.write("/no/such/folder/a.parquet", x=shard.x), "Cannot write"),
    ],
)
def test_bad_input_is_named(graph, use, message):
    with pytest.raises(hg.HalographError, match=message):
        use(hg.Shard(graph))
