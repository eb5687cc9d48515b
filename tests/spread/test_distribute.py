import socket
import weakref

import pytest
import torch
import torch_geometric.transforms as T
from spreading import plain
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.importing import build
from halograph.spread.sparse import SpreadMatrix
from halograph.spread.stored import stored_name
from halograph.spread.tensor import Spread


def graph(nodes=20, edges=50, **more):
    x, edge_index = torch.rand(nodes, 3, dtype=torch.float64), torch.randint(nodes, (2, edges))
    return Data(x, edge_index, **more)


def assert_same(distributed, data):
    assert sorted(distributed.keys()) == sorted(data.keys())
    assert (distributed.num_nodes, distributed.num_edges) == (data.num_nodes, data.num_edges)
    for name, value in data.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(plain(distributed[name]).cpu(), value)
        else:
            assert distributed[name] == value


def assert_convolves_alike(distributed, data, *names):
    conv = GCNConv(3, 2).to(data.x.dtype)
    expected = conv(data.x, data.edge_index, *(data[name] for name in names))
    inputs = [distributed[name] for name in ("x", "edge_index", *names)]
    torch.testing.assert_close(plain(hg.parallelize(conv)(*inputs)).cpu(), expected)


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_a_data_keeps_its_attributes(run, workers):
    def job():
        data = graph(
            masks=torch.rand(20, 4) < 0.5,
            half=torch.rand(20).bfloat16(),
            edge_weight=torch.rand(50, dtype=torch.float64),
            other_index=torch.randint(20, (2, 50)),
            train_idx=torch.tensor([3, 1]),
            edge_label_index=torch.randint(20, (2, 7)),
            scale=torch.tensor(2.0),
            names=list("abcdefghijklmnopqrst"),
            learnt=torch.rand(20, 2, requires_grad=True),
        )
        data.again = data.x
        before, distributed = data.clone(), hg.distribute(data)
        assert_same(distributed, before)
        assert str(distributed) == str(data)
        spread = {name for name, value in distributed.items() if isinstance(value, Spread)}
        assert spread == {"x", "again", "masks", "half", "edge_index", "edge_weight", "other_index"}
        assert distributed.again is distributed.x
        assert distributed.learnt is data.learnt
        assert distributed.train_idx.device == distributed.x.device == hg.device()
        assert distributed.edge_index.adjacency.features is distributed.x.local
        assert_convolves_alike(distributed, data, "edge_weight")
        assert_same(distributed.clone().to(hg.device()), data)
        assert distributed.clone().edge_index.adjacency is distributed.edge_index.adjacency
        assert hg.distribute(distributed).edge_index is distributed.edge_index
        both = T.Compose([T.NormalizeFeatures(), T.AddSelfLoops()])
        small = graph()
        assert_same(hg.distribute(both(hg.distribute(small))), both(small))
        distributed.x.zero_()
        assert_same(data, before)
        x = weakref.ref(data.x)
        del data
        assert x() is None

    run(job, workers=workers)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_odd_graphs_and_their_meeting(run):
    def job():
        for data in (graph(2, 1), graph(5, 0), graph(6, 6, edge_weight=torch.rand(6).double())):
            distributed = hg.distribute(data)
            assert_same(distributed, data)
            assert_convolves_alike(distributed, data, *{"edge_weight"} & set(data.keys()))
        data = graph()
        data.edge_index = EdgeIndex(data.edge_index, sparse_size=(20, 20))
        assert_convolves_alike(hg.distribute(data), data)
        data = Batch.from_data_list([graph(), graph()])
        assert_same(hg.distribute(data), data)
        points = Data(pos=torch.rand(5, 2))
        assert_same(hg.distribute(points), points)

        data, other = graph(), graph()
        conv = SAGEConv(3, 2).double()
        expected = conv(data.x + other.x, other.edge_index)
        one, two = hg.distribute(data), hg.distribute(other)
        torch.testing.assert_close(plain(conv(one.x + two.x, two.edge_index)), expected)

        data = Data(data.x, adj_t=to_torch_csr_tensor(data.edge_index, size=20).double())
        distributed = hg.distribute(data, strict=True).to(hg.device())
        assert distributed.num_edges == data.num_edges
        assert isinstance(distributed.adj_t, SpreadMatrix)
        out = conv(distributed.x, distributed.adj_t)
        torch.testing.assert_close(plain(out), conv(data.x, data.adj_t))

    run(job)


