"""The loaders with a PyG `Data`, against plain PyG and between numbers of workers."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph
from spreading import plain
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit

import halograph as hg

DATA = awkward_graph()
DATA.edge_weight += 0.01
SEEDS = [4, 9, 3, 59, 20, 9, 21]  # With loops, twice, a hub, isolated.


def whole(value):
    return plain(value).cpu() if isinstance(value, torch.Tensor) else value


def gathered(batch):
    return Data(**{name: whole(value) for name, value in batch.items()})


def assert_is_part(batch, data):
    """Of the `data`, with each node but a repeated seed there once."""
    batch, data = gathered(batch), gathered(data)
    seeds = batch.num_sampled_nodes[0]
    assert len(batch.n_id.unique()) == len(batch.n_id[:seeds].unique()) + batch.num_nodes - seeds
    assert_equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    for name in set(data.keys()) - {"edge_index", "edge_label_index", "edge_label", "num_nodes"}:
        assert_equal(batch[name], data[name][batch.e_id if "edge" in name else batch.n_id])
    return batch


@pytest.mark.device
def test_batches_are_true_parts_and_the_same_on_any_number_of_workers(run):
    def batches():
        data = hg.distribute(DATA, strict=True)
        data.x, data.score = data.x * 2, torch.arange(60.0)
        del data.edge_type
        options = {"batch_size": 5, "shuffle": True, "num_workers": 2, "persistent_workers": True}
        triplets = NegativeSampling("triplet", 2, dst_weight=torch.arange(60.0) % 2)
        pairs = partial(hg.LinkNeighborLoader, data, [2, 1], data.edge_index[:, :7], **options)
        loaders = [
            hg.NeighborLoader(data, [3, 2, 1], SEEDS, **options),
            hg.NeighborLoader(data, [-1, 0], data.y == 1, weight_attr="edge_weight", **options),
            hg.NeighborLoader(DATA, num_neighbors=[2], input_nodes=torch.tensor([7])),
            pairs(neg_sampling_ratio=1.5),
            pairs(neg_sampling=triplets),
        ]
        torch.manual_seed(0)
        return [assert_is_part(b, each.data).to_dict() for each in loaders for b in each]

    alone = run(batches, workers=1)
    assert_equal(run(batches, workers=3), alone)
    first, triplets = alone[0], alone[-2]
    degree = DATA.edge_index[1].bincount(minlength=60)[first["n_id"]]
    most = torch.tensor([3, 2, 1, 0]).repeat_interleave(torch.tensor(first["num_sampled_nodes"]))
    assert_equal(first["edge_index"][1].bincount(minlength=len(most)), degree.minimum(most))
    assert_equal(first["n_id"][:5], torch.tensor(SEEDS)[first["input_id"]])
    ends = torch.stack([triplets["src_index"], triplets["dst_pos_index"]])
    assert_equal(triplets["n_id"][ends], DATA.edge_index[:, triplets["input_id"]])
    assert_equal(triplets["n_id"][triplets["dst_neg_index"]] % 2, torch.ones(5, 2).long())


def test_the_order_is_that_of_torchs_loader():
    mask, options = DATA.y > 0, {"batch_size": 7, "shuffle": True, "drop_last": True}
    loader = hg.NeighborLoader(DATA, [2], input_nodes=mask, **options)
    torch.manual_seed(0)
    got = [batch.input_id for _ in range(2) for batch in loader]
    torch.manual_seed(0)
    assert_equal(got, [i for _ in range(2) for i in DataLoader(mask.nonzero()[:, 0], **options)])
    assert len(got) == 2 * len(loader)
    assert isinstance(loader, hg.NeighborLoader)


def test_a_batch_is_a_data_like_any_other(run):
    def check():
        data = hg.distribute(DATA)
        data.name, data.position = [f"node {n}" for n in range(60)], np.arange(60)
        batch = hg.NeighborLoader(data, [2, 2])([5, 3]).to(hg.device())
        assert batch.name[:2] == ["node 5", "node 3"]
        assert batch.position.tolist() == batch.n_id.tolist()
        assert batch.validate()
        assert f"x=[{batch.num_nodes}, 5]" in repr(batch)
        for other in (batch.clone(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
            assert_equal(whole(other.edge_index), whole(batch.edge_index))
        conv = hg.parallelize(pyg.SAGEConv(5, 7).double())
        batch.edge_index[0] = 1
        expected = conv(whole(batch.x), whole(batch.edge_index))
        assert_equal(whole(conv(batch.x, batch.edge_index)), expected)

    run(check, workers=3)


def pooled(model, batch):
    out = model(batch.x, batch.edge_index)
    return out - out.sum(0) / batch.num_nodes


def trimmed(model, batch):
    sizes = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    return model(batch.x, batch.edge_index, **sizes)


def given(*names):
    return lambda model, batch: model(batch.x, batch.edge_index, *(batch[each] for each in names))


SAGE = partial(pyg.GraphSAGE, 5, 7)
ON_A_BATCH = {
    "more layers than hops": (partial(SAGE, 3, norm="batch", aggr="max"), given()),
    "fewer": (partial(SAGE, 1), pooled),
    "graph norm": (partial(pyg.GIN, 5, 7, 2, norm="graph"), given()),
    "trimmed": (partial(SAGE, 2), trimmed),
    "attention": (partial(pyg.GATConv, 5, 7, edge_dim=3), given("edge_attr")),
    "relations": (partial(pyg.RGCNConv, 5, 7, 3), given("edge_type")),
    "several steps and degrees": (partial(pyg.TAGConv, 5, 7), given("edge_weight")),
    "other weights": (
        partial(pyg.GCNConv, 5, 7),
        lambda model, b: model(b.x, b.edge_index, b.edge_weight.sigmoid()),
    ),
    "other edges": (
        partial(SAGE, 2),
        lambda model, b: model(b.x, b.edge_index[:, b.edge_type > 0].flip(0)),
    ),
    "a pair": (
        partial(pyg.SAGEConv, 5, 7),
        lambda model, b: model((b.x, b.x.sin()), b.edge_index),
    ),
}


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_a_model_gives_what_plain_pyg_gives_on_that_batch(run, workers):
    def outcome(model, call, batch):
        out = call(model, batch)
        out.sin().sum().backward()
        return [whole(x) for x in (out, *(p.grad for p in model.parameters()), *model.buffers())]

    def check():
        loader = hg.NeighborLoader(hg.distribute(DATA), [3, 2], SEEDS, batch_size=6)
        for batch in loader:  # The second leaves two of three workers without a seed.
            for name, (make, call) in ON_A_BATCH.items():
                model = make().double()
                expected = outcome(copy.deepcopy(model), call, gathered(batch))
                for prepare in (hg.parallelize, lambda model: model.to(hg.device())):
                    got = outcome(prepare(copy.deepcopy(model)), call, batch)
                    torch.testing.assert_close(got, expected, msg=f"{name}: {{}}".format)

    run(check, workers=workers)


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_what_is_collected_with_all_neighbours_is_the_whole_graphs(run, workers):
    def check():
        data = hg.distribute(DATA, strict=True)
        loader = hg.NeighborLoader(data, [-1, -1], batch_size=29)
        for layer in (pyg.GCN(5, 7, 2), pyg.SGConv(5, 7, 2), pyg.APPNP(2, 0.2)):
            expected = layer.double()(DATA.x, DATA.edge_index, DATA.edge_weight)
            model = hg.parallelize(layer)
            outs = [model(b.x, b.edge_index, b.edge_weight)[: b.batch_size] for b in loader]
            assert_equal(whole(torch.cat(outs) + data.x[:, :1]), expected + DATA.x[:, :1])

        one_hop = hg.NeighborLoader(copy.copy(data), num_neighbors=[-1], batch_size=29)
        for kind in (pyg.GCN, pyg.GAT):
            model = kind(5, 7, 3).double().eval()
            expected = model(DATA.x, DATA.edge_index)
            assert_equal(whole(hg.parallelize(model).inference(one_hop, hg.device())), expected)

    run(check, workers=workers)


def test_links_of_a_split_train_alike_on_any_number_of_workers(run):
    def curve():
        torch.manual_seed(0)
        graph = hg.distribute(Data(edge_index=DATA.edge_index, num_nodes=60))
        data, *_ = RandomLinkSplit(add_negative_train_samples=False)(graph)
        labels = (data.edge_label_index, data.edge_label)
        loader = hg.LinkNeighborLoader(data, [3, 2], *labels, neg_sampling="binary", batch_size=99)
        table = torch.nn.Embedding(60, 5).double()
        model = hg.parallelize(pyg.GAT(5, 7, 2, dropout=0.3, norm="batch").double())
        optimizer, losses = torch.optim.SGD([*table.parameters(), *model.parameters()], 0.1), []
        for batch in loader:
            own, count = assert_is_part(batch, data), len(batch.input_id)
            assert own.edge_label.tolist() == [1] * count + [0] * count
            positives = own.n_id[own.edge_label_index[:, :count]]
            assert_equal(positives, whole(data.edge_label_index)[:, own.input_id])
            optimizer.zero_grad()
            source, target = model(table(batch.n_id), batch.edge_index)[batch.edge_label_index]
            scores = (source * target).sum(1)
            loss = F.binary_cross_entropy_with_logits(scores, batch.edge_label.double())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, table.weight.detach()

    assert_equal(run(curve, workers=3), run(curve, workers=1))


@pytest.mark.device
def test_features_come_from_a_store_until_they_change(run, tmp_path):
    split = torch.arange(DATA.num_edges) % 5 // 3
    path = hg.build(tmp_path / "store", DATA, edge_split=split.numpy()).path

    def check():
        data = hg.distribute(path, strict=True)
        loader = hg.NeighborLoader(data, [2, 2], batch_size=30, transform=gathered)
        batches = list(loader)
        assert "local" not in vars(data.x) | vars(data.edge_attr) | vars(data.edge_index)
        for batch in batches:
            assert_is_part(batch, data)
        data.x[3] += 1
        for batch in loader:
            assert_is_part(batch, data)

    run(check, workers=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replace": True}, "cannot honour replace"),
        ({"subgraph_type": "induced"}, "cannot honour subgraph_type"),
        ({"directed": False}, "cannot honour directed"),
        ({"input_time": torch.zeros(60)}, "input_time needs a graph with times"),
        ({"time_attr": "time"}, "is no attribute"),
        ({"weight_attr": "x"}, "one number for each"),
        ({"input_nodes": [60]}, "from 0 to 59"),
        ({"input_nodes": [True, False]}, "a boolean for each node"),
        ({"input_nodes": "train"}, "takes a tensor"),
        ({"batch_size": None}, "batch_size must be"),
        ({"data": HeteroData()}, "takes a Data with an edge_index"),
        ({"weighted": True}, "'weighted' is none"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises((hg.HalographError, TypeError), match=message):
        hg.NeighborLoader(**{"data": DATA, "num_neighbors": [1]} | options)
