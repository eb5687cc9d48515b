"""A card's batches are the CPU's, wherever the graph lives."""

import numpy as np
import pytest
import torch
from gpu.batches import contents, on_cpu, with_room_for
from reference import awkward_graph

import halograph as hg
from halograph.homes.choice import Home
from halograph.sampling import on_device
from halograph.splits.nodes import Split

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card")]

DATA = awkward_graph()
HOMES = [Home.CARD, Home.CACHED, Home.FILES]
# Node 3 is a hub, 4 has two loops, and 59 has no edge.
LOADERS = {
    "shuffled": lambda graph: hg.NeighborLoader(
        graph, num_neighbors=[3, 2], batch_size=9, input_nodes=range(0, 60, 6), shuffle=True
    ),
    "many, all and repeats": lambda graph: hg.NeighborLoader(
        graph, num_neighbors=[33, -1], batch_size=6, input_nodes=[4, 59, 4, 3, 9, 9]
    ),
    "held out, barred and both ways": lambda graph: hg.LinkNeighborLoader._under(
        Split(1), True, graph=graph, num_neighbors=[4, 2], batch_size=150, shuffle=True
    ),
}
MORE_LOADERS = {
    "every node": lambda graph: hg.NeighborLoader(graph, num_neighbors=[32, 0, 1], batch_size=50),
    "given pairs": lambda graph: hg.LinkNeighborLoader(
        graph, num_neighbors=[-1, 40], batch_size=30, edges=DATA.edge_index[:, :31], negatives=2
    ),
    "scored": lambda graph: hg.LinkNeighborLoader(
        graph, num_neighbors=[2], batch_size=20, edges="test"
    ),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("batches") / "store", DATA).path


def assert_as_on_the_cpu(make, path, home, epochs=1):
    with on_cpu():
        loader = make(hg.open(path))
        expected = [contents(batch) for _ in range(epochs) for batch in loader]
    with with_room_for(home):
        loader = make(hg.open(path))
    found = [contents(batch) for _ in range(epochs) for batch in loader]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return loader


def homes_of(loader):
    resident = loader._sampler and loader._sampler.resident
    return {each.home for each in resident.homes.values()} if resident else {Home.FILES}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("home", HOMES, ids=lambda home: home.name)
@pytest.mark.parametrize(
    "loaders", [LOADERS, pytest.param(MORE_LOADERS, marks=pytest.mark.long)], ids=["few", "more"]
)
def test_batches_equal_the_cpus_bit_for_bit(run, path, loaders, home, workers):
    def check():
        for make in loaders.values():
            assert home in homes_of(assert_as_on_the_cpu(make, path, home))

    run(check, workers=workers)


def test_each_epoch_has_the_cpus_order_also_if_a_hop_reads_its_size(path, monkeypatch):
    monkeypatch.setattr(on_device, "_MOST_PADDED", 30)
    loader = assert_as_on_the_cpu(LOADERS["shuffled"], path, Home.CARD, epochs=2)
    assert not loader._draw(loader._step(0, 0), padded=True)[0].is_padded


def test_draws_by_weight_stay_with_the_host(path):
    def make(graph):
        return hg.NeighborLoader(graph, num_neighbors=[2], batch_size=60, weighted=True)

    assert homes_of(assert_as_on_the_cpu(make, path, Home.CARD)) == {Home.FILES}


def test_many_of_a_hubs_edges_are_the_cpus(tmp_path):
    degrees = [0, 129, 130, 131, 300]  # Around the fanout, which takes more than one window.
    edges = [np.concatenate([*map(np.arange, degrees)]), np.repeat(range(5), degrees)]
    path = hg.build(tmp_path / "store", np.array(edges)).path

    def make(graph):
        return hg.NeighborLoader(graph, num_neighbors=[130], batch_size=5, input_nodes=range(5))

    assert_as_on_the_cpu(make, path, Home.CARD)


def test_a_loader_can_leave_the_features_out(path):
    class WithoutFeatures(hg.NeighborLoader):
        _gathers = False

    def make(graph):
        return WithoutFeatures(graph, num_neighbors=[2], batch_size=60)

    (batch,) = assert_as_on_the_cpu(make, path, Home.CARD)
    assert batch.x is batch.y is None


def test_a_graph_without_edges_gives_its_seeds(tmp_path):
    path = hg.build(tmp_path / "store", np.empty((2, 0), int), x=np.eye(3)).path

    def make(graph):
        return hg.NeighborLoader(graph, num_neighbors=[2, -1], batch_size=2)

    assert_as_on_the_cpu(make, path, Home.CARD)


@pytest.mark.parametrize("home", [Home.CARD, Home.FILES], ids=lambda home: home.name)
@pytest.mark.parametrize("name", ["shuffled", "held out, barred and both ways"])
def test_the_host_never_waits_for_the_computing_stream(path, machine, name, home):
    with with_room_for(home):
        loader = LOADERS[name](hg.open(path))
    list(loader)  # Kernels are checked at their first use.
    computing = torch.cuda.current_stream()
    torch.zeros(1, device=hg.device())
    unfinished = computing.point.ticks[computing]
    machine.counts.clear()
    batches = list(loader)
    assert machine.known.ticks.get(computing, 0) < unfinished
    assert machine.counts["read_backs"] == len(batches) * (home is Home.CARD)
    assert machine.counts["waits"] <= 2 * len(batches)
    assert not machine.counts["pageable_copies"]
