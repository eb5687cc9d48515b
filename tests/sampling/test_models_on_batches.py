"""Users' models on batches, against plain PyG."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from own_layers import Forces
from reference import assert_equal, awkward_graph
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import degree

import halograph as hg

pytestmark = pytest.mark.device

DATA = awkward_graph()
DATA.edge_weight += 0.01
SEEDS = [4, 9, 9, 3, 59, 20, 21]  # With loops, twice, a hub, isolated.


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("batches") / "store", DATA)


class Two(torch.nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.first, self.second = layer(5, 7, **options), layer(7, 7, **options)

    def forward(self, x, edge_index, *edge_inputs):
        x = self.first(x, edge_index, *edge_inputs).tanh()
        return x + self.second(x, edge_index, *edge_inputs)


class Heads(Two):
    def forward(self, x, edge_index):
        x = self.first(x, edge_index)
        return self.second(x, edge_index) * self.second(x, edge_index)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(5, 5), Forces()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index), edge_index)


MODELS = {
    "gcn": (partial(Two, pyg.GCNConv), []),
    "weighted gcn": (partial(Two, pyg.GCNConv, improved=True), ["edge_weight"]),
    "gcn without loops": (partial(Two, pyg.GCNConv, add_self_loops=False), ["edge_weight"]),
    "max": (partial(Two, pyg.GraphConv, aggr="max"), ["edge_weight"]),
    "gat": (partial(Two, pyg.GATConv, edge_dim=3), ["edge_attr"]),
    "rgcn": (partial(Two, pyg.RGCNConv, num_relations=3), ["edge_type"]),
    "sg": (partial(pyg.SGConv, 5, 7, K=2), ["edge_weight"]),
    "appnp": (partial(pyg.APPNP, 2, 0.2), []),
    "heads": (partial(Heads, pyg.SAGEConv), []),
    "own": (Own, []),
}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_with_all_neighbours_a_batch_gives_the_whole_graphs_result(run, graph, name, workers):
    make, edge_inputs = MODELS[name]

    def check():
        plain = make().double()
        model = hg.parallelize(copy.deepcopy(plain))
        expected = plain(DATA.x, DATA.edge_index, *(DATA[name] for name in edge_inputs))
        # The second batch leaves two of three workers empty.
        loader = hg.NeighborLoader(graph, num_neighbors=[-1, -1], batch_size=6, input_nodes=SEEDS)
        for batch in loader:
            out = model(batch.x, batch.edge_index, *(batch[name] for name in edge_inputs))
            out, seeds = out[: batch.batch_size], batch.n_id[: batch.batch_size]
            assert_equal(out, expected[seeds.cpu()])
            if expected.requires_grad:
                hg.sum(out.sin()).backward()
        if expected.requires_grad:
            expected[SEEDS].sin().sum().backward()
        assert_equal(*([p.grad for p in m.parameters()] for m in (model, plain)))

    run(check, workers=workers)


def test_each_layer_runs_on_its_own_draws(graph):
    plain = Two(pyg.SAGEConv).double().to(hg.device())
    (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 3], batch_size=9, input_nodes=SEEDS)
    near, far = batch.edge_index.split(batch.num_sampled_edges, 1)
    x = plain.first(batch.x, far).tanh()
    out = hg.parallelize(copy.deepcopy(plain))(batch.x, batch.edge_index)
    assert_equal(out[:7], (x + plain.second(x, near))[:7])


@pytest.mark.parametrize("weighted", [False, True])
def test_gcn_on_drawn_neighbours_is_right_on_average(graph, weighted):
    torch.manual_seed(0)
    conv = hg.parallelize(pyg.GCNConv(5, 7).double())
    options = {"batch_size": 1, "input_nodes": [3] * 200, "weighted": weighted}
    x = DATA.x.clone().index_add(0, DATA.edge_index[0], DATA.edge_weight[:, None] * torch.ones(5))
    x, loader = x.to(hg.device()), hg.NeighborLoader(graph, num_neighbors=[20], **options)
    outs = torch.stack([conv(x[b.n_id], b.edge_index, b.edge_weight)[0] for b in loader])
    whole = DATA.clone().to(hg.device())
    errors = outs.mean(0) - conv(x, whole.edge_index, whole.edge_weight)[3]
    assert (errors.abs() < 4 * outs.std(0) / len(outs) ** 0.5).all()


def in_place(layers, x, edge_index):
    x = x.clone()
    for conv in layers:
        x += conv(x, edge_index)
    return x


@pytest.mark.parametrize("call", [in_place, "two models"])
@torch.no_grad()
def test_layers_take_their_turns_however_they_are_called(graph, call):
    layers = [pyg.SAGEConv(5, 5).double() for _ in range(2)]
    if call == "two models":
        layers = [pyg.GraphSAGE(5, 5, 1).double() for _ in range(2)]

        def call(models, x, edge_index):
            return models[1](models[0](x, edge_index).relu(), edge_index)

    expected = call(layers, DATA.x, DATA.edge_index)[SEEDS]
    (batch,) = hg.NeighborLoader(graph, num_neighbors=[-1, -1], batch_size=9, input_nodes=SEEDS)
    for _ in range(2):
        assert_equal(call([*map(hg.parallelize, layers)], batch.x, batch.edge_index)[:7], expected)


class Steps(Two):
    def forward(self, x, edge_index, step):
        x = F.pad(x, (0, 2))
        for conv in (self.second, self.second):
            x = step(x, conv(x, edge_index))
        return x


def test_rows_keep_their_depth_or_else_get_edges_that_suit_any(run, graph):
    @torch.no_grad()
    def outcomes():
        torch.manual_seed(0)
        model = hg.parallelize(Steps(pyg.SAGEConv).double())
        (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=9, input_nodes=SEEDS)
        untagged = torch.from_numpy(batch.x.cpu().numpy()).to(hg.device())
        inputs, outside = (batch.x, batch.edge_index), F.pad(batch.x, (0, 2))
        for _ in range(2):
            outside += model.second(outside, batch.edge_index)
        outs = [
            model(*inputs, torch.add),
            model(*inputs, torch.Tensor.add_),
            outside,
            model(untagged, batch.edge_index, torch.add),
            model(*inputs, lambda x, out: x + out.tril(7) + out.triu(8)),  # These gather.
        ]
        return [hg.sum(out[: batch.batch_size].sin()).item() for out in outs]

    added, in_place, outside, *_ = alone = run(outcomes, workers=1)
    assert_equal([in_place, outside], [added, added])
    assert_equal(run(outcomes, workers=3), alone)


def test_seeds_without_edges_come_back_in_order(tmp_path):
    graph = hg.build(tmp_path / "store", [[0], [1]], x=DATA.x)
    (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=3, input_nodes=[9, 9, 8])
    model = Two(pyg.GCNConv).double()
    expected = model(DATA.x[[9, 9, 8]], torch.zeros(2, 0).long())
    assert_equal(hg.parallelize(model)(batch.x, batch.edge_index), expected)


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GAT])
def test_one_seed_gives_one_loss_curve_and_a_model_that_runs_on_a_shard(run, graph, kind):
    def losses():
        model = hg.parallelize(kind(5, 7, 2, 7, dropout=0.3).double())
        optimizer, curve = torch.optim.Adam(model.parameters(), lr=0.05), []
        loader = hg.NeighborLoader(graph, num_neighbors=[3, 2], batch_size=29, shuffle=True)
        for batch in (*loader, *loader):
            optimizer.zero_grad()
            out, y = model(batch.x, batch.edge_index), batch.y
            loss = hg.mean(F.cross_entropy(out, y, reduction="none")[: batch.batch_size])
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        shard = hg.Shard(graph)
        return curve, shard.gather(model.eval()(shard.x, shard.edge_index)).detach().cpu()

    alone = run(losses, workers=1)
    for workers in (2, 3):
        assert_equal(run(losses, workers=workers), alone)


def test_appnp_drops_edges_of_a_batch(graph):
    (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=60)
    conv = hg.parallelize(pyg.APPNP(2, 0.2, dropout=0.5))
    assert not torch.allclose(
        conv(batch.x, batch.edge_index), conv.eval()(batch.x, batch.edge_index)
    )


class Centred(Two):
    """It takes its own seeds, and looks at all of the batch."""

    def forward(self, x, edge_index, batch_size):
        x = checkpoint(self.first, x, edge_index, use_reentrant=False)
        x = F.batch_norm(x - x.mean(0), None, None, training=True) * x.std()
        return checkpoint(self.second, x, edge_index, use_reentrant=False)[:batch_size]


@pytest.mark.parametrize("layer", [pyg.SAGEConv, pyg.TAGConv, partial(pyg.ChebConv, K=2)])
def test_norms_degrees_and_repeated_steps_are_the_same_on_any_workers(run, graph, layer):
    def outcome():
        torch.manual_seed(0)
        model = hg.parallelize(Centred(layer).double())
        loader = hg.NeighborLoader(graph, num_neighbors=[3, 2], batch_size=6, input_nodes=SEEDS)
        losses = [hg.sum(model(b.x, b.edge_index, b.batch_size).sin()) for b in loader]
        sum(losses).backward()
        return [x.detach().cpu() for x in (*losses, *(p.grad for p in model.parameters()))]

    assert_equal(run(outcome, workers=3), run(outcome, workers=1))


class Counting(Two):
    def forward(self, x, edge_index):
        return self.first(x, edge_index) * degree(edge_index[1], len(x))[:, None]


class Apply(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers).double()

    def forward(self, *arguments):
        return self.function(*self.layers, *arguments)


OVER_COPIES = [
    lambda x: x.sum(0),
    lambda x: x / len(x),
    lambda x: x / x.size(0),
    lambda x: x * x.size(0) ** -0.5,
    lambda x: x.T @ x,
    lambda x: x @ x.T,
    lambda x: x.softmax(0),
    lambda x: x[x[:, 0] > 0].mean(0),
    lambda x: F.mse_loss(x, x.sin()),
    lambda x: pyg.global_add_pool(x, (x[:, 0] > 0).long(), 2),
]


def trimming(first, second, x, edge_index, sizes):
    for conv, size in ((first, sizes[0] + sizes[1]), (second, sizes[0])):
        out = conv((x, x[:size]), edge_index)
        x = (out + x[: out.size(0)]).tanh()
    return x


@pytest.mark.parametrize("workers", [1, 3])
def test_layers_take_only_the_rows_that_they_need(run, graph, workers):
    def check():
        for layer in (pyg.SAGEConv, pyg.GATConv):  # Only the first has a kernel for pairs.
            torch.manual_seed(0)
            plain = Apply(trimming, layer(5, 5), layer(5, 5))
            model = hg.parallelize(copy.deepcopy(plain))
            expected = plain(DATA.x, DATA.edge_index, [60, 0])
            options = {"num_neighbors": [-1, -1], "batch_size": 6, "input_nodes": SEEDS}
            for batch in hg.NeighborLoader(graph, **options):
                out = model(batch.x, batch.edge_index, batch.num_sampled_nodes)
                assert_equal(out, expected[batch.n_id[: batch.batch_size].cpu()])
                hg.sum(out.sin()).backward()
            expected[SEEDS].sin().sum().backward()
            assert_equal(*([p.grad for p in m.parameters()] for m in (model, plain)))

    run(check, workers=workers)


def cleared(x, n):
    x = x.clone()
    x[:n, 0] = 0
    return x[:n]


BY_PLACES = [
    lambda x, n, _: cleared(x, n),
    lambda x, n, _: x.narrow(0, 0, n),
    lambda x, n, _: x[:n, None].view(n, 5) + torch.ones(n, 5, device=x.device),
    lambda x, n, _: x[:n] - x[:n].sum(0) / n,
    lambda x, _, places: x[places],
]


def test_places_in_a_model_are_each_workers_own(run, graph):
    def check():
        seeds = SEEDS[:6]  # Two for each worker, so that their slices are equal.
        (batch,) = hg.NeighborLoader(graph, num_neighbors=[-1], batch_size=6, input_nodes=seeds)
        places = torch.tensor([0, 1] if hg.rank() else [1, 0], device=hg.device())
        for code in BY_PLACES:
            out = hg.parallelize(Apply(code))(batch.x, batch.batch_size, places)
            assert_equal(hg.sum(out.sin()), code(DATA.x[seeds], 6, range(6)).sin().sum())
        for code in (lambda x, n: x[torch.arange(2)], lambda x, n: x.split([n, len(x) - n])):
            with pytest.raises(hg.HalographError, match=r"hg\.distribute"):
                hg.parallelize(Apply(code))(batch.x, batch.batch_size)
        ones = hg.parallelize(Apply(lambda x, n: x + torch.ones(n, 1, device=x.device)))
        shard = hg.Shard(graph)
        assert_equal(ones(shard.x, shard.num_nodes), shard.x + 1)

    run(check)


def test_graph_norm_and_rows_back_from_numpy_are_the_same_on_any_workers(run, graph):
    @torch.no_grad()
    def outcomes():
        torch.manual_seed(0)
        model = hg.parallelize(pyg.GraphSAGE(5, 5, 2, norm="graph").double())
        (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=9, input_nodes=SEEDS)
        normed, (first, second) = model(batch.x, batch.edge_index), model.convs
        back = torch.from_numpy(first(batch.x, batch.edge_index).cpu().numpy()).to(hg.device())
        outs = [
            normed,
            second(back, batch.edge_index),
            second(0 * batch.x + back, batch.edge_index),
        ]
        return [hg.sum(out[: batch.batch_size].sin()).item() for out in outs]

    _, alone, added = outcome = run(outcomes, workers=1)
    assert_equal(added, alone)
    assert_equal(run(outcomes, workers=3), outcome)


def test_what_cannot_be_exact_on_a_batch_says_so(run, graph):
    def check():
        (batch,) = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=60)
        inputs, gcn = (batch.x, batch.edge_index), hg.parallelize(Two(pyg.GCNConv).double())
        for layer in (pyg.SAGEConv, pyg.GCNConv, pyg.GATConv):
            with pytest.raises(hg.HalographError, match=r"through hg\.parallelize"):
                Two(layer).double().to(hg.device())(*inputs)
        with pytest.raises(hg.HalographError, match="separate edges for each layer"):
            hg.parallelize(Counting(pyg.SAGEConv).double())(*inputs)
        with pytest.raises(hg.HalographError, match=r"layer 3 of this model.* has 2 numbers"):
            hg.parallelize(pyg.GraphSAGE(5, 7, 3).double())(*inputs)
        with pytest.raises(hg.HalographError, match=r"batch\.edge_weight as it is"):
            gcn(*inputs, 2 * batch.edge_weight)
        with pytest.raises(hg.HalographError, match="as it is"):
            gcn(batch.x, batch.edge_index.clone())
        for code in OVER_COPIES:
            with pytest.raises(hg.HalographError, match=r"once for each worker.*hg\.distribute"):
                hg.parallelize(Apply(code))(batch.x)
        with pytest.raises(hg.HalographError, match="too few of this batch's nodes"):
            gcn(batch.x[: batch.batch_size], batch.edge_index)

    run(check, workers=2)


def test_collected_outputs_are_not_taken_for_the_whole_graphs(run, graph):
    def check():
        model = hg.parallelize(pyg.SAGEConv(5, 5).double())
        loader = hg.NeighborLoader(graph, num_neighbors=[-1], batch_size=20)
        x = torch.cat([model(b.x, b.edge_index)[: b.batch_size] for b in loader])
        with pytest.raises(hg.HalographError, match=r"hg\.distribute"):
            x[next(iter(loader)).n_id]
        with pytest.raises(hg.HalographError, match=r"hg\.distribute"):
            x.argmax(1) == DATA.y.to(hg.device())  # noqa: B015
        seeds = hg.parallelize(Apply(lambda x, size: x[:size]))
        with pytest.raises(hg.HalographError, match=r"hg\.distribute"):
            torch.cat([seeds(b.x, b.batch_size) for b in loader])[[3, 5]]

    run(check, workers=2)