def test_each_machine_cuts_once_and_keeps_no_file(run, tmp_path):
    def job():
        calls, original = [], build.build
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "abb"[group.rank()])
            patch.setattr(build, "build", lambda *a, **k: calls.append(1) or original(*a, **k))
            patch.setattr(current_worker(), "scratch", tmp_path)
            data = graph()
            distributed = hg.distribute(data)
        assert group.all_gather_json(len(calls)) == [1, 1, 0]
        assert list(tmp_path.iterdir()) == []
        assert_convolves_alike(distributed, data)

    run(job)


def test_bad_input_is_refused(run, monkeypatch):
    def job():
        data = graph()
        data.x[7, 0] += hg.rank() == 2
        with pytest.raises(hg.HalographError, match=r"Workers 0 and 2 have different graphs \(x"):
            hg.distribute(data)
        with pytest.raises(hg.HalographError, match="names node 9"):
            hg.distribute(Data(torch.ones(3, 1), torch.tensor([[0], [9]])))

    run(job)
    for given, message in [([], "one graph"), ("no", "exist")]:
        with pytest.raises(hg.HalographError, match=message):
            hg.distribute(given)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(hg.HalographError, match="-m halograph launch"):
        hg.distribute(graph())


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_a_store_is_read_when_needed_and_lacks_its_held_out_edges(run, workers, tmp_path):
    torch.manual_seed(0)
    pairs = torch.combinations(torch.arange(12))[torch.randperm(66)[:40]].T
    split, edge_split = torch.arange(12) % 3, torch.arange(40) % 4 - 1
    arrays = {"x": torch.rand(12, 3), "y": torch.arange(12) % 2}
    weight, kept = torch.rand(40), edge_split <= 0
    path = tmp_path / "store"
    hg.build(path, pairs, **arrays, split=split, edge_weight=weight, edge_split=edge_split)
    masks = {f"{name}_mask": split == code for code, name in enumerate(["train", "val", "test"])}
    data = Data(edge_index=pairs[:, kept], edge_weight=weight[kept], **arrays, **masks)

    def job():
        distributed = hg.distribute(path).clone().to(hg.device())
        assert (distributed.num_nodes, distributed.num_features) == (12, 3)
        assert "x=[12, 3], edge_index=[2, 20]" in str(distributed)
        assert not any("local" in vars(distributed[name]) for name in ("x", "edge_weight"))
        assert_same(distributed, data)
        assert_convolves_alike(distributed, data, "edge_weight")
        adjacency = distributed.edge_index.adjacency
        assert adjacency.features is distributed.x.local
        assert stored_name(distributed.x, adjacency.store) == "x"
        distributed.x.mul_(2)
        assert stored_name(distributed.x, adjacency.store) is None

    run(job, workers=workers)


def test_a_compiled_step_runs_as_it_is(run):
    def job():
        data, conv = graph(), GCNConv(3, 2).double()
        expected = conv(data.x, data.edge_index).square().sum()
        data, conv = hg.distribute(data), hg.parallelize(conv)
        step = torch.compile(lambda: conv(data.x, data.edge_index).square().sum(), backend="eager")
        torch.testing.assert_close(step(), expected)

    run(job)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_loaders_own_process_is_refused_and_does_not_hang(run):
    def job():
        x = hg.distribute(graph()).x
        with pytest.raises(hg.HalographError, match="num_workers=0"):
            next(
                iter(torch.utils.data.DataLoader(x, num_workers=1, multiprocessing_context="fork"))
            )

    run(job)
