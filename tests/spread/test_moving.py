"""Nodes that move beneath a script."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from spreading import plain
from torch_geometric.data import Data
from torch_geometric.nn import EdgeConv, GCNConv, SAGEConv

import halograph as hg
from halograph.cluster import group
from halograph.runtime.context import current_runtime
from halograph.sharded.balancer import Balancer
from halograph.spread import moving

NODES, EDGES = 30, 90


def small_graph():
    return Data(
        torch.rand(NODES, 3).double(),
        torch.randint(NODES, (2, EDGES)),
        y=torch.randint(2, (NODES,)),
        edge_weight=torch.rand(EDGES).double(),
        train_mask=torch.rand(NODES) < 0.5,
    )


def move(graph, seed):
    """With every other seed, the last worker gets no nodes."""
    owner = np.random.default_rng(seed).integers(3 - seed % 2, size=NODES).astype(np.int16)
    return graph.move_to(owner, 0.0)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(3, 4, cached=True), SAGEConv(4, 4)
        self.third = EdgeConv(torch.nn.Linear(8, 2))

    def forward(self, x, edge_index, weight, extra):
        x = self.first(x, edge_index, weight).tanh() + extra
        return self.third(self.second(x, edge_index), edge_index)


def script(data, model, after_forward):
    """It keeps tensors of every kind across its steps."""
    x, edge_index = data.x, data.edge_index
    computed, labels = (x * 2).sum(1, keepdim=True), data.y[data.train_mask]
    base = x.clone()
    view, learnt = base[:, :1], torch.nn.Parameter(torch.zeros_like(computed))
    optimizers = [torch.optim.Adam(each, 0.1) for each in (model.parameters(), [learnt])]
    for step in range(7):
        out = model(x, edge_index, data.edge_weight, computed + view + learnt)
        after_forward(step)
        F.cross_entropy(out[data.train_mask], labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        base.mul_(0.5)
    return {"out": out, "learnt": learnt, "view": view, "computed": computed}


@pytest.mark.device
def test_a_script_gives_the_same_while_its_nodes_move(run):
    def job():
        data, model = small_graph(), Net().double()
        expected = script(data, copy.deepcopy(model), lambda step: None)
        data = hg.distribute(data)
        graph, first = data.x.rows.graph, data.edge_index.adjacency

        def after_forward(step):  # Even between a forward and a backward pass.
            assert step not in (1, 2, 4) or move(graph, step)

        got = script(data, hg.parallelize(model), after_forward)
        torch.testing.assert_close({k: plain(v).cpu() for k, v in got.items()}, expected)
        assert graph._steps == 7
        assert {value.rows for _, value in data.items()} == {*graph.nodes, *graph.edges}
        assert got["computed"].rows is graph.nodes[0] is not got["view"].rows
        assert data.edge_index.adjacency.features is data.x.local
        assert not {"plan", "halo"} & vars(first).keys()

    run(job)


def test_a_stores_rows_follow_with_their_changes(run, tmp_path):
    torch.manual_seed(0)
    data = small_graph()
    hg.build(tmp_path / "store", data)

    def job():
        distributed = hg.distribute(tmp_path / "store")
        graph, old = distributed.x.rows.graph, weakref.ref(distributed.edge_index.adjacency)
        distributed.x.mul_(2)
        assert move(graph, 0)
        gc.collect()
        assert old() is None
        assert distributed.x.rows is graph.nodes[0]
        assert "local" not in vars(distributed.edge_weight)
        torch.testing.assert_close(plain(distributed.x), 2 * data.x)
        torch.testing.assert_close(plain(distributed.edge_weight), data.edge_weight)
        sources = distributed.edge_index[0]
        assert not move(graph, 1)
        sources.zero_()
        assert not plain(distributed.edge_index)[0].any()

    run(job)


def test_a_slow_worker_hands_nodes_over_unasked(run):
    def job():
        ring = torch.arange(3000)
        data = hg.distribute(Data(torch.rand(3000, 3), torch.stack([ring, ring.roll(1)])))
        data.x = data.x * 2
        conv = hg.parallelize(GCNConv(3, 2))
        optimizer, before = torch.optim.SGD(conv.parameters(), 0.1), data.x.rows.count

        def measure(_):
            assert current_runtime().timeline.totals()["forward", "pass"].any()
            return group.all_gather([1e-3 * data.x.rows.current.count * (1 + 2 * hg.rank())])[0]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Balancer, "measure", measure)
            patch.setattr(moving, "ASKING_SECONDS", 0)
            for _ in range(20):
                conv(data.x, data.edge_index).sum().backward()
                optimizer.step()
        counts = group.all_gather([data.x.rows.count / before])[0]
        assert counts[0] > 1.2 > 0.8 > counts[2]
        assert data.edge_index.adjacency.features is data.x.local

    run(job)
