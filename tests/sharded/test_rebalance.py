import json
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph

import halograph as hg
from halograph.cluster import group
from halograph.cluster.communicator import Transfer
from halograph.models.forward import on_shard
from halograph.partition.costs import NODE_COST
from halograph.runs.settings import Settings
from halograph.runtime import clock
from halograph.runtime.context import current_runtime
from halograph.sharded import calibration, device_plan
from halograph.sharded.exchange import Exchange
from halograph.sharded.shard import LocalShard
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes

pytestmark = pytest.mark.device

DATA = awkward_graph()


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("rebalance") / "store", DATA)


def loss_curve(graph, move_every):
    """With dropout, batch norm, and trainable rows for both nodes and edges."""
    shard = hg.Shard(graph)
    model = hg.parallelize(pyg.GCN(5, 7, 3, 3, dropout=0.4, norm="batch_norm").double())
    shard["offset"] = offset = shard.scatter(torch.randn(60, 5).double()).requires_grad_()
    shard.edge_weight = weight = (shard.edge_weight + 1).requires_grad_()
    optimizer = torch.optim.Adam([*model.parameters(), offset, weight], lr=0.02)
    rng, losses = np.random.default_rng(0), []
    for epoch in range(1, 13):
        out = model(shard.x + shard["offset"], shard.edge_index, shard.edge_weight)
        mask = shard.train_mask
        loss = hg.mean(F.cross_entropy(out[mask], shard.y[mask], reduction="none"))
        loss.backward()
        if epoch % 2 == 0:  # Gradients add up over two epochs, and so across some moves.
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if move_every and epoch % move_every == 0:
            owners = hg.num_workers() - (epoch == 6)  # Once, a worker is left with nothing.
            assert shard.rebalance(placement=rng.integers(0, owners, 60))
    return losses, shard.version


def test_moving_nodes_leaves_the_loss_curve_as_it_is(run, graph):
    still, _ = run(loss_curve, graph, 0, workers=1)
    moving, moves = run(loss_curve, graph, 3, workers=3)
    assert moves == 4
    assert np.mean(still[-4:]) < np.mean(still[:4])
    assert moving == pytest.approx(still, abs=1e-9)


