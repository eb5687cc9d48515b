"""Batches of typed and timed graphs, against plain PyG and between numbers of workers."""

import copy
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from past import cut
from reference import assert_equal, awkward_graph
from spreading import plain
from torch_geometric.data import HeteroData
from torch_geometric.utils import trim_to_layer
from typed import LAST_TIME, random_hetero

import halograph as hg
from halograph.sharded.exchange import Exchange

DATA, TIMED = random_hetero(), random_hetero(timed=True)
for each in (DATA, TIMED):
    each["rates"].edge_attr = torch.arange(300.0).double().view(150, 2).sin()
SEEDS = torch.tensor([4, 9, 3, 9, 20, 9, 21])  # Batches of six leave workers without a seed.
TIMES = torch.tensor([7, 12, 12, 12, 0, 3, 19])
ASKED = {"input_nodes": ("user", SEEDS), "batch_size": 6}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    return hg.build(folder / "typed", DATA), hg.build(folder / "timed", TIMED)


def whole(value):
    return plain(value).cpu() if isinstance(value, torch.Tensor) else value


def gathered(batch):
    parts = [*batch.node_items(), *batch.edge_items()]
    return HeteroData({key: {k: whole(v) for k, v in part.items()} for key, part in parts})


def assert_is_part(batch, data):
    batch = gathered(batch)
    assert batch.metadata() == data.metadata()
    for key, part in [*batch.node_items(), *batch.edge_items()]:
        is_node = isinstance(key, str)
        ids = part.n_id if is_node else part.e_id
        assert sum(part.num_sampled_nodes if is_node else part.num_sampled_edges) == len(ids)
        for name in {"x", "y", "time", "edge_attr"} & set(data[key]):
            assert_equal(part[name], data[key][name][ids])
        if not is_node:
            ends = [batch[key[2 * end]].n_id[part.edge_index[end]] for end in (0, 1)]
            assert_equal(torch.stack(ends), data[key].edge_index[:, ids])
    return batch


class Sage(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = pyg.SAGEConv((-1, -1), 6), pyg.SAGEConv(6, 3, aggr="max")
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x, edge_index):
        return self.second(self.dropout(self.first(x, edge_index).tanh()), edge_index)


class Stack(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.convs = torch.nn.ModuleList([make(), make()])

    def forward(self, xs, edges):
        for conv in self.convs:
            xs = {name: x.tanh() for name, x in conv(xs, edges).items()}
        return xs


def mixed(dropout=0.0):
    kinds = [
        partial(pyg.GATConv, (-1, -1), 4, add_self_loops=False, dropout=dropout),
        partial(pyg.GraphConv, (-1, -1), 4),
        partial(pyg.GENConv, (-1, -1), 4, norm=None),  # It has no kernel.
    ]
    return pyg.HeteroConv({key: kinds[n % 3]() for n, key in enumerate(DATA.edge_types)}, "mean")


def models(dropout=0.0):
    torch.manual_seed(0)
    made = [
        pyg.to_hetero(Sage(dropout), DATA.metadata()),
        Stack(partial(mixed, dropout)),
        Stack(partial(pyg.HGTConv, -1, 4, DATA.metadata(), heads=2)),
    ]
    for model in made:
        model.double()(DATA.x_dict, DATA.edge_index_dict)
    return made


def outcome(model, outs):
    out = torch.cat(outs)
    out.sin().sum().backward()
    return [whole(out).detach(), *(whole(p.grad) for p in model.parameters())]


def on_batches(model, loader, name="user"):
    model = hg.parallelize(copy.deepcopy(model))
    outs = [model(b.x_dict, b.edge_index_dict)[name][: b[name].batch_size] for b in loader]
    return outcome(model, outs)


def on_graphs(model, graphs, seeds, name="user"):
    model = copy.deepcopy(model)
    pairs = zip(graphs, seeds, strict=True)
    return outcome(model, [model(g.x_dict, g.edge_index_dict)[name][s] for g, s in pairs])


@pytest.mark.device
@pytest.mark.parametrize(
    "workers", [*(pytest.param(n, marks=pytest.mark.in_ci) for n in (1, 2)), 3]
)
def test_with_all_neighbours_seeds_get_what_pyg_gives_on_the_whole_graph(run, graphs, workers):
    def check():
        untimed = hg.NeighborLoader(hg.distribute(DATA, strict=True), [-1, -1], **ASKED)
        timed = hg.NeighborLoader(graphs[1], [-1, -1], input_time=TIMES, **ASKED)
        for model in models():
            assert_equal(on_batches(model, untimed), on_graphs(model, [DATA], [SEEDS]))
            pasts = [cut(TIMED, time) for time in TIMES]
            assert_equal(on_batches(model, timed), on_graphs(model, pasts, SEEDS[:, None]))

    run(check, workers=workers)


def test_without_input_time_an_event_sees_only_what_came_before_it(graphs):
    model, orders = models()[0], torch.arange(8)
    pasts = [cut(TIMED, time, strict=True) for time in TIMED["order"].time[orders]]
    expected = on_graphs(model, pasts, orders[:, None], "order")
    for graph in (graphs[1], TIMED):
        loader = hg.NeighborLoader(graph, [-1, -1], input_nodes=("order", orders), batch_size=8)
        assert_equal(on_batches(model, loader, "order"), expected)
        (batch,) = loader
        assert_equal(batch["order"].seed_time, TIMED["order"].time[orders])
        assert batch["placed"].num_edges

        everything = hg.NeighborLoader(graph, [-1, -1], time_attr=None, **ASKED)
        assert_equal(on_batches(model, everything), on_graphs(model, [TIMED], [SEEDS]))


@pytest.mark.in_ci
@pytest.mark.device
def test_drawn_batches_are_true_parts_and_train_alike_on_any_number_of_workers(run, graphs):
    by_type = {key: [2, 1] for key in DATA.edge_types} | {("user", "follows", "user"): [0, 0]}

    def train():
        options = ASKED | {"shuffle": True}
        timed = partial(hg.NeighborLoader, input_time=TIMES, **options)
        loaders = [
            (hg.NeighborLoader(graphs[0], by_type, **options), DATA),
            (hg.NeighborLoader(hg.distribute(graphs[0]), [2, 2], **options), DATA),
            (timed(hg.distribute(graphs[1], strict=True), [2, 2]), TIMED),
            (timed(hg.distribute(TIMED), by_type, temporal_strategy="last"), TIMED),
        ]
        made, found = models(dropout=0.3), []
        for number, (loader, data) in enumerate(loaders):
            torch.manual_seed(number)
            batches = list(loader)
            found.append([assert_is_part(batch, data).to_dict() for batch in batches])
            found.append(on_batches(made[number % 2], batches))
        return found

    alone = run(train, workers=1)
    assert_equal(run(train, workers=3), alone)
    first = HeteroData(alone[0][0])
    assert_equal(first["user"].n_id[:6], SEEDS[first["user"].input_id])
    assert first["follows"].num_edges == 0
    degrees = DATA["rev_rates"].edge_index[1].bincount(minlength=40)[first["user"].n_id[:6]]
    assert_equal(first["rev_rates"].edge_index[1].bincount(minlength=6)[:6], degrees.clamp(max=2))


def test_a_timed_batch_has_each_seeds_own_latest_past(graphs):
    options = ASKED | {"input_time": TIMES, "temporal_strategy": "last", "batch_size": 7}
    for graph in (graphs[1], TIMED):
        (batch,) = hg.NeighborLoader(graph, [2, 3], transform=gathered, **options)
        users, orders, ratings = batch["user"], batch["order"], batch["rev_rates"]
        assert_equal(users.seed_time, TIMES)
        assert_equal(users.batch[:7], torch.arange(7))
        assert_equal(orders.age, (users.seed_time[orders.batch] - orders.time).float())
        assert orders.age.min() >= 0 < orders.age.max()
        for (source, _, target), ends in batch.edge_index_dict.items():
            assert_equal(batch[source].batch[ends[0]], batch[target].batch[ends[1]])
        for nodes in batch.node_stores:
            assert len((nodes.batch * 100 + nodes.n_id).unique()) == nodes.num_nodes
        for seed, (user, time) in enumerate(zip(SEEDS, TIMES, strict=True)):
            past = cut(TIMED, time)["rev_rates"]
            latest = past.time[past.edge_index[1] == user].sort().values[-2:]
            assert_equal(ratings.time[ratings.edge_index[1] == seed].sort().values, latest)


def test_undated_reverses_of_dated_edges_show_no_future(tmp_path):
    data = TIMED.clone()
    del data["rev_rates"].time
    load = partial(hg.NeighborLoader, num_neighbors=[-1], input_time=TIMES, **ASKED)
    expected = gathered(next(iter(load(TIMED)))).e_id_dict
    for graph in (data, hg.build(tmp_path / "store", data)):
        assert_equal(gathered(next(iter(load(graph)))).e_id_dict, expected)


def test_attention_on_a_relation_that_a_batch_lacks_leaves_the_gradients_of_pyg():
    batch = next(iter(hg.NeighborLoader(DATA, [1], **ASKED)))
    model, found = pyg.GATConv((5, 7), 2, add_self_loops=False, edge_dim=2).double(), []
    for conv, b in ((hg.parallelize(copy.deepcopy(model)), batch), (model, gathered(batch))):
        out = conv((b["user"].x, b["item"].x), b["rates"].edge_index, b["rates"].edge_attr)
        found.append(outcome(conv, [out]))
    assert model.att_edge.grad is None
    assert_equal(*found)


def test_changing_the_future_changes_no_bit_of_training():
    def outcome_on(data):
        options = ASKED | {"input_time": TIMES.clamp(max=12), "shuffle": True}
        model, loader = models(dropout=0.3)[1], hg.NeighborLoader(data, [2, 2], **options)
        return on_batches(model, loader)

    other = TIMED.clone()
    other["order"].x[other["order"].time > 12] += 1
    for key in ("rates", "rev_rates"):  # Later edges come first, which shifts all indices.
        edges = other[key]
        edges.edge_index = torch.cat([edges.edge_index.roll(1, 1)[:, :50], edges.edge_index], 1)
        edges.time = torch.cat([torch.full((50,), LAST_TIME), edges.time])
    del other["rates"].edge_attr
    assert_equal(*(hg.launch(outcome_on, data) for data in (other, TIMED)), tolerance=0)


def test_a_layer_makes_one_exchange_each_way_and_on_a_timed_batch_none(run, graphs):
    def count():
        model, counts = hg.parallelize(models()[2]), []
        for graph, times in zip(graphs, (None, TIMES), strict=True):
            batch = next(iter(hg.NeighborLoader(graph, [3, 3], input_time=times, **ASKED)))
            model(batch.x_dict, batch.edge_index_dict)  # It plans.
            with pytest.MonkeyPatch.context() as patch:
                calls, start = [], Exchange.start
                patch.setattr(Exchange, "start", lambda *a, c=calls, s=start: c.append(1) or s(*a))
                model(batch.x_dict, batch.edge_index_dict)["user"].sum().backward()
            counts.append(len(calls))
        return counts

    assert run(count, workers=3) == [3, 0]  # The features need no gradient.


@pytest.mark.device
@pytest.mark.parametrize("attribute", ["born", pytest.param("edge_born", marks=pytest.mark.in_ci)])
def test_a_plain_data_may_have_times_on_its_nodes_or_its_edges(run, attribute):
    data = awkward_graph()
    data.born = born = torch.arange(60) * 7 % 20 / 4
    data.edge_born = torch.arange(data.num_edges) * 3 % 20 / 4
    edge_time = born[data.edge_index].amax(0) if attribute == "born" else data.edge_born
    times, model = TIMES / 4, pyg.GCN(5, 7, 2).double()
    pasts = [data.edge_index[:, edge_time <= time] for time in times]
    outs = [model(data.x, past)[seed, None] for past, seed in zip(pasts, SEEDS, strict=True)]
    expected = outcome(model, outs)

    def check():
        loader = hg.NeighborLoader(
            hg.distribute(data), [-1, -1], SEEDS, times, time_attr=attribute, batch_size=6
        )
        own = hg.parallelize(copy.deepcopy(model))
        own.zero_grad()
        assert_equal(torch.cat([batch.seed_time for batch in loader]), times)
        outs = [own(batch.x, batch.edge_index)[: batch.batch_size] for batch in loader]
        assert_equal(outcome(own, outs), expected)

    run(check, workers=3)


def test_dates_may_be_datetime64_or_datetimes_and_ages_are_days(tmp_path):
    data, start = TIMED.clone(), np.datetime64("2024-01-01")
    for part in (data["order"], data["rates"], data["rev_rates"]):
        part.time = start + part.time.numpy()
    graph = hg.build(tmp_path / "dated", data)
    load = partial(hg.NeighborLoader, num_neighbors=[-1, -1], **ASKED | {"batch_size": 7})
    (expected,) = load(TIMED, input_time=TIMES, transform=gathered)
    zone = timezone(timedelta(hours=-9))
    moments = [datetime(2024, 1, 1 + day, tzinfo=UTC).astimezone(zone) for day in TIMES.tolist()]
    dates = start + TIMES.numpy()
    for source, times in ((graph, dates), (hg.distribute(graph), moments), (data, dates)):
        (batch,) = load(source, input_time=times, transform=gathered)
        assert_equal(batch.age_dict, expected.age_dict)
        assert batch["user"].seed_time.tolist() == dates.astype("M8[us]").astype(int).tolist()
    with pytest.raises(hg.HalographError, match="Pass it as datetime64"):
        load(graph, input_time=dates.astype("M8[s]").astype(int))


def test_seeds_are_a_name_a_mask_or_a_split_and_other_attributes_come_along(graphs):
    data, mask = random_hetero(featureless=["shop"]), DATA["user"].val_mask
    data["item"].name, data["user"].age = [f"item {n}" for n in range(25)], torch.arange(40)
    for graph, nodes in ((data, mask), (graphs[0], mask), (graphs[0], "valid")):
        (batch,) = hg.NeighborLoader(graph, [1], input_nodes=("user", nodes), batch_size=99)
        assert_equal(batch["user"].input_id, mask.nonzero().flatten())
        assert_equal(whole(batch["user"].n_id[: mask.sum()]), mask.nonzero().flatten())
    for graph in (graphs[0], data):
        (batch,) = hg.NeighborLoader(graph, [2, 2], input_nodes="item", batch_size=99)
        assert batch["item"].batch_size == 25
    assert batch["item"].name == data["item"].name
    assert batch["user"].age.tolist() == batch["user"].n_id.tolist()
    assert batch["shop"].num_nodes == 2
    assert batch.validate()
    assert_equal(gathered(batch.clone().to("cpu")).edge_index_dict, gathered(batch).edge_index_dict)


def test_trimming_to_each_layer_gives_the_seeds_the_same(run):
    def check():
        batch = next(iter(hg.NeighborLoader(DATA, [2, 2], **ASKED)))
        model = hg.parallelize(models()[1])
        xs, edges = batch.x_dict, batch.edge_index_dict
        sizes = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for layer, conv in enumerate(model.convs):
            xs, edges, _ = trim_to_layer(layer, *sizes, xs, edges)
            xs = {name: x.tanh() for name, x in conv(xs, edges).items()}
        expected = model(batch.x_dict, batch.edge_index_dict)
        assert_equal(whole(xs["user"][:6]), whole(expected["user"][:6]))

    run(check, workers=3)


def test_a_hetero_data_with_one_set_of_each_keeps_its_names():
    key = ("user", "follows", "user")
    data = DATA.node_type_subgraph(["user"])
    batch, _ = hg.NeighborLoader(data, {key: [2]}, disjoint=True, **ASKED)
    assert assert_is_part(batch, data)["user"].batch.unique().tolist() == [*range(6)]


@pytest.mark.in_ci
def test_a_sampler_machine_gives_the_batches_of_the_local_store(graphs, serve):
    options = ASKED | {"num_neighbors": [2, 2], "input_time": TIMES, "shuffle": True}
    remote = hg.NeighborLoader(samplers=[serve(graphs[1].path).address], **options)
    local = hg.NeighborLoader(graphs[1], **options)
    assert (remote.num_features, remote.num_classes) == (5, 3)
    assert_equal(*([gathered(batch).to_dict() for batch in each] for each in (remote, local)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_time": None}, "nodes of 'user' have none.*time_attr=None"),
        ({"input_time": TIMES[:3]}, "each of the 7 seeds"),
        ({"input_time": np.datetime64("2024-01-01")}, "times are numbers"),
        ({"input_time": torch.full((7,), torch.nan)}, "In input_time"),
        ({"time_attr": None}, "input_time needs a graph with times"),
        ({"time_attr": "tim"}, "time_attr='tim'"),
        ({"temporal_strategy": "latest"}, "'uniform' or 'last'"),
        ({"input_nodes": ("users", SEEDS)}, "Did you mean 'user'"),
        ({"input_nodes": SEEDS}, "must name one"),
        ({"input_nodes": ("shop", SEEDS)}, "from 0 to 1"),
        ({"num_neighbors": {("user", "rates", "item"): [1]}}, "lacks the edge type"),
    ],
)
def test_what_is_wrong_is_refused(graphs, options, message):
    for graph in (graphs[1], hg.distribute(graphs[1])):
        with pytest.raises(hg.HalographError, match=message):
            hg.NeighborLoader(graph, **ASKED | {"num_neighbors": [1], "input_time": 5} | options)


def test_links_of_a_typed_graph_are_refused(graphs):
    for graph in (graphs[0], DATA):
        with pytest.raises(hg.HalographError, match="one kind of node"):
            hg.LinkNeighborLoader(graph, num_neighbors=[1], batch_size=1)