def test_a_move_carries_the_state_of_any_optimizer_whenever_it_was_made(run, graph):
    start = torch.randn(60, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    names = "Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adadelta ASGD SGD"
    options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "RMSprop": {"centered": True}}

    def make(tables):
        made = [getattr(torch.optim, k)([tables[k]], lr=0.1, **options.get(k, {})) for k in tables]
        made.append(torch.optim.Adagrad([tables["Adagrad"]], lr=0.3))  # Two hold one table.
        for scale, adagrad in ((1, made[0]), (5, made[-1])):  # As if read from a checkpoint.
            adagrad.state[tables["Adagrad"]]["sum"] += scale * tables["Adagrad"].detach() ** 2
        return made

    def descend(optimizers, loss):
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    def moving():
        own = hg.Shard(graph, placement=np.arange(60) % 3).scatter(start)
        tables = {name: own.clone().requires_grad_() for name in names.split()}
        optimizers = make(tables)
        if hg.rank() == 1:  # As one that the other workers have collected already.
            discarded = torch.optim.Adagrad([tables["Adam"]])
            discarded.cycle = discarded
            del discarded
        shard = hg.Shard(graph, placement=np.arange(60) % 3)
        for name, table in tables.items():
            shard[name] = table
        # The first move keeps each worker's count, so that state left behind would still fit.
        for placement in (np.arange(60) // 20, np.arange(60) % 2, np.arange(60) // 25):
            assert shard.rebalance(placement=placement)
            descend(optimizers, hg.sum(sum(t.sin().sum(1) for t in tables.values())))
        return {name: shard.gather(table.detach()).cpu() for name, table in tables.items()}

    tables = {name: start.clone().requires_grad_() for name in names.split()}
    optimizers = make(tables)
    for _ in range(3):
        descend(optimizers, sum(t.sin().sum() for t in tables.values()))
    for name, moved in run(moving).items():
        assert_equal(moved, tables[name].detach())


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_built_in_models_rebuild_all_that_they_keep(run, graph, name):
    def losses(move):
        sizes = {"in_channels": 5, "hidden_channels": 7, "out_channels": 3, "num_layers": 3}
        model = hg.parallelize(hg.NodeModel(name, **sizes, dropout=0.5).double())
        shard, found = LocalShard(graph._store), []
        step = training_step(model, shard, Classes(None), Settings())
        for epoch in range(6):
            found.append(step().item())
            if move and epoch % 2:
                shard.rebalance(placement=np.random.default_rng(epoch).integers(0, 3, 60))
        return found

    assert run(losses, True) == pytest.approx(run(losses, False, workers=1), abs=1e-9)


def test_a_frozen_parameter_keeps_its_identity_and_computed_rows_are_refused(run, graph):
    def check():
        shard = hg.Shard(graph)
        shard["table"] = table = torch.nn.Parameter(shard.x.clone(), requires_grad=False)
        shard.rebalance(placement=np.arange(60) % 3)
        assert shard["table"] is table
        assert_equal(table.data, shard.x)
        shard["double"] = table.requires_grad_() * 2
        with pytest.raises(hg.HalographError, match="`double` is computed from"):
            shard.rebalance(placement=np.arange(60) % 2)
        shard["double"] = shard.x if hg.rank() else shard.x.float()
        with pytest.raises(hg.HalographError, match="`double` cannot move"):
            shard.rebalance(placement=np.arange(60) % 2)

    run(check)


def test_waiting_for_a_slow_worker_is_not_counted_as_work(run, graph):
    ahead = [0]  # Worker 1's clock jumps in its forward pass, and worker 0's in each wait.

    class Slow(pyg.GCN):
        def forward(self, x, edge_index):
            ahead[0] += 1000 * (hg.rank() == 1)
            return super().forward(x, edge_index)

    def measure():
        shard, model = hg.Shard(graph), hg.parallelize(Slow(5, 7, 2).double())
        shard._local.balancer._sharing = shard._local.balancer._sharing._replace(
            oversubscribed=False
        )
        finish = Transfer._finish

        def late(transfer):
            ahead[0] += 1000 * (hg.rank() == 0)
            return finish(transfer)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(clock, "now", lambda _: time.perf_counter() + ahead[0])
            patch.setattr(Transfer, "watch", lambda transfer: transfer)
            patch.setattr(Transfer, "_finish", late)
            hg.mean(model(shard.x, shard.edge_index)).backward()
        return shard._local.balancer.measure()

    assert run(measure, workers=2) == pytest.approx([0, 1000], abs=100)


def test_rows_follow_their_nodes_and_old_edges_are_refused(run, graph):
    def check():
        shard = hg.Shard(graph, placement=np.arange(60) % 3 if hg.rank() == 0 else None)
        conv = hg.parallelize(pyg.GCNConv(5, 7).double())
        old_x, old_edges, before = shard.x, shard.edge_index, shard.placement
        shard["id"] = shard.n_id.clone()
        if hg.rank() == 1:
            shard.edge_weight.mul_(2)
        assert not shard.rebalance(placement=before)
        assert shard.rebalance(placement=(before + 1) % 3)
        assert (
            shard.n_id.sort().values.tolist()
            == np.flatnonzero(before == (hg.rank() - 1) % 3).tolist()
        )
        assert_equal(shard["id"], shard.n_id)
        assert_equal(shard.gather(shard.x), DATA.x)
        factor = 2 if hg.rank() == 2 else 1
        assert_equal(shard.edge_weight, factor * DATA.edge_weight[shard.e_id.cpu()])
        with pytest.raises(hg.HalographError, match="moved since"):
            conv(old_x, old_edges)
        assert_equal(conv(old_x, shard.edge_index), conv(shard.x, shard.edge_index))

    run(check)


@pytest.mark.parametrize(
    ("placement", "message"), [([0] * 59, r"shape \[59\]"), ([1] * 60, "names workers 1 to 1")]
)
def test_a_bad_placement_is_named(graph, placement, message):
    with pytest.raises(hg.HalographError, match=message):
        hg.Shard(graph, placement=placement)


def test_nodes_leave_a_slow_worker_and_come_back(run, tmp_path):
    """Times are simulated, so that the machine's own noise plays no part."""
    graph = hg.build(tmp_path / "store", awkward_graph(3000, 9000))

    def shares():
        shard, history = hg.Shard(graph), []
        for step in range(60):
            slowness = 2 if hg.rank() == 1 and 10 <= step < 35 else 1
            own = [(NODE_COST * shard.num_nodes + shard.num_edges) * slowness]
            shard._local.balancer.measure = lambda own=own: group.all_gather(own)[0]
            shard.rebalance()
            work = group.all_gather([NODE_COST * shard.num_nodes + shard.num_edges])[0]
            history.append(work[1] / work.sum())
        return history, shard.version

    history, moves = run(shares, workers=2)
    assert moves <= 3
    assert [history[i] for i in (9, 17, 42)] == pytest.approx([1 / 2, 1 / 3, 1 / 2], abs=0.015)


def test_calibrating_places_nodes_by_the_models_costs_and_changes_no_result(run, tmp_path):
    """Its times are simulated: an edge costs 40 times as much as a node."""
    rng = np.random.default_rng(0)
    target = (600 * rng.random(4000) ** 3).astype(int)
    edges = [(target + rng.integers(-9, 9, 4000)).clip(0, 599), target]
    graph = hg.build(
        tmp_path / "g", edges, x=rng.normal(size=(600, 5)), edge_weight=rng.random(4000)
    )

    def train():
        shard = hg.Shard(graph)
        model = hg.parallelize(pyg.GCN(-1, 7, 2, 3, dropout=0.4, norm="batch_norm").double())
        shard["offset"] = torch.ones_like(shard.x, requires_grad=True)

        def forward(model, shard):
            costs.append(shard.num_nodes + 40 * shard.num_edges)
            return model(shard.x + shard["offset"], shard.edge_index, shard.edge_weight)

        costs, before = [], shard.num_edges
        shard._local.balancer.measure = lambda: group.all_gather(costs[-1:])[0]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calibration, "LEAST_EDGES", 0)
            assert shard.calibrate(model, forward) == (hg.num_workers() > 1)
        hg.mean(out := forward(model, shard) ** 2).backward()
        results = [shard.gather(out), shard.gather(shard["offset"].grad)]
        results += [*model.buffers(), *(each.grad for each in model.parameters())]
        return [each.detach().cpu() for each in results], group.all_gather(
            [before, shard.num_edges]
        )

    (expected, _), (found, (before, after)) = run(train, workers=1), run(train, workers=3)
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert after.max() / after.mean() < 1.08 < 1.5 < before.max() / before.mean()


def test_calibrating_refuses_what_it_cannot_time_or_would_change(run, graph):
    def check():
        shard, model = hg.Shard(graph), hg.parallelize(pyg.GCN(5, 7, 2).double())
        head = hg.parallelize(torch.nn.Linear(7, 3).double())

        def forward(both, shard):
            return both[1](both[0](shard.x, shard.edge_index))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calibration, "LEAST_EDGES", 0)
            with pytest.raises(hg.HalographError, match="one tensor that has a gradient"):
                shard.calibrate(model, lambda model, shard: (shard.x, shard.x))
            with pytest.raises(hg.HalographError, match="parallelize"):
                shard.calibrate(pyg.GCN(5, 7, 2))
            with pytest.raises(hg.HalographError, match="outside the copy"):
                shard.calibrate(model, lambda model, shard: forward([model, head], shard))
            shard.calibrate(torch.nn.ModuleList([model, head]), forward)
        assert head.weight.grad is None
        hg.mean(forward([model, head], shard)).backward()
        assert head.bias.grad.tolist() == pytest.approx([1 / 3] * 3)

    run(check)


def test_the_profile_covers_both_passes_and_the_loss_and_leaves_out_the_rest(run, graph):
    def check():
        shard, model = hg.Shard(graph), hg.parallelize(pyg.GCN(5, 7, 2).double())
        assert not shard._local.balancer.measure().any()
        out = model(shard.x, shard.edge_index)
        assert (shard._local.balancer.measure() > 0).tolist() == [True] * 3
        out = model(shard.x, shard.edge_index)
        with current_runtime().timeline.recording() as spans:
            loss = hg.mean(out)
        assert (spans[0].phase, spans[0].kind) == ("between", "loss")
        shard._local.balancer.measure()
        loss.backward()
        assert (shard._local.balancer.measure() > 0).tolist() == [True] * 3
        shard.gather(shard.x)
        assert not shard._local.balancer.measure().any()

    run(check)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_constant_features_cross_once(run, graph, aggr):
    def widths_sent():
        shard, model = hg.Shard(graph), hg.parallelize(pyg.GraphSAGE(5, 7, 2, aggr=aggr).double())
        widths, steps, start = [], [], Exchange.start
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Exchange,
                "start",
                lambda self, rows, *a, **k: (
                    widths.extend(rows.shape[1:]) or start(self, rows, *a, **k)
                ),
            )
            for _ in range(3):
                hg.mean(model(shard.x, shard.edge_index)).backward()
                steps.append(widths.copy())
                widths.clear()
        return steps

    first, *later = run(widths_sent)
    assert 5 in first
    assert later == [[width for width in first if width != 5]] * 2
    assert aggr == "max" or first == [5, 7, 7]


def test_validating_between_steps_keeps_the_plans_of_both(graph, monkeypatch):
    sizes = {"in_channels": 5, "hidden_channels": 7, "out_channels": 1, "num_layers": 2}
    model = hg.parallelize(hg.NodeModel("gcn", **sizes, dropout=0).double())
    shard, planned, make_plan = LocalShard(graph._store), [], device_plan.make_plan
    monkeypatch.setattr(
        device_plan, "make_plan", lambda *args: planned.append(1) or make_plan(*args)
    )
    for mask in (shard.train_mask, shard.val_mask) * 3:
        on_shard(model, shard, mask)
    assert len(planned) == 3


def test_a_trace_shows_rows_leaving_before_the_local_work_in_both_passes(run, graph, tmp_path):
    def record():
        shard, conv = hg.Shard(graph), hg.parallelize(pyg.GCNConv(5, 3).double())
        hg.mean(conv(shard.x * 1, shard.edge_index)).backward()
        with hg.trace(tmp_path / "trace.json"):
            hg.mean(conv(shard.x * 1, shard.edge_index)).backward()

    run(record)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert lanes == ["worker 0", "worker 1", "worker 2"]
    product = ["make messages", "transfer", "sparse", "wait for rows", "sparse"]
    for worker in range(3):
        own = sorted((e for e in events if e["pid"] == worker and "ts" in e), key=lambda e: e["ts"])
        names = [event["name"] for event in own if event["name"] != "wait for workers"]
        assert names == ["trace", "forward", *product, "loss", "backward", *product]
